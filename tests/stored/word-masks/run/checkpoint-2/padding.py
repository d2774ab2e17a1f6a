"""A padded batch <-> its real tokens laid end to end.

Shapes: S = rows of the batch, L = padded length, T = tokens laid end to end.
"""

from torch import Tensor


def beside(tensor: Tensor, other: Tensor) -> Tensor:
    """`tensor` on the device of `other`. A model may be spread over several, but calls into torch are not free."""
    return tensor if tensor.device == other.device else tensor.to(other.device)


class Selection:
    """Chosen positions of a padded batch.

    A traced graph cannot have shapes that depend on values. There every position stays in the
    flat layout, and those that were not chosen are blanked on the way back.
    """

    def __init__(self, padded: Tensor, chosen: Tensor | None = None, index: Tensor | None = None) -> None:
        self.shape = (padded.shape[0], padded.shape[1])
        self.chosen = chosen  # [S, L] bool. None chooses every position.
        self.index = index  # [T] into the flattened batch. None keeps every position.

    def gather(self, padded: Tensor) -> Tensor:
        """[S, L, ...] -> [T, ...]"""
        flat = padded.flatten(0, 1)
        return flat if self.index is None else flat.index_select(0, beside(self.index, flat))

    def scatter(self, flat: Tensor) -> Tensor:
        """[T, ...] -> [S, L, ...], with zeros at the positions that were not chosen."""
        rest = flat.shape[1:]
        if self.index is not None:
            blank = flat.new_zeros(self.shape[0] * self.shape[1], *rest)
            return blank.index_copy_(0, beside(self.index, flat), flat).view(*self.shape, *rest)
        padded = flat.reshape(*self.shape, *rest)
        if self.chosen is None:
            return padded
        return padded.masked_fill(~beside(self.chosen, flat).view(*self.shape, *[1] * len(rest)), 0)


class Padded(Selection):
    """Every position, left in stock's shapes."""

    def gather(self, padded: Tensor) -> Tensor:
        return padded

    def scatter(self, flat: Tensor) -> Tensor:
        return flat


def first_states(states: Tensor, first: Tensor | None) -> Tensor:
    """Each sequence's `<s>` in [S, L, D]. `first` indexes the flattened batch, and None stands for column 0."""
    return states[:, 0] if first is None else states.flatten(0, 1).index_select(0, beside(first, states))
