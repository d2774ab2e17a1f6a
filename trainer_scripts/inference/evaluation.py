"""Scoring a task's model on labelled examples."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from torch import Tensor
from transformers import PreTrainedModel

from ..results import FLAT, UNPRINTED, Result, aligned, list_fields, rounded
from ..tasks.metrics import Scores
from ..tasks.task import Encoded, Example, Task
from .batching import batch_tokens, in_chunks, run_encoded

Outputs = list[list[Tensor]]
MOST_CLASSES_SHOWN = 20  # A larger matrix is wider than a terminal.


@dataclass(frozen=True)
class Evaluation(Result):
    task: str
    examples: int
    truncated: int
    scores: dict[str, float] = field(metadata=FLAT)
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
        return {name: rounded(x) for name, x in self.as_json().items() if not isinstance(x, list | dict)}

    def tables(self) -> list[str]:
        tables: list[list[list[Any]]] = []
        if classes := self.classes:
            tables += [
                [["class", *next(iter(classes.values()))], *([name, *x.values()] for name, x in classes.items())]
            ]
        if classes and self.confusion and len(classes) <= MOST_CLASSES_SHOWN:
            rows = ([name, *counts] for name, counts in zip(classes, self.confusion, strict=True))
            tables.append([["true \\ predicted", *(name[:12] for name in classes)], *rows])
        if self.automation:
            rows = ([f"{x['accuracy']:.0%}", f"{x['share']:.1%}", x["threshold"] or "none"] for x in self.automation)
            tables.append([["for an accuracy of", "accept this share of rows", "from this probability"], *rows])
        return list(map(aligned, tables))

    def __str__(self) -> str:
        return "\n\n".join([list_fields(self.figures()), *self.tables()])


def run_examples(model: PreTrainedModel, task: Task, examples: list[Example]) -> tuple[list[Encoded], Outputs]:
    encoded, outputs = list[Encoded](), Outputs()
    for chunk in in_chunks(examples, batch_tokens(model.device) // 16, "Evaluating"):
        encoded += (items := [task.encode(example.inputs) for example in chunk])
        outputs += run_encoded(model, items, task.outputs)
    return encoded, outputs


def scores_of(task: Task, examples: list[Example], encoded: list[Encoded], outputs: Outputs) -> Scores:
    counts = {"examples": len(examples), "truncated": sum(item.truncated for item in encoded)}
    return counts | task.score(examples, encoded, outputs)


def score_examples(model: PreTrainedModel, task: Task, examples: list[Example]) -> Scores:
    return scores_of(task, examples, *run_examples(model, task, examples))
