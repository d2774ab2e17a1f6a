"""A padded batch <-> its real tokens laid end to end.

Shapes: S = sequences, L = padded length, T = tokens laid end to end.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from .capabilities import is_tracing


@dataclass(frozen=True)
class Selection:
    """Chosen positions of a padded batch.

    A traced graph cannot have shapes that depend on values. There every position stays in the
    flat layout, and those that were not chosen are blanked on the way back.
    """

    shape: tuple[int, int]
    chosen: Tensor | None  # [S, L] bool. None chooses every position.
    index: Tensor | None  # [T] into the flattened batch. None keeps every position.

    @classmethod
    def of(cls, chosen: Tensor | None, padded: Tensor) -> "Selection":
        shape = (padded.shape[0], padded.shape[1])
        if chosen is None or is_tracing() or chosen.is_meta:
            return cls(shape, chosen, None)
        index = chosen.flatten().nonzero().squeeze(1)
        return cls(shape, None, None) if len(index) == chosen.numel() else cls(shape, chosen, index)

    @functools.cached_property
    def lengths(self) -> list[int]:
        """How many positions were chosen in each sequence."""
        return [self.shape[1]] * self.shape[0] if self.chosen is None else self.chosen.sum(1).tolist()

    def gather(self, padded: Tensor) -> Tensor:
        """[S, L, ...] -> [T, ...]"""
        flat = padded.flatten(0, 1)
        return flat if self.index is None else flat.index_select(0, self.index.to(flat.device))

    def scatter(self, flat: Tensor) -> Tensor:
        """[T, ...] -> [S, L, ...], with zeros at the positions that were not chosen."""
        rest = flat.shape[1:]
        if self.index is not None:
            blank = flat.new_zeros(self.shape[0] * self.shape[1], *rest)
            return blank.index_copy_(0, self.index.to(flat.device), flat).view(*self.shape, *rest)
        padded = flat.reshape(*self.shape, *rest)
        if self.chosen is None:
            return padded
        return padded.masked_fill(~self.chosen.to(flat.device).view(*self.shape, *[1] * len(rest)), 0)


def real_tokens(attention_mask: Tensor | None) -> Tensor | None:
    """[S, L] bool. None if every token is real: there is no mask, or it is a custom 4-D one."""
    return None if attention_mask is None or attention_mask.ndim == 4 else attention_mask != 0


def first_tokens(attention_mask: Tensor | None, padded: Tensor) -> Tensor:
    """[S]: where each sequence's `<s>` is. With left padding that is not column 0."""
    real = real_tokens(attention_mask)
    if real is None:
        return torch.zeros(padded.shape[0], dtype=torch.long, device=padded.device)
    return real.int().argmax(1)


def take_columns(padded: Tensor, columns: Tensor) -> Tensor:
    """One position from each sequence: [S, L, D] and [S] give [S, D]."""
    index = columns.to(padded.device)[:, None, None].expand(-1, 1, padded.shape[2])
    return padded.gather(1, index).squeeze(1)
