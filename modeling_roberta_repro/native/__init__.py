"""The `native` set: the compiled kernels, called on torch tensors. What they cannot take goes to the `cpu` set."""

from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

import roberta_kernels

from .. import kernels
from ..cpu import CpuKernels
from ..cpu.features import compute_dtype, cpu_has_amx
from ..frozen_linear import FrozenLinear
from ..inspection import is_exact_gelu, is_plain_linear
from ..kernels import Layout, joined
from . import operators
from .differentiable import AddAndNorm, Attend, Drop, Project, VocabularyLoss
from .frozen import NativeLinear, let_go_of_mapped_pages
from .operators import PRECISION_OF, Unsupported
from .training_operators import DropoutMask
from .whole_layers import as_kernel_layer, check_is_plain, check_needs_no_gradient


class NativeKernels(CpuKernels):
    name = "native"

    def __init__(self, build: ModuleType) -> None:
        self.build = build
        self.instruction_set = build.__name__.rpartition("._")[2]
        # With AMX, oneDNN's narrow products are faster than any without it.
        leaves_narrow_types = cpu_has_amx() and self.instruction_set.startswith("avx512")
        self.precisions = ("fp32",) if leaves_narrow_types else operators.PRECISIONS

    def accepts(self, device: torch.device) -> bool:
        # Tangents, and modes that count or fake torch's operators, would not see ours.
        return device.type == "cpu" and forward_ad._current_level < 0 and not torch._C._len_torch_dispatch_stack()

    def project(self, linear: nn.Module, rows: Tensor) -> Tensor:
        with suppress(Unsupported):
            return self._project([linear], rows, gelu=False)[0]
        return super().project(linear, rows)

    def project_together(self, linears: Sequence[nn.Module], rows: Tensor) -> Sequence[Tensor]:
        with suppress(Unsupported):
            return self._project(linears, rows, gelu=False)
        return super().project_together(linears, rows)

    def project_and_activate(self, linear: nn.Module, activation: nn.Module, rows: Tensor) -> Tensor:
        if is_exact_gelu(activation):
            with suppress(Unsupported):
                return self._project([linear], rows, gelu=True)[0]
        return super().project_and_activate(linear, activation, rows)

    def drop(self, dropout: nn.Module, rows: Tensor) -> Tensor:
        with suppress(Unsupported):
            mask = _mask_for(dropout)
            return Drop.apply(self.build, mask, rows) if mask.probability else rows
        return super().drop(dropout, rows)

    def add_and_norm(self, dropout: nn.Module, norm: nn.Module, update: Tensor, residual: Tensor) -> Tensor:
        with suppress(Unsupported):
            check_is_plain(norm, nn.LayerNorm)
            if residual.dtype == getattr(norm.weight, "dtype", None) == torch.float32:
                settings = self.build, _mask_for(dropout), norm.eps
                return AddAndNorm.apply(*settings, update, residual, norm.weight, norm.bias)[0]
        return super().add_and_norm(dropout, norm, update, residual)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float
    ) -> tuple[Tensor, Tensor | None]:
        with suppress(Unsupported):
            self._precision(query.dtype)
            return Attend.apply(self.build, layout.lengths, DropoutMask.draw(dropout), query, key, value), None
        return super().attend(query, key, value, layout, dropout)

    def run_layers(self, layers: Sequence[nn.Module], hidden: Tensor, layout: Layout) -> Tensor:
        with suppress(Unsupported):
            check_needs_no_gradient(hidden)
            self._precision(dtype := compute_dtype(hidden))
            whole = [as_kernel_layer(self.build, layer, dtype) for layer in layers]
            return operators.encode(self.build, whole, hidden, layout.lengths, layout.rows).to(hidden.dtype)
        return super().run_layers(layers, hidden, layout)

    def vocabulary_loss(self, decoder: nn.Linear, rows: Tensor, targets: Tensor) -> Tensor:
        with suppress(Unsupported):
            dtype = self._product_type([decoder], rows)
            return VocabularyLoss.apply(self.build, dtype, targets, rows, decoder.weight, decoder.bias)
        return super().vocabulary_loss(decoder, rows, targets)

    def has_int8(self) -> bool:
        return "int8" in self.precisions or super().has_int8()

    def freeze(self, linears: Sequence[nn.Linear], precision: str, sample: Tensor | None, gelu: bool) -> FrozenLinear:
        if precision not in self.precisions or not operators.fits(self.build, linears[0].weight):
            return super().freeze(linears, precision, sample, gelu)
        frozen = NativeLinear(self.build, *joined(linears), precision, sample, gelu)
        for linear in linears:
            let_go_of_mapped_pages(linear.weight)
        return frozen

    def _project(self, linears: Sequence[nn.Module], rows: Tensor, gelu: bool) -> Sequence[Tensor]:
        dtype = self._product_type(linears, rows)
        parameters = (getattr(linear, name) for linear in linears for name in ("weight", "bias"))
        return Project.apply(self.build, dtype, gelu, rows, *parameters)

    def _product_type(self, linears: Sequence[nn.Module], rows: Tensor) -> torch.dtype:
        dtype = compute_dtype(rows)
        self._precision(dtype)
        for linear in linears:
            check_is_plain(linear, nn.Linear)
            if not is_plain_linear(linear) or compute_dtype(linear.weight) != dtype:
                raise Unsupported("The weights are special, or of another type, which is for torch to report.")
        return dtype

    def _precision(self, dtype: torch.dtype) -> str:
        if PRECISION_OF.get(dtype) not in self.precisions:
            raise Unsupported(f"There are no kernels for {dtype}.")
        return PRECISION_OF[dtype]


def _mask_for(dropout: Any) -> DropoutMask:
    check_is_plain(dropout, nn.Dropout)
    return DropoutMask.draw(dropout.p if dropout.training else 0.0)


def register() -> None:
    """Add the `native` set, if the kernels were compiled and this processor can run them.

    ARM's build does not train, so there this model keeps the `cpu` set.
    """
    kernels.SETS.pop(NativeKernels.name, None)
    kernels.MISSING.clear()
    try:
        if (build := roberta_kernels.load()).TRAINS:
            kernels.register(NativeKernels(build))
    except roberta_kernels.Unavailable as reason:
        if roberta_kernels.supported():
            kernels.MISSING.append(f"This model runs without the compiled kernels, and so more slowly. {reason}")
