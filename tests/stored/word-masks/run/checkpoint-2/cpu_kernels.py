"""The `cpu` set: the fastest that torch's own operators allow, on any processor."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .attention import attend_on_cpu
from .capabilities import compute_dtype, has_onednn, is_plain, is_plain_linear
from .dropout import draw_kept
from .frozen_linear import Evening, FrozenLinear
from .int8_linear import Int8Linear, largest_int8_weight
from .layout import Kernels, Layout, joined
from .products import product
from .vocabulary_loss import VocabularyLoss

# On fewer rows, joining the weights costs more than it saves.
JOIN_MIN_ROWS = 512


class CpuKernels(Kernels):
    name = "cpu"

    def accepts(self, device: torch.device) -> bool:
        return device.type == "cpu"

    def project(self, linear: nn.Module, rows: Tensor) -> Tensor:
        return product(rows, linear.weight, linear.bias) if is_plain_linear(linear) else linear(rows)

    def project_together(self, linears: Sequence[nn.Module], rows: Tensor) -> Sequence[Tensor]:
        if len(rows) >= JOIN_MIN_ROWS and all(map(is_plain_linear, linears)):
            return product(rows, *joined(linears)).chunk(len(linears), dim=-1)
        return super().project_together(linears, rows)

    def drop(self, dropout: nn.Module, rows: Tensor) -> Tensor:
        if not (is_plain(dropout, nn.Dropout) and dropout.training and dropout.p):
            return dropout(rows)
        kept, scale = draw_kept(rows.shape, dropout.p)
        return (rows * kept).mul_(scale)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float
    ) -> tuple[Tensor, Tensor | None]:
        return attend_on_cpu(query, key, value, layout, dropout), None

    def vocabulary_loss(self, decoder: nn.Linear, rows: Tensor, targets: Tensor) -> Tensor:
        operands = [x.to(compute_dtype(rows)) for x in (rows, decoder.weight, decoder.bias)]
        with torch.autocast("cpu", enabled=False):
            return VocabularyLoss.apply(*operands, targets)

    def has_int8(self) -> bool:
        return has_onednn() and bool(largest_int8_weight())

    def freeze(self, linears: Sequence[nn.Linear], precision: str, evening: Evening | None, gelu: bool) -> FrozenLinear:
        if precision != "int8":
            return super().freeze(linears, precision, evening, gelu)
        return Int8Linear(*joined(linears), evening, gelu, feeds_attention=len(linears) > 1)
