"""Whole jobs as a table and a chart."""

from dataclasses import dataclass
from pathlib import Path
from statistics import median

OURS = "roberta-repro"


@dataclass(frozen=True)
class Job:
    """One input in one precision. For each contender: its seconds in each round, and its peak memory."""

    precision: str
    rows: int
    seconds: dict[str, list[float]]
    megabytes: dict[str, float]

    @property
    def title(self) -> str:
        return f"{self.rows:,} row{'s' * (self.rows > 1)}, {self.precision}"

    def leads(self) -> list[float]:
        """The best peer's time over ours, round by round."""
        best = min((times for name, times in self.seconds.items() if name != OURS), key=median)
        return [theirs / ours for theirs, ours in zip(best, self.seconds[OURS], strict=True)]


def table(jobs: list[Job]) -> str:
    names = list(jobs[0].seconds)
    rows = [["seconds (peak MB)", *names, "our lead"], ["---"] * (len(names) + 2)]
    for job in jobs:
        cells = [f"{median(job.seconds[name]):.2f} ({job.megabytes[name]:,.0f})" for name in names]
        rows.append([job.title, *cells, f"{median(leads := job.leads()):.2f}x ({min(leads):.2f} to {max(leads):.2f})"])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def draw(jobs: list[Job], file: Path) -> None:
    from matplotlib.figure import Figure  # Only now: a child's peak memory starts from that of its parent.

    columns = len({job.rows for job in jobs})
    rows = -(-len(jobs) // columns)
    figure = Figure(figsize=(3.7 * columns, 1.8 * rows + 0.4), layout="constrained")
    for number, job in enumerate(jobs, start=1):
        axes, times = figure.add_subplot(rows, columns, number), list(map(median, job.seconds.values()))
        bars = axes.barh(list(job.seconds), times, color=["tab:blue" if x == OURS else "0.7" for x in job.seconds])
        axes.bar_label(bars, [f"{seconds:.{2 if seconds < 10 else 1}f} s" for seconds in times], padding=3, fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.3 * max(times)))
        axes.set_title(job.title, fontsize=10)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.invert_yaxis()
    figure.supxlabel("a new process, from a file of texts to a file of labels: shorter is better", fontsize=10)
    figure.savefig(file, dpi=90)
