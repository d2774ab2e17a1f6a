"""What a fine-tuning run is to compute: the user's settings, with the gaps filled from the recipe."""

import importlib.util
import math
from dataclasses import asdict, dataclass
from operator import attrgetter
from typing import Any

from tokenization.errors import InputError

from ..checkpoints.saving import type_to_save
from ..runs.options import (
    check_keeps_last_step,
    check_one_budget,
    check_scores_in_own_batches,
    deciding_fields,
    given_batch_size,
    requested,
)
from ..runs.run import Run
from ..settings import FinetuneSettings
from ..tasks.shared.registry import tasks_that
from ..tasks.shared.task import Task
from .data import FinetuningData
from .method import Method
from .origin import Origin
from .recipes import HEAD_RATE_FACTOR, LAYER_DECAY, SCARCE_ROWS_A_CLASS, recipe_for

# These decide the weights. A run's record stores them under these names.
RECORDED_SETTINGS: tuple[str, ...] = ("task", "epochs", "batch_size", "max_length", "lora", "seed", "save_as")
RECORDED_SETTINGS += ("windows", "calibrate", "few_shot", "template", "label_words", "class_weights")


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
    chooses_epoch: bool  # Otherwise the last is kept.
    windows: bool
    calibrate: bool
    few_shot: bool
    template: str | None
    label_words: list[str] | None
    class_weights: str
    head_rate_factor: float
    word_rate_factor: float
    layer_decay: float  # Each layer's rate, as a share of that of the layer above.
    trains_used_rows: bool  # Whether its checkpoints hold only the embedding rows that the data uses.
    # Whether classes are balanced by shifting the trained model's odds, and not by weights in the loss. A model learns
    # a few rare rows by heart under any weights. But the odds of a head that is kept may have been shifted already.
    shifts_odds: bool = False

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
    needs = [
        (settings.class_weights != "none" and "`class_weights`", "classifies_texts"),
        (settings.calibrate and "`calibrate`", "calibrates"),
        (settings.asks_for_few_shot(), "classifies_texts"),
    ]
    for setting, ability in needs:
        if setting and not getattr(task, ability):
            raise InputError(
                f"{setting} is for {tasks_that(attrgetter(ability))}, and this is {task.name}. Leave it out."
            )
    if "metric_for_best_model" not in fields:
        check_keeps_last_step(fields)
    elif "no" in (fields.get("save_strategy"), fields.get("eval_strategy")):
        raise InputError("`metric_for_best_model` needs each epoch scored and saved. Leave out the strategy no.")
    check_scores_in_own_batches(fields)
    check_one_budget({"epochs": settings.epochs}, fields)
    if settings.lora and not importlib.util.find_spec("peft"):
        raise InputError('`lora` needs peft. In the project\'s folder, run: pip install ".[lora]"')


def _can_smooth_labels(task: Task) -> bool:
    """Whether `Trainer`'s label smoothing fits the loss: one class for each row of logits."""
    return task.head in ("ForTokenClassification", "ForMultipleChoice") or (
        task.has_one_class and not task.config.windows
    )


def requested_settings(settings: FinetuneSettings, fields: dict[str, Any], plan: FinetuningPlan) -> dict[str, Any]:
    """The settings as they were given, with digests in place of paths."""
    digests = {"model": plan.model, "train": plan.train, "eval": plan.eval}
    return requested(settings.given(*RECORDED_SETTINGS) | digests, fields, plan.batch_size)


def make_plan(
    run: Run[Any, Any],
    settings: FinetuneSettings,
    data: FinetuningData,
    origin: Origin,
    method: Method,
    digests: dict[str, Any],
) -> FinetuningPlan:
    """`digests` are those of the `model`, and of the rows of `train` and `eval`."""
    task, fields, recipe = data.task, run.fields, recipe_for(origin.model.config)
    given, processes = deciding_fields(fields), run.processes.count
    # A run that starts near its goal is short and gentle. A long one would forget what the model knew.
    starts_near = method.fixes_head or (origin.keeps_fixed_head and not settings.lora)
    has_long_words = origin.model.provenance.has_long_word_vectors
    if given.get("label_smoothing_factor") and not _can_smooth_labels(task):
        raise InputError(
            "`label_smoothing_factor` needs one class for a text or a word, and no `windows`. Leave it out."
        )
    batch_size = given_batch_size(settings.batch_size, fields, processes) or recipe.batch_size
    epoch_steps = math.ceil(len(data.encoded.rows) / batch_size)
    is_rate_ours = not (settings.lora or origin.keeps_head or "learning_rate" in given)
    tilts = is_rate_ours and recipe.tilts(len(data.trained), len(task.labels), starts_near)
    epochs = recipe.epochs(epoch_steps, starts_near, tilts)
    are_scarce = task.classifies_texts and len(data.trained) <= SCARCE_ROWS_A_CLASS * len(task.labels)
    if starts_near:
        rate = recipe.gentle_rate(epoch_steps * epochs)
    elif settings.lora:
        rate = recipe.lora_learning_rate
    else:
        scarce_factor = recipe.scarce_rate_factor if is_rate_ours and has_long_words and are_scarce else 1
        rate = recipe.learning_rate * max(task.rate_factor, recipe.top_rate_factor if tilts else 1, scarce_factor)
    defaults = {
        "learning_rate": float(f"{rate:.2g}"),
        "lr_scheduler_type": "linear",
        "warmup_steps": recipe.warmup_share,
        "weight_decay": task.weight_decay,
        **{name: getattr(recipe, name) for name in ("max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon")},
    }
    return FinetuningPlan(
        **digests,
        task=task.name,
        epochs=given.pop("num_train_epochs", None) or settings.epochs or epochs,
        batch_size=batch_size,
        max_length=task.encoder.max_length,
        lora_rank=recipe.lora_rank if settings.lora else None,
        seed=settings.seed,
        save_as=type_to_save(settings.save_as, origin.model.config),
        chosen_by=given.pop("metric_for_best_model", task.main_score).removeprefix("eval_"),
        arguments=defaults | given,
        chooses_epoch="metric_for_best_model" in fields,
        windows=task.config.windows,
        calibrate=task.calibrates and settings.calibrate is not False,
        few_shot=method.is_few_shot,
        template=settings.template,
        label_words=settings.label_words,
        class_weights=settings.class_weights,
        shifts_odds=settings.class_weights == "balanced" and not origin.keeps_head,
        head_rate_factor=HEAD_RATE_FACTOR if tilts else 1.0,
        word_rate_factor=recipe.word_rate_factor if is_rate_ours and has_long_words else 1.0,
        layer_decay=LAYER_DECAY if tilts else 1.0,
        trains_used_rows="optim" not in fields,  # Another optimizer may couple the rows.
    )
