"""Opening Parquet files."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import pyarrow
from pyarrow.parquet import ParquetFile

from tokenization.errors import InputError, first_line

from .lines import LONGEST_RECORD, open_bytes, too_long
from .table import ROWS_AT_ONCE


@contextmanager
def open_parquet(path: Path) -> Iterator[ParquetFile | None]:
    """Open a Parquet file, compressed or not. An empty file gives None."""
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        if stream.read(4) != b"PAR1":  # Parquet needs to seek, which a compressed stream cannot.
            stream = stack.enter_context(tempfile.TemporaryFile())
            with open_bytes(path) as compressed:
                shutil.copyfileobj(compressed, stream)
        try:
            yield ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False) if stream.tell() else None
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise InputError(
                f"{path} is truncated, or is not Parquet ({first_line(error)}). Copy or download it again."
            ) from None


def read_batches(file: ParquetFile, names: Sequence[str], path: Path) -> Iterator[pyarrow.RecordBatch]:
    """Read some columns. A huge row is refused from the footer, without unpacking it."""
    for number in range(file.metadata.num_row_groups):
        group = file.metadata.row_group(number)
        limit = 4 * LONGEST_RECORD * max(group.num_rows, 1)
        for column in map(group.column, range(group.num_columns)):
            if column.path_in_schema in names and column.total_uncompressed_size > limit:
                raise too_long(f"{path}, row group {number + 1}", "Split its text into more rows.")
    yield from file.iter_batches(ROWS_AT_ONCE, columns=list(names))
