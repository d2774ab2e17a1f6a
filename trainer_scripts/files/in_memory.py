"""Rows that a program holds: a list, a mapping of columns, a data frame or a `datasets.Dataset`."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from tokenization.errors import InputError

from .opening import of_dataset
from .table import Row, Table

IN_MEMORY = "rows in memory"
# A path, a Hub name, or rows in memory.
Rows = Any


def located(rows: Rows, name: str) -> str | Table:
    """A path as a string, or rows in memory as a table. Messages call those by the `name` of their argument."""
    if isinstance(rows, str | os.PathLike | Table):
        return rows if isinstance(rows, Table) else str(os.fspath(rows))
    if is_stored_dataset(rows):
        return of_dataset(rows, f"`{name}`", IN_MEMORY)
    items = items_in(rows, name)
    return Table(f"`{name}`", IN_MEMORY, [], lambda: (as_row(item, n, name) for n, item in enumerate(items)))


def is_stored_dataset(rows: Rows) -> bool:
    """Whether this is a `Dataset` whose rows are the stored ones, which is not so under a transform."""
    return is_instance(rows, "datasets", "Dataset") and rows.format["type"] != "custom"


def items_in(rows: Rows, name: str) -> list[Any]:
    """The rows of any container, as a list of plain Python values."""
    if is_instance(rows, "datasets", "DatasetDict"):
        raise InputError(f"`{name}` has the splits {', '.join(rows)}. Give one of them.")
    if is_instance(rows, "pandas", "DataFrame"):
        if not rows.columns.is_unique:
            raise InputError(f"`{name}` has two columns of one name. Rename one.")
        if named := [level for level in rows.index.names if level is not None and level not in rows.columns]:
            rows = rows.reset_index(named)
        return list(rows.astype(object).where(rows.notna(), None).to_dict("records"))
    if is_instance(rows, "polars", "DataFrame") or is_instance(rows, "polars", "LazyFrame"):
        return list(rows.lazy().collect().to_dicts())
    if hasattr(rows, "to_pylist"):  # Arrow's tables, batches and arrays.
        return list(rows.to_pylist())
    if is_instance(rows, "pandas", "Series"):
        return list(rows.astype(object).where(rows.notna(), None))
    if isinstance(rows, Mapping):  # A batch, as `datasets` and Ray pass it.
        columns = {key: _plain(rows[key]) for key in rows}
        if not all(isinstance(x, list) for x in columns.values()) or len(set(map(len, columns.values()))) > 1:
            raise InputError(f"`{name}` is a mapping, but not of equally long columns. Put a single row in a list.")
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if isinstance(rows, bytes) or not isinstance(rows, Iterable):
        raise InputError(f"`{name}` is of type {type(rows).__name__}. Give a path, a list, a DataFrame or a Dataset.")
    items = []
    for item in rows:
        if hasattr(item, "columns"):  # A table that comes in chunks.
            items += items_in(item, name)
        else:
            items.append(item if isinstance(item, tuple | Mapping) else _plain(item))
    return items


def as_row(item: Any, position: int, name: str) -> Row:
    """An item as a row. One without names gets the column "text" and, if it is a pair, "text_pair"."""
    place = f"`{name}`, position {position}"
    if isinstance(item, tuple) and len(item) not in (1, 2):
        raise InputError(f"{place}: has {len(item)} parts.", "Give a text, a pair or a mapping.")
    if not isinstance(item, Mapping):
        item = dict(zip(["text", "text_pair"], item, strict=False)) if isinstance(item, tuple) else {"text": item}
    return Row(place, {str(key): _plain(item[key]) for key in item})


def is_instance(value: object, library: str, kind: str) -> bool:
    """`isinstance` for a library's class, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def _plain(value: Any) -> Any:
    if value is getattr(sys.modules.get("pandas"), "NA", None):
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=str)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
