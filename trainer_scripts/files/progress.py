"""Progress bars that suit a terminal, a notebook or a log."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from tqdm.auto import tqdm

log = logging.getLogger(__name__)

Item = TypeVar("Item")


def is_watched() -> bool:
    """Whether a person is likely to see a bar move: in a terminal or a notebook."""
    return "ipykernel" in sys.modules or sys.stderr.isatty()


def shows_bars() -> bool:
    """Whether to draw bars. A log gets them only from a program that has asked for our messages."""
    return is_watched() or log.isEnabledFor(logging.INFO)


def progress_bar(total: int | None, description: str | None, unit: str, hidden: bool = False, **options: Any) -> Any:
    pace = {"mininterval": 0.2 if is_watched() else 30, "maxinterval": 60}
    return tqdm(total=total, desc=description, unit=unit, disable=hidden or not shows_bars(), **pace, **options)


def in_chunks(items: Sequence[Item], size: int, description: str) -> Iterator[Sequence[Item]]:
    """The items, `size` at a time, with a bar if that takes long."""
    with progress_bar(len(items), description, "row", hidden=len(items) <= size, delay=2, leave=False) as bar:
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
