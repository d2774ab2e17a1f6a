"""Predicting a number for a text or a pair."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tokenization.errors import InputError

from ..checkpoints.sentence_modules import score_activation
from ..files.columns import LABEL_NAMES, Columns, cell
from ..files.table import Row, Table
from .shared.encoding import TextEncoder
from .shared.labels import label_text, read_numbers, says_total, total_row
from .shared.metrics import Scores, number_scores
from .shared.task import Encoded, Example, Prediction, Task

FARTHEST_HEAD = 3.0  # In standard deviations of the targets.


@dataclass(frozen=True)
class Number(Prediction):
    label: float


@dataclass(frozen=True)
class ScoredNumber(Number):
    score: float


@dataclass(frozen=True)
class Regress(Task):
    """Trains on standardised targets, so that one rate suits grades and prices alike."""

    name, head, chosen_by, pipeline_tag = "regress", "ForSequenceClassification", "pearson", "text-classification"
    usage = ("pipeline", 'print(pipeline("text-classification", model=name)(TEXT, function_to_apply="none"))')
    label_names = [["label", "labels"], ["score", "target", "rating", "similarity", "value"], *LABEL_NAMES]

    mean: float = 0.0
    spread: float = 1.0
    activation: Callable[[Tensor], Tensor] | None = None  # `CrossEncoder`'s, for a model made elsewhere.
    pipeline_function: str = "none"  # What Transformers' pipeline applies to the logit.

    @classmethod
    def of_model(cls, encoder: TextEncoder, config: PreTrainedConfig, name: str) -> Self:
        task = super().of_model(encoder, config, name)
        if not task.is_foreign:
            return task
        function = "none" if config.problem_type == "regression" else "sigmoid"
        return replace(task, activation=score_activation(name, config), pipeline_function=function)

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

    def squashed(self, logits: Tensor) -> Tensor:
        return self.activation(logits) if self.activation else logits

    def decode(self, inputs: Any, encoded: Encoded, outputs: list[Tensor]) -> Prediction:
        if self.activation:
            return ScoredNumber(
                self._number(outputs), float(self.activation(self.logits(outputs))), truncated=encoded.truncated
            )
        return Number(self._number(outputs), truncated=encoded.truncated)

    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Tensor]]) -> Scores:
        return number_scores([example.target for example in examples], list(map(self._number, outputs)))

    @torch.no_grad()
    def adapt_head(self, model: PreTrainedModel, sample_logits: Callable[[], Tensor]) -> None:
        """Undo `finish` for these targets. A head whose numbers are on quite another scale is brought to theirs."""
        numbers, mean, spread = sample_logits(), self.mean, self.spread
        if (numbers - mean).square().mean().sqrt() > FARTHEST_HEAD * spread:
            mean, spread = float(numbers.mean()), float(numbers.std(correction=0)) or 1.0
        model.classifier.out_proj.weight.div_(spread)
        model.classifier.out_proj.bias.sub_(mean).div_(spread)

    def config_fields(self) -> dict[str, Any]:
        return {**super().config_fields(), "problem_type": "regression"}

    @torch.no_grad()
    def finish(self, model: PreTrainedModel) -> None:
        """Fold the scale into the last layer, so that the model's logit is in the file's units anywhere."""
        model.classifier.out_proj.weight.mul_(self.spread)
        model.classifier.out_proj.bias.mul_(self.spread).add_(self.mean)

    def _number(self, outputs: list[Tensor]) -> float:
        return float(self.logits(outputs)[0]) * self.spread + self.mean
