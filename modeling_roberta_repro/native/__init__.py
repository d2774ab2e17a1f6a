"""The `native` set: the compiled kernels, called on torch tensors. What they cannot take goes to `reference`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

import roberta_kernels
from roberta_kernels.int8 import calibration_sample
from roberta_kernels.layers import fits
from roberta_kernels.library import Build

from .. import kernels
from ..families import position_origin
from ..frozen_linear import FrozenLinear
from ..inspection import is_exact_gelu, is_plain_linear
from ..kernels import Kernels, Layout, joined
from . import operators
from .differentiable import AddAndNorm, Attend, Drop, Project, VocabularyLoss
from .frozen import NativeLinear
from .operators import Unsupported, compute_dtype
from .processor import types_left_to_torch
from .training_operators import DropoutMask
from .whole_layers import as_kernel_layer, check_is_plain, check_needs_no_gradient

# Rounding costs a pass over each side of a product, which a narrower weight does not earn back.
NARROWEST_IN_INT16 = 256
_IN_INT16 = ContextVar("in_int16", default=False)


@contextmanager
def int16_products(enabled: bool = True) -> Iterator[None]:
    """Like autocast: linear layers round what they multiply to int16, also for their gradients. All else stays fp32."""
    token = _IN_INT16.set(enabled)
    try:
        yield
    finally:
        _IN_INT16.reset(token)


class NativeKernels(Kernels):
    name = "native"

    def __init__(self, build: Build) -> None:
        self.build, self.instruction_set = build, build.name
        self.product_types = operators.PRECISION_OF.keys() - types_left_to_torch(build.name)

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
            return Attend.apply(self.build, layout.lengths, DropoutMask.draw(dropout), query, key, value), None
        return super().attend(query, key, value, layout, dropout)

    def run_layers(self, layers: Sequence[nn.Module], hidden: Tensor, layout: Layout) -> Tensor:
        with suppress(Unsupported):
            check_needs_no_gradient(hidden)
            self._check_multiplies(dtype := compute_dtype(hidden))
            whole = [as_kernel_layer(self.build, layer, dtype) for layer in layers]
            return operators.encode(whole, hidden, layout.lengths, layout.rows).to(hidden.dtype)
        return super().run_layers(layers, hidden, layout)

    def vocabulary_loss(self, decoder: nn.Linear, rows: Tensor, targets: Tensor) -> Tensor:
        with suppress(Unsupported):
            dtype = self._product_type([decoder], rows)
            return VocabularyLoss.apply(self.build, dtype, targets, rows, decoder.weight, decoder.bias)
        return super().vocabulary_loss(decoder, rows, targets)

    def has_integer_products(self) -> bool:
        return True

    def int8_sample(self, config: Any) -> list[list[int]]:
        # If a config names no first and last token, the official BERT's are taken.
        ends = (101, 102) if config.bos_token_id is None else (config.bos_token_id, config.eos_token_id or 0)
        first, last = (min(token, config.vocab_size - 1) for token in ends)
        return calibration_sample(config, position_origin(config), (first, last))

    def freeze(self, linears: Sequence[nn.Linear], precision: str, sample: Tensor | None, gelu: bool) -> FrozenLinear:
        weight = linears[0].weight
        if fits(weight.shape) and (precision.startswith("int") or weight.dtype in self.product_types):
            return NativeLinear(self.build, *joined(linears), precision, sample, gelu)
        return super().freeze(linears, precision, sample, gelu)

    def _project(self, linears: Sequence[nn.Module], rows: Tensor, gelu: bool) -> Sequence[Tensor]:
        dtype = self._product_type(linears, rows)
        parameters = (getattr(linear, name) for linear in linears for name in ("weight", "bias"))
        return Project.apply(self.build, dtype, gelu, rows, *parameters)

    def _product_type(self, linears: Sequence[Any], rows: Tensor) -> torch.dtype:
        """What the products round their operands to."""
        dtype = compute_dtype(rows)
        self._check_multiplies(dtype)
        for linear in linears:
            check_is_plain(linear, nn.Linear)
            if not is_plain_linear(linear) or compute_dtype(linear.weight) != dtype:
                raise Unsupported("The weights are special, or of another type, which is for torch to report.")
        is_wide = min(linears[0].weight.shape) >= NARROWEST_IN_INT16
        return torch.int16 if _IN_INT16.get() and dtype == torch.float32 and is_wide else dtype

    def _check_multiplies(self, dtype: torch.dtype) -> None:
        if dtype not in self.product_types:
            raise Unsupported(f"Products in {dtype} are left to torch.")


def _mask_for(dropout: Any) -> DropoutMask:
    check_is_plain(dropout, nn.Dropout)
    return DropoutMask.draw(dropout.p if dropout.training else 0.0)


def register() -> None:
    """Add the `native` set, if the kernels were compiled and this processor can run them."""
    kernels.SETS.pop(NativeKernels.name, None)
    kernels.MISSING.clear()
    try:
        kernels.register(NativeKernels(roberta_kernels.load()))
    except roberta_kernels.Unavailable as reason:
        kernels.MISSING.append(f"This model runs without the compiled kernels, and so more slowly. {reason}")
