"""Scoring a task's model on labelled examples."""

import logging
import math
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Self

from tokenization.errors import InputError

from ..checkpoints.description import Description
from ..files.columns import listed, shortened
from ..files.progress import in_chunks
from ..results import FLAT, UNPRINTED, Result, aligned, list_fields, rounded
from ..tasks.shared.confidence import interval
from ..tasks.shared.examples import Example, fingerprint
from ..tasks.shared.metrics import Scores, lower_is_better
from ..tasks.shared.task import Answered, Task
from .engine import Engine, by_example, task_logits

log = logging.getLogger(__name__)

MOST_CLASSES_SHOWN = 20  # A larger matrix is wider than a terminal.
MAIN_SCORES, WORST_SHOWN = ("matthews", "accuracy", "f1"), 5
CLAIMS_ABOUT_NEW_ROWS = ("accuracy_interval", "automation", "curve")
SURE_DEVIATIONS = 2.0  # By chance, a correlation is near 0, give or take 1 / sqrt(rows).


@dataclass(frozen=True)
class Evaluation(Result):
    """A model's scores on labelled rows. `scores` has the task's own, by name."""

    task: str
    examples: int
    truncated: int
    scores: dict[str, float] = field(metadata=FLAT)
    left_out: int | None = None  # The rows that are not scored, since the model was trained on them.
    trained_on: int | None = None  # Set if the model was trained on every row. The scores then show only its fit.
    out_of_scope: int | None = None  # The rows whose label the model lacks.
    best_threshold: float | None = None  # It gets the most rows right, if those out of scope should get no label.
    accuracy_interval: list[float] | None = None  # At 95%.
    classes: dict[str, dict[str, float]] | None = field(default=None, repr=False)
    confusion: list[list[int]] | None = field(default=None, repr=False)
    automation: list[dict[str, Any]] | None = field(default=None, repr=False)
    curve: list[list[float]] | None = field(default=None, repr=False, metadata=UNPRINTED)  # Shares, and accuracies.
    assumed: list[str] = field(default_factory=list, repr=False, compare=False, metadata=UNPRINTED)

    @classmethod
    def of_json(cls, printed: dict[str, Any]) -> Self:
        names = {part.name for part in fields(cls)}
        scores = {name: value for name, value in printed.items() if name not in names}
        return cls(**{name: value for name, value in printed.items() if name in names}, scores=scores)

    def figures(self) -> dict[str, Any]:
        """The single numbers, rounded for showing."""
        figures = {name: rounded(x) for name, x in self.as_json().items() if not isinstance(x, list | dict)}
        if self.best_threshold:
            figures["best_threshold"] = self.best_threshold  # It has as many digits as it needs.
        if self.accuracy_interval:
            figures["accuracy_interval"] = "{} to {}".format(*self.accuracy_interval)
        return figures

    def doubts(self) -> list[str]:
        """Warnings about what the scores do not show."""
        if self.trained_on:
            return [
                "the model was trained on every one of these rows, so this shows how well it fits them, and nothing "
                "of new rows. For a score, give other rows."
            ]
        if not (unscored := [name for name, scores in (self.classes or {}).items() if not scores["examples"]]):
            return []
        return [f"no scored row has {listed(unscored)}, so the scores say nothing of {len(unscored):,} label(s)."]

    def beats_baseline(self) -> bool:
        """Whether the lead over the best baseline is more than chance would give."""
        scores, rows = self.scores, self.examples
        if errors := [name for name in scores if lower_is_better(name) and f"baseline_{name}" in scores]:
            is_correlated = "pearson" not in scores or scores["pearson"] * math.sqrt(rows - 1) > SURE_DEVIATIONS
            return is_correlated and all(scores[name] < scores[f"baseline_{name}"] for name in errors)
        if "lookup_baseline" in scores:
            cases = int(sum(counts["examples"] for counts in (self.classes or {}).values()))  # Entities, or words.
            return (
                interval(scores["f1" if "recall" in scores else "accuracy"], cases or 1)[0] > scores["lookup_baseline"]
            )
        if "majority_baseline" not in scores or not {"accuracy", "f1"} & set(scores):
            return True  # There is nothing to compare with.
        share = scores["accuracy" if "accuracy" in scores else "f1"]
        if (self.accuracy_interval or interval(share, rows))[0] > scores["majority_baseline"]:
            return True
        # Where one class is nearly all, a useful model gains little accuracy.
        is_skewed = share > scores["majority_baseline"] > 0.8
        return is_skewed and scores.get("matthews", 0) * math.sqrt(rows) > 2 * SURE_DEVIATIONS

    def tables(self) -> list[str]:
        """The scores by class, the confusion matrix and the thresholds, as text."""
        tables: list[list[list[Any]]] = []
        if classes := self.classes:
            tables += [
                [["class", *next(iter(classes.values()))], *([name, *x.values()] for name, x in classes.items())]
            ]
        if classes and self.confusion and len(classes) <= MOST_CLASSES_SHOWN:
            rows = ([name, *counts] for name, counts in zip(classes, self.confusion, strict=True))
            table: list[list[Any]] = [["true \\ predicted", *(shortened(name, 15) for name in classes)], *rows]
            rejected = [x["examples"] - sum(row) for x, row in zip(classes.values(), self.confusion, strict=True)]
            if self.task == "classify" and any(rejected):
                table = [[*row, count] for row, count in zip(table, ["(no label)", *rejected], strict=True)]
            tables.append(table)
        if self.automation:
            header = ["for an accuracy of (95% sure)", "accept this share of rows", "from this probability"]
            tables.append([header, *map(_level_row, self.automation)])
        if classes and len(classes) > MOST_CLASSES_SHOWN:
            tables += self._summary(classes)
        return list(map(aligned, tables))

    def _summary(self, classes: dict[str, dict[str, float]]) -> list[list[list[Any]]]:
        """What matters most, for the end of a report whose start has left the screen."""
        names = list(classes)
        tables: list[list[list[Any]]] = [[[name, self.scores[name]] for name in MAIN_SCORES if name in self.scores]]
        worst = sorted((name for name in names if classes[name]["examples"]), key=lambda name: classes[name]["f1"])
        rows = ([name, classes[name]["f1"], classes[name]["examples"]] for name in worst[:WORST_SHOWN])
        tables.append([["worst classes", "f1", "examples"], *rows])
        pairs: list[list[Any]] = [
            [names[true], names[predicted], count]
            for true, counts in enumerate(self.confusion or [])
            for predicted, count in enumerate(counts)
            if count and predicted != true
        ]
        if pairs:
            tables.append([["most confused", "taken for", "rows"], *sorted(pairs, key=lambda x: -x[2])[:WORST_SHOWN]])
        return tables

    def __str__(self) -> str:
        return "\n\n".join([list_fields(self.figures()), *self.tables()])


def _level_row(level: dict[str, Any]) -> list[str]:
    threshold = "none is sure enough" if level["threshold"] is None else str(level["threshold"])
    return [f"{level['accuracy']:.0%}", f"{level['share']:.1%}", threshold]


def are_learned(model: Description, examples: list[Example]) -> list[bool]:
    return [bool(model.training_rows) and fingerprint(x.inputs) in model.training_rows for x in examples]


def new_to(model: Description, examples: list[Example]) -> list[Example]:
    """The examples that can be scored. A score on rows that the model was trained on says nothing of new ones."""
    are_known = are_learned(model, examples)
    if all(are_known):
        raise InputError(
            f"{examples[0].place}: {model.name} was trained on this row and on all the others, so a score would say "
            "nothing of new rows. Give other rows."
        )
    if any(are_known):
        log.warning(
            f"{sum(are_known):,} of the {len(examples):,} rows are not scored, since {model.name} was trained on them. "
            f"The first is {examples[are_known.index(True)].place}."
        )
    return [example for example, is_known in zip(examples, are_known, strict=True) if not is_known]


def run_examples(engine: Engine, task: Task, examples: list[Example]) -> list[Answered]:
    answered = list[Answered]()
    for chunk in in_chunks(examples, engine.batch_tokens // 16, "Evaluating"):
        encoded = task.encode_all([example.inputs for example in chunk])
        answered += map(Answered, chunk, encoded, by_example(encoded, partial(task_logits, engine, task)))
    return answered


def scores_of(task: Task, answered: list[Answered]) -> Scores:
    counts = {"examples": len(answered), "truncated": sum(x.encoded.truncated for x in answered)}
    return counts | task.score(answered)
