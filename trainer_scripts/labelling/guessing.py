"""Guessing labels for unlabelled rows, by k-means from what is known of each class.

That helps where the classes are what sets the rows apart, as topics and intents are. It harms where they are not:
started from "positive" and "negative", k-means wanders off to two topics. So the guesses are used only if it stays put.

Shapes: N = rows, D = dimensions, C = classes.
"""

import numpy as np
from sklearn.preprocessing import normalize

from ..arrays import Floats
from .choosing import Numbers, centred

ROUNDS = 5
GUESSES_A_CLASS = 10
# The first guesses must explain this share of the variance that the last ones do. With intents they explain 0.9
# or more, with sentiment or grammar under 0.3, and with the novel that a sentence is from about 0.6.
LEAST_EXPLAINED = 0.75


def guessed_labels(unlabelled: Floats, known: Floats, classes: Numbers) -> list[tuple[int, int]]:
    """Some rows of `unlabelled` with a class each, or none. `known` has at least one vector of each class."""
    count = int(classes.max()) + 1
    if len(unlabelled) < GUESSES_A_CLASS * count:
        return []
    rows, known = (centred(vectors, unlabelled.mean(0)) for vectors in (unlabelled, known))
    anchors = _sums(known, classes, count)
    likeness = rows @ normalize(anchors).T
    at_first = _explained(rows, likeness.argmax(1), count)
    for _ in range(ROUNDS):
        likeness = rows @ normalize(anchors + _sums(rows, likeness.argmax(1), count)).T
    guesses = likeness.argmax(1)
    if at_first < LEAST_EXPLAINED * _explained(rows, guesses, count):
        return []
    chosen = []
    for number in range(count):
        members = np.flatnonzero(guesses == number)
        nearest = members[np.argsort(-likeness[members, number], kind="stable")]
        # Spread over the nearer half, since the very nearest are all alike.
        step = max(1, len(nearest) // 2 // GUESSES_A_CLASS)
        chosen += [(int(row), number) for row in nearest[::step][:GUESSES_A_CLASS]]
    return chosen


def _sums(vectors: Floats, classes: Numbers, count: int) -> Floats:
    """[C, D]"""
    sums = np.zeros((count, vectors.shape[1]), vectors.dtype)
    np.add.at(sums, classes, vectors)
    return sums


def _explained(rows: Floats, classes: Numbers, count: int) -> float:
    """The sum of squares between the classes."""
    sums = _sums(rows - rows.mean(0), classes, count)
    return float((np.square(sums).sum(1) / np.bincount(classes, minlength=count).clip(min=1)).sum())
