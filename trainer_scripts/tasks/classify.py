"""Classifying texts and pairs: one class of several, or any number of labels."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tokenization.errors import InputError

from ..arrays import Floats, sigmoid, softmax
from ..checkpoints.config import Config
from ..files.columns import Columns, listed
from ..files.table import Row, Table
from .shared.confidence import as_choices, calibration_error, confidence_scores
from .shared.encoding import TextEncoder
from .shared.labels import (
    LabelIds,
    LabelSet,
    as_matrix,
    collect_labels,
    label_key,
    read_label_sets,
    says_total,
    total_row,
)
from .shared.metrics import Scores, class_scores, label_set_scores
from .shared.task import Encoded, Example, Prediction, SequenceTask, Task

MULTI_LABEL = "multi_label_classification"


@dataclass(frozen=True)
class Label(Prediction):
    """The class of one row."""

    label: str
    probability: float
    probabilities: dict[str, float] | None = None


@dataclass(frozen=True)
class Labels(Prediction):
    """The labels of one row that may have several."""

    label: list[str]
    probability: list[float]
    probabilities: dict[str, float] | None = None


@dataclass(frozen=True)
class Classify(SequenceTask):
    name, roles = "classify", ("text_pair", "labels")
    gives_probabilities = has_named_labels = can_few_shot = pools_by_log_mean_exp = True
    usage = ("pipeline", 'print(pipeline("text-classification", model=name)(TEXT, top_k=None))')

    multi_label: bool | None = None  # None until the user or the training file has said.

    @classmethod
    def fits(cls, config: Config) -> bool:
        return bool(config.num_labels > 1)

    @classmethod
    def of_model(cls, encoder: TextEncoder, config: Config, name: str) -> Self:
        if config.problem_type == "regression":
            raise InputError(
                f"{name} predicts {config.num_labels} numbers, not one. Use it through the model's own class."
            )
        return replace(super().of_model(encoder, config, name), multi_label=config.problem_type == MULTI_LABEL)

    @property
    def predicts(self) -> type[Prediction]:
        return Labels if self.multi_label else Label

    @property
    def has_one_class(self) -> bool:
        return not self.multi_label

    @property
    def main_score(self) -> str:
        return "f1" if self.multi_label else "matthews"  # Accuracy would reward ignoring a rare class.

    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> Self:
        assert columns.label
        sets = read_label_sets(rows, table, columns.label, self.labels, self.multi_label)
        task = self if self.labels else self._learned(sets, rows, table)
        ids = LabelIds(task.labels)
        for example, names in zip(examples, sets, strict=True):
            numbers = {ids(name, example.place) for name in names}
            if task.multi_label:
                example.target = LabelSet(len(task.labels), tuple(sorted(numbers)))
            elif len(numbers) == 1:
                example.target = numbers.pop()
            else:
                raise InputError(f"{example.place}: has {len(numbers)} labels, but the model gives one. Correct it.")
        return task

    def _learned(self, sets: list[list[str]], rows: list[Row], table: Table) -> Self:
        """This task with the labels of a training file. Labels that look like a mistake are refused."""
        odd = [row.line for row, names in zip(rows, sets, strict=True) if len(names) != 1]
        if odd and self.multi_label is None:
            table.note(f"multi-label, since {len(odd):,} row(s) have no label or several; the first is {odd[0]}")
        labels = collect_labels((name for names in sets for name in names), table.notes)
        if len(labels) < 2:
            raise InputError(
                f"{table.source}: from {rows[0].line} to the end, there is only one class "
                f"({listed(labels)}). Add rows of another class, or check `label`."
            )
        counts = Counter(label_key(name) for names in sets for name in names)
        single = [name for name in labels if counts[label_key(name)] == 1]
        if says_total(rows[-1]) and any(name in single and re.fullmatch(r"[\d.,]+", name) for name in sets[-1]):
            raise total_row(rows[-1])
        if len(single) > max(20, len(rows) / 2) and not self.allows_single_row_classes:
            raise InputError(
                f"{table.source}: {len(single):,} of {len(rows):,} rows have a label of their own, such as "
                f"{listed(single, 3)}. Check `label`. Use `task` regress for numbers, or `few_shot` for one "
                "row a class."
            )
        if len(labels) > 10 and all(re.fullmatch(r"-?[\d.,]+", name) for name in labels):
            table.notes.append(f"{len(labels):,} numbers are taken as classes; for amounts, use `task` regress")
        if single:
            first = next(
                row for row, names in zip(rows, sets, strict=True) if any(counts[label_key(x)] == 1 for x in names)
            )
            table.notes.append(f"only one row has {listed(single, 5)}; the first is {first.line}")
        return replace(
            self, labels=tuple(labels), multi_label=bool(odd) if self.multi_label is None else self.multi_label
        )

    def with_label_settings(self, labels: Sequence[str] | None, multi_label: bool | None = None) -> Self:
        return (
            replace(super().with_label_settings(labels), multi_label=multi_label)
            if not self.labels
            else super().with_label_settings(labels)
        )

    def continuing(self, earlier: Task, place: str) -> Self | None:
        task = super().continuing(earlier, place)
        # A file in which each row happens to have one label does not change what the head means.
        return task and replace(task, multi_label=self.multi_label or not earlier.has_one_class)

    def activated(self, logits: Floats) -> Floats:
        return sigmoid(logits) if self.multi_label else softmax(logits)

    def decode(self, inputs: Any, encoded: Encoded, outputs: list[Floats]) -> Prediction:
        probabilities = dict(zip(self.labels, self.activated(self.logits(outputs)).tolist(), strict=True))
        if not self.multi_label:
            best = max(probabilities, key=probabilities.__getitem__)
            return Label(best, probabilities[best], probabilities, truncated=encoded.truncated)
        found = {name: probability for name, probability in probabilities.items() if probability > 0.5}
        return Labels(list(found), list(found.values()), probabilities, truncated=encoded.truncated)

    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Floats]]) -> Scores:
        logits = np.stack(list(map(self.logits, outputs)))
        if self.multi_label:
            true = as_matrix([example.target for example in examples])
            scores = label_set_scores(true, logits > 0, self.labels)
            return scores | {"calibration_error": calibration_error(*as_choices(logits, true))}
        classes = [example.target for example in examples]
        confidence = confidence_scores(logits, classes, self.first_copies(examples))
        return class_scores(classes, logits.argmax(1).tolist(), self.labels) | confidence

    def classes_of(self, example: Example) -> Iterable[Hashable]:
        return example.target.marked if self.multi_label else [example.target]

    def config_fields(self) -> dict[str, Any]:
        problem = MULTI_LABEL if self.multi_label else "single_label_classification"
        return {**super().config_fields(), "problem_type": problem}

    def least_agreement(self, wanted: list[Any]) -> float:
        # Where nearly every text has one label, a student that knows no other would agree well.
        commonest = max(Counter(frozenset(self.claims(prediction)) for prediction in wanted).values()) / len(wanted)
        return max(0.85, (1 + commonest) / 2)
