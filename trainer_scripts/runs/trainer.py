"""The one place where Transformers' `Trainer` is set up. Each kind of training supplies a `Training`."""

import itertools
import math
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.integrations import TensorBoardCallback

from modeling_roberta_repro.native import int16_products

from .batches import BatchSplit, Items, TrainingSteps, rows_that_fit
from .clock import Clock
from .folder import RunFolder
from .options import in_steps, training_arguments
from .progress import Progress
from .safeguards import Interrupted, Safeguards

if TYPE_CHECKING:
    from .run import Run

History = list[dict[str, Any]]


class TimeLimit(NamedTuple):
    minutes: float
    most_steps: int


class Training(ABC):
    """A model and its data, from the first step or the latest checkpoint to the last step."""

    kept_checkpoints: ClassVar[int] = 1

    # A subclass sets these when it is made.
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase | None = None  # To save in each checkpoint.
    items: Items  # Endless training rows.
    collate: Callable[..., dict[str, Any]]
    split: BatchSplit
    passes_per_step: float  # The share of the data that one step sees.
    custom_loss: Callable[[nn.Module, dict[str, Any]], Tensor] | None = None  # In place of the model's own.
    is_trial: bool = False  # Then the model is not wanted afterwards, and nothing is saved.

    def __init__(self, run: "Run[Any, Any]", batch_size: int, seed: int) -> None:
        self.run, self.processes, self.batch_size, self.seed = run, run.processes, batch_size, seed

    @abstractmethod
    def arguments(self, steps: int, given: dict[str, Any], stored: TrainerState | None) -> dict[str, Any]:
        """The fields of `TrainingArguments`: the `given` ones over this kind's defaults. `stored` is a checkpoint's."""

    @abstractmethod
    def evaluate(self, trainer: "GuardedTrainer") -> dict[str, float]:
        """Score the model on held-out data, and return what `trainer.report` makes of the scores."""

    def progress(self, show_bar: bool) -> Progress:
        """The callback that tells the user how the run is going."""
        return Progress(show_bar)

    def saves_by_the_clock(self) -> bool:
        return not {"save_steps", "save_strategy"} & set(self.run.fields)

    def best_step(self, history: History) -> int | None:
        """A step whose checkpoint must be kept."""
        return None

    def rate_factor(self, name: str) -> float:
        """What the learning rate is multiplied by for the parameter of this name."""
        return 1.0

    def callbacks(self) -> list[TrainerCallback]:
        """This kind's own. They come after the clock, and so see the run's last step as it stands."""
        return []

    def most_rows(self, model: PreTrainedModel, length: int) -> int:
        """The largest micro-batch: the user's, or as many sequences of this length as fit."""
        given: int | None = self.run.fields.get("per_device_train_batch_size")
        return given or self.processes.on_first(lambda: rows_that_fit(model, length, self.run.device))

    def train(self, steps: int, checkpoint: Path | None, time_limit: TimeLimit | None = None) -> History:
        """Returns the log of the whole run. Under a `time_limit`, the schedule of `steps` is fitted to the time."""
        run, processes = self.run, self.processes
        stored = TrainerState.load_from_json(str(checkpoint / "trainer_state.json")) if checkpoint else None
        if stored and stored.global_step >= stored.max_steps:
            return list(stored.log_history)

        fields = self.arguments(steps, in_steps(run.fields, math.ceil(round(1 / self.passes_per_step, 6))), stored)
        arguments = _complete_arguments(fields, run.folder, steps, self.seed, self.split)
        callbacks: list[TrainerCallback] = []
        if time_limit:
            minutes, arguments.max_steps = time_limit
            callbacks.append(Clock(60 * minutes, steps, arguments.max_steps, self.counted_warmup, stored, processes))
        callbacks += self.callbacks()
        if processes.is_first:
            callbacks.append(self.progress(show_bar=not run.fields.get("disable_tqdm")))
        keep = run.fields.get("save_total_limit", self.kept_checkpoints)
        safeguards = Safeguards(run.folder, processes, keep, self.saves_by_the_clock(), saves=not self.is_trial)
        safeguards.best_step = self.best_step(stored.log_history if stored else [])

        first_step = stored.global_step if stored else 0
        trainer = GuardedTrainer(
            self,
            safeguards,
            scheduled_steps=steps,
            model=self.model,
            args=arguments,
            train_dataset=TrainingSteps(self.items, self.batch_size, self.split.slots, arguments.max_steps, first_step),
            eval_dataset=[],  # `evaluate` has its own.
            data_collator=self.collate,
            processing_class=self.tokenizer,
            callbacks=callbacks,
        )
        return trainer.train_safely(checkpoint)

    @property
    def counted_warmup(self) -> int:
        """The warm-up if the user gave it in steps, which the clock must not stretch. A share of the run gives 0."""
        return int(self.run.fields.get("warmup_steps", 0))


class GuardedTrainer(Trainer):
    """`Trainer` under `Safeguards`. It leaves scoring, and perhaps the loss, to a `Training`."""

    control: TrainerControl
    gradients_are_grouped = False

    def __init__(self, training: Training, safeguards: Safeguards, scheduled_steps: int, **options: Any) -> None:
        super().__init__(**options)
        self.training, self.safeguards, self.scheduled_steps = training, safeguards, scheduled_steps
        self.processes = safeguards.processes
        # The tokens of pretraining's blocks, and the time that took without scoring and saving.
        self.tokens: Tensor | int = 0
        self.seconds = 0.0
        if training.custom_loss:
            self.model_accepts_loss_kwargs = False  # So `Trainer` takes the mean over micro-batches and processes.
        self.add_callback(safeguards)
        self.remove_callback(PrinterCallback)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):  # Its default is inside `Trainer`'s own, temporary folder.
                callback.logging_dir = callback.logging_dir or str(safeguards.folder.path / "runs")

    def train_safely(self, checkpoint: Path | None) -> History:
        """Train, and return the log of the whole run, from before a resume too."""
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

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """`Trainer`'s optimizer, with each of its groups split by the parameters' rates."""
        is_new, optimizer = self.optimizer is None, super().create_optimizer(*args, **kwargs)
        factors = {weight: self.training.rate_factor(name) for name, weight in self.training.model.named_parameters()}
        if is_new and set(factors.values()) != {1.0}:
            groups, optimizer.param_groups = optimizer.param_groups, []
            # The plain rate comes first, since the first group's is logged.
            for factor, group in itertools.product(sorted(set(factors.values()), key=lambda x: (x != 1, x)), groups):
                if weights := [weight for weight in group["params"] if factors[weight] == factor]:
                    optimizer.add_param_group(group | {"params": weights, "lr": factor * group["lr"]})
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Make the schedule for the planned steps. Under a time limit, `max_steps` is only a bound."""
        return super().create_scheduler(self.scheduled_steps, optimizer)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        self.step_started = time.perf_counter()
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and not self.gradients_are_grouped:
            self._group_gradients(batches[0])
        return batches, count

    def _group_gradients(self, batch: dict[str, Any]) -> None:
        """Run one pass that is no step. DDP regroups the gradients after its first, and then sums in another order."""
        self.gradients_are_grouped, model = True, self.model_wrapped
        if self.processes.count > 1 and not self.args.ddp_find_unused_parameters:
            with torch.random.fork_rng([self.args.device] if self.args.device.type == "cuda" else []):
                self.compute_loss(model.train(), self._prepare_inputs(dict(batch))).backward()
            model.zero_grad()

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        if "attention_mask" in inputs:
            self.tokens += inputs["attention_mask"].sum()  # Reading it now would make a GPU wait.
        with int16_products(self.training.run.execution.in_int16):
            loss: Tensor = super().training_step(model, inputs, num_items_in_batch)
        self.safeguards.step_loss += loss
        return loss

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.training.custom_loss:
            return self.training.custom_loss(model, inputs)
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.seconds += time.perf_counter() - self.step_started
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self.step_started = time.perf_counter()

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        return self.training.evaluate(self)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log with our count of epochs. To `Trainer`, the whole run is one."""
        self.state.epoch = self.state.global_step * self.training.passes_per_step
        super().log(logs, start_time)

    def report(self, metrics: dict[str, float]) -> dict[str, float]:
        """Log held-out scores, and tell the callbacks."""
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def _complete_arguments(
    fields: dict[str, Any], folder: RunFolder, steps: int, seed: int, split: BatchSplit
) -> TrainingArguments:
    """`TrainingArguments` from a kind's fields, and those that every run fixes."""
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
        "per_device_train_batch_size": split.micro_batch,
        "gradient_accumulation_steps": split.accumulation,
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
