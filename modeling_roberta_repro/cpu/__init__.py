"""The `cpu` set: the fastest that torch's own operators allow, on any processor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roberta_kernels.int8 import calibration_sample

from ..families import position_origin
from ..frozen_linear import FrozenLinear
from ..inspection import is_plain, is_plain_linear
from ..kernels import Kernels, Layout, joined
from .attention import attend_on_cpu
from .dropout import draw_kept
from .features import compute_dtype, has_onednn
from .frozen import Int8Linear, PackedLinear, largest_int8_weight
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

    def int8_sample(self, config: Any) -> list[list[int]]:
        # If a config names no first and last token, the official BERT's are taken.
        ends = (101, 102) if config.bos_token_id is None else (config.bos_token_id, config.eos_token_id or 0)
        first, last = (min(token, config.vocab_size - 1) for token in ends)
        return calibration_sample(config, position_origin(config), (first, last))

    def freeze(self, linears: Sequence[nn.Linear], precision: str, sample: Tensor | None, gelu: bool) -> FrozenLinear:
        if precision != "int8":
            return PackedLinear(*joined(linears), gelu)
        return Int8Linear(*joined(linears), sample, gelu, feeds_attention=len(linears) > 1)
