"""A frozen linear layer, with its weights in the kernels' panels.

Shapes: I = input width, O = output width.
"""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from ..frozen_linear import FrozenLinear, Smoothing
from .operators import call, linear, project

FROM_A_FILE = 1 << 61  # In /proc/self/pagemap. A page that was written to no longer has it.


class NativeLinear(FrozenLinear):
    def __init__(
        self, build: ModuleType, weight: Tensor, bias: Tensor, precision: str, smoothing: Smoothing | None, gelu: bool
    ) -> None:
        super().__init__(gelu)
        self.dtype, threads = weight.dtype, torch.get_num_threads()
        steps = factors = None
        if smoothing is not None:
            weight, bias, factors = smoothing.folded_into(weight, bias)
        if precision == "int8":
            levels, steps = torch.empty_like(weight, dtype=torch.int8), weight.new_empty(2, len(weight))
            call(build.quantize, threads, weight, False, levels, steps)
            weight = levels
        self.weights = linear(build, weight.dtype, weight, bias, steps, factors).packed(threads)

    def apply_to(self, rows: Tensor) -> Tensor:
        return project(self.weights, rows, self.gelu).to(self.dtype)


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
