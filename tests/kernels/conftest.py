"""Each test here runs on every build that the processor has, or on all of those in the folder KERNEL_BUILDS."""

import functools
import importlib.util
import os
from pathlib import Path

import pytest
import torch

import roberta_kernels
from modeling_roberta_repro import kernels
from modeling_roberta_repro.native import NativeKernels

FOLDER = os.environ.get("KERNEL_BUILDS")
BUILDS = [name for name in (roberta_kernels.FEATURES if FOLDER else roberta_kernels.supported()) if name != "neon"]


@functools.cache
def load_build(name):
    if FOLDER:
        spec = importlib.util.spec_from_file_location(f"tested._{name}", next(Path(FOLDER).glob(f"_{name}.*.so")))
        spec.loader.exec_module(build := importlib.util.module_from_spec(spec))
        return build
    try:
        return roberta_kernels.load_build(name)
    except ImportError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the kernels for {name} were not compiled")


def use(name, monkeypatch):
    if name in BUILDS:
        kernel_set = NativeKernels(load_build(name))
        monkeypatch.setitem(kernels.SETS, kernel_set.name, kernel_set)
        name = kernel_set.name
    monkeypatch.setenv(kernels.FORCED_SET, name)
    return kernels.SETS[name]


@pytest.fixture(scope="module", params=BUILDS)
def native(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield use(request.param, monkeypatch)


@pytest.fixture(
    scope="module", params=[*(name for name in kernels.SETS if name not in ("reference", "cuda", "native")), *BUILDS]
)
def kernel_set(request):
    """Every set for a CPU but `reference`, with `native` in each of its builds."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield use(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
