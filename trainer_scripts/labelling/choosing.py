"""From vectors and a few labels: which rows to label next, which labels to doubt, and what the rest probably are.

Shapes: N = rows, D = dimensions, C = classes.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from ..arrays import Floats

Numbers = NDArray[np.intp]

FOLDS = 5
INVERSE_PENALTY = 10.0  # For centred vectors of length 1.
TYPICAL_ROWS_A_CLASS = 1.0  # Until the labels are so many, a classifier's doubts say little.
DOUBTFUL_CANDIDATES = 15  # For each row that is wanted. They are spread by clustering.
MOST_CLUSTERED = 10_000
LEAST_DOUBT = 0.2  # A label is worth checking if another is so much likelier.


def centred(vectors: Floats, mean: Floats) -> Floats:
    """Without what all rows share, and of length 1. A masked-LM model's vectors are otherwise nearly equal."""
    return np.asarray(normalize(vectors - mean))


@dataclass(frozen=True)
class Known:
    """The labelled rows and then the labels' names, with their classes."""

    vectors: Floats  # [N, D]
    classes: Numbers  # [N]
    folds: Numbers  # One for each row that is no name. Copies share theirs.
    class_count: int

    def probabilities(self, vectors: Floats, left_out: Numbers | None = None) -> Floats:
        """[N, C], from a classifier of all that is known but the rows `left_out`."""
        kept = np.delete(np.arange(len(self.classes)), [] if left_out is None else left_out)
        found, present = np.zeros((len(vectors), self.class_count), np.float32), np.unique(self.classes[kept])
        if len(present) < 2 or not len(vectors):
            return found
        # It takes many classes of few rows for a mistake. With threads, NumPy's and SciPy's fight over the cores.
        with warnings.catch_warnings(action="ignore"), threadpool_limits(1, "blas"):
            model = LogisticRegression(C=INVERSE_PENALTY, tol=3e-4).fit(self.vectors[kept], self.classes[kept])
        found[:, present] = model.predict_proba(vectors)
        return found

    def held_out(self, rows: Numbers) -> Floats:
        """[N, C] for these labelled rows, each from a classifier that has seen neither it nor a copy."""
        found = np.zeros((len(rows), self.class_count), np.float32)
        for fold in np.unique(self.folds[rows]):
            is_in = self.folds[rows] == fold
            found[is_in] = self.probabilities(self.vectors[rows[is_in]], rows[is_in])
        return found

    @cached_property
    def all_held_out(self) -> Floats:
        return self.held_out(np.arange(len(self.folds)))

    def accuracy_on(self, rows: Numbers) -> float:
        """Under cross-validation, in which the other rows are always trained on."""
        probabilities = self.all_held_out if len(rows) == len(self.folds) else self.held_out(rows)
        return float(np.mean((probabilities.argmax(1) == self.classes[rows]) & probabilities.any(1)))

    def doubtful(self) -> Numbers:
        """The labelled rows that the others contradict, the most clearly first.

        A class that no other row or name has cannot be recognised, so its row is not among them.
        """
        probabilities = self.all_held_out
        own = probabilities[np.arange(len(self.folds)), self.classes[: len(self.folds)]]
        doubts = np.where(own > 0, probabilities.max(1, initial=0) - own, 0)
        rows = np.flatnonzero(doubts > LEAST_DOUBT)
        return rows[np.argsort(own[rows] / probabilities[rows].max(1, initial=0), kind="stable")]


def rows_to_label(known: Known, vectors: Floats, probabilities: Floats, count: int) -> list[int]:
    """Up to `count` of the unlabelled rows [N, D], the most useful first."""
    if count <= 0 or len(vectors) <= count:
        return list(range(len(vectors)))[: max(count, 0)]
    if not probabilities.any() or len(known.folds) < TYPICAL_ROWS_A_CLASS * known.class_count:
        return _typical(known.vectors[: len(known.folds)], vectors, count)
    second, best = np.partition(probabilities, -2)[:, -2:].T
    candidates = np.argsort(best - second, kind="stable")[: DOUBTFUL_CANDIDATES * count]
    return [int(candidates[row]) for row in sorted(row for row, _ in _centres(vectors[candidates], count))]


def _typical(labelled: Floats, vectors: Floats, count: int) -> list[int]:
    """The centres of the largest clusters that hold no labelled row (Hacohen et al., 2022)."""
    labelled = labelled[: 5 * count]
    rows = np.concatenate([labelled, vectors[:MOST_CLUSTERED]])
    clusters = sorted(_centres(rows, len(labelled) + count), key=lambda cluster: -len(cluster[1]))
    return [row - len(labelled) for row, members in clusters if members.min() >= len(labelled)][:count]


def _centres(vectors: Floats, count: int) -> list[tuple[int, Numbers]]:
    """For each of up to `count` clusters, the row nearest to its centre, and all its rows."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Some rows may be equal.
        clusters = KMeans(count, n_init=1, max_iter=20, random_state=0).fit(vectors)
    distances = np.linalg.norm(vectors - clusters.cluster_centers_[clusters.labels_], axis=1)
    members = (np.flatnonzero(clusters.labels_ == number) for number in np.unique(clusters.labels_))
    return [(int(rows[distances[rows].argmin()]), rows) for rows in members]
