"""Scoring a task's model on labelled examples."""

from dataclasses import dataclass, field, fields
from typing import Any, Self, cast

from torch import Tensor
from transformers import PreTrainedModel

from ..results import FLAT, Result, aligned, list_fields, rounded
from ..tasks.metrics import Scores
from ..tasks.task import Encoded, Example, Task
from .batching import batch_tokens, in_chunks, run_encoded

MOST_CLASSES_SHOWN = 20  # A larger matrix is wider than a terminal.


@dataclass(frozen=True)
class Evaluation(Result):
    task: str
    examples: int
    truncated: int
    scores: dict[str, float] = field(metadata=FLAT)
    classes: dict[str, dict[str, float]] | None = field(default=None, repr=False)
    confusion: list[list[int]] | None = field(default=None, repr=False)

    @classmethod
    def of_json(cls, printed: dict[str, Any]) -> Self:
        names = {part.name for part in fields(cls)}
        scores = {name: value for name, value in printed.items() if name not in names}
        return cls(**{name: value for name, value in printed.items() if name in names}, scores=scores)

    def figures(self) -> dict[str, Any]:
        return {name: rounded(x) for name, x in self.as_json().items() if name not in ("classes", "confusion")}

    def tables(self) -> list[str]:
        if not (classes := self.classes):
            return []
        tables = [[["class", *next(iter(classes.values()))], *([name, *x.values()] for name, x in classes.items())]]
        if self.confusion and len(classes) <= MOST_CLASSES_SHOWN:
            rows = ([name, *counts] for name, counts in zip(classes, self.confusion, strict=True))
            tables.append([["true \\ predicted", *(name[:12] for name in classes)], *rows])
        return [aligned(cast(Any, table)) for table in tables]

    def __str__(self) -> str:
        return "\n\n".join([list_fields(self.figures()), *self.tables()])


def score_examples(model: PreTrainedModel, task: Task, examples: list[Example]) -> Scores:
    encoded, outputs = list[Encoded](), list[list[Tensor]]()
    for chunk in in_chunks(examples, batch_tokens(model.device) // 16, "Evaluating"):
        encoded += (items := [task.encode(example.inputs) for example in chunk])
        outputs += run_encoded(model, items, task.outputs)
    counts = {"examples": len(examples), "truncated": sum(item.truncated for item in encoded)}
    return counts | task.score(examples, encoded, outputs)
