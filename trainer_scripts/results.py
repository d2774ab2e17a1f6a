"""What functions return: frozen dataclasses that show themselves, and hold what the command line prints as JSON."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from tokenization.errors import printable

LONGEST_LIST = 20
# For a field's metadata. Its items are printed as keys of their own, or it is not printed.
FLAT, UNPRINTED = {"key": "*"}, {"key": ""}


@dataclass(frozen=True)
class Result:
    def as_json(self) -> dict[str, Any]:
        """What the command prints with `--json`. An optional field that is not set is left out."""
        printed: dict[str, Any] = {}
        for part in fields(self):
            key, value = part.metadata.get("key", part.name), _as_json(getattr(self, part.name))
            if key and not (value is None and part.default is None):
                printed |= value if key == "*" else {key: value}
        return printed

    def __str__(self) -> str:
        return list_fields(self.as_json())

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


def list_fields(named: dict[str, Any]) -> str:
    """A name and its value on each line."""
    width = max(map(len, named)) + 2
    lines = []
    for name, value in named.items():
        items = value if isinstance(value, list) else [] if value is None else [value]
        if len(items) > LONGEST_LIST:
            items = [*items[:LONGEST_LIST], f"and {len(items) - LONGEST_LIST} more"]
        lines += [f"{'' if number else name:<{width}}{_shown(item)}" for number, item in enumerate(items)]
    return "\n".join(lines)


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    """A table as text."""
    cells = [[f"{value:.4f}" if isinstance(value, float) else printable(str(value)) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell.rjust(widths[n]) if n else cell.ljust(widths[n]) for n, cell in enumerate(row)) for row in cells
    )


def duration(seconds: float) -> str:
    units = {"years": 365 * 86400, "days": 86400, "hours": 3600, "minutes": 60}
    unit = next((unit for unit, length in units.items() if seconds >= 2 * length), "seconds")
    return f"{seconds / units.get(unit, 1):,.1f} {unit}"


def rounded(value: Any) -> Any:
    return float(f"{value:.4g}" if abs(value) < 0.01 else f"{value:.4f}") if isinstance(value, float) else value


def _as_json(value: Any) -> Any:
    return (
        value.as_json() if isinstance(value, Result) else list(map(_as_json, value)) if type(value) is list else value
    )


def _shown(value: object) -> str:
    return f"{value:,}" if isinstance(value, int | float) and not isinstance(value, bool) else printable(str(value))
