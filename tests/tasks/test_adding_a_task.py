"""The task in docs/development.md is one file, and every command then works with it."""

import re
import sys
from pathlib import Path

import pytest
from support.task_files import classify_rows, write_rows

from trainer_scripts import tasks
from trainer_scripts.finetuning.loss import collate
from trainer_scripts.finetuning.report import Finetuned


@pytest.fixture
def added(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/development.md").read_text(encoding="utf-8")
    (tmp_path / "length.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    tasks.TASK_NAMES.append("length")
    yield
    tasks.TASK_NAMES.remove("length")
    sys.modules.pop("trainer_scripts.tasks.length", None)


def test_it_is_trained_scored_run_and_shrunk(added, cli, base, tmp_path):
    rows = [{"text": row["text"], "label": len(row["text"].split())} for row in classify_rows(80)]
    file, model = write_rows(tmp_path / "rows.csv", rows), tmp_path / "model"
    trained = cli("finetune", base, "--task", "length", "--train", file, "--out", model, "--epochs", 2, "--json").json
    assert trained["task"] == "length" and 0 <= trained["accuracy"] <= 1
    assert cli("evaluate", model, file, "--json").json["task"] == "length"
    assert re.search(r'"words": \d+, "truncated": false', cli("predict", model, file).out)
    assert cli("shrink", model, file, "--out", tmp_path / "small", "--steps", 2, "--json").json["task"] == "length"
    write_rows(file, [*rows, {"text": "One more.", "label": "two"}])
    cli("evaluate", model, file).refused("rows.csv, line 82", "'two' is not a count")


def test_targets_that_are_fractions_stay_fractions():
    rows = [{"input_ids": [0, 5, 2], "labels": labels} for labels in ([1, 0], [0.75, 0.25])]
    assert collate(rows, has_token_types=False)["labels"].tolist() == [1, 0, 0.75, 0.25]


@pytest.mark.parametrize("name", ["mae", "rmse", "edit_distance"])
def test_an_error_is_better_when_it_is_lower(name):
    def doubts(before, after):
        run = {"task": "", "train_examples": 900, "train_truncated": 0, "epochs": 1, "seed": 0, "out": ""}
        scores = {"examples": 100, "truncated": 0, name: after, f"baseline_{name}": 1.4}
        return " ".join(Finetuned.of_json({**run, **scores, "scores_before": {name: before}}).doubts())

    assert doubts(1.4, 0.1) == ""
    assert "ended worse than it began" in doubts(0.1, 0.5) and "does no better than" in doubts(1.4, 1.4)
