"""Input rows a few hundred at a time."""

import logging
import select
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..files.columns import Columns
from ..files.progress import progress_bar
from ..files.table import Row, Table
from ..inference.batching import CHUNK_ROWS
from ..tasks.shared.reader import Reader, log_how_read

log = logging.getLogger(__name__)

CHUNK_CHARACTERS = 200_000


class RowStream:
    """Making one reads a file through once, which finds every fault before the model runs."""

    def __init__(
        self, reader: Reader, table: Table, columns: Columns, check: Callable[[Row], None] | None = None
    ) -> None:
        self.reader, self.table, self.columns = reader, table, columns
        self.total = None if table.is_stream else 0
        self.done = 0
        self.names, self.added_as = dict.fromkeys(table.columns), dict[str, str]()
        if self.total is not None:
            for row in table.rows():
                reader.inputs(row, columns)
                if check:
                    check(row)
                self.names |= dict.fromkeys(row.values)
                self.total += 1
        log_how_read(table, columns, self.total)

    def chunks(self, most_rows: int = CHUNK_ROWS) -> Iterator[tuple[list[Row], list[Any]]]:
        """Rows and their inputs, which are None for a row without text."""
        rows, inputs, size, blank, first_blank = list[Row](), list[Any](), 0, 0, ""
        with progress_bar(self.total, None, "row", delay=2, leave=False) as bar:
            for row in self.table.rows():
                rows.append(row)
                inputs.append(self.reader.inputs(row, self.columns))
                size, self.done = size + len(str(inputs[-1])), self.done + 1
                if inputs[-1] is None:
                    blank, first_blank = blank + 1, first_blank or row.place
                if len(rows) == most_rows or size > CHUNK_CHARACTERS or (self.table.is_stream and _input_is_idle()):
                    yield rows, inputs
                    bar.update(len(rows))
                    rows, inputs, size = [], [], 0
        if rows:
            yield rows, inputs
        if blank:
            log.warning(f"{blank:,} row(s) have no text, the first at {first_blank}. They keep their place.")

    def with_added(self, row: Row, added: dict[str, Any]) -> dict[str, Any]:
        """A name that the input has taken gets a prefix, the same in every row."""
        for name in [name for name in added if name not in self.added_as]:
            self.added_as[name] = _unused(name, "predicted_", self.names)
        taken = [*row.values, *self.added_as.values()]
        # A stream may bring one of our names after we have used it. Then the input's column gives way.
        kept = {_unused(x, "input_", taken) if x in self.added_as.values() else x: row.values[x] for x in row.values}
        return kept | {self.added_as[name]: value for name, value in added.items()}


def _unused(name: str, prefix: str, taken: Iterable[str]) -> str:
    spellings = {other.strip().casefold() for other in taken}
    while name.casefold() in spellings:
        name = prefix + name
    return name


def _input_is_idle() -> bool:
    """Whoever writes to us may be waiting for the answers so far."""
    try:
        return not select.select([sys.stdin], [], [], 0)[0]
    except (OSError, ValueError):  # Windows cannot ask this of a pipe.
        return sys.stdin.isatty()
