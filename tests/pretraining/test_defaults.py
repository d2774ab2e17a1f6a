import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from modeling_roberta_repro.masking import Masker
from trainer_scripts.corpus.prepared import load_prepared
from trainer_scripts.pretraining import muon
from trainer_scripts.pretraining.data import MaskedBlocks, RowPadder
from trainer_scripts.pretraining.muon import Muon, orthogonalised
from trainer_scripts.pretraining.recipes import FROM_SCRATCH
from trainer_scripts.pretraining.scale import ENOUGH_STEPS, Means, layer_weights

SMALL, WEIGHTS = FROM_SCRATCH["fast"]["small"], layer_weights(4, 256)


def on(device, tokens, processes=1, is_counted=False):
    return Means.of(torch.device(device), "fp32", processes, tokens, is_counted)


@pytest.mark.parametrize(
    ("device", "minutes", "tokens", "size"),
    [
        ("cpu", 60, 10**9, "small"),
        ("cuda", 10, 10**6, "small"),
        ("cuda", 10, 10**9, "medium"),
        ("cuda", 600, 10**9, "base"),
        ("cuda", 600, 3 * 10**7, "medium"),
    ],
)
def test_the_size_grows_only_with_both_time_and_text(device, minutes, tokens, size):
    assert on(device, tokens).size(minutes) == size


@given(st.sampled_from(["cpu", "cuda", "mps"]), st.floats(0.01, 1e4), st.integers(1, 10**11))
def test_a_larger_batch_leaves_enough_steps(device, minutes, tokens):
    rows = on(device, tokens).batch_size(minutes, WEIGHTS, SMALL, 128)
    assert rows == 16 or (16 < rows <= 512 and SMALL.most_passes * tokens / (128 * rows) >= ENOUGH_STEPS)


def test_a_gpu_gets_large_steps_and_a_counted_run_ignores_the_processes():
    assert on("cuda", 10**9).batch_size(10, WEIGHTS, SMALL, 128) == 512
    for device in ("cpu", "cuda"):
        assert on(device, 10**9, 64, is_counted=True) == on(device, 10**9, 1, is_counted=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_run_ends_with_long_blocks_and_its_model_reads_them(cli, prepared, tmp_path, monkeypatch, workers):
    pad, log = RowPadder.__call__, tmp_path / "shapes"

    def recording(self, rows):
        with log.open("a") as file:
            print(list((batch := pad(self, rows))["input_ids"].shape), file=file)
        return batch

    monkeypatch.setattr(RowPadder, "__call__", recording)
    flags = ["--size", "tiny", "--steps", 20, "--batch-size", 32, "--dataloader_num_workers", workers]
    assert cli("pretrain", prepared, "--out", tmp_path / "out", *flags).code == 0
    shapes = list(map(json.loads, log.read_text().splitlines()))
    assert all(rows == 32 for rows, _ in shapes[:18]) and shapes[18:20] == [[2, 512]] * 2
    assert AutoTokenizer.from_pretrained(tmp_path / "out").model_max_length == 512


def test_blocks_that_end_with_their_document_are_long_from_the_start(cli, corpus, tmp_path):
    flags = ["--size", "tiny", "--vocab-size", 360, "--packing", "doc", "--steps", 1, "--batch-size", 2]
    assert cli("pretrain", corpus, "--out", tmp_path, *flags).code == 0
    plan = json.loads((tmp_path / "_work/run.json").read_text())["plan"]
    assert (plan["max_length"], plan["long_share"]) == (512, None)


def test_a_long_block_is_running_text(prepared, corpus):
    data = load_prepared(prepared)
    row = MaskedBlocks(data.blocks["train"], Masker(data.tokenizer, 0.0), 0).continued(0, 80)["input_ids"]
    assert len(row) == 80 and np.flatnonzero(row == 0).tolist() == [0] and row[-1] == 2
    whole = "".join("".join(file.read_text(encoding="utf-8").split()) for file in sorted(corpus.iterdir()))
    assert "".join(data.tokenizer.decode(row[:-3], skip_special_tokens=True).split()) in whole


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_muon_evens_out_singular_values_and_keeps_their_directions(shape):
    left, values, right = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    found = orthogonalised(left * torch.logspace(0, -1.5, 16) @ right)
    inner = left.mT @ found @ right.mT
    assert inner.diagonal(dim1=1, dim2=2).sub(1).abs().max() < 0.35
    assert (inner * (1 - torch.eye(16))).abs().max() < 1e-3


def test_a_large_batch_takes_muon_and_resumes_to_the_same_weights(cli, prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(muon, "TOKENS_PER_DIMENSION", 2)
    monkeypatch.setitem(FROM_SCRATCH["fast"], "tiny", SMALL)
    command = ["pretrain", prepared, "--size", "tiny", "--steps", 4, "--save-every", 2, "--device", "cpu", "--out"]
    assert cli(*command, tmp_path / "whole", "--batch-size", 8).code == 0
    states = torch.load(tmp_path / "whole/checkpoint-2/optimizer.pt")["state"].values()
    assert sum("momentum" in state for state in states) == 2 * 6

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        steps, step = iter([1, 1, 1, 0]), Muon.step
        patch.setattr(Muon, "step", lambda self, _: step(self) or 1 / next(steps))
        cli(*command, tmp_path / "broken", "--batch-size", 8)
    assert "Resuming from" in cli(*command, tmp_path / "broken", "--batch-size", 8).err
    whole, resumed = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken"))
    assert whole == resumed

    assert cli(*command, tmp_path / "few", "--batch-size", 4).code == 0
    assert json.loads((tmp_path / "few/_work/run.json").read_text())["plan"]["muon_factor"] is None


def test_muon_leaves_the_other_weights_to_adamw():
    matrix, vector, twin = (torch.nn.Parameter(torch.ones(shape)) for shape in [(4, 4), (4,), (4,)])
    optimizers = Muon([{"params": [matrix], "orthogonal": True}, {"params": [vector]}]), torch.optim.AdamW([twin])
    matrix.grad, vector.grad, twin.grad = torch.eye(4), torch.arange(4.0), torch.arange(4.0)
    for optimizer in optimizers:
        optimizer.step()
    assert torch.equal(vector, twin) and matrix[0, 0] < matrix[0, 1].item() == pytest.approx(1 - 1e-5)
