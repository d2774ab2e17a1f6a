"""What an arm trains on: the product's blocks and masker, with BERT's static masks and segment pairs on top."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from modeling_roberta_repro.masking import Masker
from trainer_scripts.runs.batches import TrainingRow, shuffled

from .arms import Arm


class Examples:
    """Item i depends on the arm, the seed and i alone."""

    def __init__(self, blocks: list[list[int]], tokenizer: PreTrainedTokenizerBase, arm: Arm, seed: int) -> None:
        self.blocks, self.masker, self.arm, self.seed = blocks, Masker(tokenizer, arm.mask_share), arm, seed
        self.end = tokenizer.sep_token_id

    def __getitem__(self, item: int) -> TrainingRow:
        epoch, place = divmod(item, len(self.blocks))
        block = shuffled(place, len(self.blocks), f"{self.seed} {epoch}")
        random = np.random.default_rng([self.seed, epoch % self.arm.masks if self.arm.masks else epoch, block])
        ids, is_next = self._pair(block, random) if self.arm.inputs == "pairs" else (self.blocks[block], None)
        masked, labels = self.masker(ids, random)
        return {"input_ids": masked, "attention_mask": np.ones_like(masked), "labels": labels, "is_next": is_next}

    def _pair(self, block: int, random: np.random.Generator) -> tuple[list[int], bool]:
        """Cut a block of one document in two. Half of the time, the end of another block replaces its second part.

        Either way the cut falls between any two tokens, so that its place gives nothing away.
        """
        ids, is_next = self.blocks[block], bool(random.random() < 0.5)
        source = ids if is_next else self.blocks[(block + random.integers(1, len(self.blocks))) % len(self.blocks)]
        cut = int(random.integers(2, max(3, min(len(ids), len(source)) - 1)))
        return [*ids[:cut], self.end, self.end, *source[cut:]], is_next
