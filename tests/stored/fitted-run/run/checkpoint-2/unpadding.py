"""From a padded batch to its real tokens laid end to end, and back.

A GPU runs behind the program, and each value that the program asks for makes it wait. So all values
come to the host in one copy, NumPy works out the indices, and they go back in one copy that waits for nothing.

Shapes: S = rows of the batch, L = padded length, T = real tokens laid end to end, N = sequences. N is S, except in a
"flattened" batch, which is `DataCollatorWithFlattening`'s word for several sequences in one row.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .inputs import (
    IGNORED,
    Integers,
    check_positions,
    check_shape,
    check_token_ids,
    check_token_types,
    padded_input,
    rows_of,
    warn_of_positions_from_zero,
)
from .inspection import has_values, is_on_host

# Which last states a head reads: each sequence's first, those that have a label, or all.
Read = Literal["first", "labelled", "all"]
# What the layers work on: the real tokens as [T, D], all tokens as [S * L, D], or stock's [S, L, D].
Shapes = Literal["flat", "flat with padding", "stock"]


class Inputs(NamedTuple):
    input_ids: Tensor | None
    attention_mask: Tensor | None
    token_type_ids: Tensor | None
    position_ids: Tensor | None
    inputs_embeds: Tensor | None


class Selection:
    """Chosen positions of a padded batch.

    A traced graph cannot have shapes that depend on values. There every position stays in the
    flat layout, and those that were not chosen are blanked on the way back.
    """

    def __init__(self, shape: Sequence[int], chosen: Tensor | None = None, index: Tensor | None = None) -> None:
        self.shape = (shape[0], shape[1])
        self.chosen = chosen  # [S, L] bool. None chooses every position.
        self.index = index  # [T], counted among the S * L positions. None keeps every position.

    def gather(self, padded: Tensor) -> Tensor:
        """[S, L, ...] -> [T, ...]"""
        flat = padded.flatten(0, 1)
        return flat if self.index is None else flat.index_select(0, on_device_of(self.index, flat))

    def scatter(self, flat: Tensor) -> Tensor:
        """[T, ...] -> [S, L, ...], with zeros at the positions that were not chosen."""
        rest = flat.shape[1:]
        if self.index is not None:
            blank = flat.new_zeros(self.shape[0] * self.shape[1], *rest)
            return blank.index_copy_(0, on_device_of(self.index, flat), flat).view(*self.shape, *rest)
        padded = flat.reshape(*self.shape, *rest)
        if self.chosen is None:
            return padded
        return padded.masked_fill(~on_device_of(self.chosen, flat).view(*self.shape, *[1] * len(rest)), 0)


class Padded(Selection):
    """Every position, left in stock's shapes."""

    def gather(self, padded: Tensor) -> Tensor:
        return padded

    def scatter(self, flat: Tensor) -> Tensor:
        return flat


class Batch:
    """What one call's inputs hold: which tokens are real, where sequences start, and which states will be read.

    For a classifier on two rows of 6 and 5 real tokens, padded on the right:

        real        [S, L] bool, false at [1, 5]; None if there is no padding
        starts      [S, L] bool, where sequences start; None here, as each row is one
        lengths     [6, 5]
        tokens      selects the 11 real positions of the 12, for the layers
        read        selects the positions whose last states the head reads: 0 and 6 of the 12, the two `<s>`
        read_rows   the same two, counted among the 11 real tokens; None if all are read
        first       each sequence's first real position, counted among the 12; None here, as both are in column 0
    """

    def __init__(
        self,
        inputs: Inputs,
        options: Mapping[str, Any],
        origin: int,
        shapes: Shapes,
        labels: Tensor | None = None,
        head_reads: Read = "all",
        labels_by_token: bool = False,
    ) -> None:
        ids, mask, types, positions, embeds = self.inputs = inputs
        padded = self.padded = padded_input(ids, embeds, mask)
        self.origin, self.shapes = origin, shapes
        self.real = None if mask is None or mask.ndim == 4 else mask.to(padded.device) != 0  # None: all are.
        self.starts = sequence_starts(padded, mask, positions, options)
        if positions is None:
            positions = number_positions(padded, origin, self.real, self.starts)
        elif mask is None and padded.shape[0] == 1 and self.starts is not None:
            positions = from_flattened(positions, self.starts, labels, options, origin)
        self.positions = positions
        self.labels = self._token_labels(labels) if labels_by_token and labels is not None else labels

        # These hold as they are if the values cannot be looked at, as under tracing.
        self.tokens = self.read = Selection(padded.shape, self.real)
        self.read_rows: Tensor | None = None
        self.first: Tensor | None = None
        self.lengths: list[int] | None = None
        self.on_host: dict[str, Integers] = {}  # The inputs, copied to the host.

        if not has_values(padded):
            if (offsets := options.get("cu_seq_lens_q")) is not None and padded.shape[0] == 1:
                self.first = offsets[:-1]
            elif self.real is not None:
                row_starts = torch.arange(padded.shape[0], device=padded.device) * padded.shape[1]
                self.first = row_starts + self.real.int().argmax(1)
        elif self.real is None and self.starts is None and not is_on_host(padded):  # Stock would not wait either.
            self.lengths = [padded.shape[1]] * padded.shape[0]
        else:
            marks = {"real": self.real, "starts": self.starts}
            classes = None if self.labels is None or self.labels.dtype.is_floating_point else self.labels
            self.on_host = _download({"ids": ids, "types": types, "positions": positions, "labels": classes, **marks})
            self._find_indices(head_reads)

    @property
    def host_labels(self) -> Integers | None:
        return self.on_host.get("labels")

    def is_of(self, inputs: Inputs) -> bool:
        """Whether these are still the inputs. A subclass may have changed what a head passed to the encoder."""
        return all(mine is other for mine, other in zip(self.inputs, inputs, strict=True))

    def refuse_flattened(self, what: str) -> None:
        if self.on_host and self.starts is not None:
            raise ValueError(
                f"{what} needs a row for each sequence, and this batch is flattened. Pass a padded batch with an "
                "attention_mask: padding costs nothing here."
            )

    def check_fits(self, embeddings: nn.Module) -> None:
        """Refuse an id or a position that the embedding tables lack."""
        words, types, positions = (
            rows_of(getattr(embeddings, f"{table}_embeddings", None)) for table in ("word", "token_type", "position")
        )
        given = self.inputs.position_ids is not None
        if not self.on_host:
            if self.lengths and not given and self.inputs.input_ids is None:
                check_positions(np.array([self.lengths[0] + self.origin]), positions, self.origin, given)
            return
        if "ids" in self.on_host:
            check_token_ids(self.on_host["ids"], words)
        if "types" in self.on_host:
            check_token_types(self._computed("types"), types)
        check_positions(self._computed("positions"), positions, self.origin, given)
        if given and self.origin >= 0 and not self.on_host["positions"][..., 0].any():
            warn_of_positions_from_zero(self.origin)

    def _computed(self, name: str) -> Integers:
        """The values at the positions that go through the layers."""
        values = self.on_host[name]
        if self.shapes != "flat" or self.real is None:
            return values
        return np.broadcast_to(values, self.tokens.shape)[self.on_host["real"] != 0]

    def _token_labels(self, labels: Tensor) -> Tensor:
        """[S, L], with those on padding set to be ignored."""
        if labels.ndim == 1 and len(labels) == self.padded.shape[0] * self.padded.shape[1]:
            labels = labels.view(self.padded.shape[:2])
        check_shape("labels", labels, self.padded)
        labels = on_device_of(labels, self.padded)
        return labels if self.real is None else torch.where(self.real, labels, IGNORED)

    def _find_indices(self, head_reads: Read) -> None:
        """Set `lengths`, `tokens`, `read`, `read_rows` and `first` from the values on the host."""
        rows, length = self.tokens.shape
        real = np.flatnonzero(self.on_host["real"]) if self.real is not None else np.arange(rows * length)
        row_starts = np.arange(rows) * length
        starts = row_starts if self.starts is None else np.flatnonzero(self.on_host["starts"])
        self.lengths = np.diff(np.searchsorted(real, starts), append=len(real)).tolist()
        if len(starts) == rows:
            self.starts = None
        if len(real) == rows * length:
            self.real = None

        # Only a flattened batch of one row has no other way to get an answer for each sequence.
        starts = starts if rows == 1 else row_starts
        following = np.append(real, rows * length)[np.searchsorted(real, starts)]
        first = np.where(following < np.append(starts[1:], rows * length), following, starts)

        if head_reads == "labelled" and "labels" in self.on_host:
            wanted = np.flatnonzero(self.on_host["labels"] != IGNORED)
        else:
            wanted = first if head_reads == "first" else real
        among_real = np.flatnonzero(np.isin(real, wanted)) if wanted is not real else None
        if among_real is not None and len(among_real) == len(real):
            among_real = None

        index, self.first, self.read_rows, read_index = upload(
            self.padded.device,
            None if self.real is None else real,
            None if np.array_equal(first, row_starts) else first,
            among_real,
            None if among_real is None else real[among_real],
        )
        self.tokens = Selection(self.padded.shape, self.real, index)
        self.read = self.tokens if read_index is None else Selection(self.padded.shape, None, read_index)


def _download(tensors: Mapping[str, Tensor | None]) -> dict[str, Integers]:
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    flat = [on_device_of(x if x.ndim == 1 else x.reshape(-1), present["positions"]) for x in present.values()]
    joined = torch.cat(flat).numpy(force=True).astype(np.int64, copy=False)
    parts = np.split(joined, np.cumsum([x.shape[0] for x in flat]))
    return {name: part.reshape(tensor.shape) for (name, tensor), part in zip(present.items(), parts, strict=False)}


def upload(device: torch.device, *arrays: Integers | None) -> list[Tensor | None]:
    """The arrays as tensors on `device`, in one copy."""
    if not (present := [array for array in arrays if array is not None]):
        return [None] * len(arrays)
    # Only CUDA has copied the source by the time that such a call returns. MPS may read it after it is freed.
    joined = torch.from_numpy(np.concatenate(present)).to(device, non_blocking=device.type == "cuda")
    parts = iter(joined.split([len(array) for array in present]) if len(present) > 1 else [joined])
    return [None if array is None else next(parts) for array in arrays]


def lay_end_to_end(sequences: Sequence[Sequence[int]], origin: int) -> tuple[Integers, Integers, NDArray[np.bool_]]:
    """The ids [T] and positions [T] of unpadded sequences, and where they would lie if padded, as [N, L] bool."""
    lengths = np.array(list(map(len, sequences)))
    ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int64)
    counted = ids != origin  # As in `number_positions`.
    counts = counted.cumsum()
    before_sequence = np.append(0, counts)[lengths.cumsum() - lengths]
    positions = (counts - before_sequence.repeat(lengths)) * counted + origin
    return ids, positions, np.arange(lengths.max()) < lengths[:, None]


def on_device_of(tensor: Tensor, other: Tensor) -> Tensor:
    """`tensor` on the device of `other`. A model may be spread over several, but calls into torch are not free."""
    return tensor if tensor.device == other.device else tensor.to(other.device)


def sequence_starts(
    padded: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, options: Mapping[str, Any]
) -> Tensor | None:
    """[S, L] bool, in each way that `DataCollatorWithFlattening` can say it. None if each row is one sequence."""
    rows, length = padded.shape[:2]
    if attention_mask is not None and attention_mask.ndim == 4:
        return None
    if (offsets := options.get("cu_seq_lens_q")) is not None:
        places = torch.arange(rows * length, device=padded.device).view(rows, length)
        return (places[:, :, None] == offsets.to(padded.device)).any(2) | (places % length == 0)
    if (numbers := options.get("seq_idx")) is not None:
        check_shape("seq_idx", numbers, padded)
        return _jumps(numbers.to(padded.device), step=0)
    if position_ids is not None and attention_mask is None:  # Transformers' own rule.
        return _jumps(position_ids.expand(rows, length), step=1)
    return None


def number_positions(padded: Tensor, origin: int, real: Tensor | None, starts: Tensor | None) -> Tensor:
    """Position ids [S, L]. They count from just past the `position_origin`, and skip a token that has that id."""
    if padded.ndim == 2:
        counted = padded != origin
    elif real is None or origin < 0:
        counted = torch.ones_like(padded[:, :, 0], dtype=torch.bool)
    else:  # A masked token within a text keeps its place, as its id would.
        counted = real.long().cumsum(1) > 0
    counts = counted.long().cumsum(1)
    if starts is not None:
        counts = counts - ((counts - counted.long()) * starts).cummax(1).values
    return counts * counted + origin


def from_flattened(
    positions: Tensor, starts: Tensor, labels: Tensor | None, options: Mapping[str, Any], origin: int
) -> Tensor:
    """`DataCollatorWithFlattening` counts each sequence from 0, and RoBERTa's weights need another count.

    Positions from 0 for a single sequence may be the caller's own wish. They are the collator's if they come with its
    other outputs: offsets, or a label for each token that opens with the separator.
    """
    is_flattened = starts.sum() > 1
    if options.get("cu_seq_lens_q") is not None or options.get("seq_idx") is not None:
        is_flattened = starts.any()
    elif labels is not None and labels.shape == starts.shape:
        is_flattened = is_flattened | (labels[0, 0] == IGNORED).to(starts.device)
    return positions + (is_flattened & ((positions == 0) == starts).all()) * (origin + 1)


def _jumps(numbers: Tensor, step: int) -> Tensor:
    """[S, L] bool: where a number is not `step` more than the one before it."""
    return numbers - torch.cat([numbers[:, :1] + 1, numbers[:, :-1]], dim=1) != step
