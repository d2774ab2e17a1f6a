"""What `finetune` returns, and when it should be doubted."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from ..inference.evaluation import Evaluation
from ..results import FLAT, UNPRINTED, Result, list_fields, rounded

FEWEST_SCORED = 30


@dataclass(frozen=True, kw_only=True)
class Finetuned(Result):
    evaluation: Evaluation | None = field(default=None, metadata=FLAT)  # Few-shot has none without `eval`.
    scores_before: dict[str, float] | None = None  # Of a head that was trained further.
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
    assumed: list[str] = field(default_factory=list, repr=False, compare=False, metadata=UNPRINTED)

    @property
    def accuracy_interval(self) -> list[float] | None:
        return self.evaluation.accuracy_interval if self.evaluation else None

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
        else:
            found += self._doubts_of_scores(self.evaluation)
        if 0 < scored < FEWEST_SCORED:
            found.append(f"the scores rest on {scored} row(s), so chance decides them. Give `eval` more rows.")
        if self.train_truncated:
            remedy = "Give `windows` to read them whole" if windows_would_help else "Split the texts"
            found.append(
                f"{self.train_truncated:,} of {self.train_examples:,} training texts were truncated. {remedy}, or "
                "raise `max_length` if the model allows it."
            )
        return found

    def _doubts_of_scores(self, evaluation: Evaluation) -> list[str]:
        found = evaluation.doubts()
        if not evaluation.beats_baseline():
            looks_up = "lookup_baseline" in evaluation.scores
            baseline = "giving each word its commonest tag" if looks_up else "always giving the same answer"
            found.append(
                f"the model does no better than {baseline}, or no more than chance explains. Add rows, check the "
                "labels, or try more `epochs` or a larger model."
            )
        for name, before in (self.scores_before or {}).items():
            if (after := evaluation.scores[name]) < before - 1e-4:
                found.append(
                    f"the model ended worse than it began: {name} fell from {before:.4f} to {after:.4f}. Keep the "
                    "model that it started from, or try a lower `learning_rate`."
                )
        return found

    def __str__(self) -> str:
        own = {part.name: rounded(getattr(self, part.name)) for part in fields(self)[2:] if part.repr}
        before = {f"{name}_before": rounded(score) for name, score in (self.scores_before or {}).items()}
        figures, tables = (self.evaluation.figures(), self.evaluation.tables()) if self.evaluation else ({}, [])
        return "\n\n".join([list_fields(figures | before | own), *tables])
