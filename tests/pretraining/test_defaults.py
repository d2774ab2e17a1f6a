import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from modeling_roberta_repro.configuration import SIZES
from modeling_roberta_repro.masking import Masker
from trainer_scripts.corpus.prepared import load_prepared
from trainer_scripts.pretraining.data import MaskedBlocks, RowPadder
from trainer_scripts.pretraining.recipes import CONTINUING, FROM_SCRATCH
from trainer_scripts.pretraining.scale import ENOUGH_STEPS, Resources, layer_weights

SMALL, WEIGHTS = FROM_SCRATCH["fast"]["small"], layer_weights(4, 256)


def on(device, tokens, processes=1, is_counted=False):
    return Resources.of(torch.device(device), "fp32", processes, tokens, is_counted)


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
def test_the_batch_is_the_largest_that_leaves_enough_steps(device, minutes, tokens):
    resources = on(device, tokens)
    rows = resources.batch_size(minutes, WEIGHTS, SMALL, 128)
    # Training takes six operations for each weight and token.
    steps = min(SMALL.most_passes * tokens, 60 * minutes * resources.speed / (6 * WEIGHTS)) / (128 * rows)
    assert rows in (16, 32, 64, 128, 256, 512)
    assert rows == 16 or steps >= ENOUGH_STEPS
    assert rows == 512 or steps < 2 * ENOUGH_STEPS


@pytest.mark.parametrize(("minutes", "tokens", "rows"), [(10, 10**9, 16), (120, 10**9, 64), (120, 300_000, 32)])
def test_on_a_cpu_the_batch_grows_with_both_time_and_text(minutes, tokens, rows):
    assert Resources(speed=60e9, corpus_tokens=tokens).batch_size(minutes, WEIGHTS, SMALL, 128) == rows


def test_every_size_can_be_trained_further_and_a_larger_one_more_gently():
    assert CONTINUING["fast"].keys() == CONTINUING["paper"].keys() == SIZES.keys()
    rates = [CONTINUING["fast"][size].learning_rate for size in SIZES]
    assert rates == sorted(set(rates), reverse=True)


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
