"""The ways in which a file gives a row several labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenization.errors import InputError
from tokenization.tables.columns import as_structure, cell, is_blank
from tokenization.tables.rows import Row, Table

from .labels import label_key, label_text

MARKS = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False}
DIGIT_MARKS = {"0", "1", "false", "true"}


@dataclass(frozen=True)
class Marks:
    """Which of `size` labels a row has. It takes room only for those."""

    size: int
    marked: tuple[int, ...]

    def __repr__(self) -> str:
        """As a list of floats. Stored digests are of this spelling."""
        numbers = ["0.0"] * self.size
        for number in self.marked:
            numbers[number] = "1.0"
        return f"[{', '.join(numbers)}]"


def as_matrix(rows: Sequence[Marks]) -> NDArray[np.bool_]:
    """[rows, labels]"""
    matrix = np.zeros((len(rows), rows[0].size), dtype=bool)
    for line, row in zip(matrix, rows, strict=True):
        line[list(row.marked)] = True
    return matrix


def read_label_sets(
    rows: list[Row], table: Table, columns: Sequence[str], known: Sequence[str], multi_label: bool | None
) -> list[list[str]]:
    """Each row's labels. `known` are the model's, if it has any yet, and `multi_label` is None if nobody has said."""
    if len(columns) > 1:
        return [[name for name in columns if _is_marked(row, name, table)] for row in rows]
    (column,) = columns
    values = [as_structure(cell(row, column)) for row in rows]
    joined = {value.strip() for value in values if isinstance(value, str)}
    if separator := _separator(joined - set(known), table, multi_label):
        table.note(f"labels are separated by {separator!r}")
        values = [
            x.split(separator) if isinstance(x, str) and x.strip() and x.strip() not in known else x for x in values
        ]
    if any(isinstance(value, list) for value in values):
        if blank := [row for row, value in zip(rows, values, strict=True) if is_blank(value)]:
            raise InputError(f"{blank[0].place}: has no label in column {column!r}. Fill it in, or write [] for none.")
        values = _without_marks(values, rows, table, len(known))
    return [
        [label_text(item, row, column, table) for item in value if not is_blank(item)]
        if isinstance(value, list)
        else [label_text(value, row, column, table)]
        for row, value in zip(rows, values, strict=True)
    ]


def _without_marks(values: list[Any], rows: list[Row], table: Table, known_labels: int) -> list[Any]:
    """Lists such as [0, 1, 0] mark labels by position. They become lists of those positions."""
    lists = [value if isinstance(value, list) else [value] for value in values]
    keys = {text: label_key(text) for text in {str(item) for items in lists for item in items}}
    for row, items in zip(rows, lists, strict=True):
        if any(isinstance(item, float) and 0 < item < 1 for item in items):
            raise InputError(
                f"{row.place}: has a list of fractions, not of labels. Write the row's labels, or 1 and 0."
            )
    if not set(keys.values()) <= DIGIT_MARKS:
        return values
    width = len(lists[0])
    if uneven := [row for row, items in zip(rows, lists, strict=True) if len(items) != width]:
        if max(map(len, lists)) > 2:  # Too long for a list of the labels 0 and 1.
            raise InputError(
                f"{uneven[0].place}: has another number of marks than the first row's {width}. Correct it."
            )
        return values
    if width < 2 or width == 2 < known_labels:
        return values
    table.note(f"lists of {width} ones and zeros mark the labels 0 to {width - 1}")
    return [[n for n, item in enumerate(items) if MARKS[keys[str(item)]]] for items in lists]


def _separator(cells: set[str], table: Table, multi_label: bool | None) -> str | None:
    """A sign that joins labels. The commas in "Yes, very" and "2,5" do not, nor need the bar in "Sports|Golf"."""
    if multi_label is False:
        return None
    alone = set(map(label_key, cells))
    for separator in "|;,":
        split = {text: list(map(label_key, text.split(separator))) for text in sorted(cells)}
        if not (joined := {text: parts for text, parts in split.items() if len(parts) > 1}):
            continue
        if multi_label:
            return separator
        if separator == ",":
            are_decimals = all(re.fullmatch(r"-?\d+,(0|[27]?5)0*", text) for text in joined)
            if not are_decimals and any(len(alone.intersection(parts)) > 1 for parts in joined.values()):
                return separator
            continue
        places = defaultdict[str, set[int]](set)
        for parts in split.values():
            for place, part in enumerate(parts):
                places[part].add(place)
        # In a hierarchy, each name keeps its level.
        if any(len(found) > 1 for found in places.values()):
            return separator
        if max(Counter(part for parts in split.values() for part in parts).values()) > 1:
            raise InputError(
                f"{table.source}: {next(iter(joined))[:60]!r} may be several labels, or one class of a hierarchy. Give "
                "`multi_label` for several, or `multi_label`=False for one."
            )
    return None


def _is_marked(row: Row, column: str, table: Table) -> bool:
    mark = label_text(cell(row, column), row, column, table)
    if label_key(mark) not in MARKS:
        raise InputError(f"{row.place}: column {column!r} holds {mark[:40]!r}. With several `label`, use 1 and 0.")
    return MARKS[label_key(mark)]
