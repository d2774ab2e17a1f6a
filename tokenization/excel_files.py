"""Rows of an Excel workbook."""

import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl

from .delimited import SAMPLE_ROWS, NumberedRow
from .errors import InputError, first_line


def read_sheet(
    path: Path, wanted: str | None, is_header: Callable[[list[str]], bool], notes: list[str]
) -> Iterator[tuple[int, list[Any]]]:
    """The numbered rows of the wanted sheet, or of the first with a header. A blank row has no cells."""
    with path.open("rb") as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # About styles and extensions that it does not keep.
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with closing(workbook):
                if wanted:
                    filled = [sheet for sheet in workbook.worksheets if sheet.title.casefold() == wanted.casefold()]
                    if not filled:
                        raise InputError(
                            f"{path} has no sheet {wanted!r}. Name one of: {', '.join(workbook.sheetnames)}."
                        )
                else:
                    filled = _filled_sheets(workbook, is_header)
                if len(filled) > 1 and not notes:
                    notes.append(f"only the sheet {filled[0].title!r} is read ({path.name}@SHEET names another)")
                if filled:
                    yield from _rows(filled[0])
        except InputError:
            raise
        except Exception as error:  # Zip, XML and openpyxl each have their own types.
            raise InputError(
                f"{path} is damaged, or is not an .xlsx workbook ({first_line(error)}). Save it again as .xlsx or CSV."
            ) from None


def _filled_sheets(workbook: Any, is_header: Callable[[list[str]], bool]) -> list[Any]:
    """The visible sheets that hold something, those with a header first."""
    samples = {sheet: as_sample(_rows(sheet)) for sheet in workbook.worksheets if sheet.sheet_state == "visible"}
    filled = [sheet for sheet, sample in samples.items() if sample]
    return sorted(filled, key=lambda sheet: not any(is_header(cells) for _, cells in samples[sheet]))


def as_sample(rows: Iterator[tuple[int, list[Any]]]) -> list[NumberedRow]:
    return list(itertools.islice(((number, list(map(str, cells))) for number, cells in rows if cells), SAMPLE_ROWS))


def _rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # Some programs state too small a range, which would hide rows.
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        values = [_value(cell) for cell in cells]
        while values and not str(values[-1]).strip():
            values.pop()
        yield number, values


def _value(cell: Any) -> Any:
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))  # The sheet shows 007.
    return "" if cell.value is None else cell.value
