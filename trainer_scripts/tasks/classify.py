"""Classifying texts and pairs: one class of several, or any number of labels."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tokenization.errors import InputError
from tokenization.tables.columns import Columns, as_structure, cell, is_blank, listed
from tokenization.tables.rows import Row, Table

from .confidence import as_choices, confidence_scores
from .encoding import TextEncoder
from .labels import LabelIds, collect_labels, label_key, label_text
from .metrics import Scores, class_scores, label_set_scores
from .task import Encoded, Example, Prediction, Task

MULTI_LABEL = "multi_label_classification"
MARKS = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class Label(Prediction):
    label: str
    probability: float
    probabilities: dict[str, float] | None = None


@dataclass(frozen=True)
class Labels(Prediction):
    label: list[str]
    probability: list[float]
    probabilities: dict[str, float] | None = None


@dataclass(frozen=True)
class Classify(Task):
    name, head, pipeline_tag = "classify", "ForSequenceClassification", "text-classification"
    roles, gives_probabilities = ("text_pair", "labels"), True
    usage = ("pipeline", 'print(pipeline("text-classification", model=name)(TEXT, top_k=None))')

    multi_label: bool = False

    @classmethod
    def of_model(cls, encoder: TextEncoder, config: PreTrainedConfig, name: str) -> Self:
        return replace(super().of_model(encoder, config, name), multi_label=config.problem_type == MULTI_LABEL)

    @property
    def predicts(self) -> type[Prediction]:
        return Labels if self.multi_label else Label

    @property
    def has_one_class(self) -> bool:
        return not self.multi_label

    @property
    def chosen_by(self) -> str:
        return "f1" if self.multi_label else "matthews"  # Accuracy would reward ignoring a rare class.

    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> Self:
        assert columns.label
        sets, several = self._label_sets(rows, table, columns.label)
        task = self if self.labels else self._learned(sets, several, rows, table)
        ids = LabelIds(task.labels, by_index=self.is_foreign)
        for example, names in zip(examples, sets, strict=True):
            numbers = {ids(name, example.place) for name in names}
            if task.multi_label:
                example.target = [float(number in numbers) for number in range(len(task.labels))]
            elif len(numbers) == 1:
                example.target = numbers.pop()
            else:
                raise InputError(f"{example.place}: has {len(numbers)} labels, but the model gives one. Correct it.")
        return task

    def _learned(self, sets: list[list[str]], several: bool, rows: list[Row], table: Table) -> Self:
        multi_label = several and any(len(names) != 1 for names in sets)
        if multi_label:
            odd = [row.line for row, names in zip(rows, sets, strict=True) if len(names) != 1]
            table.note(f"multi-label, since {len(odd):,} row(s) have no label or several; the first is {odd[0]}")
        labels = collect_labels((name for names in sets for name in names), table.notes)
        if len(labels) < 2:
            raise InputError(
                f"{table.source}: from {rows[0].line} to the end, there is only one class "
                f"({listed(labels)}). Add rows of another class, or check `label`."
            )
        counts = Counter(label_key(name) for names in sets for name in names)
        single = [name for name in labels if counts[label_key(name)] == 1]
        if len(single) > max(20, len(rows) / 2):
            raise InputError(
                f"{table.source}: {len(single):,} of {len(rows):,} rows have a label of their own, such as "
                f"{listed(single, 3)}. Check `label`, or use `task` regress for numbers."
            )
        if len(labels) > 10 and all(re.fullmatch(r"-?[\d.,]+", name) for name in labels):
            table.notes.append(f"{len(labels):,} numbers are taken as classes; for amounts, use `task` regress")
        if single:
            first = next(row for row, names in zip(rows, sets, strict=True) if set(names) & set(single))
            table.notes.append(f"only one row has {listed(single, 5)}; the first is {first.line}")
        return replace(self, labels=tuple(labels), multi_label=multi_label)

    def _label_sets(self, rows: list[Row], table: Table, columns: Sequence[str]) -> tuple[list[list[str]], bool]:
        """Each row's labels, and whether the file's layout allows several."""
        if len(columns) > 1:
            return [[name for name in columns if _is_marked(row, name, table)] for row in rows], True
        (column,) = columns
        values = [as_structure(cell(row, column)) for row in rows]
        if separator := self._separator({value.strip() for value in values if isinstance(value, str)}):
            table.notes.append(f"labels are separated by {separator!r}")
            values = [value.split(separator) if isinstance(value, str) and value.strip() else value for value in values]
        several = any(isinstance(value, list) for value in values)
        if several and (blank := [row for row, value in zip(rows, values, strict=True) if is_blank(value)]):
            raise InputError(f"{blank[0].place}: has no label in column {column!r}. Fill it in, or write [] for none.")
        sets = [
            [label_text(item, row, column, table) for item in value if not is_blank(item)]
            if isinstance(value, list)
            else [label_text(value, row, column, table)]
            for row, value in zip(rows, values, strict=True)
        ]
        return sets, several

    def _separator(self, cells: set[str]) -> str | None:
        """A sign that joins labels which also occur apart. The commas in "Yes, very" and "2,5" do not."""
        alone = set(map(label_key, cells))
        for separator in "|;,":
            joined = {text: set(map(label_key, text.split(separator))) for text in cells if separator in text}
            if self.labels:
                separates = self.multi_label and not set(joined) <= set(self.labels)
            elif separator == ",":
                decimals = all(re.fullmatch(r"-?\d+,(0|[27]?5)0*", text) for text in joined)
                separates = not decimals and any(len(parts & alone) > 1 for parts in joined.values())
            else:
                counts = Counter(part for parts in joined.values() for part in parts)
                separates = any(count > 1 or part in alone for part, count in counts.items())
            if separates:
                return separator
        return None

    def pooled(self, logits: Tensor) -> Tensor:
        """Near the mean while no window is sure, so that all are trained, and near the largest once one is."""
        return logits.logsumexp(0) - math.log(len(logits))

    def squashed(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.multi_label else logits.softmax(-1)

    def decode(self, inputs: Any, encoded: Encoded, outputs: list[Tensor]) -> Prediction:
        probabilities = dict(zip(self.labels, self.squashed(self.logits(outputs)).tolist(), strict=True))
        if not self.multi_label:
            best = max(probabilities, key=probabilities.__getitem__)
            return Label(best, probabilities[best], probabilities, truncated=encoded.truncated)
        found = {name: probability for name, probability in probabilities.items() if probability > 0.5}
        return Labels(list(found), list(found.values()), probabilities, truncated=encoded.truncated)

    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Tensor]]) -> Scores:
        logits = torch.stack(list(map(self.logits, outputs)))
        if self.multi_label:
            true = [list(map(int, example.target)) for example in examples]
            scores = label_set_scores(true, (logits > 0).int().tolist(), self.labels)
            return scores | {"calibration_error": confidence_scores(*as_choices(logits, true))["calibration_error"]}
        classes = [example.target for example in examples]
        return class_scores(classes, logits.argmax(1).tolist(), self.labels) | confidence_scores(logits, classes)

    def classes_of(self, example: Example) -> Iterable[Hashable]:
        return [n for n, marked in enumerate(example.target) if marked] if self.multi_label else [example.target]

    def config_fields(self) -> dict[str, Any]:
        problem = MULTI_LABEL if self.multi_label else "single_label_classification"
        return {**super().config_fields(), "problem_type": problem}


def _is_marked(row: Row, column: str, table: Table) -> bool:
    mark = label_text(cell(row, column), row, column, table)
    if label_key(mark) not in MARKS:
        raise InputError(f"{row.place}: column {column!r} holds {mark[:40]!r}. With several `label`, use 1 and 0.")
    return MARKS[label_key(mark)]
