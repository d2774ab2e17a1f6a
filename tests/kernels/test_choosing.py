"""Which set and which build run, and what happens around them in a process."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import our_model
from support.processes import run_python

import roberta_kernels
from modeling_roberta_repro import kernels, native
from modeling_roberta_repro.native.frozen import let_go_of_mapped_pages
from trainer_scripts import hardware

CPU = torch.device("cpu")
HASWELL = ["avx2", "fma3"]
SKYLAKE = [*HASWELL, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"]
ZEN_5 = [*SKYLAKE, "avx_vnni", "avx512_vnni", "avx512_bf16"]


def pretend(monkeypatch, features, cap="", built=roberta_kernels.FEATURES):
    def load_build(name):
        if name not in built:
            raise ModuleNotFoundError(name)
        return name

    for module in (native, hardware):
        monkeypatch.setattr(module, "cpu_features", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(roberta_kernels, "load_build", load_build)
    monkeypatch.setenv(roberta_kernels.CAP, cap)


@pytest.mark.parametrize(
    ("features", "cap", "expected"),
    [
        (HASWELL, "", "avx2"),
        (HASWELL, "avx512", "avx2"),
        ([*HASWELL, "avx_vnni"], "", "avx2_vnni"),
        (SKYLAKE, "", "avx512"),
        ([*SKYLAKE, "avx512_vnni"], "", "avx512_vnni"),
        (ZEN_5, "", "avx512_bf16"),
        (ZEN_5, "AVX2", "avx2"),
    ],
)
def test_the_widest_build_that_is_allowed_runs(monkeypatch, features, cap, expected):
    pretend(monkeypatch, features, cap)
    assert roberta_kernels.load(native.cpu_features()) == expected


def test_a_build_that_an_old_compiler_left_out_is_passed_over(monkeypatch):
    pretend(monkeypatch, ZEN_5, built=["avx2", "avx512"])
    assert roberta_kernels.load(native.cpu_features()) == "avx512"


@pytest.mark.parametrize(("features", "remedy"), [(HASWELL, "install g++"), (["neon"], "need an x86 processor")])
def test_without_kernels_the_cpu_set_runs_and_verify_says_why(cli, pretrained, monkeypatch, features, remedy):
    pretend(monkeypatch, features, built=[])
    monkeypatch.setattr(kernels, "SETS", dict(kernels.SETS))
    native.register()
    outcome = cli("verify", pretrained[0], "--json")
    assert (outcome.json["kernels"], outcome.json["instruction_set"]) == ("cpu", None) and remedy in outcome.err


def test_a_set_can_be_forced_and_other_devices_get_reference(monkeypatch):
    assert kernels.choose(torch.device("meta")).name == "reference"
    for name in kernels.SETS:
        monkeypatch.setenv(kernels.FORCED_SET, name)
        assert kernels.choose(torch.device("cuda") if name == "cuda" else CPU).name == name


@pytest.mark.parametrize(("variable", "choice"), [(kernels.FORCED_SET, "reference"), (roberta_kernels.CAP, "avx2")])
def test_a_misspelt_setting_is_refused(cli, pretrained, monkeypatch, variable, choice):
    monkeypatch.setenv(variable, "fastest")
    cli("fill-mask", pretrained[0], "<mask>").refused(variable, "'fastest'", choice)


@pytest.mark.skipif(not os.environ.get("CI"), reason="only CI must have a compiler")
def test_the_kernels_were_built():
    assert "native" in kernels.SETS


def test_a_checkpoint_carries_no_native_code(tmp_path):
    our_model("Model").save_pretrained(tmp_path)
    assert not [file.name for file in tmp_path.glob("*.py") if ".native" in file.read_text()]


@pytest.mark.skipif("native" not in kernels.SETS, reason="the kernels were not compiled")
def test_there_is_one_openmp_and_a_fork_after_use_does_not_hang(tmp_path):
    code = """
import multiprocessing, re, torch
from modeling_roberta_repro import RobertaReproConfig, RobertaReproModel

torch.set_num_threads(2)
config = RobertaReproConfig(vocab_size=9, hidden_size=64, num_attention_heads=1, num_hidden_layers=1)
model, ids = RobertaReproModel(config).freeze_for_inference(), torch.full((2, 40), 5)
def total(_=None):
    return model(ids)[0].abs().sum().item()
expected = total()
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(total, range(4)).get(60) == [expected] * 4
assert total() == expected
print(len(set(re.findall(r"\\S*lib[gi]?omp\\S*", open("/proc/self/maps").read()))))
"""
    assert run_python(code, cwd=tmp_path).stdout == "1\n"


def test_letting_go_of_pages_changes_no_value(tmp_path):
    values = torch.randn(64, 4096)
    save_file({"clean": values, "edited": values.clone()}, tmp_path / "weights")
    mapped = load_file(tmp_path / "weights")
    mapped["edited"][30] = 7
    for tensor in (*mapped.values(), values, torch.ones(3)):
        before = tensor.clone()
        let_go_of_mapped_pages(tensor)
        assert torch.equal(tensor, before)
