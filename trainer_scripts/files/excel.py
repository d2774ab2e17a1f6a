"""Rows of an Excel workbook."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from tokenization.errors import InputError, first_line

from .delimited import SAMPLE_ROWS, NumberedRow
from .table import CellError

MOST_ROWS, LONGEST_CELL = 1_048_576, 32_767  # Excel's own limits.
# A sheet of text unpacks to 5 to 30 times its size.
MOST_UNPACKED_BYTES, MOST_EXPANSION, ALWAYS_UNPACKED_BYTES = 2_000_000_000, 200, 20_000_000
# Far more than the longest cell needs, with every character escaped.
LONGEST_XML_TEXT = 1 << 20
# How a workbook spells control characters, and the underscore that would otherwise open such a spelling.
ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F)_", re.IGNORECASE)
IS_AN_ERROR = "holds an error in place of a value. Correct the cell, or remove the row."
IS_UNCOMPUTED = "holds a formula that was never computed. Open the file in a spreadsheet program, and save it there."


def check_expansion(path: Path) -> None:
    """Refuse a workbook that unpacks to far too much. openpyxl would take minutes and gigabytes to find that out."""
    limit = min(max(MOST_EXPANSION * path.stat().st_size, ALWAYS_UNPACKED_BYTES), MOST_UNPACKED_BYTES)
    with _explaining_damage(path), zipfile.ZipFile(path) as archive:
        if (size := sum(part.file_size for part in archive.infolist())) > limit:
            raise InputError(f"{path} unpacks to {size:,} bytes, and its limit is {limit:,}. Save it as CSV.")
        for name in filter(lambda name: name.endswith(".xml"), archive.namelist()):
            with archive.open(name) as part:
                while len(chunk := part.read(LONGEST_XML_TEXT)) == LONGEST_XML_TEXT:
                    if b"<" not in chunk:
                        raise InputError(f"{path} has a cell of over {LONGEST_CELL:,} characters. Save it as CSV.")


def read_sheet(
    path: Path, wanted: str | None, is_header: Callable[[list[str]], bool], notes: list[str]
) -> Iterator[tuple[int, list[Any]]]:
    """The numbered rows of the wanted sheet, or of the first with a header. A blank row has no cells."""
    with _opened(path, computed=True) as workbook:
        if wanted:
            filled = [sheet for sheet in workbook.worksheets if sheet.title.casefold() == wanted.casefold()]
            if not filled:
                raise InputError(f"{path} has no sheet {wanted!r}. Name one of: {', '.join(workbook.sheetnames)}.")
        else:
            filled = _filled_sheets(path, workbook, is_header)
        if len(filled) > 1 and not notes:
            notes.append(f"only the sheet {filled[0].title!r} is read ({path.name}@SHEET names another)")
        if filled:
            yield from _rows(path, filled[0])


@contextmanager
def _opened(path: Path, computed: bool) -> Iterator[Any]:
    with path.open("rb") as stream, _explaining_damage(path):
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions that it does not keep.
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=computed)
        with closing(workbook):
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # Some programs state too small a range, which would hide rows.
            yield workbook


@contextmanager
def _explaining_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Zip, XML and openpyxl each have their own types.
        raise InputError(
            f"{path} is damaged, or is not an .xlsx workbook ({first_line(error)}). Save it again as .xlsx or CSV."
        ) from None


def _filled_sheets(path: Path, workbook: Any, is_header: Callable[[list[str]], bool]) -> list[Any]:
    """The visible sheets that hold something, those with a header first."""
    samples = {sheet: as_sample(_rows(path, sheet)) for sheet in workbook.worksheets if sheet.sheet_state == "visible"}
    filled = [sheet for sheet, sample in samples.items() if sample]
    return sorted(filled, key=lambda sheet: not any(is_header(cells) for _, cells in samples[sheet]))


def as_sample(rows: Iterator[tuple[int, list[Any]]]) -> list[NumberedRow]:
    return list(itertools.islice(((number, list(map(str, cells))) for number, cells in rows if cells), SAMPLE_ROWS))


def _rows(path: Path, sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    formulas = _formulas(path, sheet.title)
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        if number > MOST_ROWS:
            raise ValueError(f"it has over {MOST_ROWS:,} rows")
        values = [_value(cell) for cell in cells]
        # Only a second reading tells a formula with no result from a blank cell with a style.
        if any(cell.value is None and cell.data_type == "n" and cell is not EMPTY_CELL for cell in cells):
            for column, typed in enumerate(next(row for at, row in formulas if at == number)):
                if typed.data_type == "f" and (cells[column].value, cells[column].data_type) == (None, "n"):
                    values[column] = _cell_error(getattr(typed.value, "text", typed.value), IS_UNCOMPUTED)
        while values and not str(values[-1]).strip():
            values.pop()
        yield number, values


def _formulas(path: Path, title: str) -> Iterator[tuple[int, Any]]:
    with _opened(path, computed=False) as workbook:
        yield from enumerate(workbook[title].iter_rows(), start=1)


def _value(cell: Any) -> Any:
    if cell.data_type == "e":
        return _cell_error(cell.value, IS_AN_ERROR)
    if isinstance(cell.value, str):
        return ESCAPE.sub(lambda code: chr(int(code[1], 16)), cell.value)
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))  # The sheet shows 007.
    return "" if cell.value is None else cell.value


def _cell_error(shown: object, reason: str) -> CellError:
    value = CellError(shown)
    value.reason = reason
    return value
