"""Rows of CSV and TSV files, as spreadsheets and scripts write them."""

import csv
import itertools
import re
import statistics
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenization.errors import InputError

from .lines import LONGEST_RECORD, read_lines, too_long

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50

_FIELD_LIMIT = threading.Lock()

NumberedRow = tuple[int, list[str]]


@dataclass(frozen=True)
class DelimitedFile:
    """A CSV or TSV file, with the delimiter and the quoting that fit it."""

    path: Path
    encoding: str | None
    delimiter: str
    names_the_columns: Callable[[list[str]], bool]  # Whether the caller recognises a row as the header.
    quoted: bool = True
    headerless: bool = False  # Unless a row is recognised, the first is data and no title.

    @classmethod
    def open(
        cls, path: Path, encoding: str | None, usual_delimiter: str, names_the_columns: Callable[[list[str]], bool]
    ) -> "DelimitedFile":
        candidates = [
            cls(path, encoding, d, names_the_columns, quoted=d != "\t")
            for d in dict.fromkeys(usual_delimiter + DELIMITERS)
        ]
        file = max(candidates, key=cls._fit)
        if file.delimiter != "\t":
            return file
        # Most TSV files mean their quotes literally, and honouring those would swallow rows.
        quoted = replace(file, quoted=True)
        quoted_rows = quoted._count_even_rows()
        if quoted_rows is None:
            return file
        return file if (file._count_even_rows() or 0) > quoted_rows and len(file.start()[1]) > 1 else quoted

    def start(self) -> NumberedRow:
        sample = list(itertools.islice(self._filled_rows(), SAMPLE_ROWS))
        return find_start(sample, self.names_the_columns, self.headerless)

    def rows(self) -> Iterator[NumberedRow]:
        """Every row, titles and blank ones too, with the line on which it starts."""
        first_line, first = self.start()
        for number, cells in self._all_rows():
            if number > first_line and any(cell.strip() for cell in cells[len(first) :]):
                raise InputError(
                    f"{self.path}, line {number}: has {len(cells)} fields, but line {first_line} has {len(first)}. "
                    f"Put quotes around text that contains {self.delimiter!r}."
                )
            yield number, cells

    def is_a_table(self) -> bool:
        """Whether the file is a table. In prose, a delimiter occurs by chance, and a space follows it."""
        (splits, share), first = self._fit(), self.start()[1]
        is_tight = share >= 0.9 and not any(cell.startswith(" ") for cell in first)
        return splits and (self.delimiter == "\t" or is_tight or self.names_the_columns(first))

    def _filled_rows(self) -> Iterator[NumberedRow]:
        return (row for row in self._all_rows() if any(map(str.strip, row[1])))

    def _all_rows(self) -> Iterator[NumberedRow]:
        """Each row with the number of its first line. An empty line is a row without cells."""
        lines, again = itertools.tee(_without_excel_hint(read_lines(self.path, self.encoding, keep_line_ends=True)))
        reader, number = self._reader(lines, skips_spaces=True), 1
        typed = [""]
        try:
            while (cells := _next_row(reader)) is not None:
                before, typed = typed, list(itertools.islice(again, reader.line_num + 1 - number))
                # Python's csv module on Windows can end each row with \r\r\n, which is one line break.
                if not (typed == ["\r\n"] and before[-1].endswith("\r")):
                    yield number, self._with_spaces(cells, typed)
                number = reader.line_num + 1
        except csv.Error as error:
            place = f"{self.path}, line {number}"
            if "field limit" in str(error):
                raise _QuotingError(str(too_long(place, "Look for a quote that is never closed."))) from None
            if "end of data" in str(error):
                raise _QuotingError(f"{place}: a quote is never closed. Close it, or the file is truncated.") from None
            raise _QuotingError(f'{place}: text follows a closing quote. Write a quote inside a field as "".') from None

    def _reader(self, lines: Iterable[str], skips_spaces: bool) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=skips_spaces, strict=True)

    def _with_spaces(self, cells: list[str], lines: list[str]) -> list[str]:
        """The cells, with the leading spaces of those that are not quoted. Spaces before a quote are only layout."""
        if not any(line.startswith(" ") or f"{self.delimiter} " in line for line in lines):
            return cells
        with suppress(csv.Error):
            if len(exact := _next_row(self._reader(lines, skips_spaces=False))) == len(cells):
                return [typed if typed.lstrip(" ") == cell else cell for typed, cell in zip(exact, cells, strict=True)]
        return cells

    def _fit(self) -> tuple[bool, float]:
        """Whether this delimiter gives most of the first rows one width above one, and what share of them."""
        widths: Counter[int] = Counter()
        try:
            widths.update(len(cells) for _, cells in itertools.islice(self._filled_rows(), SAMPLE_ROWS))
        except _QuotingError:
            widths[0] += 1
        width, rows = max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))
        splits = width > 1 and rows >= 0.5 * widths.total()
        return splits, rows / widths.total() if splits else 0.0

    def _count_even_rows(self) -> int | None:
        """How many rows there are, or None unless all are well formed and equally wide."""
        try:
            first_line, _ = self.start()
            widths = Counter(len(cells) for number, cells in self._filled_rows() if number >= first_line)
        except _QuotingError:
            return None
        return widths.total() if len(widths) == 1 else None


def find_start(
    sample: list[NumberedRow], names_the_columns: Callable[[list[str]], bool], headerless: bool
) -> NumberedRow:
    """The table's first row, after any title lines."""
    if not sample:
        return 1, []
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in sample]
    for row, (number, cells) in enumerate(sample):
        if filled[row] > max(filled[:row], default=1) and names_the_columns(cells):
            return number, cells
    if headerless or names_the_columns(sample[0][1]):
        return sample[0]
    reaches = [max(n for n, cell in enumerate(cells) if cell.strip()) for _, cells in sample]
    usual_reach = statistics.mode(reversed(reaches))
    widths = Counter(len(cells) for _, cells in sample)
    width = max(widths, key=lambda width: (widths[width], width))
    for count, reach, (number, cells) in zip(filled, reaches, sample, strict=True):
        # A title fills one cell, or stops short of the last column. Spreadsheets pad it with empty ones.
        if (count > 1 and reach >= usual_reach) or (len(cells) == width <= 2 and cells[-1].strip()):
            return number, cells
    return sample[0]


class _QuotingError(InputError):
    pass


def _next_row(reader: Any) -> Any:
    """The reader's next row. csv's limit on a field holds for the whole process, so it is raised for this row alone."""
    with _FIELD_LIMIT:
        usual = csv.field_size_limit(LONGEST_RECORD)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(usual)


def _without_excel_hint(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines):
        yield "\n" if number == 0 and re.fullmatch(r"sep=.[\r\n]+", line) else line
