"""The task in docs/development.md is one file, and every command then works with it."""

import re
import sys
from pathlib import Path

import pytest
from support.task_files import classify_rows, write_rows

from trainer_scripts import tasks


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
