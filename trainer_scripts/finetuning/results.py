"""What `finetune` returns, and when it should be doubted."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from ..inference.evaluation import Evaluation
from ..results import FLAT, Result, list_fields

FEWEST_SCORED = 30


@dataclass(frozen=True, kw_only=True)
class Finetuned(Result):
    evaluation: Evaluation = field(metadata=FLAT)
    train_examples: int
    train_truncated: int
    best_epoch: float
    epochs: float
    seed: int
    out: str
    hub: str | None = None

    @classmethod
    def of_json(cls, printed: dict[str, Any]) -> Self:
        own = {part.name: printed[part.name] for part in fields(cls) if part.name in printed}
        return cls(evaluation=Evaluation.of_json({key: printed[key] for key in printed if key not in own}), **own)

    def doubts(self) -> list[str]:
        """Why the model, or its scores, should not be relied on."""
        found, scored = [], self.evaluation.examples
        if not _beats_baseline(self.evaluation.scores):
            found.append(
                "the model does no better than always giving the same answer. Add rows, check the labels, or try more "
                "`epochs` or a larger model."
            )
        if scored < FEWEST_SCORED:
            found.append(f"the scores rest on {scored} row(s), so chance decides them. Give `eval` more rows.")
        if 2 * self.train_truncated > self.train_examples:
            found.append(
                f"{self.train_truncated:,} of {self.train_examples:,} training texts were truncated. Raise "
                "`max_length` if the model allows it, or split the texts."
            )
        return found

    def __str__(self) -> str:
        own = {part.name: getattr(self, part.name) for part in fields(self)[1:]}
        return "\n\n".join([list_fields(self.evaluation.figures() | own), *self.evaluation.tables()])


def _beats_baseline(scores: dict[str, float]) -> bool:
    if "rmse" in scores:
        return scores["rmse"] < scores["baseline_rmse"]
    return scores["accuracy" if "accuracy" in scores else "f1"] > scores["majority_baseline"]
