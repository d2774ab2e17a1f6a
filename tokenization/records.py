"""The text column of JSON, JSON Lines, CSV, TSV and Parquet files, and of Hub data sets."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import datasets
import pyarrow
import pyarrow.parquet

from .delimited import DelimitedFile
from .errors import InputError, first_line
from .files import LONGEST_RECORD, open_bytes, read_lines, too_long

USUAL_TEXT_COLUMNS = ("content", "body", "sentence", "document", "paragraph", "article", "raw_content")
ROWS_AT_ONCE = 64

# Where a record is ("line 7") and what its text column holds.
Record = tuple[str, object]


class TextColumn:
    """Reads one column of one source, and keeps what it assumed for the report."""

    def __init__(self, source: str, wanted: str | None, encoding: str | None) -> None:
        self.source, self.wanted, self.encoding = source, wanted, encoding
        self.name: str | None = None
        self.title_lines = 0

    def of_delimited(self, path: Path, usual_delimiter: str) -> Iterator[Record]:
        numbered = (self.wanted or "").isdecimal()
        rows = DelimitedFile.open(
            path, self.encoding, usual_delimiter, lambda cells: not numbered and self._obvious(cells) is not None
        ).rows()
        if (first := next(rows, None)) is None:
            return
        line, header = first
        self.title_lines = line - 1
        if self.wanted and numbered and self.wanted not in header:
            column, self.name = int(self.wanted) - 1, self.wanted
            if not 0 <= column < len(header):
                raise InputError(f"{path} has columns 1 to {len(header)}. Give --text one of those numbers.")
            rows = itertools.chain([first], rows)
        else:
            column = header.index(self._choose(header, [], ", or its number from 1 if the file has no header"))
        for line, cells in rows:
            if column >= len(cells):
                raise InputError(
                    f"{path}, line {line}: has {len(cells)} of {len(header)} fields, and not the text. Complete the "
                    "row, or put quotes around text that has line breaks."
                )
            yield f"line {line}", cells[column]

    def of_json_lines(self, path: Path) -> Iterator[Record]:
        if next(filter(str.strip, read_lines(path, self.encoding)), "").strip() in ("[", "{"):
            return self.of_json(path)  # One indented document, whatever the name says.
        lines = enumerate(read_lines(path, self.encoding), start=1)
        return self._of_objects((f"line {n}", _parse(line, path, n)) for n, line in lines if line.strip())

    def of_json(self, path: Path) -> Iterator[Record]:
        if _is_json_lines(path, self.encoding):
            return self.of_json_lines(path)
        lines, size = [], 0
        for line in read_lines(path, self.encoding):
            lines.append(line)
            if (size := size + len(line)) > LONGEST_RECORD:
                raise too_long(str(path), "A JSON file is read whole: save it as JSON Lines instead.")
        text = "".join(lines)
        items = self._items(_parse(text, path, 1)) if text.strip() else []
        return self._of_objects((f"item {n}", item) for n, item in enumerate(items, start=1))

    def of_parquet(self, path: Path) -> Iterator[Record]:
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(path.open("rb"))
            if stream.read(4) != b"PAR1":  # Parquet needs to seek, which a compressed stream cannot.
                stream = stack.enter_context(tempfile.TemporaryFile())
                with open_bytes(path) as compressed:
                    shutil.copyfileobj(compressed, stream)
            if not stream.tell():
                return
            try:
                file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
                name = self._choose_from_schema(file.schema_arrow)
                _check_row_sizes(file.metadata, name, path)
                yield from self._of_batches(file.iter_batches(ROWS_AT_ONCE, columns=[name]), name)
            except (pyarrow.ArrowException, OSError) as error:
                raise InputError(
                    f"{path} is truncated, or is not Parquet ({first_line(error)}). Copy or download it again."
                ) from None

    def of_dataset(self, dataset: datasets.Dataset) -> Iterator[Record]:
        name = self._choose_from_schema(dataset.data.schema)
        return self._of_batches(dataset.select_columns(name).with_format("arrow").iter(ROWS_AT_ONCE), name)

    def _of_batches(self, batches: Iterable[Any], name: str) -> Iterator[Record]:
        values = itertools.chain.from_iterable(batch[name].to_pylist() for batch in batches)
        return ((f"row {n}", value) for n, value in enumerate(values, start=1))

    def _of_objects(self, items: Iterable[Record]) -> Iterator[Record]:
        items = iter(items)
        for place, item in itertools.chain(self._choose_from_first(items), items):
            if not isinstance(item, dict):
                yield place, item
            elif self.name in item:
                yield place, item[self.name]
            else:
                if self.name is None:
                    self._choose_from_first(iter([(place, item)]))
                spellings = (value for key, value in item.items() if _plain(key) == _plain(self.name or ""))
                yield place, next(spellings, None)

    def _choose_from_first(self, items: Iterator[Record]) -> list[Record]:
        """Read ahead until the column is clear, since the first object may lack it. Returns what was read."""
        read, holds_text = [], dict[str, bool]()
        for place, item in items:
            read.append((place, item))
            for key, value in item.items() if isinstance(item, dict) else ():
                holds_text[key] = holds_text.get(key, False) or isinstance(value, str)
            if len(read) == ROWS_AT_ONCE or self._obvious(list(holds_text)):
                break
        if holds_text:
            self._choose(list(holds_text), [key for key, is_text in holds_text.items() if is_text])
        return read

    def _items(self, document: object) -> list[object]:
        """The records of a JSON document: a list, a list under some key, or pandas' table of columns."""
        if isinstance(document, list):
            return document
        if not isinstance(document, dict):
            return [document]
        if (name := self._obvious(list(document))) is not None:
            self.name, column = name, document[name]
            return (
                list(column.values()) if isinstance(column, dict) else column if isinstance(column, list) else [column]
            )
        if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
            return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
        lists = [value for value in document.values() if isinstance(value, list) and value]
        return lists[0] if len(lists) == 1 else [document]

    def _choose_from_schema(self, schema: pyarrow.Schema) -> str:
        return self._choose(schema.names, [field.name for field in schema if "string" in str(field.type)])

    def _choose(self, names: Sequence[str], holding_text: Sequence[str], other_remedy: str = "") -> str:
        self.name = self._obvious(names)
        if self.name is None and self.wanted is None and len(holding_text) == 1:
            self.name = holding_text[0]
        if self.name is None:
            cause = f"has no single column {self.wanted!r}" if self.wanted else "has no obvious text column"
            listed = ", ".join(repr(name[:40]) for name in names[:20])
            raise InputError(f"{self.source} {cause}. Its columns are {listed}. Give --text a name{other_remedy}.")
        return self.name

    def _obvious(self, names: Sequence[str]) -> str | None:
        if self.wanted is not None and names.count(self.wanted) == 1:
            return self.wanted
        for accepted in [[_plain(self.wanted)]] if self.wanted else [["text"], USUAL_TEXT_COLUMNS]:
            if matches := [name for name in names if _plain(name) in accepted]:
                return matches[0] if len(matches) == 1 else None
        return None


def _check_row_sizes(metadata: pyarrow.parquet.FileMetaData, name: str, path: Path) -> None:
    """Refuse a huge row from the footer, without unpacking it. A character takes four bytes at most."""
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema == name and column.total_uncompressed_size > 4 * LONGEST_RECORD * max(
                group.num_rows, 1
            ):
                raise too_long(f"{path}, row group {number + 1}", "Split its text into more rows.")


def _plain(name: str) -> str:
    return name.strip().casefold()


def _parse(text: str, path: Path, first_line_number: int) -> object:
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line_number + error.lineno - 1}: not valid JSON at column {error.colno} "
            f"({error.msg}). Correct it or, if the file is truncated, copy it again."
        ) from None
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"{path}, line {first_line_number}: unreadable JSON ({first_line(error)}). Remove it."
        ) from None


def _is_json_lines(path: Path, encoding: str | None) -> bool:
    """Many corpora, C4 among them, keep JSON Lines in files named `.json`."""
    lines = list(itertools.islice(filter(str.strip, read_lines(path, encoding)), 2))
    if len(lines) < 2:
        return False
    try:
        _parse(lines[0], path, 1)
    except InputError:
        return False
    return True
