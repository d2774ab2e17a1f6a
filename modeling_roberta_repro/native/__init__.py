"""The `native` set: compiled kernels for x86. Nothing that travels with a checkpoint may import this package."""

from .. import kernels
from .instruction_sets import Unavailable, load
from .kernel_set import NativeKernels


def register() -> None:
    try:
        kernels.register(NativeKernels(load()))
    except Unavailable:
        kernels.SETS.pop(NativeKernels.name, None)
