"""The picture of a run's losses."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ..runs.progress import evaluations

CURVE_FILE = "loss_curve.png"


def draw_loss_curve(history: list[dict[str, Any]], file: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    logged, scored = [entry for entry in history if "loss" in entry], evaluations(history)
    axes.plot([e["step"] for e in logged], [e["loss"] for e in logged], color="0.7", label="training, all targets")
    axes.plot([e["step"] for e in scored], [e["eval_masked_loss"] for e in scored], "o-", label="masked_loss, held out")
    axes.axhline(scored[-1]["eval_unigram_loss"], color="tab:red", linestyle="--", label="unigram_loss, held out")
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.legend()
    figure.savefig(file, dpi=120)


def draw_task_curve(history: list[dict[str, Any]], score: str, file: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    losses = figure.subplots()
    scores = losses.twinx()
    logged, scored = ([entry for entry in history if name in entry] for name in ("loss", f"eval_{score}"))
    losses.plot([e["step"] for e in logged], [e["loss"] for e in logged], color="0.7")
    scores.plot([e["step"] for e in scored], [e[f"eval_{score}"] for e in scored], "o-")
    losses.set(xlabel="step", ylabel="training loss")
    scores.set_ylabel(f"{score}, held out", color="tab:blue")
    figure.savefig(file, dpi=120)
