"""What a shrinking run is to compute: the user's settings, with the gaps filled."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from tokenization.errors import InputError

from ..checkpoints.config import OUR_TYPE
from ..checkpoints.description import Description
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
from ..settings import ShrinkSettings
from .data import Texts
from .student import Student

RECIPE = {"lr_scheduler_type": "linear", "warmup_steps": 0.06, "weight_decay": 0.0, "max_grad_norm": 1.0}
RECIPE |= {"adam_beta1": 0.9, "adam_beta2": 0.98, "adam_epsilon": 1e-6}
DEFAULT_MINUTES, DEFAULT_PASSES = 30.0, 20
# On a CPU, many small steps teach more than a few large ones.
STEP_TOKENS, SMALLEST_BATCH, LARGEST_BATCH = 512, 4, 32
# Such steps leave a GPU idle. Its steps are larger, as far as the default passes still come to `ENOUGH_STEPS`.
GPU_STEP_TOKENS, ENOUGH_STEPS = 8192, 10_000


def student_layers(settings: ShrinkSettings, teacher_layers: int, fields: dict[str, Any]) -> int:
    """How many of the teacher's layers the student has. A request that makes no sense is refused."""
    has_budget = check_one_budget({"steps": settings.steps, "minutes": settings.minutes}, fields)
    only_trims = settings.trim_vocabulary and not has_budget
    layers = settings.layers or (teacher_layers if only_trims else max(1, teacher_layers // 2))
    check_keeps_last_step(fields)
    check_scores_in_own_batches(fields)
    if fields.get("label_smoothing_factor"):
        raise InputError("`label_smoothing_factor` has no meaning here, as there are no labels. Leave it out.")
    if settings.student:
        return 0
    if layers > teacher_layers:
        raise InputError(f"`layers` is {layers}, and {settings.model} has only {teacher_layers}. Give fewer.")
    if layers == teacher_layers and not settings.trim_vocabulary:
        raise InputError(
            f"{settings.model} has {layers} layer(s) already, so nothing would change. Give fewer `layers`, or "
            "`trim_vocabulary`."
        )
    if layers == teacher_layers and (has_budget or settings.batch_size or deciding_fields(fields).keys() - {"fp16"}):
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
    student: str | None  # A digest of the pretrained model that learns, if it is not cut from the teacher.

    def settings(self) -> dict[str, Any]:
        steps = None if self.minutes else self.steps
        return {**asdict(self), **self.arguments, "layers": len(self.kept_layers), "steps": steps}


def make_plan(
    run: Run[Any, Any],
    settings: ShrinkSettings,
    teacher: Description,
    teacher_digest: str,
    student: Student,
    texts: Texts,
) -> ShrinkingPlan:
    fields, processes = run.fields, run.processes.count
    given = deciding_fields(fields)
    batch_size = given_batch_size(settings.batch_size, fields, processes)
    batch_size = batch_size or default_batch_size(len(texts.sequences), texts.mean_length, fields["use_cpu"])
    pass_steps, minutes = math.ceil(len(texts.sequences) / batch_size), settings.minutes
    steps = settings.steps or given.pop("max_steps", None)
    steps = steps or math.ceil(given.pop("num_train_epochs", 0) * pass_steps) or None
    if not student.learns:
        steps = 0
    elif not (steps or minutes):
        steps, minutes = DEFAULT_PASSES * pass_steps, DEFAULT_MINUTES
    return ShrinkingPlan(
        model=teacher_digest,
        texts=texts.digest,
        kept_layers=student.kept_layers,
        trim_vocabulary=settings.trim_vocabulary,
        steps=steps,
        minutes=minutes,
        batch_size=batch_size,
        seed=settings.seed,
        save_as=type_to_save(
            settings.save_as, student.config, OUR_TYPE if teacher.config.model_type == OUR_TYPE else "roberta"
        ),
        arguments={"learning_rate": student.learning_rate(texts), **RECIPE, **given},
        student=student.digest,
    )


def default_batch_size(sequences: int, mean_length: float, on_cpu: bool) -> int:
    """The sequences in a step, which are a power of two."""
    fitting = 2 ** round(math.log2(STEP_TOKENS / mean_length))
    small = int(min(max(fitting, SMALLEST_BATCH), LARGEST_BATCH))
    if on_cpu:
        return small
    largest = min(GPU_STEP_TOKENS / mean_length, DEFAULT_PASSES * sequences / ENOUGH_STEPS)
    return max(small, int(2 ** math.floor(math.log2(largest))))


def requested_settings(settings: ShrinkSettings, fields: dict[str, Any], plan: ShrinkingPlan) -> dict[str, Any]:
    """The settings as they were given, with digests in place of paths, and any budget in steps as `steps`."""
    given = settings.given("layers", "trim_vocabulary", "steps", "minutes", "batch_size", "seed", "save_as")
    found = requested(
        given | {"model": plan.model, "student": plan.student, "texts": plan.texts}, fields, plan.batch_size
    )
    if found.pop("max_steps", None) or found.pop("num_train_epochs", None):
        found["steps"] = plan.steps
    return found
