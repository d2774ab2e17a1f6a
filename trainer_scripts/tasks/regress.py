"""Predicting a number for a text or a pair."""

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from tokenization.errors import InputError

from ..arrays import Floats
from ..checkpoints.config import Config
from ..checkpoints.description import Description
from ..files.columns import LABEL_NAMES, PAIR_NAMES, cell
from .shared.encoding import TextEncoder
from .shared.examples import Example
from .shared.labels import label_text, read_numbers, says_total, total_row
from .shared.metrics import Scores, number_scores
from .shared.task import Answered, Encoded, Mistake, Prediction, SequenceTask
from .shared.task_reader import Labelled, TaskReader


@dataclass(frozen=True)
class Number(Prediction):
    label: float


@dataclass(frozen=True)
class ScoredNumber(Number):
    score: float


class NumberReader(TaskReader["Regress"]):
    label_names = [["label", "labels"], ["score", "target", "rating", "similarity", "value"], *LABEL_NAMES]
    pair_names = [*PAIR_NAMES, *itertools.product(["query", "question"], ["text", "document", "doc", "answer"])]

    def read_targets(self, found: Labelled) -> "Regress":
        (examples, rows, table, *_), column = found, found.label_column
        table.class_names.pop(column, None)
        cells = [(row, label_text(cell(row, column), row, column, table)) for row in rows]
        is_text = any(isinstance(cell(row, column), str) for row in rows)
        numbers = read_numbers(cells, has_decimal_points=table.delimiter == "," or not is_text)
        for example, number in zip(examples, numbers, strict=True):
            example.target = number
        is_sum = len(numbers) > 3 and math.isclose(numbers[-1], math.fsum(numbers[:-1]))
        is_sum = is_sum and abs(numbers[-1]) > max(map(abs, numbers[:-1]))
        if is_sum or says_total(rows[-1]):
            raise total_row(rows[-1])
        if self.task.labels:
            return self.task
        if not (spread := statistics.pstdev(numbers)):
            raise InputError(f"{table.source}: every row has the label {numbers[0]:g}. Check `label`.")
        return replace(self.task, labels=(column,), mean=statistics.fmean(numbers), spread=spread)


@dataclass(frozen=True)
class Regress(SequenceTask):
    """Trains on standardised targets, so that one rate suits grades and prices alike."""

    read_by, main_score, mistake_size = NumberReader, "pearson", "error"

    mean: float = 0.0
    spread: float = 1.0
    activation: Callable[[Floats], Floats] | None = None  # `CrossEncoder`'s, for a model made elsewhere.

    @classmethod
    def fits(cls, config: Config) -> bool:
        return bool(config.num_labels == 1)

    @classmethod
    def of_model(cls, encoder: TextEncoder, model: Description) -> Self:
        task = super().of_model(encoder, model)
        return replace(task, activation=model.cross_encoder.scores) if task.is_foreign else task

    @property
    def predicts(self) -> type[Prediction]:
        return ScoredNumber if self.activation else Number

    def training_rows(self, example: Example, encoded: Encoded) -> list[dict[str, Any]]:
        return super().training_rows(replace(example, target=(example.target - self.mean) / self.spread), encoded)

    def activated(self, logits: Floats) -> Floats:
        return self.activation(logits) if self.activation else logits

    def decode(self, inputs: Any, encoded: Encoded, outputs: list[Floats]) -> Prediction:
        if self.activation:
            return ScoredNumber(
                self._number(outputs), self.activation(self.logits(outputs)).item(), truncated=encoded.truncated
            )
        return Number(self._number(outputs), truncated=encoded.truncated)

    def score(self, answered: list[Answered]) -> Scores:
        return number_scores([x.example.target for x in answered], [self._number(x.outputs) for x in answered])

    def mistake(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> Mistake | None:
        """A number is wrong if it is off by over half of the labels' standard deviation."""
        number = self._number(outputs)
        error = abs(number - example.target)
        return Mistake(example.target, number, error) if error > self.spread / 2 else None

    def config_fields(self) -> dict[str, Any]:
        return {**super().config_fields(), "problem_type": "regression"}

    def target_scale(self) -> tuple[float, float]:
        return self.mean, self.spread

    def _number(self, outputs: list[Floats]) -> float:
        return float(self.logits(outputs)[0]) * self.spread + self.mean
