"""Scores, as fractions. All but SQuAD's come from scikit-learn and SciPy."""

import re
import string
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from scipy import stats
from sklearn import metrics

Scores = dict[str, Any]
TASK_SCORES = ("accuracy", "f1", "matthews", "precision", "recall", "pearson", "spearman", "rmse", "exact_match")


def majority_share(labels: Sequence[Hashable]) -> float:
    """The accuracy of always giving the commonest label."""
    return max(Counter(labels).values()) / len(labels)


def class_scores(true: Sequence[int], predicted: Sequence[int], names: Sequence[str]) -> Scores:
    """`f1` is the second class's if there are two, as in GLUE, and otherwise the mean over classes."""
    classes = list(range(len(names)))
    with warnings.catch_warnings(action="ignore"):  # About a class that does not occur.
        per_class = _per_class(true, predicted, names)
        macro = float(metrics.f1_score(true, predicted, average="macro", zero_division=0))
        return {
            "accuracy": float(metrics.accuracy_score(true, predicted)),
            "f1": per_class[names[1]]["f1"] if len(names) == 2 else macro,
            "matthews": float(metrics.matthews_corrcoef(true, predicted)),
            "majority_baseline": majority_share(true),
            "classes": per_class,
            "confusion": metrics.confusion_matrix(true, predicted, labels=classes).tolist(),
        }


def label_set_scores(true: Sequence[Sequence[int]], predicted: Sequence[Sequence[int]], names: Sequence[str]) -> Scores:
    """For rows of 0 and 1. `accuracy` asks for a row's whole set, and `f1` counts all labels together."""
    wanted, got = np.array(true), np.array(predicted)
    per_class = _per_class(wanted, got, names)
    for name, ((_, wrongly), (missed, found)) in zip(
        names, metrics.multilabel_confusion_matrix(wanted, got).tolist(), strict=True
    ):
        per_class[name] |= {"found": found, "missed": missed, "wrongly_given": wrongly}
    return {
        "accuracy": float(metrics.accuracy_score(wanted, got)),
        "f1": float(metrics.f1_score(wanted, got, average="micro", zero_division=0)),
        "majority_baseline": majority_share([row.tobytes() for row in wanted]),
        "classes": per_class,
    }


def _per_class(true: Any, predicted: Any, names: Sequence[str]) -> dict[str, Scores]:
    columns = metrics.precision_recall_fscore_support(true, predicted, labels=list(range(len(names))), zero_division=0)
    return {
        name: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "examples": int(count)}
        for name, precision, recall, f1, count in zip(names, *columns, strict=True)
    }


def number_scores(true: Sequence[float], predicted: Sequence[float]) -> Scores:
    """A correlation with a constant is given as 0. `baseline_rmse` is the error of always giving the mean."""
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
    bare = answer.lower().translate(dict.fromkeys(map(ord, string.punctuation)))
    return re.sub(r"\b(?:a|an|the)\b", " ", bare).split()
