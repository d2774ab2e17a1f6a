"""The card of a fine-tuned model."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..checkpoints.card import draw_curve, fenced, markdown_table, markdown_text, public_name, use_section, write_card
from ..inference.evaluation import Evaluation
from ..runs.trainer import History
from .results import Finetuned
from .trainer import Finetuning

AUTOMATION_FILE = "automation.png"


def write_finetuning_card(
    staging: Path, origin: str, training: Finetuning, recipe: dict[str, Any], result: Finetuned, history: History
) -> None:
    task, plan, evaluation = training.task, training.plan, result.evaluation
    results = ["No rows were scored, so there is no estimate of how good it is."]
    if evaluation:
        chose = training.data.choosing is training.data.scored and (training.chooses_epoch or plan.calibrate)
        results = ["These rows also chose the epoch or the temperature, so new rows may score lower."] if chose else []
        results += [f"Warning: {markdown_text(doubt.replace('`', ''))}" for doubt in result.doubts()]
        results += [markdown_table(evaluation.figures()), *(fenced(x, "text").strip() for x in evaluation.tables())]
        results += [_draw_automation(staging, evaluation)] if evaluation.curve else []
    results.append(draw_curve(staging, history, [plan.chosen_by] if evaluation else [], are_losses=not evaluation))
    caveat = " It reads a long text in windows, where a pipeline reads only its start." if plan.windows else ""
    sections = {
        "": f"{markdown_text(public_name(origin))}, fine-tuned with roberta-repro for the task {task.name}.{caveat}",
        "Use": use_section(task.example_code(result.out, plan.save_as)),
        "Results": "\n\n".join(results),
        "Data": markdown_table(training.data.report),
        "Recipe": markdown_table(recipe | plan.arguments | {"temperature": result.temperature}),
    }
    write_card(staging, Path(result.out), origin, sections, pipeline_tag=task.pipeline_tag)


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
