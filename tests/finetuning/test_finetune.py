import json
import os
import re
import shutil
import signal
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from support import task_files
from support.processes import WITHOUT_US, run_python
from support.task_files import classify_rows, json_lines, regress_rows, write_rows
from transformers import TrainerState, pipeline

from trainer_scripts import finetune
from trainer_scripts.finetuning import forecast, recipes
from trainer_scripts.finetuning import trainer as finetuning
from trainer_scripts.finetuning.forecast import Forecast
from trainer_scripts.finetuning.recipes import RECIPES
from trainer_scripts.inference.engine import task_logits
from trainer_scripts.runs.safeguards import Safeguards

KINDS = {
    "classify": "accuracy",
    "multi_label": "f1",
    "regress": "pearson",
    "tag": "f1",
    "qa": "f1",
    "choice": "accuracy",
}


def new_rows(kind, folder):
    return write_rows(folder / "new.jsonl", getattr(task_files, f"{kind}_rows")(new=True))


@pytest.fixture
def tune(cli, base, tmp_path):
    """Plain training that scores each epoch, on a tenth of the rows."""
    file = write_rows(tmp_path / "train.csv", classify_rows(70))

    def run(out, *flags):
        flags = ["--task", "classify", "--train", file, "--eval_strategy", "steps", "--json", *flags]
        return cli("finetune", base, *flags, "--out", tmp_path / out)

    return run


@pytest.mark.parametrize(("kind", "score"), KINDS.items())
def test_each_task_learns_and_its_card_runs(cli, tuned, capsys, tmp_path, kind, score):
    model, _, result = tuned(kind)
    held_out = 0 if result.get("cross_validated") else result["examples"]
    assert result[score] > 0.85 and result["train_examples"] + held_out == 160
    evaluated = cli("evaluate", model, new_rows(kind, tmp_path), "--json").json
    assert evaluated[score] > 0.85 and evaluated["examples"] == 160
    assert not list(model.glob("checkpoint-*")) and (model / "loss_curve.png").exists()
    card = ModelCard.load(model / "README.md")
    assert "frozen river" not in card.content and score in card.text
    code = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    # The tiny model knows only the sentences that it was trained on.
    for theirs in ("Your text.", "Ada lives in London."):
        code = code.replace(theirs, "The old miller wrote about a ruined chapel.")
    exec(code.replace("Where does Ada live?", "Where?"), {})
    wanted = {"qa": r"\A a ruined chapel\n", "choice": r"tensor\(\[\[0\.", "tag": "'who'.*'The old miller'"}
    assert re.search(wanted.get(kind, "'score': "), capsys.readouterr().out.replace("' The", "'The"))


def test_pipelines_give_the_label_names_and_the_files_units(cli, tuned):
    for kind, options in [("classify", {}), ("regress", {"function_to_apply": "none"})]:
        model, file, _ = tuned(kind)
        row = json_lines(cli("predict", model, file))[0]
        (piped,) = pipeline("text-classification", model=str(model))(row["text"], **options)
        if kind == "classify":
            assert (piped["label"], piped["score"]) == (row["label"], pytest.approx(row["probability"], abs=1e-5))
        else:
            assert piped["score"] == pytest.approx(row["label"], rel=1e-4) == pytest.approx(row["price"], abs=500)


@pytest.mark.parametrize("flags", [["--precision", "fp32"], ["--precision", "bf16"], ["--lora"]])
def test_on_request_the_best_epoch_is_kept_and_reloads_with_its_scores(cli, tune, tmp_path, monkeypatch, flags):
    run_examples, scores_of, seen = finetuning.run_examples, finetuning.scores_of, []

    def noting_one_answer(engine, task, examples):
        (logits,) = task_logits(engine, task, [task.encoder.encode_truncated("The old miller")[0]])
        seen.append(torch.tensor(logits).softmax(0).max())
        return run_examples(engine, task, examples)

    monkeypatch.setattr(finetuning, "run_examples", noting_one_answer)
    monkeypatch.setattr(finetuning, "scores_of", lambda *given: scores_of(*given) | {"matthews": float(len(seen) == 2)})
    file = write_rows(tmp_path / "dev.csv", classify_rows(30, new=True))
    result = tune(
        "out", "--epochs", 4, "--no-calibrate", "--eval", file, "--metric_for_best_model", "matthews", *flags
    ).json
    assert (result["best_epoch"], len(seen)) == (2, 5)  # The last is the saved model's.
    assert cli("evaluate", tmp_path / "out", file, "--json").json["confusion"] == result["confusion"]
    (row,) = json_lines(cli("predict", tmp_path / "out", write_rows(tmp_path / "x.csv", [{"text": "The old miller"}])))
    same = [row["probability"] == pytest.approx(p.item(), abs=1e-5) for p in seen]
    assert same == [False, True, False, False, True]


@pytest.mark.parametrize("flags", [[], ["--lora"]])
def test_an_interrupted_run_ends_with_the_unbroken_runs_weights(tune, tmp_path, monkeypatch, flags):
    unbroken = tune("unbroken", "--epochs", 3, *flags).json
    begin, stops = Safeguards.on_step_begin, [2, 4, 9]  # The fourth step ends an epoch.

    def interrupting(self, args, state, control, **others):
        begin(self, args, state, control, **others)
        if state.global_step + 1 in stops:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Safeguards, "on_step_begin", interrupting)
    scored = ""
    for step in stops:
        outcome = tune("broken", "--epochs", 3, *flags)
        assert outcome.code == 143 and f"after step {step} of 12" in outcome.err
        assert not (tmp_path / "broken/config.json").exists()
        scored += outcome.err
    tune("broken", "--epochs", 4, *flags).refused("--epochs was 3 and is now 4")
    paths = {"out": "", "mistakes": ""}
    assert tune("broken", "--epochs", 3, *flags).json | paths == unbroken | paths
    assert re.findall(r"epoch (\d):", scored) == ["1", "2"]
    assert (tmp_path / "broken/model.safetensors").read_bytes() == (
        tmp_path / "unbroken/model.safetensors"
    ).read_bytes()


def test_a_finished_folder_is_neither_trained_again_nor_replaced(tune, tmp_path):
    first = tune("out", "--epochs", 1).json
    again = tune("out", "--epochs", 1)
    assert again.json == first and "already finished" in again.err
    write_rows(tmp_path / "train.csv", classify_rows(71))
    tune("out", "--epochs", 1).refused("--train gives other rows")


def test_bf16_trains_and_predicts(cli, tune, tuned, tmp_path):
    assert tune("out", "--epochs", 1, "--precision", "bf16").code == 0
    assert {weight.dtype for weight in load_file(tmp_path / "out/model.safetensors").values()} == {torch.float32}
    assert cli("evaluate", tuned("qa")[0], new_rows("qa", tmp_path), "--precision", "bf16", "--json").json["f1"] > 0.85


def test_int8_evaluates_but_does_not_train(cli, tune, tuned, tmp_path, monkeypatch):
    model, file = tuned("qa")[0], new_rows("qa", tmp_path)
    assert cli("evaluate", model, file, "--precision", "int8", "--json").json["f1"] > 0.85
    assert "invalid choice: 'int8'" in tune("out", "--precision", "int8").err
    monkeypatch.setenv("ROBERTA_REPRO_KERNELS", "reference")
    cli("evaluate", model, file, "--precision", "int8").refused("int8 is not available here", "Use fp32")


def test_lora_changes_only_the_attention_and_the_head(tune, base, tmp_path):
    assert tune("out", "--epochs", 1, "--lora").code == 0
    before, after = load_file(base / "model.safetensors"), load_file(tmp_path / "out/model.safetensors")
    changed = {key.split(".")[-2] for key in before.keys() & after.keys() if not torch.equal(before[key], after[key])}
    assert changed == {"query", "value"}


def test_a_plain_model_needs_nothing_of_ours_and_still_evaluates(cli, tune, tmp_path):
    outcome = tune("out", "--epochs", 1, "--save-as", "roberta", "--metric_for_best_model", "accuracy")
    done = run_python(WITHOUT_US + outcome.err.partition("Or in Python:")[2], cwd=tmp_path)
    assert "'label': 'moves'" in done.stdout
    assert cli("evaluate", tmp_path / "out", new_rows("classify", tmp_path), "--json").json["examples"] == 160


def test_numbered_columns_are_remembered_and_truncation_is_counted(cli, base, tmp_path):
    rows = [f"src\t{row['label']}\t{row['text']}\n" for row in classify_rows(30)]
    (file := tmp_path / "a.tsv").write_text("".join(rows) + "src\tmoves\t" + "long " * 50)
    (scored := tmp_path / "b.tsv").write_text(rows[0] + "src\tmoves\t" + "longer " * 50)
    flags = ["--task", "classify", "--train", file, "--eval", scored, "--text", 3, "--label", 2, "--epochs", 1]
    outcome = cli("finetune", base, *flags, "--no-few-shot", "--out", tmp_path / "out", "--json")
    assert (outcome.json["train_truncated"], outcome.json["truncated"]) == (
        1,
        1,
    ) and "texts were truncated" in outcome.err
    shown = cli("evaluate", tmp_path / "out", scored).out
    assert re.search(r"examples +2\ntruncated +1\n", shown) and "true \\ predicted" in shown and "recall" in shown
    other = write_rows(tmp_path / "b.csv", [{"id": 1, "text": "hello", "author": "Ada"}])
    assert "1 rows of CSV; text from column 'text'" in cli("predict", tmp_path / "out", other).err
    other = write_rows(tmp_path / "b.csv", [{"Nr": 1, "Antwort": "hello", "Name": "Ada"}])
    cli("predict", tmp_path / "out", other).refused("Give --text")


def test_bad_requests_are_refused_before_training(cli, tune, base, tmp_path):
    unseen = write_rows(tmp_path / "dev.csv", [{"text": "a", "label": "moves"}, {"text": "b", "label": "sings"}])
    for flags, phrase in [
        (["--eval", unseen], "dev.csv, line 3: the label 'sings'"),
        (["--eval", tmp_path / "none.csv"], "no such file"),
        (["--max-length", 9999], "do not fit"),
        (["--choices", "a", "b"], "--choices has no meaning"),
        (["--epoch", 2], "Did you mean --epochs?"),
        (["--metric_for_best_model", "pearson"], "accuracy, f1, matthews"),
        (["--gradient_accumulation_steps", 3], "multiple of 3"),
    ]:
        outcome = tune("out", *flags)
        outcome.refused(phrase)
        assert "Training:" not in outcome.err and not (tmp_path / "out").exists()
    tune("out", "--learning_rate", "1e30", "--max_grad_norm", 0).refused("diverged")
    cli("evaluate", base, unseen, "--label", "label").refused("not fine-tuned")
    shutil.copytree(base, tmp_path / "taken")
    tune("taken").refused("already holds files")


@pytest.mark.parametrize(
    ("is_tilted", "expected"),
    [(False, [30, 25, 10, 10, 10, 10, 10, 7, 4, 3, 3]), (True, [30, 25, 10, 10, 9, 6, 6, 6, 4, 3, 3])],
)
def test_the_epochs_follow_from_the_rows_and_the_rates_alone(is_tilted, expected):
    for recipe in RECIPES.values():
        epochs = [recipe.epochs(steps, False, is_tilted) for steps in range(1, 25_001)]
        assert [epochs[steps - 1] for steps in (2, 10, 50, 125, 156, 230, 535, 1000, 2000, 4210, 25_000)] == expected
        assert epochs == sorted(epochs, reverse=True)


@pytest.mark.parametrize(("given", "epochs"), [({}, 4), ({"learning_rate": 1e-3}, 5), ({"lora": True}, 5)])
def test_only_a_run_with_tilted_rates_is_the_shorter_one(base, tmp_path, monkeypatch, given, epochs):
    monkeypatch.setitem(RECIPES, "tiny", replace(RECIPES["tiny"], gains_from_tilting=True, tilted_rows=2000))
    monkeypatch.setattr(recipes, "TILTED_LENGTHS", [(4, 1000)])
    monkeypatch.setattr(recipes, "LENGTHS", [(5, 1000)])
    assert finetune(base, task="regress", train=regress_rows()[:20], out=tmp_path, **given).epochs == epochs
    assert ("layer_decay" in ModelCard.load(tmp_path / "README.md").text.replace("\\", "")) == (not given)


@pytest.mark.parametrize(
    ("rows", "classes", "is_gentle", "sizes"),
    [
        (2000, 2, False, {"base", "large"}),
        (10_000, 2, False, {"base"}),
        (10_001, 2, False, set()),
        (15_000, 300, False, {"base", "large"}),
        (50_000, 2, True, {"base", "large"}),
    ],
)
def test_the_rates_of_the_larger_sizes_are_tilted_unless_the_rows_are_many(rows, classes, is_gentle, sizes):
    assert {size for size, recipe in RECIPES.items() if recipe.tilts(rows, classes, is_gentle)} == sizes


@pytest.mark.parametrize(
    ("epochs", "seconds", "said"),
    [
        (10, 1.2, ["about 20.0 minutes. A new run with `epochs` 3 would take 6.0 minutes"]),
        (2, 1.2, ["about 20.0 minutes."]),
        (10, 0.1, []),
    ],
)
def test_a_long_run_says_once_how_long_it_takes(epochs, seconds, said, monkeypatch):
    progress, state = Forecast(False, epoch_steps=1000 // epochs), TrainerState(max_steps=1000)
    monkeypatch.setattr(forecast, "monotonic", lambda: 500 + seconds * state.global_step)
    monkeypatch.setattr(forecast, "log", Mock())
    progress.on_train_begin(None, state, None)
    for state.global_step in range(1, 1001):
        progress.on_step_end(None, state, None)
    messages = [call.args[0] for call in forecast.log.info.call_args_list]
    assert len(messages) == len(said) and all(part in message for part, message in zip(said, messages, strict=True))
    assert ("`epochs`" in str(messages)) == ("`epochs`" in str(said))


@pytest.mark.parametrize("given", [{}, {"learning_rate": 1e-3}])
def test_on_few_rows_the_rates_fall_from_the_head_down_unless_one_is_given(base, tmp_path, monkeypatch, given):
    recipe = replace(RECIPES["tiny"], gains_from_tilting=True, tilted_rows=2000, learning_rate=6e-4)
    monkeypatch.setitem(RECIPES, "tiny", recipe)
    settings = {"max_steps": 1, "warmup_steps": 0, "weight_decay": 0.0, "adam_epsilon": 1e-12, **given}
    finetune(base, task="regress", train=regress_rows(), out=tmp_path / "a", **settings | {"learning_rate": 0.0})
    finetune(base, task="regress", train=regress_rows(), out=tmp_path / "b", **settings)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    layers = [f"roberta.encoder.layer.{number}.output.dense" for number in (1, 0)]
    names = ["classifier.dense", *layers, "roberta.embeddings.word_embeddings"]
    moved = [float((after[f"{name}.weight"] - before[f"{name}.weight"]).abs().max()) for name in names]
    # Adam's first step is the rate. This model was pretrained here, so its word vectors get ten times their share.
    assert moved == pytest.approx([1e-3] * 4 if given else [2e-2, 1e-3, 9e-4, 8.1e-3], rel=1e-2)


@pytest.mark.parametrize(
    ("task", "rows_a_class", "is_new", "factor"),
    [("classify", 20, True, 3), ("classify", 21, True, 1), ("classify", 20, False, 1), ("tag", 2, True, 5 / 3)],
)
def test_scarce_rows_raise_the_rate_of_a_new_classifier_alone(
    base, tmp_path, monkeypatch, task, rows_a_class, is_new, factor
):
    monkeypatch.setitem(RECIPES, "tiny", replace(RECIPES["tiny"], scarce_rate_factor=3, learning_rate=3e-4))
    rows = [{"text": f"Row {n} is {label}.", "label": label} for label in ("red", "blue") for n in range(rows_a_class)]
    scored = [{"text": "Another.", "label": "red"}]
    if task == "tag":
        *rows, last = [{"text": row["text"], "entities": [[0, 3, row["label"]]]} for row in rows]
        scored = [last]
    settings = {"task": task, "train": rows, "eval": scored, "max_steps": 1}
    start = base if is_new else finetune(base, out=tmp_path / "first", **settings).out
    finetune(start, out=tmp_path / "out", **settings)
    plan = json.loads((tmp_path / "out/_work/finetune.json").read_bytes())["plan"]
    assert plan["arguments"]["learning_rate"] == pytest.approx(3e-4 * factor)


def test_word_vectors_of_the_usual_length_keep_the_runs_rate(cli, prepared, tmp_path):
    flags = ["--recipe", "paper", "--size", "tiny", "--steps", 1, "--batch-size", 2]
    assert cli("pretrain", prepared, "--out", tmp_path / "paper", *flags).code == 0
    settings = {"task": "regress", "train": regress_rows(), "max_steps": 1, "warmup_steps": 0, "weight_decay": 0.0}
    finetune(tmp_path / "paper", out=tmp_path / "tuned", **settings)
    name = "roberta.embeddings.word_embeddings.weight"
    before, after = (load_file(tmp_path / folder / "model.safetensors")[name] for folder in ("paper", "tuned"))
    assert float((after - before).abs().max()) == pytest.approx(RECIPES["tiny"].learning_rate, rel=1e-2)
