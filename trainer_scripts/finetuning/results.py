"""What `finetune` returns, and when it should be doubted."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from ..inference.evaluation import Evaluation
from ..results import FLAT, Result, list_fields, rounded

FEWEST_SCORED = 30


@dataclass(frozen=True, kw_only=True)
class Finetuned(Result):
    evaluation: Evaluation | None = field(default=None, metadata=FLAT)  # Few-shot has none without `eval`.
    accuracy_interval: list[float] | None = None
    temperature: float | None = None
    template: str | None = None
    label_words: dict[str, str] | None = field(default=None, repr=False)
    train_examples: int
    train_truncated: int
    best_epoch: float | None = None
    epochs: float
    seed: int
    out: str
    hub: str | None = None

    @classmethod
    def of_json(cls, printed: dict[str, Any]) -> Self:
        own = {part.name: printed[part.name] for part in fields(cls) if part.name in printed}
        scores = {key: printed[key] for key in printed if key not in own}
        return cls(evaluation=Evaluation.of_json(scores) if "examples" in scores else None, **own)

    def doubts(self, windows_would_help: bool = False) -> list[str]:
        """Why the model, or its scores, should not be relied on."""
        found, scored = [], self.evaluation.examples if self.evaluation else 0
        if not self.evaluation:
            found.append(
                "every row was trained on, so there is no estimate of the score. Give `eval`, or evaluate later."
            )
        elif not _beats_baseline(self.evaluation.scores):
            found.append(
                "the model does no better than always giving the same answer. Add rows, check the labels, or try more "
                "`epochs` or a larger model."
            )
        if 0 < scored < FEWEST_SCORED:
            found.append(f"the scores rest on {scored} row(s), so chance decides them. Give `eval` more rows.")
        if 2 * self.train_truncated > self.train_examples:
            remedy = "Give `windows` to read them whole" if windows_would_help else "Split the texts"
            found.append(
                f"{self.train_truncated:,} of {self.train_examples:,} training texts were truncated. {remedy}, or "
                "raise `max_length` if the model allows it."
            )
        return found

    def __str__(self) -> str:
        own = {part.name: rounded(getattr(self, part.name)) for part in fields(self)[1:] if part.repr}
        own["accuracy_interval"] = " to ".join(map(str, self.accuracy_interval or [])) or None
        figures, tables = (self.evaluation.figures(), self.evaluation.tables()) if self.evaluation else ({}, [])
        return "\n\n".join([list_fields(figures | own), *tables])


def _beats_baseline(scores: dict[str, float]) -> bool:
    if "rmse" in scores:
        return scores["rmse"] < scores["baseline_rmse"]
    return scores["accuracy" if "accuracy" in scores else "f1"] > scores["majority_baseline"]
