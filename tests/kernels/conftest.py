"""Each test here runs on every build that the processor has, or on all of those in the folder KERNEL_BUILDS."""

import functools
import os
from pathlib import Path

import pytest
import torch

import roberta_kernels
from modeling_roberta_repro import kernels
from modeling_roberta_repro.native import NativeKernels
from roberta_kernels.library import Build
from trainer_scripts.machine import why_no_compiled_kernels

FOLDER = os.environ.get("KERNEL_BUILDS")
if FOLDER:
    BUILDS = [name for name in roberta_kernels.FEATURES if Path(FOLDER, f"{name}.so").exists()]
else:
    BUILDS = [] if why_no_compiled_kernels() else roberta_kernels.supported()


@functools.cache
def load_build(name):
    return Build(name, Path(FOLDER, f"{name}.so").resolve()) if FOLDER else roberta_kernels.load_build(name)


@pytest.fixture(scope="module", params=BUILDS)
def native(request):
    """The `native` set in each of its builds. It leaves no type of product to torch."""
    kernel_set = NativeKernels(load_build(request.param))
    kernel_set.product_types = {torch.float32, torch.bfloat16}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(kernels.SETS, kernel_set.name, kernel_set)
        monkeypatch.setenv(kernels.FORCED_SET, kernel_set.name)
        yield kernel_set


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)
