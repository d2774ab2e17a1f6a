"""`Trainer` with a stopwatch that stands still while the model is scored."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.data import Dataset
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from trainer_scripts.hardware import choose_device, has_bf16, wait_for
from trainer_scripts.pretraining.data import HeldOut
from trainer_scripts.pretraining.plan import OPTIMIZER_FIELDS
from trainer_scripts.pretraining.recipes import Recipe
from trainer_scripts.runs.processes import Processes

Curve = list[tuple[int, float, float]]  # Tokens seen, seconds spent and `masked_loss`.


class Scorer(TrainerCallback):
    """Scores `model` whenever `is_due(step)`."""

    def __init__(
        self,
        model: PreTrainedModel,
        held_out: HeldOut,
        tokens_per_step: float,
        is_due: Callable[[int], bool],
    ) -> None:
        self.model, self.held_out, self.tokens_per_step = model, held_out, tokens_per_step
        self.is_due = is_due
        self.curve: Curve = []
        self.seconds = 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: Any, control: Any, **_: Any) -> None:
        wait_for(args.device)
        self.seconds += time.perf_counter() - self.started
        if self.is_due(state.global_step):
            loss = self.held_out.masked_loss(self.model, 32, Processes())
            self.curve.append((round(state.global_step * self.tokens_per_step), self.seconds, loss))
        self.started = time.perf_counter()


def train(
    model: nn.Module,
    rows: Dataset[Any],
    collate: Callable[..., Any],
    recipe: Recipe,
    scorer: Scorer,
    *callbacks: TrainerCallback,
    **fields: Any,
) -> Curve:
    """`fields` go to `TrainingArguments`, and win over the recipe."""
    device = choose_device(None)
    defaults = {name: getattr(recipe, name) for name in OPTIMIZER_FIELDS} | {"warmup_steps": recipe.warmup_share}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            **defaults | fields,
            use_cpu=device.type == "cpu",
            bf16=has_bf16(device),
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, collate, rows, callbacks=[*callbacks, scorer])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return scorer.curve
