"""What earlier releases stored must keep opening. `stored/` is never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=["version-1"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_a_stored_run_on_stored_blocks_resumes_to_the_same_loss(cli, stored):
    outcome = cli(*stored["command"], "--precision", "fp32", "--device", "cpu", "--json")
    assert "Resuming from" in outcome.err
    assert outcome.json["masked_loss"] == pytest.approx(stored["masked_loss"], abs=2e-4)


def test_a_stored_model_and_tokenizer_give_the_same_outputs(stored):
    ids = AutoTokenizer.from_pretrained("source").encode("The old <mask>.")
    assert ids == stored["ids"]
    logits = AutoModelForMaskedLM.from_pretrained("source")(torch.tensor([ids])).logits
    assert logits[0, 1, :5].tolist() == pytest.approx(stored["logits"], abs=1e-5)
