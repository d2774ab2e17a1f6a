"""One look at a call's inputs: which tokens are real, where sequences lie, and what a head will read.

A GPU runs behind the program, and each value that the program asks for makes it wait. So all values
come to the host in one copy, NumPy works out the indices, and they go back in one copy that waits for nothing.

Shapes: S = rows of the batch, L = padded length, T = real tokens laid end to end, N = sequences.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .capabilities import has_values, is_on_host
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
from .padding import Selection, beside
from .positions import number_positions, sequence_starts

# Each sequence's first token, the tokens that have a label, or the positions marked in [S, L]. None is every token.
Read = Literal["first", "labelled"] | Tensor | None


class Inputs(NamedTuple):
    input_ids: Tensor | None
    attention_mask: Tensor | None
    token_type_ids: Tensor | None
    position_ids: Tensor | None
    inputs_embeds: Tensor | None


class Batch:
    def __init__(
        self,
        inputs: Inputs,
        options: Mapping[str, Any],
        pad_token_id: int,
        labels: Tensor | None = None,
        read: Read = None,
        token_labels: bool = False,
    ) -> None:
        ids, mask, types, positions, embeds = self.inputs = inputs
        padded = self.padded = padded_input(ids, embeds, mask)
        self.pad_token_id = pad_token_id
        self.real = None if mask is None or mask.ndim == 4 else mask.to(padded.device) != 0  # None: all are.
        self.starts = sequence_starts(padded, mask, positions, options)
        if positions is None:
            positions = number_positions(padded, pad_token_id, self.real, self.starts)
        self.positions = positions
        self.labels = self._token_labels(labels) if token_labels and labels is not None else labels

        # What holds while the values are not known.
        self.tokens = self.read = Selection(padded, self.real)
        self.rows: Tensor | None = None  # Those among the T tokens that are read. None is all.
        self.first: Tensor | None = None  # [N] into the flattened batch. None is column 0.
        self.lengths: list[int] | None = None
        self.seen: dict[str, Integers] = {}

        if not has_values(padded):
            if (offsets := options.get("cu_seq_lens_q")) is not None and padded.shape[0] == 1:
                self.first = offsets[:-1]
            elif self.real is not None:
                row_starts = torch.arange(padded.shape[0], device=padded.device) * padded.shape[1]
                self.first = row_starts + self.real.int().argmax(1)
        elif self.real is None and self.starts is None and not is_on_host(padded):  # Stock would not wait either.
            self.lengths = [padded.shape[1]] * padded.shape[0]
        else:
            marks = {"real": self.real, "starts": self.starts, "read": read if isinstance(read, Tensor) else None}
            classes = None if self.labels is None or self.labels.dtype.is_floating_point else self.labels
            self.seen = _download({"ids": ids, "types": types, "positions": positions, "labels": classes, **marks})
            self._find_indices(read)

    @property
    def host_labels(self) -> Integers | None:
        return self.seen.get("labels")

    def is_of(self, inputs: Inputs) -> bool:
        """A hook or a subclass may have changed what a head passed to the encoder."""
        return all(mine is other for mine, other in zip(self.inputs, inputs, strict=True))

    def refuse_flattened(self, what: str) -> None:
        if self.seen and self.starts is not None:
            raise ValueError(
                f"{what} needs a row for each sequence, and this batch is flattened. Pass a padded batch with an "
                "attention_mask: padding costs nothing here."
            )

    def check_fits(self, embeddings: nn.Module, with_padding: bool) -> None:
        words, types, positions = (
            rows_of(getattr(embeddings, f"{table}_embeddings", None)) for table in ("word", "token_type", "position")
        )
        given = self.inputs.position_ids is not None
        if not self.seen:
            if self.lengths and not given and self.inputs.input_ids is None:
                check_positions(np.array([self.lengths[0] + self.pad_token_id]), positions, self.pad_token_id, given)
            return
        if "ids" in self.seen:
            check_token_ids(self.seen["ids"], words)
        if "types" in self.seen:
            check_token_types(self._computed("types", with_padding), types)
        check_positions(self._computed("positions", with_padding), positions, self.pad_token_id, given)
        if given and not self.seen["positions"][..., 0].any():
            warn_of_positions_from_zero(self.pad_token_id)

    def _computed(self, name: str, with_padding: bool) -> Integers:
        values = self.seen[name]
        if with_padding or self.real is None:
            return values
        return np.broadcast_to(values, self.tokens.shape)[self.seen["real"] != 0]

    def _token_labels(self, labels: Tensor) -> Tensor:
        """[S, L], with those on padding set to be ignored."""
        if labels.ndim == 1 and len(labels) == self.padded.shape[0] * self.padded.shape[1]:
            labels = labels.view(self.padded.shape[:2])
        check_shape("labels", labels, self.padded)
        labels = beside(labels, self.padded)
        return labels if self.real is None else torch.where(self.real, labels, IGNORED)

    def _find_indices(self, read: Read) -> None:
        rows, length = self.tokens.shape
        real = np.flatnonzero(self.seen["real"]) if self.real is not None else np.arange(rows * length)
        row_starts = np.arange(rows) * length
        starts = row_starts if self.starts is None else np.flatnonzero(self.seen["starts"])
        self.lengths = np.diff(np.searchsorted(real, starts), append=len(real)).tolist()
        if len(starts) == rows:
            self.starts = None
        if len(real) == rows * length:
            self.real = None

        # Only a flattened batch of one row has no other way to get an answer for each sequence.
        starts = starts if rows == 1 else row_starts
        following = np.append(real, rows * length)[np.searchsorted(real, starts)]
        first = np.where(following < np.append(starts[1:], rows * length), following, starts)

        if isinstance(read, Tensor):
            wanted = np.flatnonzero(self.seen["read"])
        elif read == "labelled" and "labels" in self.seen:
            wanted = np.flatnonzero(self.seen["labels"] != IGNORED)
        else:
            wanted = first if read == "first" else real
        among_real = np.flatnonzero(np.isin(real, wanted)) if wanted is not real else None
        if among_real is not None and len(among_real) == len(real):
            among_real = None

        index, self.first, self.rows, read_index = _upload(
            self.padded.device,
            None if self.real is None else real,
            None if np.array_equal(first, row_starts) else first,
            among_real,
            None if among_real is None else real[among_real],
        )
        self.tokens = Selection(self.padded, self.real, index)
        self.read = self.tokens if read_index is None else Selection(self.padded, None, read_index)


def _download(tensors: Mapping[str, Tensor | None]) -> dict[str, Integers]:
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    flat = [beside(x if x.ndim == 1 else x.reshape(-1), present["positions"]) for x in present.values()]
    joined = torch.cat(flat).numpy(force=True).astype(np.int64, copy=False)
    parts = np.split(joined, np.cumsum([x.shape[0] for x in flat]))
    return {name: part.reshape(tensor.shape) for (name, tensor), part in zip(present.items(), parts, strict=False)}


def _upload(device: torch.device, *arrays: Integers | None) -> list[Tensor | None]:
    if not (present := [array for array in arrays if array is not None]):
        return [None] * len(arrays)
    joined = torch.from_numpy(np.concatenate(present)).to(device, non_blocking=True)
    parts = iter(joined.split([len(array) for array in present]) if len(present) > 1 else [joined])
    return [None if array is None else next(parts) for array in arrays]
