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

from roberta_kernels.int8 import quantized_linear, smoothing_for

from ..frozen_linear import FrozenLinear
from .operators import linear, project

FROM_A_FILE = 1 << 61  # In /proc/self/pagemap. A page that was written to no longer has it.


class NativeLinear(FrozenLinear):
    def __init__(
        self, build: ModuleType, weight: Tensor, bias: Tensor, precision: str, sample: Tensor | None, gelu: bool
    ) -> None:
        super().__init__(gelu)
        self.dtype, threads = weight.dtype, torch.get_num_threads()
        if precision != "int8":
            self.weights = linear(build, weight.dtype, weight, bias).packed(threads)
            return
        smoothing = None if sample is None else smoothing_for(sample.numpy())
        arrays = quantized_linear(build, threads, weight.numpy(), bias.numpy(), smoothing, portable=False)
        self.weights = build.Linear(*map(arrays.get, ["weight", "bias", "steps", "smoothing"])).packed(threads)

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
