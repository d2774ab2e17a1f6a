"""Telling the user early how long a fine-tuning run will take, and what a shorter one would cost."""

import logging
from time import monotonic
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments

from ..results import duration
from ..runs.progress import Progress
from .recipes import FinetuningRecipe

log = logging.getLogger(__name__)

TIMED_SECONDS, LONG_SECONDS = 20, 600


class Forecast(Progress):
    """It times the steps that follow the first, which is slow."""

    def __init__(self, show_bar: bool, epoch_steps: int) -> None:
        super().__init__(show_bar)
        self.epoch_steps, self.is_made = epoch_steps, False
        self.first: tuple[int, float] | None = None  # A step, and when it ended.

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        super().on_step_end(args, state, control)
        self.first = self.first or (state.global_step, monotonic())
        steps, seconds = state.global_step - self.first[0], monotonic() - self.first[1]
        if steps and seconds >= TIMED_SECONDS and not self.is_made:
            self.is_made = True
            self._tell(seconds / steps, state.max_steps - self.first[0] + 1)

    def _tell(self, step_seconds: float, steps: int) -> None:
        if steps * step_seconds < LONG_SECONDS:
            return
        message = f"At this speed, training takes about {duration(steps * step_seconds)}."
        fewest = FinetuningRecipe.fewest_epochs
        if fewest * self.epoch_steps < steps:
            message += (
                f" A new run with `epochs` {fewest} would take {duration(fewest * self.epoch_steps * step_seconds)}. "
                "With roberta-base, that scored as well on two tasks of 3,700 and 8,500 rows. With fewer, it may not."
            )
        log.info(message)
