"""Running a model on many sequences, in batches of a fixed number of tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokenization.errors import InputError

from ..files.progress import progress_bar
from ..tasks.shared.task import Encoded

# On a CPU, larger batches only fall out of the cache.
BATCH_TOKENS = {"cpu": 2048}
ACCELERATOR_BATCH_TOKENS = 32_768

CHUNK_ROWS = 512

Batch = dict[str, Tensor]
Forward = Callable[[PreTrainedModel, Batch], Tensor]
Item = TypeVar("Item")


class NotFiniteError(InputError):
    pass


def batch_tokens(device: torch.device) -> int:
    return BATCH_TOKENS.get(device.type, ACCELERATOR_BATCH_TOKENS)


def padded(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    matrix = np.full((len(rows), width), filler, dtype=np.int64)
    for line, row in zip(matrix, rows, strict=True):
        line[: len(row)] = row
    return torch.from_numpy(matrix)


def as_batch(sequences: Sequence[Sequence[int]], pad_token_id: int, device: torch.device | None = None) -> Batch:
    mask = padded([[1] * len(ids) for ids in sequences], 0)
    return {"input_ids": padded(sequences, pad_token_id).to(device), "attention_mask": mask.to(device)}


def checked(outputs: Tensor, model: PreTrainedModel) -> Tensor:
    if not outputs.isfinite().all():
        raise NotFiniteError(
            f"{model.name_or_path} gives NaN or infinity, so its weights are damaged. Train or copy it again."
        )
    return outputs.float().cpu()


def batches(model: PreTrainedModel, sequences: Sequence[list[int]]) -> Iterator[tuple[list[int], Batch]]:
    """Each with the numbers of its sequences. The longest come first, so that batches are even."""
    order, start = sorted(range(len(sequences)), key=lambda number: -len(sequences[number])), 0
    while start < len(order):
        numbers = order[start : start + max(1, batch_tokens(model.device) // len(sequences[order[start]]))]
        yield numbers, as_batch([sequences[number] for number in numbers], model.config.pad_token_id, model.device)
        start += len(numbers)


@torch.inference_mode()
def run_sequences(model: PreTrainedModel, sequences: Sequence[list[int]], forward: Forward) -> list[Tensor]:
    """Each one's row of what `forward` returns."""
    rows: dict[int, Tensor] = {}
    for numbers, batch in batches(model, sequences):
        rows.update(zip(numbers, checked(forward(model, batch), model), strict=True))
    return [rows[number] for number in range(len(rows))]


def run_encoded(model: PreTrainedModel, encoded: Sequence[Encoded], forward: Forward) -> list[list[Tensor]]:
    outputs = iter(run_sequences(model, [ids for item in encoded for ids in item.sequences], forward))
    return [list(itertools.islice(outputs, len(item.sequences))) for item in encoded]


def in_chunks(items: Sequence[Item], size: int, description: str) -> Iterator[Sequence[Item]]:
    """Enough to fill batches, and few enough for the bar to move."""
    with progress_bar(len(items), description, "row", hidden=len(items) <= size, delay=2, leave=False) as bar:
        for start in range(0, len(items), size):
            yield (chunk := items[start : start + size])
            bar.update(len(chunk))
