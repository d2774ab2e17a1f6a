"""Making a model's probabilities say how often its answers are right, by one temperature that changes no answer."""

import functools
import math

import numpy as np

from ..inference.engine import Engine
from ..inference.evaluation import run_examples, scores_of
from ..tasks.shared.confidence import Confidences, cross_fitted_error, fitted_temperature
from ..tasks.shared.examples import Example
from ..tasks.shared.metrics import Scores
from ..tasks.shared.task import Answered, Task

SPREAD_ROWS = 64


def calibrated(task: Task, answered: list[Answered]) -> tuple[list[Answered], Scores]:
    """These answers to rows that were not trained on under their best temperature, and their scores, with it."""

    def at(temperature: float) -> list[Answered]:
        return [x._replace(outputs=[logits / temperature for logits in x.outputs]) for x in answered]

    @functools.lru_cache(maxsize=32)
    def confidences_at(temperature: float) -> Confidences:
        return task.at_temperature(temperature).confidences(at(temperature))

    temperature = fitted_temperature(confidences_at)
    scores = scores_of(task.at_temperature(temperature), at(temperature))
    if "calibration_error" in scores:  # The one score that a temperature flatters on its own rows.
        scores["calibration_error"] = cross_fitted_error(confidences_at)
    return at(temperature), scores | {"temperature": temperature}


def logit_spread(engine: Engine, task: Task, examples: list[Example]) -> float:
    """How far apart a model puts the classes of a row. Training on a row raises that far more than it should."""
    answered = run_examples(engine, task, examples[:: math.ceil(len(examples) / SPREAD_ROWS)])
    return max(float(np.mean([task.logits(x.outputs).std() for x in answered])), 1e-6)
