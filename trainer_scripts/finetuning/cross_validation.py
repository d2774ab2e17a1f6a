"""Scoring a classifier whose rows are too few to hold any out for good.

The whole run is repeated without a fifth of the rows, with all that it chooses, and that model answers those rows.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..runs.record import RunRecord
from ..runs.run import Run
from ..tasks.shared.examples import Example
from ..tasks.shared.task import Answered
from .data import FinetuningData
from .holding_out import folds_of
from .plan import FinetuningPlan
from .recipes import FinetuningRecipe
from .trainer import Finetuning

log = logging.getLogger(__name__)

FOLDS = 5
ENOUGH_ROWS = 200  # Folds are run until so many rows are scored, or until they have used the recipe's `fold_tokens`.

Fold = list[Example]


def affordable_folds(data: FinetuningData, plan: FinetuningPlan, recipe: FinetuningRecipe) -> list[Fold]:
    """The rows that each repeat leaves out. The same rows and plan give the same folds on any machine."""
    numbers = folds_of(data.task, data.cross_validated, FOLDS)
    rows, tokens, _ = data.encoded
    step_cost = plan.batch_size * tokens / len(rows) + recipe.step_tokens
    cost = plan.steps(len(rows)) * step_cost
    folds = list[Fold]()
    for number in sorted(set(numbers)):
        fold = [example for example, own in zip(data.cross_validated, numbers, strict=True) if own == number]
        if len(fold) < len(data.trained) or data.names:
            folds.append(fold)
        can_afford_another = not folds or (len(folds) + 1) * cost <= recipe.fold_tokens
        if sum(map(len, folds)) >= ENOUGH_ROWS or not can_afford_another:
            break
    return folds


def run_folds(
    run: Run[FinetuningPlan, Any],
    record: RunRecord[FinetuningPlan],
    data: FinetuningData,
    folds: list[Fold],
    training_on: Callable[[FinetuningData], Finetuning],
) -> None:
    """Put each fold's logits into the record, so that a resumed run repeats only the fold that it was in."""
    record.folds = record.folds or []
    # With fewer steps, a repeat would be less sure of its answers than the model.
    steps = record.plan.steps(len(data.encoded.rows))
    for number in range(len(record.folds), len(folds)):
        log.info(f"Training again without {len(folds[number]):,} rows, to score them ({number + 1} of {len(folds)}).")
        left_out = set(map(id, folds[number]))
        others = replace(data, trained=[example for example in data.trained if id(example) not in left_out])
        record.folds.append(_logits(training_on(others), steps, folds[number]))
        run.processes.on_first(lambda: record.write(run.folder))


def answers_of_folds(data: FinetuningData, folds: list[Fold], stored: list[Any]) -> list[Answered]:
    examples = [example for fold in folds for example in fold]
    outputs = [list(np.array(windows, np.float32)) for fold in stored for windows in fold]
    return list(map(Answered, examples, data.task.encode_all([example.inputs for example in examples]), outputs))


def _logits(training: Finetuning, steps: int, fold: Fold) -> list[Any]:
    training.is_trial = True
    training.train(steps, None)
    return training.processes.on_first(lambda: [np.stack(x.outputs).tolist() for x in training.answers(fold)])
