"""Rows of an Excel workbook."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl

from .errors import InputError, first_line


def read_sheet(path: Path, notes: list[str]) -> Iterator[tuple[int, list[Any]]]:
    """The numbered rows that are not blank, from the first visible sheet that has any."""
    with path.open("rb") as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # About styles and extensions that it does not keep.
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with closing(workbook):
                visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
                filled = [sheet for sheet in visible if any(_filled_rows(sheet))]
                if len(filled) > 1 and (note := f"only the sheet {filled[0].title!r} is read") not in notes:
                    notes.append(note)
                if filled:
                    yield from _filled_rows(filled[0])
        except Exception as error:  # Zip, XML and openpyxl each have their own types.
            raise InputError(
                f"{path} is damaged, or is not an .xlsx workbook ({first_line(error)}). Save it again as .xlsx or CSV."
            ) from None


def _filled_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    sheet.reset_dimensions()  # Some programs state too small a range, which would hide rows.
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        values = [_value(cell) for cell in cells]
        while values and not str(values[-1]).strip():
            values.pop()
        if values:
            yield number, values


def _value(cell: Any) -> Any:
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))  # The sheet shows 007.
    return "" if cell.value is None else cell.value
