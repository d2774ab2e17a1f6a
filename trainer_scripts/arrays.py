"""The few NumPy functions that turn logits into probabilities. Each works along the last axis."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]


def log_sum_exp(logits: Floats) -> Floats:
    peak = logits.max(-1)
    return peak + np.log(np.exp(logits - peak[..., None]).sum(-1))


def softmax(logits: Floats) -> Floats:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64))).astype(logits.dtype)
