"""Settings that hold for the whole process, so that only a command may make them."""

import ctypes
import gc
import os
import platform
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from ..machine import available_cores, default_threads

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From <malloc.h>.
USUAL_THRESHOLDS = gc.get_threshold()


def collect_garbage_rarely() -> None:
    """Imports make many objects and little garbage. What may hold large buffers in cycles has to undo this."""
    gc.set_threshold(100_000)


def collect_garbage_as_usual() -> None:
    gc.set_threshold(*USUAL_THRESHOLDS)


def use_huge_pages() -> None:
    """Let torch put large tensors on huge pages. It reads this setting once, so this comes before the import."""
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory() -> None:
    """Stop glibc from handing large buffers back to the system, which then has to clear them for each step."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)


@contextmanager
def noting_interruptions(seen: list[int]) -> Iterator[None]:
    """Ctrl-C raises KeyboardInterrupt as usual, and is also added to `seen`."""

    def note(number: int, frame: FrameType | None) -> None:
        seen.append(number)
        signal.default_int_handler(number, frame)

    is_ours = threading.current_thread() is threading.main_thread()
    if is_ours := is_ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def let_threads_take_turns() -> None:
    """Switch threads more often, for a server. The model's thread needs the GIL many times for each batch."""
    sys.setswitchinterval(0.0005)
    gc.freeze()  # A full collection stops every thread, and would walk all that the imports made.
    collect_garbage_as_usual()


def fit_threads_to_cores() -> None:
    """Use no more threads than a container's quota. Others would be stopped in turn, and hold up the rest."""
    if available_cores() < (os.cpu_count() or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(default_threads()))  # torch reads this when it is imported.


def leave_blas_one_thread() -> None:
    """Keep NumPy from starting threads of its own, which spin while ours work. Inference gives it no large product."""
    if "numpy" not in sys.modules and sys.platform == "linux" and platform.machine() == "x86_64":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Elsewhere, torch may use that library too.
