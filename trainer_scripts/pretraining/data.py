"""The training data as one long list of masked blocks, in which item i depends only on the seed and i."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from modeling_roberta_repro.collator import pad_masked_rows
from modeling_roberta_repro.inputs import IGNORED
from modeling_roberta_repro.masking import Masker
from tokenization.corpus.prepared import REMEDY, is_block
from tokenization.errors import InputError

from ..runs.order import TrainingRow, shuffled

if TYPE_CHECKING:
    import datasets


class MaskedBlocks:
    """Epoch after epoch of blocks, each epoch in a new order and under new masks."""

    def __init__(self, blocks: "datasets.Dataset", masker: Masker, seed: int) -> None:
        self.blocks, self.masker, self.seed = blocks, masker, seed
        self.start_id = blocks.data.fast_slice(0, 1)["input_ids"][0][0].as_py()

    def __getitem__(self, item: int) -> TrainingRow:
        epoch, place = divmod(item, len(self.blocks))
        block = shuffled(place, len(self.blocks), f"{self.seed} {epoch}")
        ids = self.blocks.data.fast_slice(block, 1)["input_ids"][0].values.to_numpy()
        if not is_block(ids, self.start_id):
            raise InputError(f"Block {block:,} of the prepared data is damaged. {REMEDY}")
        masked, labels = self.masker(ids, np.random.default_rng([self.seed, epoch, block]))
        return {"input_ids": masked, "attention_mask": np.ones_like(masked), "labels": labels}


class RowPadder:
    """The collator for rows that are masked already."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.pad_token_id = tokenizer.pad_token_id
        # A process with no work still has to join the gradient exchange. This adds nothing to it.
        self.filler = {"input_ids": [tokenizer.cls_token_id], "attention_mask": [1], "labels": [IGNORED]}

    def __call__(self, rows: Sequence[TrainingRow | None]) -> dict[str, Tensor]:
        return pad_masked_rows([row for row in rows if row is not None] or [self.filler], self.pad_token_id)
