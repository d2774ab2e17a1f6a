from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support import task_files

from trainer_scripts import finetune
from trainer_scripts.finetuning import run


@pytest.mark.parametrize(
    ("task", "extra"), [("classify", {"windows": True}), ("choice", {"lr_scheduler_type": "cosine"})]
)
def test_the_weights_and_the_scores_are_those_of_training_the_whole_table(base, tmp_path, monkeypatch, task, extra):
    rows = getattr(task_files, f"{task}_rows")(60)
    column = next(iter(rows[0]))
    scored = [row | {column: f"{row[column]} QUIZ #{n}"} for n, row in enumerate(rows[:9])]  # With unused tokens.
    settings = {
        "task": task,
        "train": rows,
        "eval": scored,
        "few_shot": False,
        "epochs": 2,
        "weight_decay": 30.0,
        **extra,
    }
    ours = finetune(base, **settings, out=tmp_path / "used")
    make_plan = run.make_plan
    monkeypatch.setattr(run, "make_plan", lambda *given: replace(make_plan(*given), trains_used_rows=False))
    whole = finetune(base, **settings, out=tmp_path / "whole")
    before, used, every = (load_file(x / "model.safetensors") for x in (base, tmp_path / "used", tmp_path / "whole"))
    torch.testing.assert_close(used, every, atol=2e-5, rtol=0)
    assert ours.evaluation.scores == pytest.approx(whole.evaluation.scores, abs=1e-5)
    name = "roberta.embeddings.word_embeddings.weight"
    assert used[name][-1].norm() < 0.99 * before[name][-1].norm()  # No text has <mask>, and yet its row has decayed.


def test_the_optimizer_holds_only_the_used_rows(base, tmp_path, monkeypatch):
    monkeypatch.setattr(run.FinetuningRun, "keeps_checkpoints", True)
    rows = [{"text": "ab"[n % 2] * (1 + n), "label": n % 2} for n in range(20)]
    finetune(base, task="classify", train=rows, few_shot=False, max_steps=1, out=tmp_path)
    state = torch.load(tmp_path / "checkpoint-1/optimizer.pt")["state"]
    assert (
        min(len(x["exp_avg"]) for x in state.values() if x["exp_avg"].shape[1:] == (128,) and len(x["exp_avg"]) > 2) < 9
    )
