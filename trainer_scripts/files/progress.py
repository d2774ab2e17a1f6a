"""Progress bars that suit a terminal, a notebook or a log."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

log = logging.getLogger(__name__)

Item = TypeVar("Item")


def is_watched() -> bool:
    """Whether a person is likely to see a bar move: in a terminal or a notebook."""
    return "ipykernel" in sys.modules or sys.stderr.isatty()


def shows_bars() -> bool:
    """Whether to draw bars. A log gets them only from a program that has asked for our messages."""
    return is_watched() or log.isEnabledFor(logging.INFO)


class _NoBar(nullcontext[Any]):
    """Stands in for a bar that is not drawn, and saves importing tqdm."""

    def __enter__(self) -> Any:
        return self

    def update(self, count: int) -> None:
        pass


def progress_bar(total: int | None, description: str | None, unit: str, hidden: bool = False, **options: Any) -> Any:
    from tqdm.auto import tqdm

    pace = {"mininterval": 0.2 if is_watched() else 30, "maxinterval": 60}
    return tqdm(total=total, desc=description, unit=unit, disable=hidden or not shows_bars(), **pace, **options)


def row_bar(total: int | None, chunk_rows: int, description: str | None = None) -> Any:
    """A bar that appears only if the rows are more than one chunk, and take long."""
    if total is not None and total <= chunk_rows:
        return _NoBar()
    return progress_bar(total, description, "row", delay=2, leave=False)


def in_chunks(items: Sequence[Item], size: int, description: str) -> Iterator[Sequence[Item]]:
    """The items, `size` at a time, with a bar if that takes long."""
    with row_bar(len(items), size, description) as bar:
        for start in range(0, len(items), size):
            yield (chunk := items[start : start + size])
            bar.update(len(chunk))


@contextmanager
def dataset_bars(shown: bool) -> Iterator[None]:
    import datasets

    with ExitStack() as stack:
        if datasets.is_progress_bar_enabled() and not shown:
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield
