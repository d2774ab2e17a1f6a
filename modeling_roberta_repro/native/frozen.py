"""A frozen linear layer, with its weights in the kernels' panels.

Shapes: I = input width, O = output width.
"""

import torch
from torch import Tensor

from roberta_kernels.int8 import quantized_linear, smoothing_for
from roberta_kernels.layers import Linear
from roberta_kernels.library import Build

from ..frozen_linear import FrozenLinear
from .operators import linear, project


class NativeLinear(FrozenLinear):
    def __init__(
        self, build: Build, weight: Tensor, bias: Tensor, precision: str, sample: Tensor | None, gelu: bool
    ) -> None:
        super().__init__(gelu)
        self.dtype, threads = weight.dtype, torch.get_num_threads()
        if precision != "int8":
            self.weights = linear(build, weight.dtype, weight, bias, in_int16=precision == "int16").packed(threads)
            return
        smoothing = None if sample is None else smoothing_for(sample.numpy())
        arrays = quantized_linear(build, threads, weight.numpy(), bias.numpy(), smoothing, portable=False)
        rounded = Linear(build, arrays["weight"], arrays["bias"], arrays["steps"], arrays.get("smoothing"))
        self.weights = rounded.packed(threads)

    def apply_to(self, rows: Tensor) -> Tensor:
        return project(self.weights, rows, self.gelu).to(self.dtype)
