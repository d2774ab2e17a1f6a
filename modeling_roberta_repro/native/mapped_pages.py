"""`from_pretrained` maps the weights' file, and what freezing has read of it would stay resident as a second copy."""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch import Tensor

FROM_A_FILE = 1 << 61  # In /proc/self/pagemap. A page that was written to no longer has it.


def let_go_of_mapped_pages(weight: Tensor) -> None:
    """Only if every page is an unchanged one of a file, so that whoever still holds `weight` reads the same values."""
    first, end = -(-weight.data_ptr() // mmap.PAGESIZE), (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pages:
        pages.seek(8 * first)
        flags = np.frombuffer(pages.read(8 * max(0, end - first)), np.uint64)
        if (flags & FROM_A_FILE).all():
            start, size = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
