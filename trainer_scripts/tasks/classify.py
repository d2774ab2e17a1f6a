"""Classifying texts and pairs: one class of several, or any number of labels."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokenization.errors import InputError

from ..arrays import Floats, sigmoid, softmax
from ..checkpoints.config import Config
from ..checkpoints.description import Description
from ..files.columns import PAIR_NAMES, Columns, cell, is_blank, listed
from ..files.table import Row, Table
from .shared.confidence import (
    Confidences,
    best_threshold,
    calibration_error,
    class_confidences,
    confidence_scores,
    interval,
)
from .shared.encoding import TextEncoder
from .shared.examples import Example, first_copies
from .shared.labels import (
    LIKE_A_NAME,
    LabelIds,
    LabelSet,
    as_matrix,
    collect_labels,
    first_misspelling,
    label_key,
    read_label_sets,
    says_total,
    total_row,
)
from .shared.metrics import Scores, class_scores, label_set_scores
from .shared.task import Answered, Encoded, Mistake, Prediction, SequenceTask
from .shared.task_reader import Labelled, TaskReader

MULTI_LABEL = "multi_label_classification"
IMPOSSIBLE = -1e4  # As a logit.
OUT_OF_SCOPE = -1  # The target of a row whose label the model lacks.


@dataclass(frozen=True)
class Label(Prediction):
    """The class of one row. It is None if the `probability` of the likeliest is below the threshold."""

    label: str | None
    probability: float
    probabilities: dict[str, float] | None = None


@dataclass(frozen=True)
class Labels(Prediction):
    """The labels of one row that may have several."""

    label: list[str]
    probability: list[float]
    probabilities: dict[str, float] | None = None


class ClassReader(TaskReader["Classify"]):
    roles = ("text_pair", "labels")
    pair_names = [*PAIR_NAMES, *(("query", name) for name in ("text", "document", "doc"))]

    def read_targets(self, found: Labelled) -> "Classify":
        (examples, rows, table, columns, unlabelled), task = found, self.task
        assert columns.label
        multi_label = task.multi_label if task.labels else self.multi_label
        sets = read_label_sets(rows, table, columns.label, task.labels, multi_label)
        task = task if task.labels else self._learned(sets, rows, table)
        has_lists = self.multi_label is None and any(isinstance(cell(row, columns.label[0]), list) for row in rows)
        if unlabelled and (task.multi_label or has_lists):  # There, a blank may as well mean that no label fits.
            raise InputError(
                f"{unlabelled[0].place}: has no label in column {columns.label[0]!r}. Fill it in, or write [] for none."
            )
        ids = LabelIds(task.labels)
        unknown = self._unknown_labels(sets, rows, table) if self.takes_unknown_labels and not multi_label else set()
        for example, names in zip(examples, sets, strict=True):
            numbers = {OUT_OF_SCOPE if name in unknown else ids(name, example.place) for name in names}
            if task.multi_label:
                example.target = LabelSet(len(task.labels), tuple(sorted(numbers)))
            elif len(numbers) == 1:
                example.target = numbers.pop()
            else:
                raise InputError(f"{example.place}: has {len(numbers)} labels, but the model gives one. Correct it.")
        return task

    def is_unlabelled(self, row: Row, columns: Columns) -> bool:
        label, *others = columns.label or [""]
        return not others and is_blank(cell(row, label))

    def continuing(self, task: "Classify", earlier: "Classify", place: str) -> "Classify | None":
        continued = super().continuing(task, earlier, place)
        # A file in which each row happens to have one label does not change what the head means.
        return continued and replace(continued, multi_label=task.multi_label or earlier.multi_label)

    def _unknown_labels(self, sets: list[list[str]], rows: list[Row], table: Table) -> set[str]:
        """The labels that make a row out of scope. A file of nothing else is taken only to try a threshold on."""
        ids = LabelIds(self.task.labels)
        singles = ((names[0], row) for names, row in zip(sets, rows, strict=True) if len(names) == 1)
        outside = [(name, row) for name, row in singles if ids.get(name, row.place) is None]
        if not outside:
            return set()
        if len(outside) == len(rows) and self.task.threshold is None:
            remedy = "No row's is. Correct them, or give `threshold` if all are out of scope."
            raise ids.refusal(outside[0][0], rows[0].place, remedy)
        unknown = list(dict.fromkeys(name for name, _ in outside))
        if slip := first_misspelling(unknown, self.task.labels):
            raise InputError(
                f"{next(row.place for name, row in outside if name == slip[0])}: the label {slip[0]!r} is nearly the "
                f"model's {slip[1]!r}. Correct it, or write 'other' if it is out of scope."
            )
        counted = "wrong answers" if self.task.threshold is None else "out of scope, and not in the accuracy"
        table.warnings.append(
            f"{table.source}: the model lacks {listed(unknown, 5)}, so {len(outside):,} row(s) count as {counted}. The "
            f"first is {outside[0][1].line}."
        )
        return set(unknown)

    def _learned(self, sets: list[list[str]], rows: list[Row], table: Table) -> "Classify":
        """The task with the labels of a training file. Labels that look like a mistake are refused."""
        if not rows and len(self.names) < 2:
            raise InputError(f"{table.source}: no row has a label. Label some, or name the classes with `labels`.")
        odd = [row.line for row, names in zip(rows, sets, strict=True) if len(names) != 1]
        if odd and self.multi_label is None:
            table.note(f"multi-label, since {len(odd):,} row(s) have no label or several; the first is {odd[0]}")
        labels = collect_labels((name for names in sets for name in names), table.notes)
        counts = Counter(label_key(name) for names in sets for name in names)
        absent = [name for name in self.names if label_key(name) not in counts]
        if absent and (len(absent) < len(self.names) or not rows):
            named = set(map(label_key, self.names))
            if slip := first_misspelling(
                absent, (name for name in labels if label_key(name) not in named), LIKE_A_NAME
            ):
                raise InputError(
                    f"`labels` has {slip[0]!r}, and {table.source} has {slip[1]!r}. Correct one, or name both."
                )
            table.notes.append(f"no row has {listed(absent, 5)}")
            labels = collect_labels([*labels, *absent], table.notes)
        if len(labels) < 2:
            raise InputError(
                f"{table.source}: {f'from {rows[0].line} to the end, ' if rows else ''}there is only one class "
                f"({listed(labels)}). Add rows of another class, or check `label`."
            )
        single = [name for name in labels if counts[label_key(name)] == 1]
        if (
            rows
            and says_total(rows[-1])
            and any(name in single and re.fullmatch(r"[\d.,]+", name) for name in sets[-1])
        ):
            raise total_row(rows[-1])
        if len(labels) > 10 and all(re.fullmatch(r"-?[\d.,]+", name) for name in labels):
            table.notes.append(f"{len(labels):,} numbers are taken as classes; for amounts, use `task` regress")
        if single:
            first = next(
                row for row, names in zip(rows, sets, strict=True) if any(counts[label_key(x)] == 1 for x in names)
            )
            table.notes.append(f"only one row has {listed(single, 5)}; the first is {first.line}")
        multi_label = bool(odd) if self.multi_label is None else self.multi_label
        return replace(self.task, labels=tuple(labels), multi_label=multi_label)


@dataclass(frozen=True)
class Classify(SequenceTask):
    read_by = ClassReader
    has_named_labels = classifies_texts = gives_probabilities = calibrates = True

    multi_label: bool = False
    threshold: float | None = None
    has_repeated_names: bool = False  # As a model from elsewhere may give two classes.

    @classmethod
    def fits(cls, config: Config) -> bool:
        return bool(config.num_labels > 1)

    @classmethod
    def of_model(cls, encoder: TextEncoder, model: Description) -> Self:
        config, task = model.config, super().of_model(encoder, model)
        if config.problem_type == "regression":
            raise InputError(
                f"{model.name} predicts {config.num_labels} numbers, not one. Use it through the model's own class."
            )
        activation = model.cross_encoder.activation if task.is_foreign else "Identity"
        if activation not in ("Identity", "Sigmoid"):
            raise InputError(
                f"{model.name} has the activation {activation}, which gives no probabilities. Use it with "
                "sentence-transformers."
            )
        task = replace(task, multi_label=config.problem_type == MULTI_LABEL or activation == "Sigmoid")
        return replace(task, has_repeated_names=len(set(task.labels)) < len(task.labels))

    @property
    def predicts(self) -> type[Prediction]:
        return Labels if self.multi_label else Label

    @property
    def has_one_class(self) -> bool:
        return not self.multi_label

    @property
    def main_score(self) -> str:
        return "f1" if self.multi_label else "matthews"  # Accuracy would reward ignoring a rare class.

    def with_threshold(self, threshold: float | None) -> Self:
        return replace(self, threshold=threshold)

    def logits(self, outputs: list[Floats]) -> Floats:
        """Of classes with one name, the last stands for them all. That is the one that a name is looked up as."""
        logits = super().logits(outputs)
        if not self.has_repeated_names:
            return logits
        last = {name: number for number, name in enumerate(self.labels)}
        merged = np.full_like(logits, IMPOSSIBLE)
        (np.maximum if self.multi_label else np.logaddexp).at(merged, [last[name] for name in self.labels], logits)
        return merged

    def activated(self, logits: Floats) -> Floats:
        return sigmoid(logits) if self.multi_label else softmax(logits)

    def decode(self, inputs: Any, encoded: Encoded, outputs: list[Floats]) -> Prediction:
        numbers = self.activated(self.logits(outputs))
        probabilities = dict(zip(self.labels, numbers.tolist(), strict=True))
        if self.multi_label:
            found = {self.labels[n]: float(numbers[n]) for n in np.flatnonzero(self._are_given(numbers)).tolist()}
            return Labels(list(found), list(found.values()), probabilities, truncated=encoded.truncated)
        best = int(numbers.argmax())
        label = self.labels[best] if self._are_given(numbers)[best] else None
        return Label(label, float(numbers[best]), probabilities, truncated=encoded.truncated)

    def _are_given(self, probabilities: Floats) -> NDArray[np.bool_]:
        """Which labels are likely enough to be given."""
        if self.threshold is None and self.multi_label:
            return probabilities > 0.5
        return probabilities.astype(np.float64) >= (self.threshold or 0)

    def score(self, answered: list[Answered]) -> Scores:
        examples = [x.example for x in answered]
        logits = np.stack([self.logits(x.outputs) for x in answered])
        are_given = self._are_given(self.activated(logits))
        if self.multi_label:
            marks = as_matrix([example.target for example in examples])
            scores = label_set_scores(marks, are_given, self.labels)
            return scores | {"calibration_error": calibration_error(*self.confidences(answered))}
        true, is_accepted = np.array([example.target for example in examples]), np.asarray(are_given.any(1))
        predicted, in_scope = np.where(is_accepted, logits.argmax(1), len(self.labels)), true != OUT_OF_SCOPE
        scores, independent = {}, first_copies(examples)
        # Only a threshold can get a row out of scope right. Without one, such a row is a mistake like any other.
        counted = in_scope | (self.threshold is None)
        if counted.any():
            wanted = np.where(in_scope, true, len(self.labels) + 1)
            scores = class_scores(wanted[counted].tolist(), predicted[counted].tolist(), self.labels)
            if not in_scope.all():  # No constant answer gets a row out of scope right.
                scores["majority_baseline"] = float(np.bincount(true[in_scope], minlength=1).max() / counted.sum())
            scores |= confidence_scores(logits, true.tolist(), independent)
            scores["accuracy_interval"] = interval(scores["accuracy"], int(counted[independent].sum()) or 1)
        if not in_scope.all():
            scores["out_of_scope"] = int((~in_scope).sum())
        if not in_scope.all() and self.threshold is not None:
            scores["out_of_scope_rejected"] = float((~is_accepted[~in_scope]).mean())
        if in_scope.any() and not in_scope.all():
            scores["best_threshold"] = best_threshold(logits, true.tolist())
        return scores

    def confidences(self, answered: list[Answered]) -> Confidences:
        logits = np.stack([self.logits(x.outputs) for x in answered])
        targets = [x.example.target for x in answered]
        if self.multi_label:  # Each label is a choice between no and yes.
            return class_confidences(np.pad(logits.reshape(-1, 1), [(0, 0), (1, 0)]), as_matrix(targets).ravel())
        return class_confidences(logits, targets)

    def mistake(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> Mistake | None:
        numbers = self.activated(self.logits(outputs))
        if not self.multi_label:
            best = int(numbers.argmax())
            wrong = Mistake(self.labels[example.target], self.labels[best], float(numbers[best]))
            return None if best == example.target else wrong
        true, given = as_matrix([example.target])[0], self._are_given(numbers)
        names = ([self.labels[n] for n in np.flatnonzero(marks).tolist()] for marks in (true, given))
        return Mistake(next(names), next(names), float(abs(true - numbers).max())) if (true != given).any() else None

    def classes_of(self, example: Example) -> Iterable[Hashable]:
        return example.target.marked if self.multi_label else [example.target]

    def config_fields(self) -> dict[str, Any]:
        problem = MULTI_LABEL if self.multi_label else "single_label_classification"
        return {**super().config_fields(), "problem_type": problem}
