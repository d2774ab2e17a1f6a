"""Has the model learned anything? Its loss on hidden tokens, beside that of word frequencies alone."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from modeling_roberta_repro.inputs import IGNORED
from modeling_roberta_repro.masking import Masker
from tokenization.corpus.prepared import Prepared

from ..runs.order import TrainingRow
from ..runs.processes import Processes
from .data import MaskedBlocks, RowPadder

# About 4,000 hidden tokens: a loss good to about 0.05, at a cost that a CPU can pay many times a run.
SCORED_TOKENS = 32_768
FEWEST_TARGETS, MOST_PASSES = 200, 50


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
        self.pad = RowPadder(data.tokenizer)
        self.rows: list[TrainingRow] = []
        items = MaskedBlocks(data.blocks["validation"], Masker(data.tokenizer), seed=0)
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

    @torch.no_grad()
    def masked_loss(self, model: PreTrainedModel, batch_size: int, processes: Processes) -> float:
        model.eval()
        share, total = self.rows[processes.rank :: processes.count], 0.0
        for start in range(0, len(share), batch_size):
            batch = {name: x.to(model.device) for name, x in self.pad(share[start : start + batch_size]).items()}
            # Weighted here, since the stock class, which the study scores too, ignores `num_items_in_batch`.
            if targets := int((batch["labels"] != IGNORED).sum()):
                total += model(**batch, _loss_only=True).loss.item() * targets / self.targets
        return processes.sum([total])[0]
