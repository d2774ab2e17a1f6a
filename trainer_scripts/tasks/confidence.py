"""How far probabilities can be trusted, and the temperature that makes them truer (Guo et al., 2017)."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize
from torch import Tensor
from torch.nn import functional

from .metrics import Scores

BINS, ACCURACIES, CURVE_POINTS = 15, (0.9, 0.95, 0.99), 100


def confidence_scores(logits: Tensor, true: Sequence[int]) -> Scores:
    """To automate is to accept each prediction whose probability reaches a threshold."""
    probabilities, best = logits.softmax(1).max(1)
    order = probabilities.argsort(descending=True)
    sure, right = probabilities[order].double().numpy(), (best == torch.as_tensor(true))[order].double().numpy()
    gaps = np.bincount(np.minimum(sure * BINS, BINS - 1).astype(int), right - sure)
    ends = np.flatnonzero(np.append(sure[1:] < sure[:-1], True))  # No threshold parts equal probabilities.
    shares, accuracies = (ends + 1) / len(sure), right.cumsum()[ends] / (ends + 1)
    automation = []
    for accuracy in ACCURACIES:
        reached = np.flatnonzero(accuracies >= accuracy)
        share, threshold = (float(shares[reached[-1]]), float(sure[ends[reached[-1]]])) if len(reached) else (0.0, None)
        automation.append({"accuracy": accuracy, "share": share, "threshold": threshold})
    drawn = np.unique(np.linspace(0, len(ends) - 1, CURVE_POINTS).astype(int))
    curve = [shares[drawn].tolist(), accuracies[drawn].tolist()]
    return {"calibration_error": float(abs(gaps).sum() / len(sure)), "automation": automation, "curve": curve}


def as_choices(logits: Tensor, marks: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
    """Each label of a multi-label row as a choice between no and yes."""
    return functional.pad(logits.reshape(-1, 1), (1, 0)), torch.from_numpy(marks).flatten().long()


def fitted_temperature(under: Callable[[float], tuple[Tensor, list[int]]]) -> float:
    """`under` gives a temperature's logits, and the true classes."""

    def loss(logarithm: float) -> float:
        logits, true = under(math.exp(logarithm))
        # One imagined mistake softens the targets, as in Platt's method. Or rows that are all right would ask for zero.
        return float(
            functional.cross_entropy(logits.double(), torch.as_tensor(true), label_smoothing=2 / (len(true) + 2))
        )

    return math.exp(optimize.minimize_scalar(loss, bounds=(-3, 5), method="bounded").x)
