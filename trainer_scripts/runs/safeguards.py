"""What keeps a run safe between steps: whole checkpoints, a save on a signal, and a stop on NaN."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tokenization.errors import InputError

from .folder import RunFolder
from .processes import Processes

log = logging.getLogger(__name__)

SAVE_SECONDS = 600


class Interrupted(KeyboardInterrupt):
    """A signal ended the training early, with its checkpoints in order."""

    signal = 0


class Safeguards(TrainerCallback):
    def __init__(
        self, folder: RunFolder, processes: Processes, keep: int, save_by_the_clock: bool, saves: bool
    ) -> None:
        self.folder, self.processes, self.keep, self.saves = folder, processes, keep, saves
        self.save_seconds = SAVE_SECONDS if save_by_the_clock else math.inf
        self.received_signal = 0
        self.stopping = False
        self.best_step: int | None = None  # Its checkpoint is never pruned.
        self.step_loss: torch.Tensor | float = 0.0
        self.saved_step, self.saved_at = 0, time.monotonic()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Note Ctrl-C and SIGTERM, to act on them at the next safe moment. A handler may run in mid-update."""

        def note(number: int, _: object) -> None:
            self.received_signal = number

        is_main = threading.current_thread() is threading.main_thread()  # No other may set a handler.
        earlier = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def last_good(self) -> str:
        checkpoints = self.folder.checkpoints()
        return f"The last good checkpoint is {checkpoints[-1]}. " if checkpoints else "There is no checkpoint yet. "

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.saved_step = state.global_step
        state.compute_steps(args, state.max_steps)  # A resumed state holds the earlier command's intervals.

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Dropout then depends on the step alone, not on what else drew numbers before or since a restart.
        entropy = [args.seed, state.global_step, self.processes.rank]
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        self.step_loss = 0.0

    def on_substep_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # In mid-accumulation the weights are still those of the last step, so that step can be saved now.
        if self.processes.sum([self.received_signal])[0]:
            self._stop(state, control)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, model: PreTrainedModel, **_: Any
    ) -> None:
        overdue = time.monotonic() - self.saved_at > self.save_seconds
        signalled, due, loss = self.processes.sum([self.received_signal, overdue, float(self.step_loss)])
        finished = state.global_step >= state.max_steps
        control.should_save |= bool(due) or finished
        if finished:
            control.should_log = control.should_evaluate = True
        elif signalled:
            self._stop(state, control)
        if not math.isfinite(loss) or (control.should_save and not all(p.isfinite().all() for p in model.parameters())):
            raise self.diverged(state.global_step)
        control.should_save &= self.saves

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        if not all(map(math.isfinite, metrics.values())):
            raise self.diverged(state.global_step)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.processes.sum([0])  # Every process has written its part.
        self.processes.on_first(lambda: self.folder.adopt_checkpoint(state.global_step, self.keep, self.best_step))
        self.saved_step, self.saved_at = state.global_step, time.monotonic()

    def diverged(self, step: int) -> InputError:
        return InputError(
            f"training diverged at step {step:,}: the loss or the weights are NaN or infinite. "
            f"{self.last_good()}Start a new run with a lower `learning_rate`."
        )

    def _stop(self, state: TrainerState, control: TrainerControl) -> None:
        log.info("Stopping.")
        self.stopping = control.should_training_stop = True
        control.should_save, control.should_evaluate = self.saves and state.global_step > self.saved_step, False
