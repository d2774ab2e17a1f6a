import gzip
import json
import signal
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import task_files
from support.task_files import classify_rows, parts, write_rows

from tokenization.errors import InputError
from trainer_scripts import Embedder, Predictor, export, shrink
from trainer_scripts.runs.trainer import GuardedTrainer
from trainer_scripts.shrinking import cut_student as teacher
from trainer_scripts.shrinking import reading
from trainer_scripts.shrinking.data import DistillationExamples, Ids

KINDS = ["classify", "multi_label", "regress", "tag", "qa", "choice"]
SENTENCES = [" ".join(row) for row in parts(300)]
FRESH_ROWS = classify_rows(100, new=True)
# A twentieth of the different texts is held out, so an agreement needs many.
MANY_SENTENCES = [*SENTENCES, *(" ".join(row) for row in parts(375, new=True))]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture
def teachers_inputs(monkeypatch):
    seen, run = Counter(), teacher.TeachersStates._run
    monkeypatch.setattr(
        teacher.TeachersStates, "_run", lambda self, ids: seen.update(map(tuple, ids)) or run(self, ids)
    )
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_a_student_keeps_its_teachers_task_and_scores(cli, tuned, tmp_path, kind):
    model = tuned(kind)[0]
    rows_of = getattr(task_files, f"{kind}_rows")
    new_rows = rows_of(375, new=True)
    texts = write_rows(tmp_path.with_name(f"{kind}-texts.jsonl"), rows_of(250) + new_rows[125:])
    file = write_rows(tmp_path.with_name(f"{kind}-scored.jsonl"), new_rows[:125])
    flags = ["--eval", file, "--steps", 160, "--trim-vocabulary", "--json"]
    result = cli("shrink", model, texts, "--out", tmp_path, *flags).json
    large, small = result["teacher"], result["student"]
    assert list(result) == [
        "task",
        "teacher",
        "student",
        "agreement",
        "held_out_texts",
        "unseen_share",
        "steps",
        "seed",
        "out",
    ]
    assert list(small) == ["layers", "vocab_size", "parameters", "megabytes", "texts_per_second", "scores"]
    assert small["layers"] == large["layers"] // 2 and result["agreement"] > 0.8
    main = next(iter(large["scores"]))
    assert small["scores"][main] > large["scores"][main] - 0.1
    for folder, side in [(model, large), (tmp_path, small)]:
        assert side["scores"].items() <= cli("evaluate", folder, file, "--json").json.items()
        assert side["megabytes"] == pytest.approx(len(weights(folder)) / 1e6, abs=0.02)
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (model, tmp_path))
    assert after["roberta_repro"].pop("training_rows") > before["roberta_repro"].pop("training_rows")
    assert {name for name in before if before[name] != after[name]} <= {"num_hidden_layers", "vocab_size"}
    assert "| agreement |" in ModelCard.load(tmp_path / "README.md").text and not list(tmp_path.glob("checkpoint-*"))


def test_a_language_model_learns_from_a_folder_and_exports(base, corpus, tmp_path):
    brief, longer = (shrink(base, corpus, out=tmp_path / str(steps), steps=steps) for steps in (1, 60))
    assert longer.task == "fill-mask" and longer.agreement > max(brief.agreement, 0.7)
    export(longer.out, to="roberta", out=tmp_path / "plain")
    stock = transformers.RobertaForMaskedLM.from_pretrained(tmp_path / "plain", output_loading_info=True)
    assert stock[0].config.num_hidden_layers == 1 and not stock[1]["missing_keys"]


def test_an_embedder_keeps_its_modules_and_is_scored_on_pairs(base, tmp_path):
    encoder = modules.Transformer(export(base, to="roberta", out=tmp_path / "plain").out)
    width = encoder.get_embedding_dimension()
    layout = [encoder, modules.Pooling(width), modules.Dense(width, 16), modules.Normalize()]
    SentenceTransformer(modules=layout).save(str(tmp_path / "teacher"))
    unseen = parts(375, new=True)[-200:]
    rows = list(zip(unseen[:100], unseen[100:], strict=True))
    pairs = [{"sentence1": " ".join(a), "sentence2": " ".join(b), "score": len(set(a) & set(b))} for a, b in rows]
    result = shrink(tmp_path / "teacher", MANY_SENTENCES[:-200], out=tmp_path / "student", steps=100, eval=pairs)
    assert result.task == "embed" and result.agreement > 0.9
    assert result.student.scores["spearman"] > 0.9 * result.teacher.scores["spearman"] > 0.2
    theirs = SentenceTransformer(result.out).encode(SENTENCES[:5])
    assert theirs.shape == (5, 16)
    np.testing.assert_allclose(Embedder.from_pretrained(result.out).embed(SENTENCES[:5]), theirs, atol=1e-5)


def test_no_text_goes_through_the_teacher_twice(tuned, tmp_path, teachers_inputs, monkeypatch):
    model, distinct = tuned("classify")[0], sorted(set(SENTENCES))
    shrink(model, distinct, out=tmp_path / "kept", steps=12)
    assert len(teachers_inputs) == len(distinct) and set(teachers_inputs.values()) == {1}
    monkeypatch.setattr(teacher, "MEMORY_SHARE", 0)
    shrink(model, distinct, out=tmp_path / "not kept", steps=12)
    assert max(teachers_inputs.values()) > 3
    kept, not_kept = (load_file(tmp_path / name / "model.safetensors") for name in ("kept", "not kept"))
    torch.testing.assert_close(kept, not_kept, atol=1e-4, rtol=0)


@given(st.integers(1, 60), st.integers(1, 9), st.integers(0, 3))
def test_a_pass_has_every_sequence_and_each_keeps_its_place(count, batch_size, seed):
    examples = DistillationExamples([Ids([n]) for n in range(count)], batch_size, seed, None)
    size = examples.pass_steps * batch_size
    first, second = (
        {(item % batch_size, examples[item]["example"].number) for item in range(start, start + size)}
        for start in (0, size)
    )
    assert first == second and {number for _, number in first} == set(range(count))


@pytest.mark.parametrize("kind", ["classify", "fill-mask"])
def test_an_interrupted_run_resumes_to_the_same_weights(cli, base, corpus, tuned, tmp_path, monkeypatch, kind):
    command = ["shrink", *(tuned(kind)[:2] if kind == "classify" else (base, corpus)), "--steps", 9, "--json", "--out"]
    whole, step = cli(*command, tmp_path / "whole").json, GuardedTrainer.training_step

    def interrupted(self, *arguments):
        if self.state.global_step == 4:
            signal.raise_signal(signal.SIGINT)
        return step(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(GuardedTrainer, "training_step", interrupted)
        assert cli(*command, tmp_path / "out").code == 130
    cli(*command, tmp_path / "out", "--seed", 1).refused("--seed was 0 by default and is now 1")
    resumed = cli(*command, tmp_path / "out")
    assert "checkpoint-5" in resumed.err and resumed.json["agreement"] == whole["agreement"]
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")


def test_a_finished_run_is_scored_on_other_rows_without_training(cli, tuned, tmp_path):
    unseen = classify_rows(260, new=True)[100:]
    model, file = tuned("classify")[0], write_rows(tmp_path / "train.jsonl", unseen)
    command = ["shrink", model, file, "--minutes", 0.005, "--out", tmp_path / "out"]
    first, before = cli(*command, "--json").json, weights(tmp_path / "out")
    cli(*command, "--eval", file).refused("All of train.jsonl is in --eval too")
    learned = write_rows(tmp_path / "learned.csv", unseen[:20])
    cli(*command, "--eval", learned).refused("--eval shares others with them")
    again = cli(*command, "--eval", write_rows(tmp_path / "fresh.csv", FRESH_ROWS))
    assert "scores" not in first["student"] and first["steps"] >= 2 and weights(tmp_path / "out") == before
    assert "already finished" in again.err and "\naccuracy " in again.out and " teacher " in again.out
    assert "scores" not in cli(*command, "--json").json["student"]
    other = write_rows(tmp_path / "other.csv", classify_rows(50, seed=3))
    cli(*command[:2], other, *command[3:]).refused("TEXTS are others")


def test_any_holder_of_the_texts_gives_one_model_and_labels_play_no_part(tuned, tmp_path):
    (lines := tmp_path / "lines.txt").write_text("\r\n\r\n".join(SENTENCES), encoding="utf-8-sig")
    holders = [SENTENCES, lines, pd.DataFrame({"text": SENTENCES, "label": "wrong"}), [lines], tmp_path / "l*.txt"]
    for number, holder in enumerate(holders):
        shrink(tuned("classify")[0], holder, out=tmp_path / str(number), steps=3)
    assert len({weights(tmp_path / str(number)) for number in range(len(holders))}) == 1


def test_stray_files_in_a_folder_are_named_and_passed_over(cli, tuned, tmp_path):
    (folder := tmp_path / "texts").mkdir()
    strays = {"empty.csv": b"", "photo.png": b"\x89PNG\r\n\x1a\n" + bytes(99), "~$rows.xlsx": b"\x05owner"}
    for name, content in (strays | {"lines.txt": "\n".join(SENTENCES).encode()}).items():
        (folder / name).write_bytes(content)
    outcome = cli("shrink", tuned("classify")[0], folder, "--steps", 1, "--out", tmp_path / "out")
    assert outcome.code == 0 and "300 rows with text" in outcome.err
    assert all(f"{name}: " in outcome.err for name in strays)
    cli("shrink", tuned("classify")[0], folder / "empty.csv", "--out", tmp_path / "other").refused("has no rows")


def test_the_text_column_need_only_be_in_the_texts_or_in_the_scored_rows(tuned, tmp_path):
    model = tuned("classify")[0]
    rows = pd.DataFrame(FRESH_ROWS[:40])
    odd_rows = rows.set_axis(["words", "label"], axis=1).assign(note="Other words.")
    odd_texts = pd.DataFrame({"words": SENTENCES, "note": "Other words."})
    (lines := tmp_path / "lines.txt").write_text("\n".join(SENTENCES))
    first, second = (
        shrink(model, texts, eval=scored, text="words", out=tmp_path / name, steps=2)
        for name, texts, scored in [("first", odd_texts, rows), ("second", lines, odd_rows)]
    )
    assert weights(tmp_path / "first") == weights(tmp_path / "second") and first.student.scores == second.student.scores
    assert "| eval_rows | 40 |" in (tmp_path / "first" / "README.md").read_text()
    with pytest.raises(InputError, match="has no single column 'wrods'"):
        shrink(model, odd_texts, eval=rows, text="wrods", out=tmp_path / "third")


def test_an_agreement_on_one_label_is_doubted(tuned, tmp_path):
    teacher = Predictor.from_pretrained(model := tuned("classify")[0])
    texts = [f"{text} {other}" for text in SENTENCES for other in SENTENCES[:24]]
    alike = [text for text, found in zip(texts, teacher.predict(texts), strict=True) if found.label == "moves"]
    assert "all the held-out texts one label" in shrink(model, alike, out=tmp_path, steps=1).doubts()[-1]


def test_a_poor_student_gets_a_plain_warning(cli, tuned, tmp_path):
    model, file, _ = tuned("classify")
    fresh = write_rows(tmp_path.with_name("fresh.csv"), FRESH_ROWS)
    outcome = cli("shrink", model, file, "--eval", fresh, "--steps", 4, "--learning_rate", 1, "--out", tmp_path)
    assert "much worse than its teacher" in outcome.err and "matthews goes from" in outcome.err
    assert "Mind the warnings" in outcome.err + outcome.out and "much worse" in (tmp_path / "README.md").read_text()


def test_a_student_is_stored_in_its_teachers_type_and_precision(tuned, tmp_path):
    export(tuned("classify")[0], to="roberta", out=(plain := tmp_path / "plain"))
    transformers.RobertaForSequenceClassification.from_pretrained(plain).bfloat16().save_pretrained(plain)
    result = shrink(plain, MANY_SENTENCES, out=tmp_path / "out", steps=30, precision="bf16")
    config = transformers.AutoConfig.from_pretrained(result.out)
    assert (config.model_type, config.dtype) == ("roberta", torch.bfloat16) and result.agreement > 0.8
    assert Predictor.from_pretrained(result.out).predict(SENTENCES[:1])[0].label in ("moves", "makes", "stays")


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--layers 3", "has only 2"),
        ("--layers 2", "nothing would change"),
        ("--layers 2 --trim-vocabulary --steps 4", "nothing is trained"),
        ("--steps 2 --max_steps 2", "only one of"),
        ("--eval absent.csv", "absent.csv: no such file"),
        ("--text body", "'body'"),
        ("--choices a b", "--choices has no meaning"),
        ("more.txt", "in a folder"),
        ("--epochs 2", "Did you mean --num_train_epochs?"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(cli, tuned, tmp_path, flags, phrase):
    cli("shrink", *tuned("classify")[:2], "--out", tmp_path / "out", *flags.split()).refused(phrase)
    assert not (tmp_path / "out").exists()


def test_texts_that_cannot_serve_are_refused(cli, base, corpus, tuned, tmp_path, monkeypatch):
    model, file, _ = tuned("classify")
    (few := tmp_path / "few.txt").write_text("The same.\n" * 50)
    out = ["--out", tmp_path / "out"]
    cli("shrink", model, few, *out).refused("few.txt gives 1 different texts")
    cli("shrink", model, "-", *out).refused("standard input")
    cli("shrink", base, corpus, "--eval", file, *out).refused("no task to score")
    cli("shrink", model, file, "--out", model).refused("already holds files")
    monkeypatch.setattr(reading, "LARGEST", 1000)
    cli("shrink", base, corpus, *out).refused("Give a sample")


def test_mistakes_in_naming_the_texts_are_explained(cli, tuned, tmp_path, monkeypatch):
    model, file, _ = tuned("classify")
    cli("shrink", file, model, "--out", tmp_path / "out").refused("is a model. Give the MODEL first")
    (folder := tmp_path / "texts").mkdir()
    (folder / "a.txt").write_text("\n".join(SENTENCES))
    command = ["shrink", model, folder / "**/*", "--steps", 1, "--out", folder / "small"]
    assert cli(*command).code == 0 and "already finished" in cli(*command).err
    (packed := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"Some words.\n" * 999))
    monkeypatch.setattr(reading, "LARGEST", 1000)
    monkeypatch.setattr(reading, "_opened", None)  # No row is parsed.
    cli("shrink", model, packed, "--out", tmp_path / "out").refused("Give a sample")


def test_texts_that_are_scored_are_not_learned_from(tuned, tmp_path, teachers_inputs):
    predictor, scored = Predictor(tuned("classify")[0]), FRESH_ROWS[:20]
    shrink(predictor.name, [text.lower() for text in MANY_SENTENCES], eval=scored, out=tmp_path, steps=12)
    barred = {tuple(predictor.encoder.encode_truncated(row["text"].lower())[0]) for row in scored}
    assert teachers_inputs and barred.isdisjoint(teachers_inputs)
