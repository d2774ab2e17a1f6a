"""The study's table and curves."""

import statistics
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .arms import Arm, Question
from .training import Curve

Curves = dict[Arm, list[Curve]]  # One for each seed.


def verdict(losses: list[float], reference: list[float]) -> str:
    """A difference counts only if it is larger than either arm's range over the seeds."""
    difference = statistics.fmean(losses) - statistics.fmean(reference)
    if min(len(losses), len(reference)) < 2:
        return f"{difference:+.3f}, one seed"
    if abs(difference) <= max(np.ptp(losses), np.ptp(reference)):
        return f"{difference:+.3f}, within the spread"
    return f"{difference:+.3f}, {'worse' if difference > 0 else 'better'}"


def table(questions: list[Question], curves: Curves) -> str:
    header = ["question", "arm", "`masked_loss`: mean and range", "against the first", "seconds", "the paper"]
    rows = [header, ["---"] * len(header)]
    finals = {arm: [curve[-1][2] for curve in seeds] for arm, seeds in curves.items()}
    for question in questions:
        first = next(iter(question.arms.values()))
        for name, arm in question.arms.items():
            losses = finals[arm]
            rows.append(
                [
                    question.title if arm == first else "",
                    name,
                    f"{statistics.fmean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})",
                    "" if arm == first else verdict(losses, finals[first]),
                    f"{statistics.median(curve[-1][1] for curve in curves[arm]):.0f}",
                    question.paper.get(name, ""),
                ]
            )
    width = len(header) if any(question.paper for question in questions) else -1
    return "".join(f"| {' | '.join(row[:width])} |\n" for row in rows)


def draw(questions: list[Question], curves: Curves, unigram_loss: float, file: Path) -> None:
    figure = Figure(figsize=(0.6 + 3.2 * len(questions), 3.6), layout="constrained")
    for axes, question in zip(
        figure.subplots(1, len(questions), sharey=True, squeeze=False)[0], questions, strict=True
    ):
        for name, arm in question.arms.items():
            points = np.array(curves[arm])  # [seeds, points, 3]
            millions, losses = points[0, :, 0] / 1e6, points[:, :, 2]
            axes.plot(millions, losses.mean(0), "o-", markersize=3, label=name)
            axes.fill_between(millions, losses.min(0), losses.max(0), alpha=0.25)
        axes.axhline(unigram_loss, color="0.5", linestyle="--", label="unigram_loss")
        axes.set(title=question.title, xlabel="million tokens")
        axes.locator_params("x", nbins=4)
        axes.legend(fontsize=8)
    figure.supylabel("masked_loss: mean and range")
    figure.savefig(file, dpi=90)
