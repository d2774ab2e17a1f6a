"""Predicting a number for a text or a pair."""

import math
import re
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tokenization.errors import InputError
from tokenization.tables.columns import LABEL_NAMES, Columns, cell
from tokenization.tables.rows import Row, Table

from .labels import label_text, read_numbers
from .metrics import Scores, number_scores
from .task import Encoded, Example, Task

TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean|summe|gesamt|итого|合计)[:.]?", re.IGNORECASE)


class Regress(Task):
    """Trains on standardised targets, so that one rate suits grades and prices alike."""

    name, head, chosen_by = "regress", "ForSequenceClassification", "pearson"
    label_names = [["label", "labels"], ["score", "target", "rating", "similarity", "value"], *LABEL_NAMES]
    mean, spread = 0.0, 1.0
    activation: Callable[[Tensor], Tensor] | None = None  # A cross-encoder's.

    @property
    def adds(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("label", "score") if self.activation else ("label",)

    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> None:
        assert columns.label
        column = columns.label[0]
        table.class_names.pop(column, None)
        cells = [(row, label_text(cell(row, column), row, column, table)) for row in rows]
        numbers = read_numbers(cells, table.delimiter)
        for example, number in zip(examples, numbers, strict=True):
            example.target = number
        is_sum = len(numbers) > 3 and math.isclose(numbers[-1], math.fsum(numbers[:-1]))
        is_sum = is_sum and abs(numbers[-1]) > max(map(abs, numbers[:-1]))
        if is_sum or any(TOTAL.fullmatch(str(value).strip()) for value in rows[-1].values.values()):
            table.warnings.append(f"{rows[-1].place} looks like a total, and is taken as an example. Remove it if so.")
        if not self.labels:
            self.labels, self.mean, self.spread = [column], statistics.fmean(numbers), statistics.pstdev(numbers)
            if not self.spread:
                raise InputError(f"{table.source}: every row has the label {numbers[0]:g}. Check --label.")

    def training_rows(self, example: Example, encoded: Encoded) -> list[dict[str, Any]]:
        return [{"input_ids": encoded.sequences[0], "labels": (example.target - self.mean) / self.spread}]

    def decode(self, inputs: Any, encoded: Encoded, outputs: list[Tensor]) -> dict[str, Any]:
        score = {"score": float(self.activation(outputs[0]))} if self.activation else {}
        return {"label": self._number(outputs), **score}

    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Tensor]]) -> Scores:
        return number_scores([example.target for example in examples], list(map(self._number, outputs)))

    def can_continue(self, config: PreTrainedConfig) -> bool:
        return False  # Its units are not the standardised ones.

    def config_fields(self) -> dict[str, Any]:
        return {**super().config_fields(), "problem_type": "regression"}

    @torch.no_grad()
    def finish(self, model: PreTrainedModel) -> None:
        """Fold the scale into the last layer, so that the model's logit is in the file's units anywhere."""
        model.classifier.out_proj.weight.mul_(self.spread)
        model.classifier.out_proj.bias.mul_(self.spread).add_(self.mean)
        self.mean, self.spread = 0.0, 1.0

    def _number(self, outputs: list[Tensor]) -> float:
        return float(outputs[0][0]) * self.spread + self.mean
