"""What every layer is told about a batch, and the operations that it may ask for.

Shapes: S = sequences, L = padded length, T = tokens laid end to end, D = hidden size, H = heads, d = head width.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .frozen_linear import Evening, FrozenLinear, PackedLinear
from .padding import Selection


@dataclass(frozen=True)
class Layout:
    """Where the sequences lie among the T tokens, which only attention needs to know, and which kernels to use."""

    tokens: Selection
    visible: Tensor | None  # Broadcasts to [S, H, L, L]: bool, or a bias to add to the scores.
    explicit: bool  # Whether to form the attention maps, with plain operators.
    kernels: "Kernels"

    def score_bias(self, like: Tensor) -> Tensor | None:
        bias = self.visible
        if bias is not None and not bias.is_floating_point():
            # A finite bias, so that a sequence with no real token gives no NaN.
            bias = torch.zeros_like(bias, dtype=like.dtype).masked_fill(bias == 0, torch.finfo(like.dtype).min)
        return None if bias is None else bias.to(like.device, like.dtype)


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
        """Map [T, H, d] inputs to the context [T, H, d] and, for an explicit layout, the maps [S, H, L, L]."""
        tokens = layout.tokens
        q, k, v = (tokens.scatter(x).transpose(1, 2) for x in (query, key, value))  # [S, H, L, d]
        bias = layout.score_bias(q)
        if not layout.explicit:
            return tokens.gather(functional.scaled_dot_product_attention(q, k, v, bias, dropout).transpose(1, 2)), None

        scores = q @ k.transpose(2, 3) * q.shape[-1] ** -0.5
        maps = functional.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
        if tokens.chosen is not None:
            maps = maps * tokens.chosen[:, None, :, None].to(maps.device)
        return tokens.gather((maps.to(v.dtype) @ v).transpose(1, 2)), maps

    def encode(self, layers: Sequence[nn.Module], hidden: Tensor, layout: Layout, rows: Tensor | None) -> Tensor:
        """[T, D] through the layers, the last on `rows` alone."""
        for depth, layer in enumerate(layers, start=1):
            hidden = layer(hidden, layout, rows if depth == len(layers) else None, False)
        return hidden

    def vocabulary_loss(self, decoder: nn.Linear, rows: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy of `decoder(rows)`."""
        return functional.cross_entropy(widened(self.project(decoder, rows)), targets, reduction="sum")

    def has_int8(self) -> bool:
        return False

    def freeze(self, linears: Sequence[nn.Linear], precision: str, evening: Evening | None, gelu: bool) -> FrozenLinear:
        """One layer in place of `linears`, with their outputs side by side."""
        return PackedLinear(*joined(linears), gelu)


def joined(linears: Sequence[nn.Module]) -> tuple[Tensor, Tensor]:
    weights, biases = ([getattr(linear, name) for linear in linears] for name in ("weight", "bias"))
    return torch.cat(weights), torch.cat(biases)


def widened(tensor: Tensor) -> Tensor:
    """A sum of many losses would lose most of its digits in a 16-bit type."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
