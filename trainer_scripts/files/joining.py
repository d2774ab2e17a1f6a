"""Several tables of labelled rows, read as one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tokenization.errors import InputError

from .columns import Columns, cell
from .table import Row, Table


def joined(opened: Sequence[tuple[Table, Columns]]) -> tuple[Table, Columns]:
    """One table with the rows of all, under the first one's names for the columns. Each row keeps its own place."""
    (first, roles), *others = opened
    if not others:
        return first, roles
    for table, columns in others:
        if _shape(table, columns) != _shape(first, roles):
            raise InputError(
                f"{first.source} ({roles.described()}) and {table.source} ({columns.described()}) do not hold their "
                "texts and labels alike. Give them the same columns."
            )

    def rows() -> Iterator[Row]:
        for table, columns in opened:
            renamed = dict(zip(roles.names(), columns.names(), strict=True))
            for row in table.rows():
                yield row._replace(values=row.values | {new: cell(row, old) for new, old in renamed.items()})

    tables = [table for table, _ in opened]
    delimiters = {table.delimiter for table in tables}
    whole = replace(
        first,
        source=" + ".join(table.source for table in tables),
        form=" and ".join(dict.fromkeys(table.form for table in tables)),
        rows=rows,
        review_columns=max(table.review_columns for table in tables),
        delimiter=first.delimiter if len(delimiters) == 1 else None,
        notes=[note for table in tables for note in table.notes],
        warnings=[warning for table in tables for warning in table.warnings],
    )
    return whole, roles


def _shape(table: Table, columns: Columns) -> tuple[object, ...]:
    """What has to agree: the roles, the names of several label columns, and the classes that numbers stand for."""
    labels = list(columns.label or [])
    return (
        bool(columns.text_pair),
        len(columns.choices or []),
        labels if len(labels) > 1 else None,
        [table.class_names.get(name) for name in labels],
    )
