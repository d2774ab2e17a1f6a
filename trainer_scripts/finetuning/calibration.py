"""Making a model's probabilities say how often its answers are right, by one temperature that changes no answer."""

import functools
import math

import numpy as np

from ..inference.engine import Engine
from ..inference.evaluation import Answered, Outputs, run_examples, scores_of
from ..tasks.shared.confidence import Confidences, cross_fitted_error, fitted_temperature
from ..tasks.shared.metrics import Scores
from ..tasks.shared.task import Example, Task

SPREAD_ROWS = 64


def calibrated(task: Task, examples: list[Example], answered: Answered) -> tuple[float, Answered, Scores]:
    """The temperature for these answers to rows that were not trained on, and the answers and the scores under it."""
    encoded, outputs = answered

    def at(temperature: float) -> Outputs:
        return [[logits / temperature for logits in several] for several in outputs]

    @functools.lru_cache(maxsize=32)
    def confidences_at(temperature: float) -> Confidences:
        return task.at_temperature(temperature).confidences(examples, encoded, at(temperature))

    temperature = fitted_temperature(confidences_at)
    scores = scores_of(task.at_temperature(temperature), examples, encoded, at(temperature))
    if "calibration_error" in scores:  # The one score that a temperature flatters on its own rows.
        scores["calibration_error"] = cross_fitted_error(confidences_at)
    return temperature, (encoded, at(temperature)), scores


def logit_spread(engine: Engine, task: Task, examples: list[Example]) -> float:
    """How far apart a model puts the classes of a row. Training on a row raises that far more than it should."""
    outputs = run_examples(engine, task, examples[:: math.ceil(len(examples) / SPREAD_ROWS)])[1]
    return max(float(np.mean([task.logits(logits).std() for logits in outputs])), 1e-6)
