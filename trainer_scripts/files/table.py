"""A table, whatever format it came from. Values stay as they were typed."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenization.errors import InputError

SAMPLE_ROWS = 64
ROWS_AT_ONCE = 64  # From a table that is stored by columns.


class NoRowsError(InputError):
    pass


class CellError(str):
    """What a spreadsheet shows in place of a value. It may pass through, but is neither a text nor a label."""

    reason = ""


class Row(NamedTuple):
    place: str  # The file and the line, to open a message with.
    values: dict[str, Any]
    is_typed: bool = False  # Into a spreadsheet, whose line breaks are those of the machine that saved it.

    @property
    def line(self) -> str:
        return self.place.rpartition(", ")[2]


@dataclass
class Table:
    """Rows with named columns, which can be read more than once."""

    source: str
    form: str
    columns: list[str]
    rows: Callable[[], Iterator[Row]]  # Starts again on each call, unless it `is_stream`.
    sample: list[Row] = field(default_factory=list)
    header: str = "certain"  # Or "assumed", when a first row may as well be data, or "none".
    delimiter: str | None = None
    class_names: dict[str, list[str]] = field(default_factory=dict)  # For columns that store classes as numbers.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_stream: bool = False
    review_columns: tuple[str, ...] = ()  # Those that `review` has added. They are not among the `columns`.
    schema: Any = None  # Arrow's, for a table that stores its columns' types.
    column_rows: Callable[[str], Iterator[Row]] | None = None  # Where one column can be read without the others.

    def __post_init__(self) -> None:
        self.sample = self.sample or list(itertools.islice(self.rows(), SAMPLE_ROWS))
        self.columns = self.columns or list(dict.fromkeys(name for row in self.sample for name in row.values))
        if not self.sample:
            raise NoRowsError(f"{self.source} has no rows. Check that it is the right file, and that it is whole.")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
