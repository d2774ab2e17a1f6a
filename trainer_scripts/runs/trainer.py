"""`Trainer` under `Safeguards`, reading a data set that is laid out step by step."""

import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PrinterCallback, Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import TensorBoardCallback

from .batches import Division
from .folder import RunFolder
from .options import training_arguments
from .progress import Progress
from .safeguards import Interrupted, Safeguards

History = list[dict[str, Any]]


class GuardedTrainer(Trainer):
    control: TrainerControl
    gradients_are_grouped = False

    def __init__(
        self, safeguards: Safeguards, passes_a_step: float, scheduled_steps: int | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.scheduled_steps = scheduled_steps
        self.safeguards, self.processes, self.passes_a_step = safeguards, safeguards.processes, passes_a_step
        self.add_callback(safeguards)
        self.remove_callback(PrinterCallback)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):  # Its default is inside `Trainer`'s own, temporary folder.
                callback.logging_dir = callback.logging_dir or str(safeguards.folder.path / "runs")

    def train_safely(self, checkpoint: Path | None) -> History:
        """Returns the log of the whole run, earlier sittings included."""
        safeguards = self.safeguards
        with safeguards.catching_signals():
            try:
                self.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
            except Exception as error:
                error.add_note(safeguards.last_good())
                raise
            finally:  # So that an error starts on a line of its own.
                if (progress := self.pop_callback(Progress)) and progress.bar is not None:
                    progress.bar.close()
        if safeguards.stopping:
            stop = Interrupted(
                f"Stopped after step {self.state.global_step:,} of {self.state.max_steps:,}. {safeguards.last_good()}"
                "Run the same call again to resume."
            )
            stop.signal = safeguards.received_signal or signal.SIGTERM
            raise stop
        return list(self.state.log_history)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Under `minutes`, `max_steps` is only a limit."""
        return super().create_scheduler(self.scheduled_steps or num_training_steps, optimizer)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and not self.gradients_are_grouped:
            self._group_gradients(batches[0]["input_ids"].ndim)
        return batches, count

    def _group_gradients(self, dimensions: int) -> None:
        """DDP regroups them after its first pass, and then sums in another order. So that pass is not a real step."""
        self.gradients_are_grouped, model = True, self.model_wrapped
        if self.processes.count > 1 and not self.args.ddp_find_unused_parameters:
            ids = torch.zeros(*[1] * (dimensions - 1), 2, dtype=torch.long, device=self.args.device)
            model.train()(input_ids=ids)[0].sum().backward()
            model.zero_grad()

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        loss: Tensor = super().training_step(model, inputs, num_items_in_batch)
        self.safeguards.step_loss += loss
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.state.epoch = self.state.global_step * self.passes_a_step  # To `Trainer`, the whole run is one epoch.
        super().log(logs, start_time)

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        """The end of `evaluate`."""
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def stored_state(checkpoint: Path) -> TrainerState:
    return TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))


def guarded_arguments(
    fields: dict[str, Any], folder: RunFolder, steps: int, seed: int, division: Division
) -> TrainingArguments:
    defaults = {
        "logging_steps": min(max(steps // 200, 1), 100),
        "dataloader_pin_memory": not fields.get("use_cpu") and torch.cuda.is_available(),
        "run_name": folder.path.resolve().name,
        "ddp_find_unused_parameters": False,
    }
    fixed = {
        "output_dir": str(folder.trainer_output),
        "hub_token": None,  # `Trainer` would store it in every checkpoint.
        "max_steps": steps,
        "seed": seed,
        "per_device_train_batch_size": division.micro_batch,
        "gradient_accumulation_steps": division.accumulation,
        # The data set starts at the resumed step by itself.
        "train_sampling_strategy": "sequential",
        "ignore_data_skip": True,
        "remove_unused_columns": False,
        # `Safeguards` prunes and stops on NaN, and `Progress` draws the bar.
        "save_total_limit": None,
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
    }
    return training_arguments(**{**defaults, **fields, **fixed})
