"""What a fine-tuning run is to compute: the user's flags, with the gaps filled from the recipe."""

import math
from argparse import Namespace
from dataclasses import asdict, dataclass
from typing import Any

from transformers import PreTrainedConfig

from tokenization.errors import InputError

from ..checkpoints.loading import nearest_size
from ..pretraining.recipes import FINETUNING
from ..runs.options import binding, given_batch_size, sets_batch_size
from ..tasks.task import Task
from .data import FinetuningData

SETTINGS = ("task", "epochs", "batch_size", "max_length", "lora", "seed", "save_as")


@dataclass(frozen=True)
class FinetuningPlan:
    model: str  # A digest of the content, as are `train` and `eval`.
    train: str
    eval: str | None
    task: str
    epochs: float
    batch_size: int
    max_length: int
    lora_rank: int | None
    seed: int
    save_as: str
    chosen_by: str
    arguments: dict[str, Any]  # For `TrainingArguments`.

    def settings(self) -> dict[str, Any]:
        aliases = {"lora": bool(self.lora_rank), "num_train_epochs": self.epochs}
        return {**asdict(self), **self.arguments, **aliases, "metric_for_best_model": self.chosen_by}

    def epoch_steps(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def steps(self, rows: int) -> int:
        return int(self.arguments.get("max_steps") or math.ceil(self.epochs * self.epoch_steps(rows)))


def requested_settings(options: Namespace, fields: dict[str, Any], plan: FinetuningPlan) -> dict[str, Any]:
    """The flags as they were typed, with None for those left out and digests in place of paths."""
    typed = {name: getattr(options, name) for name in SETTINGS}
    if sets_batch_size(fields):
        typed["batch_size"] = plan.batch_size
    return {**typed, "model": plan.model, "train": plan.train, "eval": plan.eval, **binding(fields)}


def make_plan(
    options: Namespace,
    fields: dict[str, Any],
    task: Task,
    data: FinetuningData,
    config: PreTrainedConfig,
    model_digest: str,
    processes: int,
) -> FinetuningPlan:
    recipe, given = FINETUNING[nearest_size(config)], binding(fields)
    if sum(map(bool, [options.epochs, given.get("num_train_epochs"), given.get("max_steps")])) > 1:
        raise InputError("Give only one of --epochs, --num_train_epochs and --max_steps.")
    batch_size = given_batch_size(options.batch_size, fields, processes) or recipe.batch_size
    work = data.tokens + recipe.step_tokens * len(data.rows) / batch_size
    affordable = min(max(int(recipe.token_budget / work), recipe.fewest_epochs), recipe.most_epochs)
    rate = recipe.lora_learning_rate if options.lora else recipe.learning_rate * task.rate_factor
    defaults = {
        "learning_rate": float(f"{rate:.2g}"),
        "lr_scheduler_type": "linear",
        "warmup_steps": recipe.warmup_share,
        "weight_decay": task.weight_decay,
        **{name: getattr(recipe, name) for name in ("max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon")},
    }
    return FinetuningPlan(
        model=model_digest,
        train=data.train_digest,
        eval=data.eval_digest,
        task=task.name,
        epochs=given.pop("num_train_epochs", None) or options.epochs or affordable,
        batch_size=batch_size,
        max_length=task.encoder.max_length,
        lora_rank=recipe.lora_rank if options.lora else None,
        seed=options.seed or 0,
        save_as=options.save_as or "roberta-repro",
        chosen_by=given.pop("metric_for_best_model", task.chosen_by).removeprefix("eval_"),
        arguments=defaults | given,
    )
