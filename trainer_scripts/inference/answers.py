"""Answering rows a few hundred at a time, so that memory stays flat and results flow as they are made."""

import logging
import select
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..files.progress import row_bar
from ..files.table import Row
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.reader import InputRows, log_how_read

log = logging.getLogger(__name__)

CHUNK_ROWS, CHUNK_CHARACTERS = 512, 200_000
MOST_NAMED = 10

Chunk = TypeVar("Chunk")


@dataclass
class Answers(Generic[Chunk]):
    """A model's answer for each row. Iterating computes them, and yields each chunk of rows with its answers.

    Making one reads a file through once, which finds every faulty row before the model runs.
    """

    source: InputRows
    # From a chunk's inputs, which are None for a row without text, to their answers and whether each was truncated.
    answer: Callable[[list[Any]], tuple[Chunk, Sequence[bool]]]
    encoder: TextEncoder
    windows_would_help: bool = False
    check_row: Callable[[Row], None] | None = None  # Refuses a row that the caller could not write out.
    chunk_rows: int = CHUNK_ROWS

    def __post_init__(self) -> None:
        table = self.source.table
        self.is_stream = table is not None and table.is_stream
        self.column_names = dict.fromkeys(table.columns if table else [])
        self.total = None if self.is_stream else self._check_rows()
        self.assumed = log_how_read(table, self.source.columns, self.total) if table and self.source.columns else []
        self.count = 0  # The rows that have been answered.
        self.truncated: list[int] = []  # The positions of those that were cut.

    def __iter__(self) -> Iterator[tuple[list[Row], Chunk]]:
        blank, first_blank = 0, ""
        with row_bar(self.total, self.chunk_rows) as bar:
            for rows, inputs in self._chunks():
                answers, were_cut = self.answer(inputs)
                self.truncated += [self.count + position for position in marked(were_cut)]
                self.count += len(rows)
                if without_text := marked(texts is None for texts in inputs):
                    blank, first_blank = blank + len(without_text), first_blank or rows[without_text[0]].place
                yield rows, answers
                bar.update(len(rows))
        if blank:
            log.warning(f"{blank:,} row(s) have no text, the first at {first_blank}. They keep their place.")
        warn_of_truncation(self.truncated, self.count, self.encoder, self.windows_would_help)

    def _check_rows(self) -> int:
        count = 0
        for row, _ in self.source.each():
            if self.check_row:
                self.check_row(row)
            self.column_names |= dict.fromkeys(row.values)
            count += 1
        return count

    def _chunks(self) -> Iterator[tuple[list[Row], list[Any]]]:
        rows, inputs, size = list[Row](), list[Any](), 0
        for row, texts in self.source.each():
            rows.append(row)
            inputs.append(texts)
            size += len(str(texts))
            if len(rows) == self.chunk_rows or size > CHUNK_CHARACTERS or (self.is_stream and _input_is_idle()):
                yield rows, inputs
                rows, inputs, size = [], [], 0
        if rows:
            yield rows, inputs


def marked(flags: Iterable[bool]) -> list[int]:
    """The positions of those that are true."""
    return [position for position, flag in enumerate(flags) if flag]


def warn_of_truncation(positions: Sequence[int], total: int, encoder: TextEncoder, windows_would_help: bool) -> None:
    if positions:
        remedy = " Give `windows` to read them whole." if windows_would_help else ""
        which = ", ".join(map(str, positions[:MOST_NAMED])) + (" and more" if len(positions) > MOST_NAMED else "")
        log.warning(
            f"{len(positions):,} of {total:,} inputs were truncated to fit {encoder.max_length} tokens, at position(s) "
            f"{which} (from 0).{remedy}"
        )


def _input_is_idle() -> bool:
    """Whether standard input has nothing more for now. Its writer may be waiting for the answers so far."""
    try:
        if sys.platform == "win32":  # There, `select` takes only sockets.
            import _winapi
            import msvcrt

            return not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(sys.stdin.fileno()))[0]
        return not select.select([sys.stdin], [], [], 0)[0]
    except (OSError, ValueError):  # It is no pipe.
        return sys.stdin.isatty()
