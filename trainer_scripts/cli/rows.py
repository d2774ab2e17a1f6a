"""Input rows a few hundred at a time, so that memory stays flat and results flow as they are made."""

import select
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from tokenization.tables.columns import Columns
from tokenization.tables.rows import Row, Table

from ..results import say
from ..tasks.reader import Reader

CHUNK_ROWS, CHUNK_CHARACTERS = 512, 200_000


class RowStream:
    """Making one reads a file through once, which finds every fault before the model runs."""

    def __init__(
        self, reader: Reader, table: Table, columns: Columns, check: Callable[[Row], None] = lambda row: None
    ) -> None:
        self.reader, self.table, self.columns = reader, table, columns
        self.total = None if table.is_stream else 0
        self.done, self.blank, self.first_blank = 0, 0, ""
        self.names, self.added_as = dict.fromkeys(table.columns), dict[str, str]()
        if self.total is not None:
            for row in table.rows():
                reader.inputs(row, columns)
                check(row)
                self.names |= dict.fromkeys(row.values)
                self.total += 1
        say_how_read(table, columns, self.total)

    def chunks(self, most_rows: int = CHUNK_ROWS) -> Iterator[list[tuple[Row, Any]]]:
        """Each row with its inputs, which are None if it has no text."""
        chunk: list[tuple[Row, Any]] = []
        size = 0
        with progress_bar(self.total) as bar:
            for row in self.table.rows():
                chunk.append((row, self.reader.inputs(row, self.columns)))
                size += len(str(chunk[-1][1]))
                self.done += 1
                if chunk[-1][1] is None:
                    self.blank, self.first_blank = self.blank + 1, self.first_blank or row.place
                if len(chunk) == most_rows or size > CHUNK_CHARACTERS or (self.table.is_stream and _input_is_idle()):
                    yield chunk
                    bar.update(len(chunk))
                    chunk, size = [], 0
            if chunk:
                yield chunk
                bar.update(len(chunk))

    def with_added(self, row: Row, added: dict[str, Any]) -> dict[str, Any]:
        """A name that the input has taken gets a prefix, the same in every row."""
        self.added_as = self.added_as or {name: _unused(name, "predicted_", self.names) for name in added}
        taken = [*row.values, *self.added_as.values()]
        # A stream may bring one of our names after we have used it. Then the input's column gives way.
        kept = {_unused(x, "input_", taken) if x in self.added_as.values() else x: row.values[x] for x in row.values}
        return kept | {self.added_as[name]: value for name, value in added.items()}

    def warn(self, truncated: int, max_length: int) -> None:
        if self.blank:
            say(f"warning: {self.blank:,} row(s) have no text, the first at {self.first_blank}. They keep their place.")
        if truncated:
            say(f"warning: {truncated:,} of {self.done:,} inputs were truncated to fit {max_length} tokens.")


def say_how_read(table: Table, columns: Columns, rows: int | None) -> None:
    count = "" if rows is None else f"{rows:,} rows of {table.form}; "
    say(f"{table.source}: {count}{'; '.join([columns.described(), *table.notes])}")
    for warning in table.warnings:
        say(f"warning: {warning}")


def progress_bar(total: int | None, description: str | None = None) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 60
    return tqdm(total=total, desc=description, unit="row", delay=2, leave=False, mininterval=interval, maxinterval=120)


def _unused(name: str, prefix: str, taken: Iterable[str]) -> str:
    spellings = {other.strip().casefold() for other in taken}
    while name in spellings:
        name = prefix + name
    return name


def _input_is_idle() -> bool:
    """Whoever writes to us may be waiting for the answers so far."""
    try:
        return not select.select([sys.stdin], [], [], 0)[0]
    except (OSError, ValueError):  # Windows cannot ask this of a pipe.
        return sys.stdin.isatty()
