"""The comparisons as a table and a chart."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from .rounds import Comparison

COLUMNS = ("work", "contender", "real tokens a second", "of matrix peak", "peak GB", "distance", "our lead")


def table(comparisons: list[Comparison]) -> str:
    """Medians, with the range. Our lead is taken round by round, and is bold against the best peer."""
    rows: list[tuple[str, ...]] = [COLUMNS, ("---",) * len(COLUMNS)]
    for comparison in comparisons:
        for number, (name, entry) in enumerate(comparison.entries.items()):
            lead = (
                ""
                if name == comparison.champion()
                else _spread(comparison.speedups(comparison.champion(), name), ".2f", "x")
            )
            rows.append(
                (
                    "" if number else ", ".join([comparison.title, *comparison.conditions, comparison.precision]),
                    name,
                    _spread(entry.tokens_a_second, ",.0f"),
                    f"{entry.operations_a_second / comparison.matrix_peak:.0%}"
                    + ("" if number else f" of {comparison.matrix_peak / 1e9:,.0f}"),
                    f"{entry.peak_bytes / 1e9:.1f}",
                    f"{entry.distance:.1g}" if entry.distance < 0.01 else f"{entry.distance:.2f}",
                    f"**{lead}**" if name == comparison.best_peer() else lead,
                )
            )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def mean_leads(comparisons: list[Comparison]) -> str:
    leads: dict[str, list[float]] = {}
    for comparison in comparisons:
        if not comparison.training and (peer := comparison.best_peer()):
            lead = statistics.median(comparison.speedups(comparison.champion(), peer))
            leads.setdefault(", ".join(["inference", *comparison.conditions]), []).append(lead)
    return "".join(
        f"- {name}: our lead over the best peer is {statistics.geometric_mean(each):.2f}x, as the geometric mean of "
        f"{len(each)} comparisons\n"
        for name, each in leads.items()
    )


def draw(comparisons: list[Comparison], file: Path) -> None:
    columns = min(len(comparisons), 4)
    rows = -(-len(comparisons) // columns)
    figure = Figure(figsize=(3.6 * columns, 2.1 * rows + 0.3), layout="constrained")
    for number, comparison in enumerate(comparisons, start=1):
        axes = figure.add_subplot(rows, columns, number)
        for name, entry in comparison.entries.items():
            rates, middle = entry.tokens_a_second, statistics.median(entry.tokens_a_second)
            colour = "tab:blue" if name.startswith("ours") else "0.7"
            axes.barh(name, middle, xerr=[[middle - min(rates)], [max(rates) - middle]], color=colour)
        axes.invert_yaxis()
        axes.set_title(
            f"{'training' if comparison.training else 'inference'}, {comparison.precision}\n{comparison.title}",
            fontsize=9,
        )
        axes.tick_params(labelsize=8)
    figure.supxlabel("real tokens a second: median and range", fontsize=10)
    figure.savefig(file, dpi=90)


def _spread(values: list[float], style: str, unit: str = "") -> str:
    return f"{statistics.median(values):{style}}{unit} ({min(values):{style}} to {max(values):{style}})"
