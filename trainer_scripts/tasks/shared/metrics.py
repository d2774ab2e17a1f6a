"""Scores, as fractions. Their cost follows the rows, and not the square of the classes.

Libraries are imported where they are used: they take a second, and predicting needs none of them.
"""

import re
import string
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = dict[str, Any]
TASK_SCORES = ("accuracy", "f1", "matthews", "precision", "recall", "pearson", "spearman", "rmse", "exact_match")
MOST_CONFUSED_CLASSES = 200


def lower_is_better(score: str) -> bool:
    """Whether the score of this name is an error. For all others, higher is better."""
    return score in ("rmse", "mse", "mae") or score.endswith(("error", "loss", "distance"))


def majority_share(labels: Sequence[Hashable]) -> float:
    """The accuracy of always giving the commonest label."""
    return max(Counter(labels).values()) / len(labels)


def class_scores(true: Sequence[int], predicted: Sequence[int], names: Sequence[str]) -> Scores:
    """Accuracy, F1 and Matthews' correlation. `f1` is the second class's of two, as in GLUE, or else the mean.

    A row that was given no class is predicted as the number after the last. One of an unknown class has the next.
    """
    from sklearn import metrics

    with warnings.catch_warnings(action="ignore"):  # About a class that does not occur.
        per_class = _per_class(true, predicted, names)
        occurring = sorted({*true, *predicted} - {len(names)})
        macro = float(metrics.f1_score(true, predicted, labels=occurring, average="macro", zero_division=0))
        scores = {
            "accuracy": float(metrics.accuracy_score(true, predicted)),
            "f1": per_class[names[1]]["f1"] if len(names) == 2 else macro,
            "matthews": _matthews(true, predicted, len(names) + 2),
            "majority_baseline": majority_share(true),
            "classes": per_class,
        }
        if len(names) <= MOST_CONFUSED_CLASSES:
            scores["confusion"] = metrics.confusion_matrix(true, predicted, labels=list(range(len(names)))).tolist()
    return scores


def _matthews(true: Sequence[int], predicted: Sequence[int], classes: int) -> float:
    """Matthews' correlation from the classes' counts (Gorodkin, 2004). scikit-learn would form a confusion matrix."""
    wanted, given = (np.bincount(side, minlength=classes).astype(float) for side in (true, predicted))
    rows, right = len(true), np.equal(true, predicted).sum()
    spread = (rows**2 - wanted @ wanted) * (rows**2 - given @ given)
    return float((right * rows - wanted @ given) / np.sqrt(spread)) if spread else 0.0


def label_set_scores(true: NDArray[np.bool_], predicted: NDArray[np.bool_], names: Sequence[str]) -> Scores:
    """Scores for marks [rows, labels]. `accuracy` asks for a row's whole set, and `f1` counts all labels together."""
    from scipy import sparse
    from sklearn import metrics

    wanted, got = sparse.csr_matrix(true), sparse.csr_matrix(predicted)
    per_class = _per_class(wanted, got, names)
    for name, ((_, wrongly), (missed, found)) in zip(
        names, metrics.multilabel_confusion_matrix(wanted, got).tolist(), strict=True
    ):
        per_class[name] |= {"found": found, "missed": missed, "wrongly_given": wrongly}
    return {
        "accuracy": float(metrics.accuracy_score(wanted, got)),
        "f1": float(metrics.f1_score(wanted, got, average="micro", zero_division=0)),
        "majority_baseline": majority_share([row.tobytes() for row in true]),
        "classes": per_class,
    }


def _per_class(true: Any, predicted: Any, names: Sequence[str]) -> dict[str, Scores]:
    from sklearn import metrics

    columns = metrics.precision_recall_fscore_support(true, predicted, labels=list(range(len(names))), zero_division=0)
    return {
        name: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "examples": int(count)}
        for name, precision, recall, f1, count in zip(names, *columns, strict=True)
    }


def number_scores(true: Sequence[float], predicted: Sequence[float]) -> Scores:
    """Correlations, which are 0 if either side is constant, and the errors of the model and of the mean."""
    from scipy import stats
    from sklearn import metrics

    varied = len(set(true)) > 1 and len(set(predicted)) > 1
    with warnings.catch_warnings(action="ignore"):  # About nearly constant input.
        return {
            "pearson": float(stats.pearsonr(true, predicted).statistic) if varied else 0.0,
            "spearman": float(stats.spearmanr(true, predicted).statistic) if varied else 0.0,
            "rmse": float(metrics.root_mean_squared_error(true, predicted)),
            "baseline_rmse": float(np.std(true)),
        }


def overlap_scores(right: int, predicted: int, true: int) -> Scores:
    return {
        "precision": right / max(predicted, 1),
        "recall": right / max(true, 1),
        "f1": 2 * right / max(predicted + true, 1),
    }


def answer_scores(answers: Sequence[str], predicted: str) -> tuple[float, float]:
    """SQuAD's exact match and F1 against the best of `answers`. With none, only the empty answer is right."""
    got = _answer_words(predicted)
    references = [words for words in map(_answer_words, answers) if words] or [[]]
    if got in references:
        return 1.0, 1.0
    shared = [((Counter(words) & Counter(got)).total(), len(words)) for words in references]
    return 0.0, max(overlap_scores(right, len(got), true)["f1"] for right, true in shared)


def _answer_words(answer: str) -> list[str]:
    import regex

    from tokenization.words import UNSPACED

    bare = answer.lower().translate(dict.fromkeys(map(ord, string.punctuation)))
    # SQuAD's rule knows only ASCII's punctuation, and words between spaces.
    if regex.search(r"[\p{L}--\p{Latin}]", bare, regex.V1):
        bare = regex.sub(rf"{UNSPACED}\p{{M}}*", r" \g<0> ", regex.sub(r"\p{P}", "", bare))
    return re.sub(r"\b(?:a|an|the)\b", " ", bare).split()
