"""The table that `review` reads and writes: each row with its text and perhaps a label, and three columns of ours."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenization.errors import InputError

from ..files.columns import Columns, cell, guess_column, is_blank, listed, require_column
from ..files.in_memory import Rows, located
from ..files.opening import STANDARD_INPUT
from ..files.review_columns import guarded, unused_names
from ..files.table import Row, Table
from ..files.writers import Form, RowWriter
from ..tasks.classify import Classify, ClassReader
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.labels import LabelIds, collect_labels, label_key, name_the_numbers, read_label_sets
from ..tasks.shared.reader import log_how_read

MOST_CLASSES = 1000


class SheetReader(ClassReader):
    """Finds the columns as `finetune` will. But a first table may have no labels, and none is then guessed at."""

    def find_columns(self, table: Table, flags: Columns, labelled: bool) -> Columns:
        if flags.label:
            require_column(table, "`label`", flags.label[0])
        has_labels = flags.label or table.review_columns or guess_column(table, self.label_names, flags.names())
        return super().find_columns(table, flags, labelled=bool(has_labels))


@dataclass(frozen=True)
class Sheet:
    table: Table
    rows: list[Row]
    columns: Columns
    texts: list[str | None]  # None for a row without text.
    classes: list[int | None]  # None for a row without a label.
    labels: list[str]
    assumed: list[str]

    @classmethod
    def read(cls, rows: Rows, flags: Columns, encoding: str | None, names: Sequence[str], encoder: TextEncoder) -> Self:
        """`names` are those of the classes, if the user has given any."""
        if (source := located(rows, "rows")) in STANDARD_INPUT:
            raise InputError("review cannot read standard input. Save the rows to a file.")
        reader = SheetReader(encoder, Classify(encoder))
        table, columns = reader.open(source, flags, encoding, "predict", split="train")
        if columns.text_pair or len(columns.label or []) > 1:
            raise InputError(
                f"{table.source}: review takes one text and one label a row, and this has {columns.described()}. Name "
                "one column with `text`, and one with `label`."
            )
        if not columns.label:
            table.note(
                "no column has a usual name for labels, so one is added; if it has labels, name theirs with `label`"
            )
        found = list(table.rows())
        texts = [(reader.inputs(row, columns) or [None])[0] for row in found]
        spelled = _labels_of(found, table, columns, names)
        for row, text, label in zip(found, texts, spelled, strict=True):
            if label and not text:
                raise InputError(f"{row.place}: has a label, and no text. Fill it in, or remove the row.")
        if not any(texts):
            raise InputError(f"{table.source}: no row has a text ({columns.described()}). Name another with `text`.")
        labels = collect_labels([*filter(None, spelled), *names], table.notes)
        if len(labels) > MOST_CLASSES:
            raise InputError(
                f"{table.source}: has {len(labels):,} different labels, such as {listed(labels, 3)}, and review takes "
                f"{MOST_CLASSES:,}. Check `label`."
            )
        ids = LabelIds(labels)
        classes = [ids.ids[label_key(label)] if label else None for label in spelled]
        return cls(table, found, columns, texts, classes, labels, log_how_read(table, columns, len(found)))

    def write(self, writer: RowWriter, path: Path, marks: dict[int, str], suggestions: dict[int, str]) -> None:
        """The marked rows come first, in the order of `marks`, and then the others as in the first input."""
        table, numbers = self.table, self._numbers()
        own = dict.fromkeys([*table.columns, *(name for row in self.rows for name in row.values)])
        own = {name: None for name in own if name not in (table.review_columns or ())}
        ours = table.review_columns or unused_names(own)
        # The next command has to find the columns of a file that had no header.
        renamed = {str(self.columns.text): "text"} | dict.fromkeys(self.columns.label or [], "label")
        renamed = renamed if table.header == "none" else {}
        label = self.columns.label[0] if self.columns.label else "label"
        guard = guarded if writer.suffix in (".csv", ".tsv") else lambda value: value

        def written(number: int) -> dict[str, Any]:
            values = self.rows[number].values
            kept = {renamed.get(name, name): guard(values.get(name)) for name in own | {label: None}}
            added = numbers[number], marks.get(number), guard(suggestions.get(number))
            return kept | dict(zip(ours, added, strict=True))

        others = sorted(set(range(len(numbers))) - marks.keys(), key=numbers.__getitem__)
        form = Form(renamed.get(label, label), self.labels, len(numbers), ";" if table.delimiter == ";" else ",")
        schema = table.schema and _without(table.schema, ours)
        writer.write([list(map(written, [*marks, *others]))], path, schema, form)

    def _numbers(self) -> list[int]:
        """Each row's place in the first input, from 1. Rows that were added since come last."""
        column = self.table.review_columns[0] if self.table.review_columns else None
        typed = [label_key(str(row.values.get(column))) if column else "" for row in self.rows]
        kept = [int(text) if text.isdecimal() and len(text) < 10 else 0 for text in typed]
        unused = itertools.count(max(kept) + 1)
        return [number or next(unused) for number in kept]


def _labels_of(rows: list[Row], table: Table, columns: Columns, names: Sequence[str]) -> list[str | None]:
    if not columns.label:
        return [None] * len(rows)
    filled = {number: row for number, row in enumerate(rows) if not is_blank(cell(row, columns.label[0]))}
    if names and filled:
        name_the_numbers(names, None, list(filled.values()), table, columns.label)
    sets = dict(zip(filled, read_label_sets(list(filled.values()), table, columns.label, names, None), strict=True))
    if several := [number for number, labels in sets.items() if len(labels) != 1]:
        raise InputError(
            f"{rows[several[0]].place}: has {len(sets[several[0]])} labels, and review takes one a row. Correct it or, "
            "if that is one label, name it in `labels`."
        )
    return [sets[number][0] if number in sets else None for number in range(len(rows))]


def _without(schema: Any, names: Sequence[str]) -> Any:
    """Arrow's schema. A column of ours that was empty has no type that could hold its values now."""
    for name in set(names) & set(schema.names):
        schema = schema.remove(schema.get_field_index(name))
    return schema
