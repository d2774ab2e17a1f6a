"""The training data as one long list of masked blocks, in which item i depends only on the seed and i."""

import hashlib
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from modeling_roberta_repro.collator import pad_masked_rows
from modeling_roberta_repro.losses import IGNORED
from modeling_roberta_repro.masking import Masker

Row = dict[str, Any]


class MaskedBlocks:
    """Epoch after epoch of blocks, each epoch in a new order and under new masks."""

    def __init__(self, blocks: datasets.Dataset, masker: Masker, seed: int) -> None:
        self.blocks, self.masker, self.seed = blocks, masker, seed

    def __getitem__(self, item: int) -> Row:
        epoch, place = divmod(item, len(self.blocks))
        block = shuffled(place, len(self.blocks), f"{self.seed} {epoch}")
        ids = self.blocks.data.fast_slice(block, 1)["input_ids"][0].values.to_numpy()
        masked, labels = self.masker(ids, np.random.default_rng([self.seed, epoch, block]))
        return {"input_ids": masked, "attention_mask": np.ones_like(masked), "labels": labels}


class TrainingSteps(torch.utils.data.Dataset[Row | None]):
    """`MaskedBlocks` as `Trainer` reads them: `slots` items a step, in order, from `first_step` on.

    A batch need not divide among processes and micro-batches. The slots left over are empty.
    """

    def __init__(self, items: MaskedBlocks, batch_size: int, slots: int, steps: int, first_step: int) -> None:
        self.items, self.batch_size, self.slots, self.steps, self.first_step = (
            items,
            batch_size,
            slots,
            steps,
            first_step,
        )

    def __len__(self) -> int:
        return self.steps * self.slots

    def __getitem__(self, index: int) -> Row | None:
        step, slot = divmod(index, self.slots)
        return self.items[(self.first_step + step) * self.batch_size + slot] if slot < self.batch_size else None


class RowPadder:
    """The collator for rows that are masked already."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.pad_token_id = tokenizer.pad_token_id
        # A process with no work still has to join the gradient exchange. This adds nothing to it.
        self.filler = {"input_ids": [tokenizer.cls_token_id], "attention_mask": [1], "labels": [IGNORED]}

    def __call__(self, rows: Sequence[Row | None]) -> dict[str, Tensor]:
        return pad_masked_rows([row for row in rows if row is not None] or [self.filler], self.pad_token_id)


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
