"""A run on short blocks ends with long ones, so that the model reads as many tokens as it has positions."""

import multiprocessing
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..runs.batches import TrainingRow
from .data import MaskedBlocks
from .recipes import FULL_LENGTH


class LongEnding(TrainerCallback):
    """The run's items. In the last `share` of its steps they are long, and as many fewer: the other slots are empty."""

    def __init__(self, blocks: MaskedBlocks, block_length: int, batch_size: int, share: float) -> None:
        self.blocks, self.batch_size, self.share = blocks, batch_size, share
        self.slots_per_row = round(FULL_LENGTH / block_length)
        # Under `minutes`, this moves with the clock. Loader processes share it.
        self.first_long_step = multiprocessing.RawValue("q", 2**62)

    def __getitem__(self, item: int) -> TrainingRow | None:
        step, slot = divmod(item, self.batch_size)
        if step < self.first_long_step.value:
            return self.blocks[item]
        return None if slot % self.slots_per_row else self.blocks.continued(item, FULL_LENGTH)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.first_long_step.value = int((1 - self.share) * state.max_steps)

    on_step_end = on_train_begin
