"""Writing rows in the format that a file's name asks for, without holding them in memory."""

import csv
import itertools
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

import openpyxl
import pyarrow
import pyarrow.parquet
from openpyxl.cell import WriteOnlyCell

from tokenization.errors import InputError

from .json_rows import depth, without_half_pairs
from .table import Row

Chunk = list[dict[str, Any]]
EXCEL_ROWS, EXCEL_CELL_CHARACTERS = 1_048_576, 32_767
NOT_IN_XML = re.compile(r"[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
DEEPEST_IN_PARQUET = 30  # Its readers stop at 100 levels, and a list takes two.
# A spreadsheet program computes a cell that opens so. A plain number is safe.
FORMULA = re.compile(r"(?![-+][\d.,]+(e[-+]?\d+)?$)(\s*[=+\-@]|[\t\r])", re.IGNORECASE)


def json_line(values: object) -> str:
    """Strict JSON, in which NaN is null and a date is text."""
    text = json.dumps(_finite(values), ensure_ascii=False, default=_as_text)
    # Terminals obey some of these, some readers break lines at others, and UTF-8 cannot hold the rest.
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text)


class RowWriter:
    def __init__(self, out: Path) -> None:
        self.out, self.suffix, self.checked = out, out.suffix.lower(), 0
        if self.suffix not in (".parquet", *WRITERS):
            raise InputError(f"`out` {out} names no known format. End it in .parquet, {', '.join(WRITERS)}.")

    @property
    def is_spreadsheet(self) -> bool:
        return self.suffix in (".csv", ".tsv", ".xlsx")

    def check(self, row: Row) -> None:
        """Refuse, ahead of the work, what the format cannot hold."""
        self.checked += 1
        if self.suffix == ".xlsx":
            _excel_values([*row.values, *row.values.values()], self.checked, row.place)

    def write(self, chunks: Iterable[Chunk], path: Path, schema: pyarrow.Schema | None = None) -> None:
        """Write all the rows to `path`. Parquet keeps the column types in `schema`."""
        _write_parquet(chunks, path, schema) if self.suffix == ".parquet" else WRITERS[self.suffix](chunks, path)


def _write_json_lines(chunks: Iterable[Chunk], path: Path) -> None:
    with path.open("w", encoding="utf-8") as stream:
        stream.writelines(f"{json_line(row)}\n" for chunk in chunks for row in chunk)


def _write_json(chunks: Iterable[Chunk], path: Path) -> None:
    with path.open("w", encoding="utf-8") as stream:
        rows = enumerate(itertools.chain.from_iterable(chunks))
        stream.writelines(f"{',' if number else '['}\n{json_line(row)}" for number, row in rows)
        stream.write("\n]\n")


def _write_delimited(chunks: Iterable[Chunk], path: Path, delimiter: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream, delimiter=delimiter)
        for cells in _grid(chunks, path):
            writer.writerow(f"'{x}" if isinstance(x, str) and FORMULA.match(x) else x for x in map(_flat, cells))


def _write_excel(chunks: Iterable[Chunk], path: Path) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")
    for number, values in enumerate(_grid(chunks, path)):
        cells = [WriteOnlyCell(sheet, value) for value in _excel_values(values, number, f"Result row {number}")]
        for cell in cells:
            if isinstance(cell.value, str):
                cell._value = re.sub("_(?=x[0-9A-Fa-f]{4}_)", "_x005F_", cell.value)  # Or it would spell a character.
                cell.data_type = "s"  # openpyxl takes text that opens with = for a formula.
        sheet.append(cells)
    workbook.save(path)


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
    return str(value) if isinstance(value, int) and abs(value) >= 10**15 else _flat(value)


def _write_parquet(chunks: Iterable[Chunk], path: Path, known: pyarrow.Schema | None) -> None:
    with _spooled(chunks, path) as (names, again):
        stored = {field.name: field for field in known or []}
        kinds = {name: stored[name].type if name in stored else _type_of(name, again) for name in names}
        fields = [
            stored.get(name) or (without_half_pairs(name), pyarrow.string() if kind is None else kind)
            for name, kind in kinds.items()
        ]
        schema = pyarrow.schema(fields, known and known.metadata)
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for chunk in again():
                writer.write_table(pyarrow.table([_column(chunk, *kind) for kind in kinds.items()], schema=schema))


def _type_of(name: str, chunks: Callable[[], Iterator[Chunk]]) -> pyarrow.DataType | None:
    """The Arrow type that holds every value of a column exactly, if there is one."""
    try:
        kinds = {pyarrow.array([row.get(name) for row in chunk]).type for chunk in chunks()}
        schemas = [pyarrow.schema([("column", kind)]) for kind in kinds]
        kind = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
        for chunk in chunks() if len(kinds) > 1 or kind.num_fields else []:
            if depth(_column(chunk, name, kind).to_pylist()) > DEEPEST_IN_PARQUET:
                return None
    except (pyarrow.ArrowException, ValueError, TypeError, OverflowError):
        return None
    return None if "struct<>" in str(kind) else kind


def _column(chunk: Chunk, name: str, kind: pyarrow.DataType | None) -> pyarrow.Array:
    values = [row.get(name) for row in chunk]
    if kind is None:
        return pyarrow.array([None if x is None else str(_flat(x)) for x in values], pyarrow.string())
    return pyarrow.array(values, kind)


def _grid(chunks: Iterable[Chunk], path: Path) -> Iterator[list[Any]]:
    """The header, then each row's values under it."""
    with _spooled(chunks, path) as (names, again):
        yield names
        yield from ([row.get(name) for name in names] for chunk in again() for row in chunk)


@contextmanager
def _spooled(chunks: Iterable[Chunk], beside: Path) -> Iterator[tuple[list[str], Callable[[], Iterator[Chunk]]]]:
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


def _flat(value: Any) -> Any:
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


WRITERS: dict[str, Callable[[Iterable[Chunk], Path], None]] = {
    ".jsonl": _write_json_lines,
    ".json": _write_json,
    ".csv": lambda chunks, path: _write_delimited(chunks, path, ","),
    ".tsv": lambda chunks, path: _write_delimited(chunks, path, "\t"),
    ".xlsx": _write_excel,
}
