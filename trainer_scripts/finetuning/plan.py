"""What a fine-tuning run is to compute: the user's settings, with the gaps filled from the recipe."""

import importlib.util
import math
from dataclasses import asdict, dataclass
from typing import Any

from transformers import PreTrainedConfig

from tokenization.errors import InputError

from ..checkpoints.loading import nearest_size
from ..checkpoints.saving import type_to_save
from ..runs.options import (
    check_keeps_last_step,
    check_one_budget,
    check_scores_in_own_batches,
    deciding_fields,
    given_batch_size,
    requested,
)
from ..settings import FinetuneSettings
from ..tasks.shared.registry import tasks_that
from ..tasks.shared.task import Task
from .data import FinetuningData

# These decide the weights. A run's record stores them under these names.
RECORDED_SETTINGS: tuple[str, ...] = ("task", "epochs", "batch_size", "max_length", "lora", "seed", "save_as")
RECORDED_SETTINGS += ("windows", "calibrate", "few_shot", "template", "label_words")


@dataclass(frozen=True)
class FinetuningRecipe:
    """Liu et al. (2019), table 10, but for the clipping and the number of epochs."""

    learning_rate: float
    lora_learning_rate: float
    # The default is as many epochs as fit this, which keeps a few thousand rows near half an hour on two cores.
    token_budget: int
    step_tokens: int = 100  # What the optimizer's step costs, in tokens.
    fewest_epochs: int = 2
    most_epochs: int = 10
    batch_size: int = 16
    warmup_share: float = 0.06
    max_grad_norm: float = 1.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.98
    adam_epsilon: float = 1e-6
    lora_rank: int = 16
    # A few-shot run trains for at least this many steps and this many epochs. The shortest takes a third of the
    # learning rate, and one that is three times as long takes all of it.
    few_shot_steps: int = 32
    few_shot_epochs: int = 5


# By the size nearest to the model's. Base takes the highest of the paper's three rates, since its runs are short.
RECIPES = {
    "tiny": FinetuningRecipe(learning_rate=5e-4, lora_learning_rate=2e-3, token_budget=10_000_000),
    "small": FinetuningRecipe(learning_rate=2e-4, lora_learning_rate=1e-3, token_budget=4_000_000),
    "base": FinetuningRecipe(learning_rate=3e-5, lora_learning_rate=5e-4, token_budget=450_000),
    "large": FinetuningRecipe(learning_rate=1e-5, lora_learning_rate=2e-4, token_budget=150_000),
}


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
    # From format version 2.
    windows: bool = False
    calibrate: bool = False
    few_shot: bool = False
    template: str | None = None
    label_words: list[str] | None = None
    chooses_epoch: bool = True  # From format version 3. Otherwise the last is kept.

    def settings(self) -> dict[str, Any]:
        aliases = {"lora": bool(self.lora_rank), "num_train_epochs": self.epochs}
        metric = self.chosen_by if self.chooses_epoch else None
        return {**asdict(self), **self.arguments, **aliases, "metric_for_best_model": metric}

    def epoch_steps(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def steps(self, rows: int) -> int:
        return int(self.arguments.get("max_steps") or math.ceil(self.epochs * self.epoch_steps(rows)))


def check_request(settings: FinetuneSettings, task: type[Task], fields: dict[str, Any]) -> None:
    """Refuse what this task, or fine-tuning as such, cannot apply."""
    if settings.few_shot and (settings.lora or not task.can_few_shot):
        able = tasks_that(lambda kind: kind.can_few_shot)
        raise InputError(f"`few_shot` is for {able}, without `lora`. Leave one out.")
    if settings.calibrate and not task.gives_probabilities:
        able = tasks_that(lambda kind: kind.gives_probabilities)
        raise InputError(f"`calibrate` is for {able}, and this is {task.name}. Leave it out.")
    if "metric_for_best_model" not in fields:
        check_keeps_last_step(fields)
    elif settings.few_shot:
        raise InputError("`few_shot` trains on every row, and has none to choose an epoch on. Leave one out.")
    elif "no" in (fields.get("save_strategy"), fields.get("eval_strategy")):
        raise InputError("`metric_for_best_model` needs each epoch scored and saved. Leave out the strategy no.")
    check_scores_in_own_batches(fields)
    check_one_budget({"epochs": settings.epochs}, fields)
    if settings.lora and not importlib.util.find_spec("peft"):
        raise InputError('`lora` needs peft. In the project\'s folder, run: pip install ".[lora]"')


def requested_settings(settings: FinetuneSettings, fields: dict[str, Any], plan: FinetuningPlan) -> dict[str, Any]:
    """The settings as they were given, with digests in place of paths."""
    digests = {"model": plan.model, "train": plan.train, "eval": plan.eval}
    return requested(settings.given(*RECORDED_SETTINGS) | digests, fields, plan.batch_size)


def make_plan(
    settings: FinetuneSettings,
    fields: dict[str, Any],
    data: FinetuningData,
    config: PreTrainedConfig,
    model_digest: str,
    processes: int,
) -> FinetuningPlan:
    task, recipe, given = data.task, RECIPES[nearest_size(config)], deciding_fields(fields)
    if given.get("label_smoothing_factor") and not task.can_smooth_labels:
        raise InputError(
            "`label_smoothing_factor` needs one class for a text or a word, and no `windows`. Leave it out."
        )
    batch_size = given_batch_size(settings.batch_size, fields, processes) or recipe.batch_size
    work = data.tokens + recipe.step_tokens * len(data.rows) / batch_size
    affordable = min(max(int(recipe.token_budget / work), recipe.fewest_epochs), recipe.most_epochs)
    rate = recipe.lora_learning_rate if settings.lora else recipe.learning_rate * task.rate_factor
    if settings.few_shot:
        epoch_steps = math.ceil(len(data.rows) / batch_size)
        affordable = max(recipe.few_shot_epochs, math.ceil(recipe.few_shot_steps / epoch_steps))
        rate *= min(1.0, epoch_steps * affordable / (3 * recipe.few_shot_steps))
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
        epochs=given.pop("num_train_epochs", None) or settings.epochs or affordable,
        batch_size=batch_size,
        max_length=task.encoder.max_length,
        lora_rank=recipe.lora_rank if settings.lora else None,
        seed=settings.seed,
        save_as=type_to_save(settings.save_as, config),
        chosen_by=given.pop("metric_for_best_model", task.main_score).removeprefix("eval_"),
        arguments=defaults | given,
        chooses_epoch="metric_for_best_model" in fields,
        windows=task.config.windows,
        calibrate=settings.calibrate,
        few_shot=settings.few_shot,
        template=settings.template,
        label_words=settings.label_words,
    )
