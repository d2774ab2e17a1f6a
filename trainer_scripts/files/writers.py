"""Writing rows in the format that a file's name asks for, without holding them in memory."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, time
from pathlib import Path
from typing import Any, NamedTuple

from tokenization.errors import InputError, needs_full_install

from .cells import Chunk, as_cell, json_line, spooled
from .table import Row

EXCEL_ROWS, EXCEL_CELL_CHARACTERS = 1_048_576, 32_767
NOT_IN_XML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# A spreadsheet program computes a cell that opens so. A plain number is safe.
FORMULA = re.compile(r"(?![-+][\d.,]+(e[-+]?\d+)?$)(\s*[=+\-@]|[\t\r])", re.IGNORECASE)


class Form(NamedTuple):
    """A table that a person will fill in. A workbook offers the `values` in one column, and takes others too."""

    column: str
    values: Sequence[str]
    rows: int
    separator: str  # For CSV. A spreadsheet splits only at the one of its own country.


class RowWriter:
    def __init__(self, out: Path) -> None:
        self.out, self.suffix, self.checked = out, out.suffix.lower(), 0
        if self.suffix not in (".parquet", *WRITERS):
            raise InputError(f"`out` {out} names no known format. End it in .parquet, {', '.join(WRITERS)}.")
        if self.suffix == ".parquet":
            with needs_full_install("Writing Parquet"):
                from .parquet_writer import write_parquet
            self._write_parquet = write_parquet

    @property
    def is_spreadsheet(self) -> bool:
        return self.suffix in (".csv", ".tsv", ".xlsx")

    def check(self, row: Row) -> None:
        """Refuse, ahead of the work, what the format cannot hold."""
        self.checked += 1
        if self.suffix == ".xlsx":
            _excel_values([*row.values, *row.values.values()], self.checked, row.place)

    def write(self, chunks: Iterable[Chunk], path: Path, schema: Any = None, form: Form | None = None) -> None:
        """Write all the rows to `path`. Parquet keeps the column types in Arrow's `schema`."""
        if self.suffix == ".parquet":
            self._write_parquet(chunks, path, schema)
        elif self.suffix == ".xlsx":
            _write_excel(chunks, path, form)
        elif form and self.suffix in (".csv", ".tsv"):  # Excel knows UTF-8 only by its mark.
            _write_delimited(chunks, path, form.separator if self.suffix == ".csv" else "\t", "utf-8-sig")
        else:
            WRITERS[self.suffix](chunks, path)


def _write_json_lines(chunks: Iterable[Chunk], path: Path) -> None:
    with path.open("w", encoding="utf-8") as stream:
        stream.writelines(f"{json_line(row)}\n" for chunk in chunks for row in chunk)


def _write_json(chunks: Iterable[Chunk], path: Path) -> None:
    with path.open("w", encoding="utf-8") as stream:
        rows = enumerate(itertools.chain.from_iterable(chunks))
        stream.writelines(f"{',' if number else '['}\n{json_line(row)}" for number, row in rows)
        stream.write("\n]\n")


def _write_delimited(chunks: Iterable[Chunk], path: Path, delimiter: str, encoding: str = "utf-8") -> None:
    with path.open("w", encoding=encoding, newline="") as stream:
        writer = csv.writer(stream, delimiter=delimiter)
        for cells in _grid(chunks, path):
            writer.writerow(f"'{x}" if isinstance(x, str) and FORMULA.match(x) else x for x in map(as_cell, cells))


def _write_excel(chunks: Iterable[Chunk], path: Path, form: Form | None = None) -> None:
    import openpyxl  # It is slow to import.

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("review" if form else "predictions")
    for number, values in enumerate(_grid(chunks, path)):
        if form and form.values and not number:
            _offer(workbook, sheet, values.index(form.column) + 1, form)
        _append(sheet, _excel_values(values, number, f"Result row {number}"))
    workbook.save(path)


def _append(sheet: Any, values: list[Any]) -> None:
    from openpyxl.cell import WriteOnlyCell

    cells = [WriteOnlyCell(sheet, value) for value in values]
    for cell in cells:
        if isinstance(cell.value, str):
            cell._value = re.sub("_(?=x[0-9A-Fa-f]{4}_)", "_x005F_", cell.value)  # Or it would spell a character.
            cell.data_type = "s"  # openpyxl takes text that opens with = for a formula.
    sheet.append(cells)


def _offer(workbook: Any, sheet: Any, column: int, form: Form) -> None:
    """The values lie on a hidden sheet, since a list in place holds only 255 characters, and no comma."""
    from openpyxl.utils import get_column_letter
    from openpyxl.worksheet.datavalidation import DataValidation

    hidden, letter = workbook.create_sheet("choices"), get_column_letter(column)
    hidden.sheet_state = "hidden"
    for value in form.values:
        _append(hidden, [value])
    cells, values = f"{letter}2:{letter}{form.rows + 1}", f"choices!$A$1:$A${len(form.values)}"
    sheet.data_validations.append(DataValidation(type="list", formula1=values, allow_blank=True, sqref=cells))


def _excel_values(values: Iterable[Any], number: int, place: str) -> list[Any]:
    flat = list(map(_excel_value, values))
    texts = [value for value in flat if isinstance(value, str)]
    if number >= EXCEL_ROWS or any(len(x) > EXCEL_CELL_CHARACTERS or NOT_IN_XML.search(x) for x in texts):
        raise InputError(
            f"{place}: does not fit a workbook, which holds {EXCEL_ROWS:,} rows, {EXCEL_CELL_CHARACTERS:,} characters "
            "a cell and no control characters or noncharacters. Give `out` a name that ends in .csv or .jsonl."
        )
    return flat


def _excel_value(value: Any) -> Any:
    if isinstance(value, date | time) and getattr(value, "tzinfo", None) is None:
        return value
    # Excel keeps 15 digits of a number, which would change a long id.
    return str(value) if isinstance(value, int) and abs(value) >= 10**15 else as_cell(value)


def _grid(chunks: Iterable[Chunk], path: Path) -> Iterator[list[Any]]:
    """The header, then each row's values under it."""
    with spooled(chunks, path) as (names, again):
        yield names
        yield from ([row.get(name) for name in names] for chunk in again() for row in chunk)


WRITERS: dict[str, Callable[[Iterable[Chunk], Path], None]] = {
    ".jsonl": _write_json_lines,
    ".json": _write_json,
    ".csv": lambda chunks, path: _write_delimited(chunks, path, ","),
    ".tsv": lambda chunks, path: _write_delimited(chunks, path, "\t"),
    ".xlsx": _write_excel,
}
