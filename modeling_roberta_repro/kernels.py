"""Choosing a set of kernels, once for each call of a model."""

import os

import torch
from torch import Tensor

from .capabilities import is_tracing
from .cpu_kernels import CpuKernels
from .layout import Kernels, Layout
from .padding import Selection, real_tokens

FORCED_SET = "ROBERTA_REPRO_KERNELS"

REFERENCE = Kernels()
# The last that accepts a call is used. The installed package adds `native`, which a checkpoint's own code never loads.
SETS: dict[str, Kernels] = {kernels.name: kernels for kernels in (REFERENCE, CpuKernels())}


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


def lay_out(attention_mask: Tensor | None, padded: Tensor, explicit: bool) -> Layout:
    real = real_tokens(attention_mask)
    tokens = Selection.of(real, padded)
    if attention_mask is not None and real is None:
        return Layout(tokens, attention_mask, explicit, REFERENCE)
    visible = None if tokens.chosen is None else tokens.chosen[:, None, None, :]
    is_empty = tokens.index is not None and not len(tokens.index)
    return Layout(tokens, visible, explicit, REFERENCE if explicit or is_empty else choose(padded.device))
