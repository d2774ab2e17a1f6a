"""Predicting a number for a text or a pair."""

import itertools
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from tokenization.errors import InputError

from ..arrays import Floats
from ..checkpoints.config import Config
from ..checkpoints.description import Description
from ..files.columns import LABEL_NAMES, PAIR_NAMES, Columns, cell
from ..files.table import Row, Table
from .shared.encoding import TextEncoder
from .shared.labels import label_text, read_numbers, says_total, total_row
from .shared.metrics import Scores, number_scores
from .shared.task import QUESTION, SENTENCE, Encoded, Example, Mistake, Prediction, SequenceTask


@dataclass(frozen=True)
class Number(Prediction):
    label: float


@dataclass(frozen=True)
class ScoredNumber(Number):
    score: float


@dataclass(frozen=True)
class Regress(SequenceTask):
    """Trains on standardised targets, so that one rate suits grades and prices alike."""

    name, main_score, mistake_size = "regress", "pearson", "error"
    usage = ("pipeline", 'print(pipeline("text-classification", model=name)(TEXT, function_to_apply="none"))')
    label_names = [["label", "labels"], ["score", "target", "rating", "similarity", "value"], *LABEL_NAMES]
    pair_names = [*PAIR_NAMES, *itertools.product(["query", "question"], ["text", "document", "doc", "answer"])]

    mean: float = 0.0
    spread: float = 1.0
    activation: Callable[[Floats], Floats] | None = None  # `CrossEncoder`'s, for a model made elsewhere.
    pipeline_function: str = "none"  # What Transformers' pipeline applies to the logit.

    @classmethod
    def fits(cls, config: Config) -> bool:
        return bool(config.num_labels == 1)

    @classmethod
    def of_model(cls, encoder: TextEncoder, model: Description) -> Self:
        task = super().of_model(encoder, model)
        if not task.is_foreign:
            return task
        function = "none" if model.config.problem_type == "regression" else "sigmoid"
        return replace(task, activation=model.cross_encoder.scores, pipeline_function=function)

    @property
    def predicts(self) -> type[Prediction]:
        return ScoredNumber if self.activation else Number

    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> Self:
        assert columns.label
        column = columns.label[0]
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
        if self.labels:
            return self
        if not (spread := statistics.pstdev(numbers)):
            raise InputError(f"{table.source}: every row has the label {numbers[0]:g}. Check `label`.")
        return replace(self, labels=(column,), mean=statistics.fmean(numbers), spread=spread)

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

    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Floats]]) -> Scores:
        return number_scores([example.target for example in examples], list(map(self._number, outputs)))

    def mistake(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> Mistake | None:
        """A number is wrong if it is off by over half of the labels' standard deviation."""
        number = self._number(outputs)
        error = abs(number - example.target)
        return Mistake(example.target, number, error) if error > self.spread / 2 else None

    def config_fields(self) -> dict[str, Any]:
        return {**super().config_fields(), "problem_type": "regression"}

    def target_scale(self) -> tuple[float, float]:
        return self.mean, self.spread

    @property
    def is_reranker(self) -> bool:
        return self.needs_pairs() or self.is_foreign

    def example_input(self) -> Any:
        return {"text": QUESTION, "text_pair": SENTENCE} if self.is_reranker else SENTENCE

    def hub_answer(self, inputs: Any, encoded: Encoded, outputs: list[Floats], parameters: Mapping[str, Any]) -> Any:
        return super().hub_answer(inputs, encoded, outputs, {"function_to_apply": self.pipeline_function, **parameters})

    def agreement(self, wanted: list[Any], got: list[Any]) -> float:
        true, given = ([prediction.label for prediction in side] for side in (wanted, got))
        return 1.0 if true == given else float(number_scores(true, given)["pearson"])

    def least_agreement(self, wanted: list[Any]) -> float:
        return 0.85

    def _number(self, outputs: list[Floats]) -> float:
        return float(self.logits(outputs)[0]) * self.spread + self.mean
