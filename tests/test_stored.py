"""What earlier releases stored must keep opening. `stored/` is never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForMaskedLM, AutoTokenizer

from trainer_scripts import Predictor
from trainer_scripts.checkpoints.description import describe

STORED = Path(__file__).parent / "stored"
LAYER = "roberta.encoder.layer.0.output.dense.weight"


@pytest.fixture(params=["version-1"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


def test_a_stored_run_on_stored_blocks_resumes_to_the_same_loss(cli, stored):
    outcome = cli(*stored["command"], "--precision", "fp32", "--device", "cpu", "--json")
    assert "Resuming from" in outcome.err
    assert outcome.json["masked_loss"] == pytest.approx(stored["masked_loss"], abs=2e-4)


def test_a_stored_run_by_the_clock_has_one_step_left(cli, stored):
    """Its two steps took twenty seconds each."""
    shutil.copytree(STORED / "clocked-run", "clocked")
    flags = ["--minutes", 1, "--batch-size", 4, "--device", "cpu", "--json"]
    outcome = cli("pretrain", "blocks", "--from", "source", "--out", "clocked", *flags)
    assert "Resuming from" in outcome.err and outcome.json["steps"] == 3


def test_a_stored_run_with_a_fitted_vocabulary_resumes_to_the_same_loss(cli, stored):
    shutil.copytree(STORED / "fitted-run", "fitted")
    expected = json.loads(Path("fitted/expected.json").read_text(encoding="utf-8"))
    outcome = cli(*expected["command"], "--precision", "fp32", "--device", "cpu", "--json")
    assert "Resuming from" in outcome.err
    assert outcome.json["masked_loss"] == pytest.approx(expected["masked_loss"], abs=2e-4)
    assert AutoTokenizer.from_pretrained("fitted/run").encode(expected["text"]) == expected["ids"]


def test_a_stored_run_that_masks_chinese_words_finishes(cli, stored):
    shutil.copytree(STORED / "word-masks", "word-masks")
    expected = json.loads(Path("word-masks/expected.json").read_text(encoding="utf-8"))
    outcome = cli(*expected["command"], "--device", "cpu", "--json")
    assert "Resuming from" in outcome.err and outcome.json["steps"] == 4


def test_a_stored_model_and_tokenizer_give_the_same_outputs(stored):
    ids = AutoTokenizer.from_pretrained("source").encode("The old <mask>.")
    assert ids == stored["ids"]
    logits = AutoModelForMaskedLM.from_pretrained("source")(torch.tensor([ids])).logits
    assert logits[0, 1, :5].tolist() == pytest.approx(stored["logits"], abs=1e-5)


@pytest.mark.parametrize("task", ["classify", "regress", "tag", "qa", "choice"])
def test_a_stored_fine_tuning_run_is_recognised(cli, stored, task):
    """Its rows must give the stored digests. The classifier has a checkpoint, and the others only a finished record."""
    command = ["finetune", "source", "--task", task, "--train", f"tasks/{task}.jsonl", "--epochs", 2, "--batch-size", 8]
    record = Path(f"tasks/{task}/_work/finetune.json")
    before = json.loads(record.read_text(encoding="utf-8"))
    outcome = cli(*command, "--out", f"tasks/{task}", "--precision", "fp32", "--device", "cpu")
    after = json.loads(record.read_text(encoding="utf-8"))
    assert outcome.code == 0 and ("Resuming from" in outcome.err) == (task == "classify")
    assert all(after["plan"][name] == before["plan"][name] for name in ("model", "train", "eval"))


def test_a_stored_fine_tuned_model_remembers_its_columns(cli, stored):
    assert cli("evaluate", "tasks/model", "tasks/numbered.tsv", "--json").json["examples"] == 12


def test_a_stored_list_of_contents_proves_a_checkpoint_whole_and_ours(cli, stored):
    shutil.copytree(STORED / "listed-run", "listed")
    flags = ["--steps", 4, "--batch-size", 4, "--save-every", 2, "--save_total_limit", 1, "--device", "cpu"]
    outcome = cli("pretrain", "blocks", "--from", "source", "--out", "listed", *flags)
    assert outcome.code == 0 and "Resuming from" in outcome.err
    assert [path.name for path in Path("listed").glob("checkpoint-*")] == ["checkpoint-4"]


def test_a_stored_few_shot_model_keeps_its_template_and_windows(cli, stored):
    shutil.copytree(STORED / "version-2", "second")
    flags = ["--task", "classify", "--train", "tasks/classify.jsonl", "--few-shot", "--windows", "--epochs", 1]
    outcome = cli("finetune", "source", *flags, "--out", "second/model", "--json")
    expected = json.loads(Path("second/expected.json").read_text(encoding="utf-8"))
    assert "already finished" in outcome.err and outcome.json["template"] == expected["template"]
    [found] = Predictor.from_pretrained("second/model").predict([expected["text"]])
    assert not found.truncated and found.probability == pytest.approx(expected["probability"], abs=1e-4)


def test_a_stored_shrinking_run_resumes_to_the_same_student(cli, stored):
    shutil.copytree(STORED / "shrinking-run", "shrinking")
    expected = json.loads(Path("shrinking/expected.json").read_text(encoding="utf-8"))
    outcome = cli(*expected["command"], "--precision", "fp32", "--device", "cpu", "--json")
    assert "checkpoint-2" in outcome.err and outcome.json["student"]["vocab_size"] == expected["vocab_size"]
    assert "agreement" not in outcome.json  # It may have learned the texts that are held out today.
    [found] = Predictor.from_pretrained("shrinking/student").predict([expected["text"]])
    assert found.probability == pytest.approx(expected["probability"], abs=1e-4)


@pytest.mark.parametrize("sample", ["first-choice", "second-rules", "second-few-shot"])
def test_an_unfinished_run_whose_held_out_rows_are_lost_goes_on_and_prints_no_score(cli, stored, sample):
    for name in {sample, "second-rules"}:
        shutil.copytree(STORED / name, name)
    [checkpoint] = Path(sample, "run").glob("checkpoint-*")
    before = load_file(checkpoint / "model.safetensors")[LAYER]
    outcome = cli(
        *json.loads(Path(sample, "expected.json").read_text(encoding="utf-8"))["command"], "--device", "cpu", "--json"
    )
    assert "Resuming from" in outcome.err and "examples" not in outcome.json
    moved = (load_file(f"{sample}/run/model.safetensors")[LAYER] - before).abs().max()
    assert 0 < moved < 0.02  # At most a few steps of a falling rate.


def test_an_unfinished_run_of_version_3_keeps_its_held_out_rows_and_ends_as_it_would_have(cli, stored):
    for name in ("version-3", "second-rules"):
        shutil.copytree(STORED / name, name)
    expected = json.loads(Path("version-3/expected.json").read_text(encoding="utf-8"))
    outcome = cli(*expected["command"], "--precision", "fp32", "--device", "cpu", "--json")
    assert "Resuming from" in outcome.err and outcome.json["examples"] == expected["examples"]
    head = load_file("version-3/run/model.safetensors")["classifier.out_proj.weight"]
    assert head[0].tolist() == pytest.approx(expected["head"], abs=1e-4)


@pytest.mark.parametrize("sample", ["second-rules", "version-3"])
def test_a_stored_classifier_keeps_its_answers_for_a_marker_and_a_long_text(sample):
    """Its tokenizer has the marker <e1> and cuts on the left. Only from version 3 does a model follow those."""
    expected = json.loads((STORED / sample / "expected.json").read_text(encoding="utf-8"))
    found = Predictor.from_pretrained(STORED / sample / "model").predict(expected["texts"])
    assert [prediction.probability for prediction in found] == pytest.approx(expected["probabilities"], abs=1e-6)


def test_an_unfinished_run_whose_checkpoint_has_only_the_used_embeddings_ends_with_the_same_weights(cli, stored):
    sample = "used-rows"
    for name in (sample, "second-rules"):
        shutil.copytree(STORED / name, name)
    expected = json.loads(Path(sample, "expected.json").read_text(encoding="utf-8"))
    outcome = cli(*expected["command"], "--precision", "fp32", "--device", "cpu")
    assert outcome.code == 0 and "Resuming from" in outcome.err
    weight = load_file(f"{sample}/run/model.safetensors")[expected["weight"]]
    assert weight.sum(0).tolist() == pytest.approx(expected["sums"], abs=1e-3)


@pytest.mark.parametrize("sample", ["third-pooled", "version-4"])
def test_a_stored_classifier_from_an_embedder_keeps_its_answers_and_its_pooling_layer_is_known(cli, stored, sample):
    shutil.copytree(STORED / sample, sample)
    expected, model = (
        json.loads(Path(sample, "expected.json").read_text(encoding="utf-8")),
        Predictor(f"{sample}/model"),
    )
    assert [x.probability for x in model.predict(expected["texts"])] == pytest.approx(
        expected["probabilities"], abs=1e-5
    )
    assert model.description.depth == 2 and model.description.provenance.has_fixed_head
    outcome = cli(*expected["command"], "--precision", "fp32", "--device", "cpu", "--json")
    assert "Resuming from" in outcome.err and Predictor(f"{sample}/run").description.depth == 2
    # The model was trained on half of the run's rows. Version 3 did not record which.
    assert outcome.json.get("examples") == (12 if sample == "version-4" else None)


def test_a_stored_student_that_took_over_its_teachers_few_shot_mark_has_an_ordinary_head():
    assert not Predictor(STORED / "third-pooled/student").description.provenance.has_fixed_head


@pytest.mark.parametrize("file", sorted(x.relative_to(STORED).as_posix() for x in STORED.glob("*/*/model.safetensors")))
def test_a_stored_model_can_be_saved_again_with_all_that_it_is(cli, file, tmp_path):
    model, out = (STORED / file).parent, tmp_path / "out"
    assert cli("export", model, "--to", "int8", "--out", out).code == 0
    assert describe(str(out)).provenance == describe(str(model)).provenance
