"""Progress bars that suit a terminal, a notebook or a log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger(__name__)


def is_watched() -> bool:
    return "ipykernel" in sys.modules or sys.stderr.isatty()


def shows_bars() -> bool:
    """In a log, only for a program that has asked for our messages."""
    return is_watched() or log.isEnabledFor(logging.INFO)


def progress_bar(total: int | None, description: str | None, unit: str, hidden: bool = False, **options: Any) -> Any:
    pace = {"mininterval": 0.2 if is_watched() else 30, "maxinterval": 60}
    return tqdm(total=total, desc=description, unit=unit, disable=hidden or not shows_bars(), **pace, **options)


@contextmanager
def dataset_bars(shown: bool) -> Iterator[None]:
    import datasets

    with ExitStack() as stack:
        if datasets.is_progress_bar_enabled() and not shown:
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield
