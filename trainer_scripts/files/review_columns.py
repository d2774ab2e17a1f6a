"""The three columns that `review` adds to a table. Every command that reads such a table looks past them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from .columns import normalized_name
from .table import Row, Table
from .writers import FORMULA

NAMES = ("row", "review", "suggested_label")
PREFIX = "labelling_"  # For all three, in a table that has one of these names for its own.


def unused_names(taken: Iterable[str]) -> tuple[str, ...]:
    names, spellings = tuple[str, ...](NAMES), set(map(normalized_name, taken))
    while spellings & set(map(normalized_name, names)):
        names = tuple(PREFIX + name for name in names)
    return names


def past_review_columns(table: Table) -> Table:
    """The table, in which these are not among the `columns` to choose from. Its rows keep them."""
    prefixes = [name.removesuffix(NAMES[-1]) for name in table.columns if re.fullmatch(f"({PREFIX})*{NAMES[-1]}", name)]
    ours = tuple(max(prefixes, key=len, default="") + name for name in NAMES)
    if not set(ours) <= set(table.columns):
        return table

    def rows() -> Iterator[Row]:
        for row in table.rows():
            yield row._replace(values={name: _unguarded(value) for name, value in row.values.items()})

    own = replace(table, columns=[name for name in table.columns if name not in ours], review_columns=ours)
    return replace(own, rows=rows, sample=[]) if table.form in ("CSV", "TSV") else own


def guarded(value: Any) -> Any:
    """In CSV, the writer puts an apostrophe before what a spreadsheet would compute, and reading takes it off again.

    So a value that already opens in that way gets one more.
    """
    return f"'{value}" if _is_guarded(value) else value


def _unguarded(value: Any) -> Any:
    return value[1:] if _is_guarded(value) else value


def _is_guarded(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("'") and bool(FORMULA.match(value.lstrip("'")))
