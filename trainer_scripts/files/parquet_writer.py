"""Writing rows as Parquet, with a type for each column that holds all its values."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from .cells import Chunk, as_cell, spooled
from .json_rows import depth, without_half_pairs

DEEPEST_IN_PARQUET = 30  # Its readers stop at 100 levels, and a list takes two.


def write_parquet(chunks: Iterable[Chunk], path: Path, known: pyarrow.Schema | None) -> None:
    with spooled(chunks, path) as (names, again):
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
        return pyarrow.array([None if x is None else str(as_cell(x)) for x in values], pyarrow.string())
    return pyarrow.array(values, kind)
