"""What every layer is told about a batch, and the operations that it may ask for.

Shapes: S = sequences, L = padded length, T = tokens laid end to end, D = hidden size, H = heads, d = head width.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .capabilities import is_tracing
from .frozen_linear import Evening, FrozenLinear, PackedLinear
from .padding import Selection


class Layout:
    """Where the sequences lie among the T tokens, which only attention needs to know, and which kernels to use.

    It is no dataclass, because FSDP and Accelerate would copy one for each layer and lose what it has worked out.
    """

    def __init__(
        self,
        tokens: Selection,
        kernels: "Kernels",
        visible: Tensor | None,
        explicit: bool,
        starts: Tensor | None = None,
        lengths: Sequence[int] = (),
    ) -> None:
        self.tokens, self.kernels, self.lengths = tokens, kernels, lengths
        self.visible = visible  # Broadcasts to [S, H, L, L]: bool, or a bias to add to the scores.
        self.explicit = explicit  # Whether to form the attention maps, with plain operators.
        self.starts = starts  # [S, L] bool, where a row holds several sequences.
        self._bias: Tensor | None = None
        self._offsets: Tensor | None = None

    def mask(self) -> Tensor | None:
        """`visible`, with each sequence of a row kept to itself."""
        if self.starts is None:
            return self.visible
        numbers = self.starts.long().cumsum(1)
        together = numbers[:, None, :, None] == numbers[:, None, None, :]
        return together if self.visible is None else together & self.visible

    def score_bias(self, like: Tensor) -> Tensor | None:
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
            self._offsets = torch.from_numpy(ends).to(device, non_blocking=True)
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
            hidden = layer(hidden, layout, None, **({} if rows is None or depth < len(layers) else {"_rows": rows}))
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
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()
