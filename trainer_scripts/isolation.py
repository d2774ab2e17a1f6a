"""Keeping the libraries under a call from printing, or from changing its caller's process."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import transformers

from .files.progress import is_watched

_CALLS: list[None] = []  # An item for each call that is under way.
_UNDO, _LOCK = ExitStack(), threading.Lock()


@contextmanager
def quiet() -> Iterator[None]:
    """Silence Transformers' warnings and bars, since we say what matters ourselves. Threads' calls may overlap."""
    with _LOCK:
        if not _CALLS and "TRANSFORMERS_VERBOSITY" not in os.environ:
            _UNDO.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
            transformers.logging.set_verbosity_error()
        if not _CALLS and transformers.logging.is_progress_bar_enabled() and not is_watched():
            _UNDO.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()
        _CALLS.append(None)
    try:
        yield
    finally:
        with _LOCK:
            _CALLS.pop()
            if not _CALLS:
                _UNDO.close()


@contextmanager
def own_random_numbers() -> Iterator[None]:
    """Restore the process's random generators afterwards, since `Trainer` seeds them all."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    cards = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(cards, device_type="cuda"):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
