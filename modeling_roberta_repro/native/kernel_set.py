"""The `native` set. Wherever the compiled code cannot take a call, the `cpu` set does."""

from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ..capabilities import compute_dtype, cpu_has_amx, is_plain_linear
from ..cpu_kernels import CpuKernels
from ..frozen_linear import Evening, FrozenLinear
from ..layout import Kernels, Layout, joined
from . import operators
from .frozen import NativeLinear
from .mapped_pages import let_go_of_mapped_pages
from .operators import Unfit, Weights
from .whole_layers import check_needs_no_gradient, described, is_exact_gelu

PRECISION_OF = {torch.float32: "fp32", torch.bfloat16: "bf16"}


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
        with suppress(Unfit):
            return self._project(linear, rows, gelu=False)
        return super().project(linear, rows)

    def project_together(self, linears: Sequence[nn.Module], rows: Tensor) -> Sequence[Tensor]:
        if torch.is_grad_enabled():
            return super().project_together(linears, rows)
        return Kernels.project_together(self, linears, rows)

    def project_and_activate(self, linear: nn.Module, activation: nn.Module, rows: Tensor) -> Tensor:
        if is_exact_gelu(activation):
            with suppress(Unfit):
                return self._project(linear, rows, gelu=True)
        return super().project_and_activate(linear, activation, rows)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float
    ) -> tuple[Tensor, Tensor | None]:
        if not dropout:
            with suppress(Unfit):
                check_needs_no_gradient(query, key, value)
                precision, lengths = self._precision(query.dtype), layout.tokens.lengths
                return operators.attend(self.build, precision, (query, key, value), lengths).to(query.dtype), None
        return super().attend(query, key, value, layout, dropout)

    def encode(self, layers: Sequence[nn.Module], hidden: Tensor, layout: Layout, rows: Tensor | None) -> Tensor:
        with suppress(Unfit):
            check_needs_no_gradient(hidden)
            precision = self._precision(compute_dtype(hidden))
            whole = [described(layer, precision) for layer in layers]
            return operators.encode(self.build, whole, hidden, layout.tokens.lengths, rows).to(hidden.dtype)
        return super().encode(layers, hidden, layout, rows)

    def has_int8(self) -> bool:
        return "int8" in self.precisions or super().has_int8()

    def freeze(self, linears: Sequence[nn.Linear], precision: str, evening: Evening | None, gelu: bool) -> FrozenLinear:
        if precision not in self.precisions or not operators.fits(*linears[0].weight.shape[::-1]):
            return super().freeze(linears, precision, evening, gelu)
        frozen = NativeLinear(self.build, *joined(linears), precision, evening, gelu)
        for linear in linears:
            let_go_of_mapped_pages(linear.weight)
        return frozen

    def _project(self, linear: nn.Module, rows: Tensor, gelu: bool) -> Tensor:
        if not is_plain_linear(linear):
            raise Unfit("The layer is wrapped or hooked.")
        check_needs_no_gradient(rows, linear.weight, linear.bias)
        dtype = compute_dtype(rows)
        if compute_dtype(linear.weight) != dtype:
            raise Unfit("The types differ, which is for torch to report.")
        weights = Weights(self._precision(dtype), linear.weight, linear.bias)
        return operators.project(self.build, weights, rows, gelu).to(dtype)

    def _precision(self, dtype: torch.dtype) -> str:
        if PRECISION_OF.get(dtype) not in self.precisions:
            raise Unfit(f"There are no kernels for {dtype}.")
        return PRECISION_OF[dtype]
