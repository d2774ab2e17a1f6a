"""How far probabilities can be trusted, and the temperature that makes them truer (Guo et al., 2017)."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ...arrays import Floats, softmax
from .metrics import Scores

BINS, ACCURACIES, CURVE_POINTS = 15, (0.9, 0.95, 0.99), 100
RISK = 0.05  # That an interval misses, or that a threshold's accuracy is below its level.
CANDIDATES = 10  # Thresholds that are tried for each level. They share the risk.
LEAST_OUT_OF_SCOPE = 0.2
LOG_TEMPERATURES = np.linspace(-3, 5, 17)  # Those that are tried first.

Confidences = tuple[NDArray[np.float64], NDArray[np.bool_]]  # Each answer's probability, and whether it is right.


def confidence_scores(logits: Floats, true: Sequence[int], independent: Sequence[int]) -> Scores:
    """How well the probabilities are calibrated, and from which probability a prediction can be accepted unchecked.

    `independent` are the positions of the rows that are no copies of others.
    """
    sure, right = class_confidences(logits, true)
    automation = []
    for accuracy in ACCURACIES:
        threshold = _threshold(sure[list(independent)], right[list(independent)], accuracy)
        share = 0.0 if threshold is None else float((sure >= threshold).mean())
        automation.append({"accuracy": accuracy, "share": share, "threshold": threshold})
    accuracies = right[np.argsort(-sure, kind="stable")].cumsum() / np.arange(1, len(sure) + 1)
    drawn = np.unique(np.linspace(0, len(sure) - 1, CURVE_POINTS).astype(int))
    return {
        "calibration_error": calibration_error(sure, right),
        "accuracy_interval": interval(float(right.mean()), len(independent)),
        "automation": automation,
        "curve": [((drawn + 1) / len(sure)).tolist(), accuracies[drawn].tolist()],
    }


def calibration_error(sure: NDArray[np.float64], right: NDArray[np.bool_]) -> float:
    """The mean gap between probability and accuracy, over bins of probability."""
    gaps = np.bincount(np.minimum(sure * BINS, BINS - 1).astype(int), right - sure)
    return float(abs(gaps).sum() / len(sure))


def class_confidences(logits: Floats, true: ArrayLike) -> Confidences:
    """For each row, the probability of its likeliest class, and whether that is the true one."""
    return softmax(logits).max(1).astype(np.float64), logits.argmax(1) == np.asarray(true)


def interval(share: float, count: int) -> list[float]:
    """Clopper and Pearson's 95% interval for a share of `count` rows."""
    from scipy import stats

    right = share * count
    low = stats.beta.ppf(RISK / 2, right, count - right + 1) if share > 0 else 0.0
    high = stats.beta.ppf(1 - RISK / 2, right + 1, count - right) if share < 1 else 1.0
    return [math.floor(low * 1e4) / 1e4, math.ceil(high * 1e4) / 1e4]


def _threshold(sure: NDArray[np.float64], right: NDArray[np.bool_], accuracy: float) -> float | None:
    """The lowest of a few thresholds whose accuracy has a lower confidence bound of at least `accuracy`."""
    from scipy import stats

    risk = RISK / CANDIDATES
    fewest = math.ceil(math.log(risk) / math.log(accuracy))  # Even if all of them are right.
    if len(sure) < fewest:
        return None
    for lowest in np.sort(sure)[np.linspace(0, len(sure) - fewest, CANDIDATES).astype(int)]:
        accepted = right[sure >= lowest]
        if stats.binom.sf(accepted.sum() - 1, len(accepted), accuracy) <= risk:
            return _rounded_down(float(lowest), float(sure[sure < lowest].max(initial=0)))
    return None


def best_threshold(logits: Floats, true: Sequence[int]) -> float:
    """The threshold that gets the most rows right. A row whose class is negative is right if it falls below it.

    Labelled sets tend to have few such rows, so together they weigh at least `LEAST_OUT_OF_SCOPE` of all.
    """
    sure, right = class_confidences(logits, true)
    values, places = np.unique(sure, return_inverse=True)
    is_out = np.asarray(true) < 0
    weight = max(1.0, LEAST_OUT_OF_SCOPE / (1 - LEAST_OUT_OF_SCOPE) * (~is_out).sum() / max(is_out.sum(), 1))
    gains = np.bincount(places, weight * is_out - right).cumsum()  # From rejecting up to each.
    last = int(gains.argmax())
    if gains[last] <= 0:
        return 0.0
    return _rounded_down(float(np.append(values, 1.0)[last : last + 2].mean()), float(values[last]))


def _rounded_down(threshold: float, next_below: float) -> float:
    """With as many digits as it takes to accept the same rows."""
    shortened = (math.floor(threshold * 10**digits) / 10**digits for digits in range(4, 16))
    return next((short for short in shortened if next_below < short <= threshold), threshold)


def fitted_temperature(confidences_at: Callable[[float], Confidences]) -> float:
    """The temperature under which the answers' probabilities best tell whether they are right."""
    from scipy import optimize

    def loss(logarithm: float) -> float:
        sure, right = confidences_at(math.exp(logarithm))
        sure = sure.clip(1e-7, 1 - 1e-7)
        # An imagined right answer and a wrong one soften the targets, as in Platt's method. Or answers that are all
        # right would ask for certainty.
        targets = (len(right) * right + 1) / (len(right) + 2)
        return float(-(targets * np.log(sure) + (1 - targets) * np.log1p(-sure)).mean())

    if not len(confidences_at(1.0)[0]):
        return 1.0
    best = int(np.argmin(list(map(loss, LOG_TEMPERATURES))))
    near = LOG_TEMPERATURES[max(best - 1, 0) : best + 2]
    return math.exp(optimize.minimize_scalar(loss, bounds=near[[0, -1]], method="bounded", options={"xatol": 0.01}).x)


def cross_fitted_error(confidences_at: Callable[[float], Confidences]) -> float:
    """The `calibration_error` if each half of the answers has the temperature that fits the other half."""
    order = np.random.default_rng(0).permutation(len(confidences_at(1.0)[0]))

    def half(number: int, temperature: float) -> Confidences:
        sure, right = confidences_at(temperature)
        return sure[order[number::2]], right[order[number::2]]

    halves = [half(number, fitted_temperature(partial(half, 1 - number))) for number in (0, 1)]
    return calibration_error(*map(np.concatenate, zip(*halves, strict=True)))
