"""`minutes`: the run's last step, and the place in its schedule, follow the clock."""

import statistics
import time
from collections import deque
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..checkpoints.older_formats import estimated_clock
from .processes import Processes

RECENT_STEPS = 15
MOST_STEPS = 2**32
KEY = "Clock"  # In a checkpoint's `trainer_state.json`, under "stateful_callbacks".


class Clock(TrainerCallback):
    """Ends a run on time. What is left of `Trainer`'s schedule, made for `planned` steps, is spread over the time left.

    The first `counted` steps are not stretched, for a warm-up that was asked for in steps.
    """

    def __init__(
        self, seconds: float, planned: int, most: int, counted: int, stored: TrainerState | None, processes: Processes
    ) -> None:
        self.budget, self.planned, self.most, self.counted, self.processes = seconds, planned, most, counted, processes
        self.last_step = stored.max_steps if stored else min(max(planned, 2), most)  # The first step is a measure.
        self.spent = 0.0
        if stored:
            clock = stored.stateful_callbacks.get(KEY) or estimated_clock(stored.global_step, stored.max_steps, seconds)
            self.spent = clock["seconds"]
        self.recent: deque[float] = deque(maxlen=RECENT_STEPS)
        self.evaluation_seconds = 0.0
        self.place = 0.0  # In the schedule, where `_spread` last put it.

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.read_at = time.monotonic()
        self._note(state)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.evaluation_seconds = self._lap()  # The run ends with one more.
        self._note(state)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, lr_scheduler: Any, **_: Any
    ) -> None:
        self.recent.append(self._lap())
        if state.global_step < self.last_step:
            affordable = (self.budget - self.spent - self.evaluation_seconds) / statistics.median(self.recent)
            agreed = self.processes.sum([affordable if self.processes.is_first else 0])[0]
            self.last_step = min(state.global_step + max(1, round(agreed)), self.most)
            if state.global_step > self.counted:
                self._spread(getattr(lr_scheduler, "scheduler", lr_scheduler), self.last_step - state.global_step)
        self._note(state)

    def _spread(self, scheduler: Any, steps_left: int) -> None:
        if isinstance(scheduler, LambdaLR):  # The others follow the loss, not the step.
            # `Trainer` has moved the schedule on by one, unless fp16's scaler skipped the update.
            place = max(self.place, scheduler.last_epoch - 1)
            scheduler.last_epoch = place + (self.planned - place) / (steps_left + 1) - 1  # type: ignore[assignment]
            scheduler.step()
            self.place = scheduler.last_epoch

    def _lap(self) -> float:
        before, self.read_at = self.read_at, time.monotonic()
        self.spent += self.read_at - before
        return self.read_at - before

    def _note(self, state: TrainerState) -> None:
        state.max_steps = self.last_step
        state.stateful_callbacks[KEY] = {"seconds": self.spent}
