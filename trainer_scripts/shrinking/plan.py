"""What a shrinking run is to compute: the user's settings, with the gaps filled."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from transformers import PreTrainedConfig

from tokenization.errors import InputError

from ..checkpoints.loading import nearest_size
from ..runs.options import (
    binding,
    check_keeps_last_step,
    check_scores_in_own_batches,
    given_batch_size,
    sets_batch_size,
)
from .data import Texts

# Several times those of fine-tuning, since every feature of every token has a target.
LEARNING_RATES = {"tiny": 2e-3, "small": 6e-4, "base": 3e-4, "large": 1e-4}
RECIPE = {"lr_scheduler_type": "linear", "warmup_steps": 0.06, "weight_decay": 0.0, "max_grad_norm": 1.0}
RECIPE |= {"adam_beta1": 0.9, "adam_beta2": 0.98, "adam_epsilon": 1e-6}
DEFAULT_MINUTES, DEFAULT_PASSES = 30.0, 20
# On a CPU, many small steps teach more than a few large ones.
STEP_TOKENS, SMALLEST_BATCH, LARGEST_BATCH = 512, 4, 32


@dataclass(frozen=True)
class ShrinkSettings:
    """As they were given, with None for those left out. A run's record stores them under these names."""

    layers: int | None
    trim_vocabulary: bool
    steps: int | None
    minutes: float | None
    batch_size: int | None
    seed: int | None
    save_as: str | None

    def depth(self, teacher: str, teacher_layers: int, fields: dict[str, Any]) -> int:
        """The student's, once the request has been found to make sense."""
        budgets = [self.steps, self.minutes, fields.get("max_steps"), fields.get("num_train_epochs")]
        only_trims = self.trim_vocabulary and not any(budgets)
        layers = self.layers or (teacher_layers if only_trims else max(1, teacher_layers // 2))
        if sum(map(bool, budgets)) > 1:
            raise InputError("Give only one of `steps`, `minutes`, `max_steps` and `num_train_epochs`.")
        check_keeps_last_step(fields)
        check_scores_in_own_batches(fields)
        if fields.get("label_smoothing_factor"):
            raise InputError("`label_smoothing_factor` has no meaning here, as there are no labels. Leave it out.")
        if layers > teacher_layers:
            raise InputError(f"`layers` is {layers}, and {teacher} has only {teacher_layers}. Give fewer.")
        if layers == teacher_layers and not self.trim_vocabulary:
            raise InputError(
                f"{teacher} has {layers} layer(s) already, so nothing would change. Give fewer `layers`, or "
                "`trim_vocabulary`."
            )
        if layers == teacher_layers and (any(budgets) or self.batch_size or binding(fields).keys() - {"fp16"}):
            raise InputError(
                f"With all {layers} layers kept, nothing is trained. Leave out the settings for training, or give "
                "fewer `layers`."
            )
        return layers


@dataclass(frozen=True)
class ShrinkingPlan:
    model: str  # A digest of the content, as is `texts`.
    texts: str
    kept_layers: list[int]  # The teacher's that the student starts from, counted from 0.
    trim_vocabulary: bool
    steps: int | None  # 0 if nothing is trained. Beside `minutes`, it is a limit.
    minutes: float | None
    batch_size: int
    seed: int
    save_as: str
    arguments: dict[str, Any]  # For `TrainingArguments`.

    def settings(self) -> dict[str, Any]:
        steps = None if self.minutes else self.steps
        return {**asdict(self), **self.arguments, "layers": len(self.kept_layers), "steps": steps}


def make_plan(
    settings: ShrinkSettings,
    fields: dict[str, Any],
    texts: Texts,
    config: PreTrainedConfig,
    kept_layers: list[int],
    model_digest: str,
    model_type: str,
    processes: int,
) -> ShrinkingPlan:
    given = binding(fields)
    fitting = 2 ** round(math.log2(STEP_TOKENS / texts.mean_length))
    batch_size = given_batch_size(settings.batch_size, fields, processes)
    batch_size = batch_size or int(min(max(fitting, SMALLEST_BATCH), LARGEST_BATCH))
    pass_steps, minutes = math.ceil(len(texts.sequences) / batch_size), settings.minutes
    steps = settings.steps or given.pop("max_steps", None)
    steps = steps or math.ceil(given.pop("num_train_epochs", 0) * pass_steps) or None
    if len(kept_layers) == config.num_hidden_layers:
        steps = 0
    elif not (steps or minutes):
        steps, minutes = DEFAULT_PASSES * pass_steps, DEFAULT_MINUTES
    return ShrinkingPlan(
        model=model_digest,
        texts=texts.digest,
        kept_layers=kept_layers,
        trim_vocabulary=settings.trim_vocabulary,
        steps=steps,
        minutes=minutes,
        batch_size=batch_size,
        seed=settings.seed or 0,
        save_as=settings.save_as or ("roberta-repro" if model_type == "roberta-repro" else "roberta"),
        arguments={"learning_rate": LEARNING_RATES[nearest_size(config)], **RECIPE, **given},
    )


def requested_settings(settings: ShrinkSettings, fields: dict[str, Any], plan: ShrinkingPlan) -> dict[str, Any]:
    """With digests in place of paths, and the fields that stand for one of our settings under its name."""
    typed, given = asdict(settings), binding(fields)
    if sets_batch_size(fields):
        typed["batch_size"] = plan.batch_size
    if given.pop("max_steps", None) or given.pop("num_train_epochs", None):
        typed["steps"] = plan.steps
    return {**typed, "model": plan.model, "texts": plan.texts, **given}
