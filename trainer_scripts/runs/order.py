"""The order of the training data, which depends on the seed alone. Resuming is a seek."""

import hashlib
from typing import Any, Protocol

import torch

TrainingRow = dict[str, Any]


class Items(Protocol):
    def __getitem__(self, item: int) -> TrainingRow: ...


class Epochs:
    """`rows` again and again, each time in a new order. An epoch is filled up to `length` from its own start."""

    def __init__(self, rows: list[TrainingRow], length: int, seed: int) -> None:
        self.rows, self.length, self.seed = rows, length, seed

    def __getitem__(self, item: int) -> TrainingRow:
        epoch, place = divmod(item, self.length)
        return self.rows[shuffled(place % len(self.rows), len(self.rows), f"{self.seed} {epoch}")]


class TrainingSteps(torch.utils.data.Dataset[TrainingRow | None]):
    """Endless `items` as `Trainer` reads them: `slots` items a step, in order, from `first_step` on.

    A batch need not divide among processes and micro-batches. The slots left over are empty.
    """

    def __init__(self, items: Items, batch_size: int, slots: int, steps: int, first_step: int) -> None:
        self.items, self.batch_size, self.slots, self.steps, self.first_step = (
            items,
            batch_size,
            slots,
            steps,
            first_step,
        )

    def __len__(self) -> int:
        return self.steps * self.slots

    def __getitem__(self, index: int) -> TrainingRow | None:
        step, slot = divmod(index, self.slots)
        return self.items[(self.first_step + step) * self.batch_size + slot] if slot < self.batch_size else None


def shuffled(place: int, count: int, key: str) -> int:
    """Element `place` of a permutation of range(count).

    A Feistel network needs no table, which at 160 GB of text would cost every process 640 MB.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(place, 1 << half)
        for turn in range(6):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(noise) % (1 << half)
        place = left << half | right
        if place < count:
            return place
