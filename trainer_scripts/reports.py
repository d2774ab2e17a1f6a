"""A task's scores, laid out for reading."""

from collections.abc import Sequence
from typing import Any

from .results import list_fields

# A larger matrix is wider than a terminal. --json has it.
MOST_CLASSES_SHOWN = 20


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: rounded(item) for name, item in value.items()}
    return float(f"{value:.4g}" if abs(value) < 0.01 else f"{value:.4f}") if isinstance(value, float) else value


def show_scores(fields: dict[str, Any]) -> str:
    plain = {name: rounded(value) for name, value in fields.items() if name not in ("classes", "confusion")}
    return "\n\n".join([list_fields(plain), *score_tables(fields)])


def score_tables(fields: dict[str, Any]) -> list[str]:
    classes, tables = fields.get("classes"), []
    if classes:
        rows = [[name, *figures.values()] for name, figures in classes.items()]
        tables.append(_aligned([["class", *next(iter(classes.values()))], *rows]))
    if classes and "confusion" in fields and len(classes) <= MOST_CLASSES_SHOWN:
        rows = [[name, *counts] for name, counts in zip(classes, fields["confusion"], strict=True)]
        tables.append(_aligned([["true \\ predicted", *(name[:12] for name in classes)], *rows]))
    return tables


def _aligned(rows: Sequence[Sequence[Any]]) -> str:
    cells = [[f"{value:.4f}" if isinstance(value, float) else str(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell.rjust(widths[n]) if n else cell.ljust(widths[n]) for n, cell in enumerate(row)) for row in cells
    )
