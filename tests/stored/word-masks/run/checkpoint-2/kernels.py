"""Choosing a set of kernels, once for each call of a model."""

import os

import torch

from .capabilities import is_tracing
from .cpu_kernels import CpuKernels
from .cuda_kernels import CudaKernels
from .layout import Kernels

FORCED_SET = "ROBERTA_REPRO_KERNELS"

REFERENCE = Kernels()
# The last that accepts a call is used. The installed package adds `native`, which a checkpoint's own code never loads.
SETS: dict[str, Kernels] = {kernels.name: kernels for kernels in (REFERENCE, CpuKernels(), CudaKernels())}


def register(kernels: Kernels) -> None:
    SETS[kernels.name] = kernels


def choose(device: torch.device) -> Kernels:
    if is_tracing():
        return REFERENCE
    names = list(SETS)
    if forced := os.environ.get(FORCED_SET):
        if forced not in SETS:
            raise ValueError(f"{FORCED_SET} is {forced!r}, but the sets here are: {', '.join(SETS)}. Name one of them.")
        names = names[: names.index(forced) + 1]
    return next(SETS[name] for name in reversed(names) if SETS[name].accepts(device))
