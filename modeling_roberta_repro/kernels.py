"""The operations that layers are built from, in plain torch, and the choice of a faster set for each call.

Shapes: S = sequences, L = padded length, T = tokens laid end to end, D = hidden size, H = heads, d = head width.
"""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .frozen_linear import FrozenLinear, PlainFrozenLinear
from .inspection import is_tracing
from .unpadding import Batch, Padded, Selection

FORCED_SET = "ROBERTA_REPRO_KERNELS"


@dataclass
class Layout:
    """What the layers are told about a batch: where its sequences lie among the T tokens, and which kernels to use."""

    tokens: Selection  # Where the T tokens lie in the padded batch.
    kernels: "Kernels"
    visible: Tensor | None  # Which keys a query may see. It broadcasts to [S, H, L, L]: bool, or a bias for the scores.
    forms_attention_maps: bool  # Whether attention is computed step by step, so that its maps exist.
    starts: Tensor | None = None  # [S, L] bool, if a row holds several sequences.
    lengths: Sequence[int] = ()
    rows: Tensor | None = None  # Those of the T tokens whose last state is wanted. None is all.
    _bias: Tensor | None = None
    _offsets: Tensor | None = None

    def with_rows(self, rows: Tensor | None) -> "Layout":
        layout = copy.copy(self)
        layout.rows = rows
        return layout

    def mask(self) -> Tensor | None:
        """`visible`, with each sequence of a row kept to itself."""
        if self.starts is None:
            return self.visible
        numbers = self.starts.long().cumsum(1)
        together = numbers[:, None, :, None] == numbers[:, None, None, :]
        return together if self.visible is None else together & self.visible

    def score_bias(self, like: Tensor) -> Tensor | None:
        """The mask as numbers to add to the attention scores, on the device and in the type of `like`."""
        if (bias := self._bias) is not None and (bias.device, bias.dtype) == (like.device, like.dtype):
            return bias
        if (mask := self.mask()) is None:
            return None
        if mask.is_floating_point():
            return mask.to(like.device, like.dtype)
        # A finite bias, so that a sequence with no real token gives no NaN.
        bias = torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask == 0, torch.finfo(like.dtype).min)
        bias = bias.to(like.device)
        if not is_tracing():
            self._bias = bias
        return bias

    def offsets(self, device: torch.device) -> Tensor:
        """Where each sequence that has tokens starts, and where the last one ends, in int32."""
        if self._offsets is None or self._offsets.device != device:
            ends = np.cumsum([0, *filter(None, self.lengths)], dtype=np.int32)
            self._offsets = torch.from_numpy(ends).to(device, non_blocking=device.type == "cuda")
        return self._offsets


class Kernels:
    """The `reference` set, which calls the modules and plain torch.

    A faster set overrides what it can. It steps aside with `super()` where it would be slower, or where someone
    could tell that a module was not called.
    """

    name = "reference"

    def accepts(self, device: torch.device) -> bool:
        return True

    def project(self, linear: nn.Module, rows: Tensor) -> Tensor:
        return linear(rows)

    def project_together(self, linears: Sequence[nn.Module], rows: Tensor) -> Sequence[Tensor]:
        return [self.project(linear, rows) for linear in linears]

    def project_and_activate(self, linear: nn.Module, activation: nn.Module, rows: Tensor) -> Tensor:
        return activation(self.project(linear, rows))

    def drop(self, dropout: nn.Module, rows: Tensor) -> Tensor:
        return dropout(rows)

    def add_and_norm(self, dropout: nn.Module, norm: nn.Module, update: Tensor, residual: Tensor) -> Tensor:
        return norm(self.drop(dropout, update) + residual)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float
    ) -> tuple[Tensor, Tensor | None]:
        """Map [T, H, d] inputs to the context [T, H, d] and, if the layout forms them, the maps [S, H, L, L]."""
        tokens = layout.tokens
        q, k, v = (tokens.scatter(x).transpose(1, 2) for x in (query, key, value))  # [S, H, L, d]
        bias = layout.score_bias(q)
        if not layout.forms_attention_maps:
            return tokens.gather(functional.scaled_dot_product_attention(q, k, v, bias, dropout).transpose(1, 2)), None

        scores = q @ k.transpose(2, 3) * q.shape[-1] ** -0.5
        maps = functional.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
        if tokens.chosen is not None:
            maps = maps * tokens.chosen[:, None, :, None].to(maps.device)
        return tokens.gather((maps.to(v.dtype) @ v).transpose(1, 2)), maps

    def run_layers(self, layers: Sequence[nn.Module], hidden: Tensor, layout: Layout) -> Tensor:
        """[T, D] through each layer in turn. Only the last is cut down to the layout's `rows`."""
        on_all_rows = layout if layout.rows is None else layout.with_rows(None)
        for depth, layer in enumerate(layers, start=1):
            hidden = layer(hidden, layout=layout if depth == len(layers) else on_all_rows)
        return hidden

    def vocabulary_loss(self, decoder: nn.Linear, rows: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy of `decoder(rows)`."""
        return functional.cross_entropy(at_least_fp32(self.project(decoder, rows)), targets, reduction="sum")

    def has_integer_products(self) -> bool:
        return False

    def int8_sample(self, config: Any) -> list[list[int]]:
        """The sequences that int8 is calibrated on."""
        raise NotImplementedError

    def freeze(self, linears: Sequence[nn.Linear], precision: str, sample: Tensor | None, gelu: bool) -> FrozenLinear:
        """One layer in place of `linears`, with their outputs side by side. int8 is fitted to the input `sample`."""
        return PlainFrozenLinear(*joined(linears), gelu)


def joined(linears: Sequence[nn.Module]) -> tuple[Tensor, Tensor]:
    """The weights and the biases of several linear layers, stacked."""
    weights, biases = ([getattr(linear, name) for linear in linears] for name in ("weight", "bias"))
    return torch.cat(weights), torch.cat(biases)


def at_least_fp32(tensor: Tensor) -> Tensor:
    """In fp32 at least, since a sum of many losses would lose most of its digits in 16 bits."""
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()


REFERENCE = Kernels()
# The last set that accepts a call is used. The installed package adds `native`, which a checkpoint lacks.
SETS: dict[str, Kernels] = {REFERENCE.name: REFERENCE}
MISSING: list[str] = []  # Why the `native` set is not there. A model says so when it loads.


def register(kernels: Kernels) -> None:
    SETS[kernels.name] = kernels


def choose(device: torch.device) -> Kernels:
    """The fastest set of kernels for a call on this device."""
    if is_tracing():
        return REFERENCE
    names = list(SETS)
    if forced := os.environ.get(FORCED_SET):
        if forced not in SETS:
            raise ValueError(f"{FORCED_SET} is {forced!r}. Unset it, or name one of these: {', '.join(SETS)}.")
        names = names[: names.index(forced) + 1]
    return next(SETS[name] for name in reversed(names) if SETS[name].accepts(device))


def lay_out(batch: Batch, forms_attention_maps: bool) -> Layout:
    """The batch's layout. The fast kernels are for real tokens alone, under an ordinary mask and without maps."""
    mask = batch.inputs.attention_mask
    is_custom = mask is not None and mask.ndim == 4
    visible = mask if is_custom else None if batch.real is None else batch.real[:, None, None, :]
    if batch.shapes == "stock":
        return Layout(Padded(batch.padded.shape), REFERENCE, visible, forms_attention_maps, batch.starts)
    if batch.shapes == "flat with padding" and batch.real is not None:
        return Layout(Selection(batch.padded.shape), REFERENCE, visible, forms_attention_maps, batch.starts)
    lengths = batch.lengths or ()
    kernels = choose(batch.padded.device) if any(lengths) and not (forms_attention_maps or is_custom) else REFERENCE
    return Layout(batch.tokens, kernels, visible, forms_attention_maps, batch.starts, lengths)
