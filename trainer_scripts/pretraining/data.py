"""Masked blocks to train on, and the held-out ones that measure what the model has learned."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from modeling_roberta_repro.inputs import IGNORED
from modeling_roberta_repro.masking import Ids, Masker, pad_masked_rows
from tokenization.errors import InputError
from tokenization.literal import literal_encoder

from ..corpus.prepared import REMEDY, Prepared, is_block
from ..inference.language_scores import WordInContext, sample_words, score_words
from ..inference.torch_engine import TorchEngine
from ..runs.batches import TrainingRow, shuffled
from ..runs.processes import Processes
from ..tasks.shared.encoding import TextEncoder
from .seen_text import paragraphs_of

if TYPE_CHECKING:
    import datasets


# About 4,000 hidden tokens: a loss good to about 0.05, at a cost that a CPU can pay many times a run.
SCORED_TOKENS = 32_768
FEWEST_TARGETS, MOST_PASSES = 200, 50
BLOCKS_PER_PASSAGE = 100


class MaskedBlocks:
    """Epoch after epoch of blocks, each epoch in a new order and under new masks."""

    def __init__(self, blocks: "datasets.Dataset", masker: Masker, seed: int) -> None:
        self.blocks, self.masker, self.seed = blocks, masker, seed
        self.start_id = blocks.data.fast_slice(0, 1)["input_ids"][0][0].as_py()
        self.split_tokens: Callable[[Ids, np.random.Generator], Ids] | None = None

    def __getitem__(self, item: int) -> TrainingRow:
        epoch, block = self._place(item)
        return self._masked(self._ids(block), epoch, block)

    def continued(self, item: int, length: int) -> TrainingRow:
        """The item's block, with the text that follows it, up to `length` tokens."""
        epoch, block = self._place(item)
        parts = [self._ids(block)]
        while sum(map(len, parts)) < length:
            parts.append(self._ids((block + len(parts)) % len(self.blocks))[1:])
        return self._masked(np.append(np.concatenate(parts)[: length - 1], parts[0][-1]), epoch, block)

    def _place(self, item: int) -> tuple[int, int]:
        epoch, place = divmod(item, len(self.blocks))
        return epoch, shuffled(place, len(self.blocks), f"{self.seed} {epoch}")

    def _ids(self, block: int) -> Ids:
        ids: Ids = self.blocks.data.fast_slice(block, 1)["input_ids"][0].values.to_numpy()
        if not is_block(ids, self.start_id):
            raise InputError(f"Block {block:,} of the prepared data is damaged. {REMEDY}")
        return ids

    def _masked(self, ids: Ids, epoch: int, block: int) -> TrainingRow:
        chance = np.random.default_rng([self.seed, epoch, block])
        masked, labels = self.masker(self.split_tokens(ids, chance) if self.split_tokens else ids, chance)
        return {"input_ids": masked, "attention_mask": np.ones_like(masked), "labels": labels}


class RowPadder:
    """The collator for rows that are masked already."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.pad_token_id = tokenizer.pad_token_id
        # A process with no work still has to join the gradient exchange. This adds nothing to it.
        self.filler = {"input_ids": [tokenizer.cls_token_id], "attention_mask": [1], "labels": [IGNORED]}

    def __call__(self, rows: Sequence[TrainingRow | None]) -> dict[str, Tensor]:
        return pad_masked_rows([row for row in rows if row is not None] or [self.filler], self.pad_token_id)


def unigram_log_probabilities(data: Prepared) -> Tensor:
    """From the training split's counts plus one. Special tokens are never targets, so their counts are left out."""
    counts = torch.from_numpy(data.token_counts).double()
    counts[data.tokenizer.all_special_ids] = 0
    return ((counts + 1) / (counts + 1).sum()).log().float()


class HeldOut:
    """A fixed sample of the validation split under fixed masks, whatever the run's seed and masking.

    Only `<mask>` positions are scored: a tenth of all targets are visible, and copying those is free.
    """

    def __init__(self, data: Prepared) -> None:
        self.tokenizer, self.blocks, self.pad = data.tokenizer, data.blocks["validation"], RowPadder(data.tokenizer)
        self.rows: list[TrainingRow] = []
        items = MaskedBlocks(self.blocks, Masker(data.tokenizer), seed=0)
        self.tokens = self.targets = 0
        for item in range(MOST_PASSES * len(items.blocks)):
            if self.tokens >= SCORED_TOKENS or (item >= len(items.blocks) and self.targets >= FEWEST_TARGETS):
                break
            row = items[item]
            hidden = row["input_ids"] == data.tokenizer.mask_token_id
            self.rows.append({**row, "labels": np.where(hidden, row["labels"], IGNORED)})
            self.tokens, self.targets = self.tokens + len(hidden), self.targets + int(hidden.sum())
        labels = np.concatenate([row["labels"] for row in self.rows])
        self.unigram_loss = -unigram_log_probabilities(data)[labels[labels != IGNORED]].mean().item()

    @cached_property
    def words(self) -> list[WordInContext]:
        """A sample of the words of the held-out blocks."""
        decode = literal_encoder(self.tokenizer).decode

        def text_of(blocks: list[list[int]]) -> str:
            return " ".join(decode(ids) for block in blocks for ids in paragraphs_of(block, self.tokenizer))

        return sample_words(text_of(batch["input_ids"]) for batch in self.blocks.iter(BLOCKS_PER_PASSAGE))

    def bits_per_character(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> float:
        """As `evaluate` measures it. Any model gets the same words, whatever its tokenizer."""
        encoder = TextEncoder(tokenizer, model.config)
        return score_words(self.words, encoder, TorchEngine(model.eval())).bits_per_character

    @torch.no_grad()
    def masked_loss(self, model: PreTrainedModel, batch_size: int, processes: Processes) -> float:
        model.eval()
        share, total = self.rows[processes.rank :: processes.count], 0.0
        for start in range(0, len(share), batch_size):
            batch = {name: x.to(model.device) for name, x in self.pad(share[start : start + batch_size]).items()}
            # Weighted here, since the stock class, which the study scores too, ignores `num_items_in_batch`.
            if targets := int((batch["labels"] != IGNORED).sum()):
                total += model(**batch, sparse_prediction=True).loss.item() * targets / self.targets
        return processes.sum([total])[0]
