"""Writing rows in the format that a file's name asks for, without holding them in memory."""

import csv
import itertools
import json
import math
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from datetime import date, time
from pathlib import Path
from typing import Any

import openpyxl
import pyarrow
import pyarrow.parquet
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

from tokenization.errors import InputError
from tokenization.json_files import without_half_pairs
from tokenization.tables import Row

Chunk = list[dict[str, Any]]
EXCEL_ROWS, EXCEL_CELL_CHARACTERS = 1_048_576, 32_767
# A spreadsheet program computes a cell that opens so. A plain number is safe.
FORMULA = re.compile(r"(?![-+][\d.,]+(e[-+]?\d+)?$)(\s*[=+\-@]|[\t\r])", re.IGNORECASE)


def json_line(values: object) -> str:
    """Strict JSON, in which NaN is null and a date is text."""
    text = json.dumps(_finite(values), ensure_ascii=False, default=_as_text)
    # Escaped, since some readers break lines at the first three, and UTF-8 cannot hold the rest.
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text)


def with_added(values: dict[str, Any], added: dict[str, Any], columns: list[str]) -> dict[str, Any]:
    """The input's columns stay as they are, so a name that is taken gets a prefix."""
    row, taken = dict(values), {name.strip().casefold() for name in (*values, *columns)}
    for name, value in added.items():
        while name in taken:
            name = f"predicted_{name}"
        row[name] = value
    return row


class RowWriter:
    def __init__(self, out: Path) -> None:
        self.out, self.suffix, self.checked = out, out.suffix.lower(), 0
        if self.suffix not in WRITERS:
            raise InputError(f"--out {out} names no known format. End it in one of {', '.join(WRITERS)}.")

    def check(self, row: Row) -> None:
        """Refuse, ahead of the work, what the format cannot hold."""
        self.checked += 1
        if self.suffix == ".xlsx":
            _excel_values(row.values.values(), self.checked, row.place)

    def write(self, chunks: Iterable[Chunk], path: Path) -> None:
        WRITERS[self.suffix](chunks, path)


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
                cell.data_type = "s"  # openpyxl takes text that opens with = for a formula.
        sheet.append(cells)
    workbook.save(path)


def _excel_values(values: Iterable[Any], number: int, place: str) -> list[Any]:
    flat = list(map(_excel_value, values))
    texts = [value for value in flat if isinstance(value, str)]
    if number >= EXCEL_ROWS or any(len(x) > EXCEL_CELL_CHARACTERS or ILLEGAL_CHARACTERS_RE.search(x) for x in texts):
        raise InputError(
            f"{place}: does not fit a workbook, which holds {EXCEL_ROWS:,} rows, {EXCEL_CELL_CHARACTERS:,} characters "
            "a cell and no control characters. Give --out a name that ends in .csv or .jsonl."
        )
    return flat


def _excel_value(value: Any) -> Any:
    if isinstance(value, date | time) and getattr(value, "tzinfo", None) is None:
        return value
    # Excel keeps 15 digits of a number, which would change a long id.
    return str(value) if isinstance(value, int) and abs(value) >= 10**15 else _flat(value)


def _write_parquet(chunks: Iterable[Chunk], path: Path) -> None:
    kinds: dict[str, pyarrow.DataType | None] = {}  # None for values of mixed types, which are written as text.

    def note_types(chunk: Chunk) -> None:
        for name in _names(chunk):
            earlier = kinds.setdefault(name, pyarrow.null())
            try:
                both = [earlier, pyarrow.array([row.get(name) for row in chunk]).type]
                schemas = [pyarrow.schema([(name, kind)]) for kind in both if earlier is not None]
                merged = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
                kinds[name] = None if "struct<>" in str(merged) else merged
            except (pyarrow.ArrowException, ValueError, OverflowError):
                kinds[name] = None

    spooled = _spooled(chunks, path, note_types)
    schema = pyarrow.schema([(name, pyarrow.string() if kind is None else kind) for name, kind in kinds.items()])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for chunk in spooled:
            columns = {name: [row.get(name) for row in chunk] for name in kinds}
            for name in (name for name, kind in kinds.items() if kind is None):
                columns[name] = [None if value is None else str(_flat(value)) for value in columns[name]]
            writer.write_table(pyarrow.table(columns, schema))


def _grid(chunks: Iterable[Chunk], path: Path) -> Iterator[list[Any]]:
    """The header, then each row's values under it."""
    names: dict[str, None] = {}
    spooled = _spooled(chunks, path, lambda chunk: names.update(_names(chunk)))
    yield list(names)
    yield from ([row.get(name) for name in names] for chunk in spooled for row in chunk)


def _spooled(chunks: Iterable[Chunk], beside: Path, look_at: Callable[[Chunk], None]) -> Iterator[Chunk]:
    """A table names its columns first, and the last JSON object may bring a new one. So rows wait on disk."""
    spool, count = tempfile.TemporaryFile(dir=beside.parent), 0  # noqa: SIM115 (closed below)
    for chunk in chunks:
        look_at(chunk)
        pickle.dump(chunk, spool)
        count += 1

    def again() -> Iterator[Chunk]:
        with spool:
            spool.seek(0)
            yield from (pickle.load(spool) for _ in range(count))

    return again()


def _names(chunk: Chunk) -> dict[str, None]:
    return dict.fromkeys(name for row in chunk for name in row)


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
    ".parquet": _write_parquet,
    ".xlsx": _write_excel,
}
