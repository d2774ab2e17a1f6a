"""The progress bar of a run."""

import logging
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..files.progress import progress_bar

log = logging.getLogger(__name__)


class Progress(TrainerCallback):
    """Shows a bar and the held-out scores, in place of `Trainer`'s own, which prints its log to standard output."""

    def __init__(self, show_bar: bool) -> None:
        self.show_bar = show_bar
        self.bar: Any = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar = progress_bar(state.max_steps, "Training", "step", not self.show_bar, initial=state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.total = state.max_steps  # It follows the clock under `minutes`.
        self.bar.update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if "loss" in logs:
            self.bar.set_postfix(loss=f"{logs['loss']:.2f}", refresh=False)
        if any(name.startswith("eval_") for name in logs):
            self.show_scores(state, logs)

    def show_scores(self, state: TrainerState, logs: dict[str, float]) -> None:
        scores = (f"{name.removeprefix('eval_')} {x:.4f}" for name, x in logs.items() if name.startswith("eval_"))
        log.info(f"epoch {state.epoch:.3g}: {', '.join(scores)}")
