"""Which rows are trained on, which choose an epoch, and which are scored."""

import logging
from typing import Any

from tokenization.errors import InputError

from ..tasks.shared.examples import Example, copy_key
from ..tasks.shared.task import Task
from .data import FinetuningData
from .holding_out import Parts, hold_out, usual_share
from .origin import Origin

log = logging.getLogger(__name__)

# A classifier with fewer rows than these trains on them all, and is cross-validated. A tenth of them would be too few
# to score and to calibrate on. Past the last number, a tenth is enough however many the classes are.
SPARE_ROWS, SPARE_ROWS_A_CLASS, ALWAYS_SPARE = 1000, 20, 5000


def parted(
    task: Task,
    examples: list[Example],
    typical: list[Example],
    given: list[Example],
    origin: Origin,
    fields: dict[str, Any],
) -> FinetuningData:
    """Only the `typical` examples are like new rows. `given` are from `eval`, and `fields` are `TrainingArguments`."""
    trained, scored = list(examples), given
    chooses_epoch = "metric_for_best_model" in fields
    if given and examples:
        trained = without_copies_of(given, trained)
    elif not given and (new := _new_examples(origin, typical)):
        is_watched = chooses_epoch or "eval_steps" in fields or "eval_strategy" in fields
        if task.classifies_texts and not is_watched and not _can_spare_rows(task, len(trained)):
            return FinetuningData(task, trained, cross_validated=new)
        trained, scored = _hold_out_of(new, trained, task)
        if not scored and len(new) == len(examples):
            raise InputError("`train` has too few different rows to hold some out. Add rows, or give `eval`.")
    set_aside = list[Example]()
    if chooses_epoch:
        trained, set_aside = _hold_out_of(origin.unlearned(trained) or trained, trained, task)
        if not set_aside:
            raise InputError("`metric_for_best_model` needs a row of its own. Add rows to `train`, or leave it out.")
    return FinetuningData(task, trained, scored, set_aside)


def _new_examples(origin: Origin, examples: list[Example]) -> list[Example]:
    """The examples that can be scored. The user is told of the others."""
    new, name = origin.unlearned(examples), origin.model.name
    if origin.model.has_unrecorded_rows:
        log.info(f"{name} has no record of the rows that it was trained on, so no row of `train` can be scored.")
    elif known := len(examples) - len(new):
        log.info(f"{name} was already trained on {known:,} of these rows, so those are not scored.")
    return new


def _can_spare_rows(task: Task, rows: int) -> bool:
    return rows >= min(max(SPARE_ROWS, SPARE_ROWS_A_CLASS * len(task.labels)), ALWAYS_SPARE)


def _hold_out_of(new: list[Example], examples: list[Example], task: Task) -> Parts:
    """As many as a tenth of the `examples`, but only from the `new` among them, and at most half of those."""
    held = hold_out(task, new, min(usual_share(examples) * (len(examples) / len(new)), 0.5))[1]
    gone = set(map(id, held))
    return [example for example in examples if id(example) not in gone], held


def without_copies_of(scored: list[Example], examples: list[Example]) -> list[Example]:
    seen = {copy_key(example.inputs) for example in scored}
    kept = [example for example in examples if copy_key(example.inputs) not in seen]
    if not kept:
        raise InputError(
            "Every row of `train` is in `eval` too. Give other rows, or leave `eval` out to hold some out."
        )
    if copies := len(examples) - len(kept):
        log.warning(f"{copies:,} of the {len(examples):,} rows of `train` are in `eval` too, and are not trained on.")
    return kept
