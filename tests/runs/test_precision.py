"""The precision that a run trains in."""

import pytest
import torch
from safetensors.torch import load_file
from support.kernel_sets import calls_of, needs_kernels

import roberta_kernels
from modeling_roberta_repro import native
from trainer_scripts.runs import options

pytestmark = needs_kernels
FLAGS = ["--size", "tiny", "--recipe", "paper", "--steps", 4, "--batch-size", 4, "--save-every", 2, "--device", "cpu"]


@pytest.mark.parametrize(
    ("has_bf16", "features", "flags", "expected"),
    [
        (False, {"spare_adders"}, [], "int16"),
        (False, {"avx_vnni"}, [], "int16"),
        (False, set(), [], "fp32"),
        (True, {"spare_adders"}, [], "bf16"),
        (True, set(), ["--precision", "int16"], "int16"),
        (False, {"spare_adders"}, ["--precision", "fp32"], "fp32"),
        (False, {"spare_adders"}, ["--bf16", "false"], "fp32"),
    ],
)
def test_the_default_follows_the_processor(cli, prepared, tmp_path, monkeypatch, has_bf16, features, flags, expected):
    others = roberta_kernels.processor_features() - {"spare_adders", "avx_vnni", "avx512_vnni"}
    monkeypatch.setattr(roberta_kernels, "processor_features", lambda: others | features)
    monkeypatch.setattr(options, "has_bf16", lambda _: has_bf16)
    outcome = cli("pretrain", prepared, "--out", tmp_path, *FLAGS, *flags, "--dry-run", "--json")
    assert outcome.json["precision"] == expected


def test_int16_is_refused_without_the_kernels_and_is_then_no_default(cli, prepared, tmp_path, monkeypatch):
    monkeypatch.setenv("ROBERTA_REPRO_KERNELS", "reference")
    command = ["pretrain", prepared, "--out", tmp_path, *FLAGS, "--dry-run", "--json"]
    cli(*command, "--precision", "int16").refused("--precision int16 is not available here", "Use fp32")
    assert cli(*command).json["precision"] != "int16"


def test_a_run_in_int16_trains_in_it_and_resumes_exactly(cli, prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "NARROWEST_IN_INT16", 8)
    command = ["pretrain", prepared, "--out", tmp_path, *FLAGS, "--precision", "int16"]
    with calls_of(roberta_kernels.load(), "multiply") as multiply:
        assert cli(*command).code == 0
    assert sum(call.args[1] == 3 for call in multiply.call_args_list) >= 4 * 3 * 12
    whole = load_file(tmp_path / "model.safetensors")
    whole = {name: weight.clone() for name, weight in whole.items()}
    (tmp_path / "model.safetensors").unlink(), (tmp_path / "checkpoint-4/optimizer.pt").unlink()
    assert "checkpoint-2" in cli(*command).err.partition("Resuming from")[2]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), whole, atol=0, rtol=0)
