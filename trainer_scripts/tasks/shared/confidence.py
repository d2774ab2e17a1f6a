"""How far probabilities can be trusted, and the temperature that makes them truer (Guo et al., 2017)."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, stats
from torch import Tensor
from torch.nn import functional

from .metrics import Scores

BINS, ACCURACIES, CURVE_POINTS = 15, (0.9, 0.95, 0.99), 100
RISK = 0.05  # That an interval misses, or that a threshold's accuracy is below its level.
CANDIDATES = 10  # Thresholds that are tried for each level. They share the risk.


def confidence_scores(logits: Tensor, true: Sequence[int], independent: Sequence[int]) -> Scores:
    """To automate is to accept each prediction whose probability reaches a threshold.

    `independent` are the positions of the rows that are no copies of others.
    """
    probabilities, best = logits.softmax(1).max(1)
    sure, right = probabilities.double().numpy(), (best == torch.as_tensor(true)).numpy()
    automation = []
    for accuracy in ACCURACIES:
        threshold = _threshold(sure[list(independent)], right[list(independent)], accuracy)
        share = 0.0 if threshold is None else float((sure >= threshold).mean())
        automation.append({"accuracy": accuracy, "share": share, "threshold": threshold})
    accuracies = right[np.argsort(-sure, kind="stable")].cumsum() / np.arange(1, len(sure) + 1)
    drawn = np.unique(np.linspace(0, len(sure) - 1, CURVE_POINTS).astype(int))
    return {
        "calibration_error": calibration_error(logits, true),
        "accuracy_interval": interval(float(right.mean()), len(independent)),
        "automation": automation,
        "curve": [((drawn + 1) / len(sure)).tolist(), accuracies[drawn].tolist()],
    }


def calibration_error(logits: Tensor, true: Sequence[int] | Tensor) -> float:
    probabilities, best = logits.softmax(1).max(1)
    sure, right = probabilities.double().numpy(), (best == torch.as_tensor(true)).numpy()
    gaps = np.bincount(np.minimum(sure * BINS, BINS - 1).astype(int), right - sure)
    return float(abs(gaps).sum() / len(sure))


def interval(share: float, count: int) -> list[float]:
    """Clopper and Pearson's, for a share of `count` rows. It allows for the choice of those rows alone."""
    right = share * count
    low = stats.beta.ppf(RISK / 2, right, count - right + 1) if share > 0 else 0.0
    high = stats.beta.ppf(1 - RISK / 2, right + 1, count - right) if share < 1 else 1.0
    return [math.floor(low * 1e4) / 1e4, math.ceil(high * 1e4) / 1e4]


def _threshold(sure: NDArray[np.float64], right: NDArray[np.bool_], accuracy: float) -> float | None:
    """The lowest of a few thresholds whose accuracy has a lower confidence bound of at least `accuracy`."""
    risk = RISK / CANDIDATES
    fewest = math.ceil(math.log(risk) / math.log(accuracy))  # Even if all of them are right.
    if len(sure) < fewest:
        return None
    for lowest in np.sort(sure)[np.linspace(0, len(sure) - fewest, CANDIDATES).astype(int)]:
        accepted = right[sure >= lowest]
        if stats.binom.sf(accepted.sum() - 1, len(accepted), accuracy) <= risk:
            return _rounded_down(float(lowest), float(sure[sure < lowest].max(initial=0)))
    return None


def _rounded_down(threshold: float, next_below: float) -> float:
    """With as many digits as it takes to accept the same rows."""
    shortened = (math.floor(threshold * 10**digits) / 10**digits for digits in range(4, 16))
    return next((short for short in shortened if next_below < short <= threshold), threshold)


def as_choices(logits: Tensor, marks: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
    """Each label of a multi-label row as a choice between no and yes."""
    return functional.pad(logits.reshape(-1, 1), (1, 0)), torch.from_numpy(marks).flatten().long()


def fitted_temperature(under: Callable[[float], tuple[Tensor, Tensor]]) -> float:
    """`under` gives a temperature's logits, and the true classes."""

    def loss(logarithm: float) -> float:
        logits, true = under(math.exp(logarithm))
        # One imagined mistake softens the targets, as in Platt's method. Or rows that are all right would ask for zero.
        return float(functional.cross_entropy(logits.double(), true, label_smoothing=2 / (len(true) + 2)))

    return math.exp(optimize.minimize_scalar(loss, bounds=(-3, 5), method="bounded").x)
