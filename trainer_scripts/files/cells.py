"""What the writers share: values as JSON or as a table's cells, and rows that wait until all columns are known."""

import json
import math
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import date, time
from pathlib import Path
from typing import Any

from .json_rows import without_half_pairs

Chunk = list[dict[str, Any]]


def json_line(values: object) -> str:
    """Strict JSON, in which NaN is null and a date is text."""
    text = json.dumps(_finite(values), ensure_ascii=False, default=_as_text)
    # Terminals obey some of these, some readers break lines at others, and UTF-8 cannot hold the rest.
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text)


@contextmanager
def spooled(chunks: Iterable[Chunk], beside: Path) -> Iterator[tuple[list[str], Callable[[], Iterator[Chunk]]]]:
    """Keep the rows on disk until all column names are known: a table names them first, and any row may add one."""
    with tempfile.TemporaryFile(dir=beside.parent) as spool:
        names, count = dict[str, None](), 0
        for chunk in chunks:
            names |= dict.fromkeys(name for row in chunk for name in row)
            pickle.dump(chunk, spool)
            count += 1

        def again() -> Iterator[Chunk]:
            spool.seek(0)
            yield from (pickle.load(spool) for _ in range(count))

        yield list(names), again


def as_cell(value: Any) -> Any:
    """A value for one cell."""
    if isinstance(value, list | dict):
        return json_line(value)
    if value is None or isinstance(value, int | float):
        return _finite(value)
    return without_half_pairs(_as_text(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(value: object) -> str:
    return value.isoformat() if isinstance(value, date | time) else str(value)
