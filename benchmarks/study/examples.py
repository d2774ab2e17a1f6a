"""What an arm trains on: the product's blocks and masker, with BERT's static masks and segment pairs on top."""

import numpy as np
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase

from modeling_roberta_repro.masking import Masker
from trainer_scripts.runs.batches import TrainingRow, shuffled

from .arms import Arm

SHORT_PIECES = 4


def cut(row: TrainingRow, pieces: int) -> list[TrainingRow]:
    names = ("input_ids", "attention_mask", "labels")
    parts = zip(*(np.array_split(row[name], pieces) for name in names), strict=True)
    return [dict(zip(names, part, strict=True)) for part in parts]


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


class Steps(Dataset[TrainingRow | None]):
    """`examples` as `Trainer` reads them, `slots` to a step. A step with a smaller batch leaves some empty."""

    def __init__(self, examples: Examples, steps: int, batch_size: int) -> None:
        self.examples, arm = examples, examples.arm
        growth = np.linspace(0.5, 1.5, steps) if arm.grows == "batch" else np.ones(steps)
        self.starts = np.round(batch_size * np.append(0, growth.cumsum())).astype(int)
        self.slots, self.steps = int(np.diff(self.starts).max()), steps
        self.short_steps = steps // 2 if arm.grows == "length" else 0

    def __len__(self) -> int:
        return self.steps * self.slots

    def __getitem__(self, index: int) -> TrainingRow | None:
        step, slot = divmod(index, self.slots)
        if (item := int(self.starts[step]) + slot) >= self.starts[step + 1]:
            return None
        return {**self.examples[item], "pieces": SHORT_PIECES if step < self.short_steps else 1}
