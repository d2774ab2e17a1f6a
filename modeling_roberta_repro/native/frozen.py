"""A frozen linear layer, with its weights in the kernels' panels.

Shapes: I = input width, O = output width.
"""

import ctypes
import mmap
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from ..frozen_linear import FrozenLinear, Smoothing
from .operators import Weights, project

FROM_A_FILE = 1 << 61  # In /proc/self/pagemap. A page that was written to no longer has it.


class NativeLinear(FrozenLinear):
    def __init__(
        self, build: ModuleType, weight: Tensor, bias: Tensor, precision: str, smoothing: Smoothing | None, gelu: bool
    ) -> None:
        super().__init__(gelu)
        self.build, self.dtype = build, weight.dtype
        steps = factors = None
        if smoothing is not None:
            weight, bias, factors = smoothing.folded_into(weight, bias)
        if precision == "int8":
            scales = _int8_scales(weight, build.HAS_VNNI)
            levels = (weight / scales[:, None]).round_()
            weight, steps = levels.to(torch.int8), torch.stack([scales, scales * levels.sum(1)])
        self.weights = Weights(precision, weight, bias, steps, factors, packed_by=build)

    def apply_to(self, rows: Tensor) -> Tensor:
        return project(self.build, self.weights, rows, self.gelu).to(self.dtype)


def _int8_scales(weight: Tensor, has_vnni: bool) -> Tensor:
    """[O]: the finest step at which each row's levels multiply exactly."""
    if has_vnni:
        return weight.abs().amax(1).clamp_(min=1e-20) / 127
    # Of every eight weights, the tile sums numbers 0, 1, 4 and 5 in 16 bits, and so the other four. Inputs are at most
    # 255, so the levels of one sign may add up to 128, of which rounding can take 2. That is finer than 7 bits.
    eights = weight.unflatten(1, (-1, 8))
    sums = [
        reduce(torch.add, (eights[..., first + i].mul(sign).clamp_(min=0) for i in (0, 1, 4, 5))).amax(1)
        for first in (0, 2)
        for sign in (1, -1)
    ]
    return torch.stack(sums).amax(0).clamp_(min=1e-20) / 126


def let_go_of_mapped_pages(weight: Tensor) -> None:
    """Free the memory of a weight that `from_pretrained` mapped from its file, and that is now packed elsewhere.

    This happens only if no page of it was written to, so whoever still holds `weight` reads the same values.
    """
    first, end = -(-weight.data_ptr() // mmap.PAGESIZE), (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pages:
        pages.seek(8 * first)
        flags = np.frombuffer(pages.read(8 * max(0, end - first)), np.uint64)
        if (flags & FROM_A_FILE).all():
            start, size = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
