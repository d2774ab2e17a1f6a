"""The compiled CPU kernels, with a build for each instruction set. The C++ is in `src/`, and model.py calls it.

This package imports neither torch nor any other package of ours, and has no public names.
"""

import ctypes
import functools
import importlib
import importlib.util
import os
import platform
import sys
from pathlib import Path
from types import ModuleType

CAP = "ROBERTA_REPRO_MAX_ISA"
REINSTALL = "Then, in the project's folder, run: pip install --no-cache-dir --force-reinstall --no-deps ."

_AVX2 = {"avx2", "fma"}
_AVX512 = {*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"}
# From narrowest to widest, with what each needs, under Linux's names. CMakeLists.txt builds a module for each.
FEATURES = {
    "neon": {"asimddp"},
    "avx2": _AVX2,
    "avx2_vnni": {*_AVX2, "avx_vnni"},
    "avx512": _AVX512,
    "avx512_vnni": {*_AVX512, "avx512_vnni"},
    "avx512_bf16": {*_AVX512, "avx512_vnni", "avx512_bf16"},
}
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20  # From <sys/auxv.h>.


class Unavailable(Exception):
    """Says why there are no compiled kernels, and what to do about it."""


@functools.cache
def processor_features() -> frozenset[str]:
    """What Linux says that this processor can do. Nothing on other systems."""
    if sys.platform != "linux":
        return frozenset()
    if platform.machine() == "aarch64":  # Under emulation, /proc/cpuinfo describes the host.
        return frozenset(["asimddp"] if ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP else [])
    with Path("/proc/cpuinfo").open() as lines:
        return frozenset(next((line for line in lines if line.startswith("flags")), "").split())


def supported() -> list[str]:
    """The builds that this machine could run."""
    return [name for name, needed in FEATURES.items() if needed <= processor_features()]


def allowed() -> list[str]:
    """The builds that the cap in the environment allows."""
    names = list(FEATURES)
    cap = os.environ.get(CAP, "").lower() or names[-1]
    if cap not in names:
        raise Unavailable(f"{CAP} is {cap!r}. Choose from: {', '.join(names)}.")
    return names[: names.index(cap) + 1]


def load() -> ModuleType:
    """The widest build that the processor runs and the cap allows."""
    if not (names := [name for name in allowed() if name in supported()]):
        raise Unavailable("The compiled kernels need Linux, on x86-64 with AVX2 or on ARM with the dot product.")
    for name in reversed(names):
        try:
            return load_build(name)
        except ModuleNotFoundError:  # An older compiler builds only some.
            continue
        except ImportError as error:
            remedy = "Install it, as with `apt install libgomp1`." if "libgomp" in str(error) else REINSTALL
            raise Unavailable(f"The kernels were compiled, but cannot be loaded: {error}. {remedy}") from None
    raise Unavailable(f"The kernels were not compiled, since {_why_not_built()} {REINSTALL}")


@functools.cache
def load_build(name: str) -> ModuleType:
    _load_torchs_openmp()
    build = importlib.import_module(f"._{name}", __package__)
    # A child would wait for ever for its parent's threads. They start again when they are needed.
    os.register_at_fork(before=build.end_threads)
    return build


def _load_torchs_openmp() -> None:
    """Share torch's threads, even if torch is imported later. Two OpenMP runtimes in a process are very slow."""
    if (torch := importlib.util.find_spec("torch")) and torch.origin:
        for folder in (Path(torch.origin).parents[1] / name for name in ("torch/lib", "torch.libs")):
            for library in folder.glob("libgomp*.so*"):
                ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _why_not_built() -> str:
    """The cause that CMakeLists.txt has noted. It notes none if the compiler itself failed."""
    notes = (Path(folder, "why_not_built.txt") for folder in __path__)
    unknown = "compiling them failed. `pip install --verbose` shows the compiler's message: mend what it names."
    return next((note.read_text() for note in notes if note.is_file()), unknown)
