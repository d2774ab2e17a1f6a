"""Which set and which build run, and what happens around them in a process."""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.models import our_model

import roberta_kernels
from modeling_roberta_repro import RobertaReproForMaskedLM, kernels, native, pretrained
from modeling_roberta_repro.native import processor

BUILT = [file.stem for file in roberta_kernels.COMPILED.glob("*")]
CPU = torch.device("cpu")
HASWELL = ["avx2", "fma"]
SKYLAKE = [*HASWELL, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
ZEN_5 = [*SKYLAKE, "avx_vnni", "avx512_vnni", "avx512_bf16", "spare_adders"]
SAPPHIRE_RAPIDS = [*ZEN_5[:-1], "amx_tile", "amx_bf16", "amx_int8"]


def pretend(monkeypatch, features, cap=""):
    monkeypatch.setattr(roberta_kernels, "processor_features", lambda: set(features))
    monkeypatch.setattr(roberta_kernels, "load_build", lambda name: name)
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
        (ZEN_5, "avx512_winograd", "avx512_winograd"),
        (SAPPHIRE_RAPIDS, "", "avx512_bf16"),
        (SAPPHIRE_RAPIDS, "avx512_amx", "avx512_amx"),
        (["asimddp"], "", "neon"),
    ],
)
def test_the_widest_build_that_is_allowed_runs(monkeypatch, features, cap, expected):
    pretend(monkeypatch, features, cap)
    assert roberta_kernels.load() == expected


@pytest.mark.parametrize(
    ("features", "cap"), [(SAPPHIRE_RAPIDS, "avx512_winograd"), (ZEN_5, "avx512_amx"), (ZEN_5, "neon")]
)
def test_a_cap_that_asks_for_what_the_processor_lacks_is_named(monkeypatch, features, cap):
    pretend(monkeypatch, features, cap)
    with pytest.raises(roberta_kernels.Unavailable, match=f"{roberta_kernels.CAP} .* Unset it"):
        roberta_kernels.load()


@pytest.mark.skipif(sys.platform != "linux" or "avx2" not in BUILT, reason="it compares with Linux's list for x86")
def test_the_processor_says_of_itself_what_linux_says():
    listed = set((described := Path("/proc/cpuinfo").read_text()).split())
    family = int(re.search(r"cpu family\s*: (\d+)", described)[1])
    listed |= {"spare_adders"} if "AuthenticAMD" in listed and family >= 25 else set()
    assert roberta_kernels.processor_features() == listed & set().union(*roberta_kernels.FEATURES.values())


@pytest.fixture(params=["x86-64 with AVX2", "has no compiled kernels", "cannot be loaded"])
def cause(request, monkeypatch, tmp_path):
    """Takes the kernels away in one of three ways, and gives the words that a user should then read."""
    monkeypatch.setattr(roberta_kernels, "processor_features", roberta_kernels.processor_features.__wrapped__)
    if request.param == "x86-64 with AVX2":
        pretend(monkeypatch, ["sse2"])
    else:
        monkeypatch.setattr(roberta_kernels, "COMPILED", tmp_path / "none" if "has no" in request.param else tmp_path)
    monkeypatch.setattr(kernels, "SETS", dict(kernels.SETS))
    native.register()
    yield request.param
    kernels.MISSING.clear()


def test_without_kernels_torch_runs_and_says_why(cli, base, cause, monkeypatch):
    outcome = cli("verify", base, "--json")
    assert (outcome.json["kernels"], outcome.json["instruction_set"]) == ("reference", None) and cause in outcome.err
    outcome = cli("fill-mask", base, "<mask>", "--device", "cpu")
    assert outcome.code == 0 and outcome.err.count(cause) == 1
    monkeypatch.setattr(pretrained.logger, "warning_once", (said := []).append)
    RobertaReproForMaskedLM.from_pretrained(base)
    assert cause in said[0]


@pytest.mark.parametrize(
    ("system", "build", "features", "cap", "has_bf16", "left"),
    [
        ("linux", "avx2", [], "", False, set()),
        ("win32", "avx512_bf16", ["avx512_bf16"], "", True, set()),
        ("linux", "avx512_bf16", ["avx512_bf16", "amx_bf16"], "", True, {torch.bfloat16}),
        ("linux", "avx512_bf16", ["avx512_bf16", "amx_bf16"], "avx2", False, set()),
        ("linux", "neon", ["bf16"], "", True, {torch.bfloat16}),
        ("darwin", "neon", [], "", False, {torch.float32}),
    ],
)
def test_products_are_left_to_a_matrix_unit(monkeypatch, system, build, features, cap, has_bf16, left):
    monkeypatch.setattr(processor, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(processor, "cpu_features", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(processor, "_has_onednn", lambda: True)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: True, raising=False)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert (processor.cpu_has_bf16(), processor.types_left_to_torch(build)) == (has_bf16, left)


def test_a_set_can_be_forced_and_other_devices_get_reference(monkeypatch):
    assert kernels.choose(torch.device("meta")).name == "reference"
    for name in kernels.SETS:
        monkeypatch.setenv(kernels.FORCED_SET, name)
        assert kernels.choose(torch.device("cuda") if name == "cuda" else CPU).name == name


@pytest.mark.parametrize(("variable", "choice"), [(kernels.FORCED_SET, "reference"), (roberta_kernels.CAP, "avx2")])
def test_a_misspelt_setting_is_refused(cli, base, monkeypatch, variable, choice):
    monkeypatch.setenv(variable, "fastest")
    cli("fill-mask", base, "<mask>").refused(variable, "'fastest'", choice)


@pytest.mark.skipif(not os.environ.get("CI"), reason="only CI must have a processor with kernels")
def test_the_kernels_were_built():
    assert "native" in kernels.SETS


def test_a_checkpoint_carries_no_native_code(tmp_path):
    our_model("Model").save_pretrained(tmp_path)
    assert not [file.name for file in tmp_path.glob("*.py") if ".native" in file.read_text()]
