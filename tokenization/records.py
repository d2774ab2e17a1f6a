"""The text column of JSON, JSON Lines, CSV, TSV and Parquet files, and of Hub data sets."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow

from .delimited import DelimitedFile, NumberedRow
from .errors import InputError
from .files import read_lines
from .json_files import Record, is_json_lines, items_of, numbered_items, parse_lines, read_document
from .parquet_files import ROWS_AT_ONCE, open_parquet, read_batches

if TYPE_CHECKING:
    import datasets

USUAL_TEXT_COLUMNS = ("content", "body", "sentence", "document", "paragraph", "article", "raw_content")


class TextColumn:
    """Reads one column of one source, and keeps what it assumed for the report."""

    def __init__(self, source: str, wanted: str | None, encoding: str | None) -> None:
        self.source, self.wanted, self.encoding = source, wanted, encoding
        self.name: str | None = None
        self.title_lines = 0

    def of_delimited(self, path: Path, usual_delimiter: str) -> Iterator[Record]:
        numbered = (self.wanted or "").isdecimal()
        file = DelimitedFile.open(
            path, self.encoding, usual_delimiter, lambda cells: not numbered and self._obvious(cells) is not None
        )
        rows: Iterator[NumberedRow] = (row for row in replace(file, headerless=numbered).rows() if row[1])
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

    def of_json(self, path: Path, named_lines: bool) -> Iterator[Record]:
        if is_json_lines(path, self.encoding, named_lines):
            return self._of_objects(parse_lines(read_lines(path, self.encoding), str(path)))
        return self._of_objects(numbered_items(self._items(read_document(path, self.encoding))))

    def of_parquet(self, path: Path) -> Iterator[Record]:
        with open_parquet(path) as file:
            if file is not None:
                name = self._choose_from_schema(file.schema_arrow)
                yield from self._of_batches(read_batches(file, [name], path), name)

    def of_dataset(self, dataset: "datasets.Dataset") -> Iterator[Record]:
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
        """The records of a JSON document, which may also be pandas' table of columns."""
        if not isinstance(document, dict) or (name := self._obvious(list(document))) is None:
            return items_of(document)
        self.name, column = name, document[name]
        return list(column.values()) if isinstance(column, dict) else column if isinstance(column, list) else [column]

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


def _plain(name: str) -> str:
    return name.strip().casefold()
