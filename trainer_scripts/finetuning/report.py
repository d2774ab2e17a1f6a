"""What `finetune` reports: its result, the reasons to doubt it, and the model's card."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..checkpoints.card import draw_curve, fenced, markdown_table, markdown_text, public_name, write_card
from ..inference.evaluation import Evaluation
from ..results import FLAT, UNPRINTED, Result, list_fields, rounded
from ..runs.trainer import History
from ..tasks.shared.metrics import lower_is_better
from .plan import FinetuningPlan

FEWEST_SCORED = 30

AUTOMATION_FILE = "automation.png"
CROSS_VALIDATED = (
    "The model was trained on every row. The scores are from repeats of the whole run, each on a fifth of the rows "
    "that it left out."
)


@dataclass(frozen=True, kw_only=True)
class Finetuned(Result):
    """The result of `finetune`."""

    evaluation: Evaluation | None = field(default=None, metadata=FLAT)  # Names alone have none without `eval`.
    scores_before: dict[str, float] | None = None  # Of a head that was trained further.
    cross_validated: bool | None = None  # Whether the scores are of repeats of the run, on rows that they left out.
    few_shot: bool | None = None
    temperature: float | None = None
    template: str | None = None
    label_words: dict[str, str] | None = field(default=None, repr=False)
    train_examples: int
    train_truncated: int
    unlabelled: int | None = None  # The rows of `train` with a blank label.
    guessed: int | None = None  # Those of them that were trained on, with a guessed label.
    best_epoch: float | None = None
    epochs: float
    seed: int
    mistakes: str | None = None  # The file of the scored rows that the model got wrong.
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
        """The reasons not to rely on the model or its scores."""
        found, scored = [], self.evaluation.examples if self.evaluation else 0
        if not self.evaluation:
            found.append("no row was scored, so there is no estimate of the score. Give `eval`, or evaluate later.")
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
            after = evaluation.scores[name]
            if (after - before if lower_is_better(name) else before - after) > 1e-4:
                found.append(
                    f"the model ended worse than it began: {name} went from {before:.4f} to {after:.4f}. Keep the "
                    "model that it started from, or try a lower `learning_rate`."
                )
        return found

    def __str__(self) -> str:
        own = {part.name: rounded(getattr(self, part.name)) for part in fields(self)[2:] if part.repr}
        before = {f"{name}_before": rounded(score) for name, score in (self.scores_before or {}).items()}
        figures, tables = (self.evaluation.figures(), self.evaluation.tables()) if self.evaluation else ({}, [])
        notes = [CROSS_VALIDATED] if self.cross_validated else []
        return "\n\n".join([list_fields(figures | before | own), *notes, *tables])


def write_finetuning_card(
    staging: Path,
    origin: str,
    plan: FinetuningPlan,
    tables: dict[str, dict[str, Any]],
    result: Finetuned,
    history: History,
) -> None:
    """`tables` are the card's last sections, by their titles."""
    results = ["No rows were scored, so there is no estimate of how good it is."]
    if evaluation := result.evaluation:
        results = [CROSS_VALIDATED] if result.cross_validated else []
        results += [f"Warning: {markdown_text(doubt.replace('`', ''))}" for doubt in result.doubts()]
        results += [markdown_table(evaluation.figures()), *(fenced(x, "text").strip() for x in evaluation.tables())]
        results += [_draw_automation(staging, evaluation)] if evaluation.curve else []
    has_scores = bool(evaluation) and not result.cross_validated
    results.append(draw_curve(staging, history, [plan.chosen_by] if has_scores else [], are_losses=not has_scores))
    summary = f"{markdown_text(public_name(origin))}, fine-tuned with roberta-repro for the task {plan.task}."
    if plan.windows:
        summary += " It reads a long text in windows, where a pipeline reads only its start."
    sections = {"Results": "\n\n".join(results)} | {title: markdown_table(table) for title, table in tables.items()}
    write_card(staging, Path(result.out), origin, summary, sections)


def _draw_automation(folder: Path, evaluation: Evaluation) -> str:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*evaluation.curve or [])
    for level in evaluation.automation or []:
        axes.axhline(level["accuracy"], color="0.7", linestyle=":")
    axes.set(xlabel="share of rows accepted, the surest first", ylabel="their accuracy", xlim=(0, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    figure.savefig(folder / AUTOMATION_FILE, dpi=120)
    return f"![Accuracy against the share of rows accepted]({AUTOMATION_FILE})"
