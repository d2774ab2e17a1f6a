"""Which set and which build run, and what happens around them in a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import our_model
from support.processes import run_python

import roberta_kernels
from modeling_roberta_repro import RobertaReproForMaskedLM, kernels, native, pretrained
from modeling_roberta_repro.native.frozen import let_go_of_mapped_pages

CPU = torch.device("cpu")
HASWELL = ["avx2", "fma"]
SKYLAKE = [*HASWELL, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
ZEN_5 = [*SKYLAKE, "avx_vnni", "avx512_vnni", "avx512_bf16"]


def pretend(monkeypatch, features, cap="", built=roberta_kernels.FEATURES):
    def load_build(name):
        if name not in built:
            raise ModuleNotFoundError(name)
        return name

    monkeypatch.setattr(roberta_kernels, "processor_features", lambda: set(features))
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
        (["asimddp"], "", "neon"),
    ],
)
def test_the_widest_build_that_is_allowed_runs(monkeypatch, features, cap, expected):
    pretend(monkeypatch, features, cap)
    assert roberta_kernels.load() == expected


def test_a_build_that_an_old_compiler_left_out_is_passed_over(monkeypatch):
    pretend(monkeypatch, ZEN_5, built=["avx2", "avx512"])
    assert roberta_kernels.load() == "avx512"


@pytest.fixture
def without_kernels(monkeypatch, tmp_path):
    def remove(features):
        pretend(monkeypatch, features, built=[])
        (tmp_path / "why_not_built.txt").write_text("Python's headers are missing.")
        monkeypatch.setattr(roberta_kernels, "__path__", [str(tmp_path)])
        monkeypatch.setattr(kernels, "SETS", dict(kernels.SETS))
        native.register()

    yield remove
    kernels.MISSING.clear()


@pytest.mark.parametrize(("features", "cause"), [(HASWELL, "headers are missing"), (["sse2"], "x86-64 with AVX2")])
def test_without_kernels_the_cpu_set_runs_and_verify_says_why(cli, base, without_kernels, features, cause):
    without_kernels(features)
    outcome = cli("verify", base, "--json")
    assert (outcome.json["kernels"], outcome.json["instruction_set"]) == ("cpu", None) and cause in outcome.err


def test_a_build_without_kernels_gives_its_cause_when_a_model_loads(cli, base, without_kernels, monkeypatch):
    without_kernels(HASWELL)
    outcome = cli("fill-mask", base, "<mask>")
    assert outcome.code == 0 and outcome.err.count("since Python's headers are missing") == 1
    monkeypatch.setattr(pretrained.logger, "warning_once", (said := []).append)
    RobertaReproForMaskedLM.from_pretrained(base)
    assert "since Python's headers are missing" in said[0]


def test_a_failed_build_notes_its_cause(tmp_path):
    cmake = [Path(sys.executable).with_name("cmake"), "-S", Path(__file__).parents[2], "-B", tmp_path]
    if not cmake[0].exists():
        pytest.skip("cmake is not installed")
    subprocess.run(cmake, env=os.environ | {"CXX": "/no/compiler"}, check=True, capture_output=True)
    assert "no working C++ compiler" in (tmp_path / "why_not_built.txt").read_text()


def test_a_set_can_be_forced_and_other_devices_get_reference(monkeypatch):
    assert kernels.choose(torch.device("meta")).name == "reference"
    for name in kernels.SETS:
        monkeypatch.setenv(kernels.FORCED_SET, name)
        assert kernels.choose(torch.device("cuda") if name == "cuda" else CPU).name == name


@pytest.mark.parametrize(("variable", "choice"), [(kernels.FORCED_SET, "reference"), (roberta_kernels.CAP, "avx2")])
def test_a_misspelt_setting_is_refused(cli, base, monkeypatch, variable, choice):
    monkeypatch.setenv(variable, "fastest")
    cli("fill-mask", base, "<mask>").refused(variable, "'fastest'", choice)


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
