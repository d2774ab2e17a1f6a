import csv
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.task_files import classify_rows, json_lines
from torchmetrics.functional.classification import multiclass_calibration_error

from trainer_scripts import Predictor, finetune
from trainer_scripts.arrays import softmax
from trainer_scripts.inference.evaluation import Evaluation
from trainer_scripts.tasks.shared.confidence import (
    class_confidences,
    confidence_scores,
    cross_fitted_error,
    fitted_temperature,
)


@pytest.mark.parametrize("kind", ["classify", "multi_label", "choice"])
def test_every_label_gets_a_probability(cli, tuned, kind):
    row = json_lines(cli("predict", *tuned(kind)[:2], "--probabilities"))[0]
    if kind == "multi_label":
        assert [name for name, x in row["probabilities"].items() if x > 0.5] == row["label"]
    else:
        assert row["probabilities"][row["predicted_label"]] == row["probability"]
        assert sum(row["probabilities"].values()) == pytest.approx(1)


def test_a_spreadsheet_has_a_column_for_each(cli, tuned, tmp_path):
    (tmp_path / "lines.txt").write_text("\nThe old miller sang.\n")
    flags = ["--probabilities", "--out", tmp_path / "out.csv"]
    assert cli("predict", tuned("classify")[0], tmp_path / "lines.txt", *flags).code == 0
    blank, row = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert list(row)[4:] == ["probability_makes", "probability_moves", "probability_stays"]
    assert row[f"probability_{row['label']}"] == row["probability"] and not any(blank.values())
    cli("predict", *tuned("regress")[:2], "--probabilities").refused("--probabilities is for")


@given(st.integers(0, 1000), st.integers(1, 900))
def test_a_threshold_as_it_is_printed_gives_the_share_that_it_promises(seed, count):
    torch.manual_seed(seed)
    logits = (9 * torch.randn(count, 3)).round() + torch.tensor([0.0, 0.11, 0.23])  # With ties between rows.
    true = torch.distributions.Categorical(logits=logits).sample()
    scores, (sure, best) = (
        confidence_scores(logits.numpy(), true.tolist(), range(count)),
        torch.tensor(softmax(logits.numpy())).max(1),
    )
    expected = multiclass_calibration_error(logits.softmax(1).clamp(max=1 - 1e-7), true, 3)
    assert scores["calibration_error"] == pytest.approx(float(expected), abs=1e-5)
    [table] = Evaluation("", count, 0, {}, automation=scores["automation"]).tables()
    for level, line in zip(scores["automation"], table.splitlines()[1:], strict=True):
        accepted = sure.double() >= (2 if "none" in line else float(line.split()[-1]))
        assert level["share"] == pytest.approx(float(accepted.double().mean()))
        assert not (best == true)[accepted].double().mean() < level["accuracy"]


def test_the_temperature_undoes_overconfidence():
    true = torch.distributions.Categorical(logits=(logits := 2 * torch.randn(5000, 4))).sample()
    assert fitted_temperature(
        lambda temperature: class_confidences(3 * logits.numpy() / temperature, true)
    ) == pytest.approx(3, rel=0.05)


def test_the_cross_fitted_error_is_near_that_at_the_true_temperature():
    torch.manual_seed(0)
    true = torch.distributions.Categorical(logits=(logits := 2 * torch.randn(5000, 4))).sample()
    at_true_temperature = float(multiclass_calibration_error(logits.softmax(1), true, 4))
    found = cross_fitted_error(lambda temperature: class_confidences(3 * logits.numpy() / temperature, true))
    assert found == pytest.approx(at_true_temperature, abs=0.01)


def test_calibrating_changes_the_saved_probabilities_and_no_label(base, tmp_path):
    chance = random.Random(0)
    rows = [row | {"text": f"{row['text']} {n}"} for n, row in enumerate(classify_rows(1000, seed=3))]
    rows = [row | {"label": "stays"} if chance.random() < 0.3 else row for row in rows]
    noisy = rows[100:]
    settings = {
        "task": "classify",
        "train": rows[:100],
        "eval": noisy,
        "eval_steps": 999,
        "epochs": 60,
        "learning_rate": 2e-3,
    }
    result = finetune(base, out=tmp_path / "True", **settings)
    predictor = Predictor.from_pretrained(result.out)
    after = predictor.evaluate(noisy).scores
    printed = result.evaluation.scores
    assert after | {"calibration_error": 0} == pytest.approx(printed | {"calibration_error": 0}, abs=1e-5)
    found = [x.probabilities for x in predictor.predict(noisy, probabilities=True)]
    logits = torch.tensor([list(x.values()) for x in found]).log().numpy() * result.temperature
    true = [list(found[0]).index(row["label"]) for row in noisy]
    cross_fitted = cross_fitted_error(lambda temperature: class_confidences(logits / temperature, true))
    assert printed["calibration_error"] == pytest.approx(cross_fitted, abs=2e-3) and result.temperature > 1
    calibrated = predictor.engine.run
    predictor.engine.run = lambda *batch: calibrated(*batch) * result.temperature
    before = predictor.evaluate(noisy).scores
    assert after["accuracy"] == before["accuracy"] and after["calibration_error"] < before["calibration_error"] / 2
    assert (
        "(automation.png)" in (tmp_path / "True/README.md").read_text() and (tmp_path / "True/automation.png").exists()
    )


def test_a_level_without_a_threshold_does_not_blame_the_number_of_rows():
    levels = [{"accuracy": 0.9, "share": 0.0, "threshold": None}]
    [table] = Evaluation("classify", 5000, 0, {}, automation=levels).tables()
    assert table.endswith("none is sure enough")
