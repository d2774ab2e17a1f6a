"""Which build of the kernels this processor runs."""

import functools
import importlib
import os
from types import ModuleType

from ..capabilities import cpu_features
from ..kernels import FORCED_SET

CAP = "ROBERTA_REPRO_MAX_ISA"

_AVX2 = ("avx2", "fma3")
_AVX512 = (*_AVX2, "avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
# From narrowest to widest, with what each needs, under torch's names. CMakeLists.txt builds a module for each.
FEATURES = {
    "avx2": _AVX2,
    "avx2_vnni": (*_AVX2, "avx_vnni"),
    "avx512": _AVX512,
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512_bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
}
# The others have passed the tests only in emulation, so they run only when asked for.
RUN_ON_HARDWARE = ("avx2",)


class Unavailable(Exception):
    """Says why there are no compiled kernels, and what to do about it."""


def supported() -> list[str]:
    return [name for name, needed in FEATURES.items() if all(map(cpu_features().get, needed))]


def candidates() -> list[str]:
    """From narrowest to widest."""
    names, cap = supported(), os.environ.get(CAP, "").lower()
    if cap and cap not in FEATURES:
        raise Unavailable(f"{CAP} is {cap!r}. Choose from: {', '.join(FEATURES)}.")
    if not names:
        raise Unavailable("The compiled kernels need an x86 processor with AVX2.")
    if cap:
        return [name for name in list(FEATURES)[: list(FEATURES).index(cap) + 1] if name in names]
    tried = [name for name in names if name in RUN_ON_HARDWARE]
    if "avx512" in names and "avx512" not in tried:  # torch's AVX-512 has twice the peak of our AVX2.
        if os.environ.get(FORCED_SET) == "native":
            return names
        raise Unavailable(
            f"The AVX-512 kernels have run only in emulation, so they are off. To try them, set {CAP}={names[-1]} "
            "and run `roberta-repro verify`."
        )
    return tried


def load() -> ModuleType:
    for name in reversed(candidates()):
        try:
            return load_build(name)
        except ImportError:  # An older compiler builds only some.
            continue
    raise Unavailable(
        "The kernels were not compiled. On x86-64 Linux, install g++ and Python's headers, then install this package "
        "again with `pip install --no-cache-dir --force-reinstall --no-deps`."
    )


@functools.cache
def load_build(name: str) -> ModuleType:
    # torch is imported by now, so the module finds torch's OpenMP runtime and loads no second one.
    build = importlib.import_module(f"._{name}", __package__)
    # A child would wait for ever for its parent's threads. They start again when they are needed.
    os.register_at_fork(before=build.end_threads)
    return build
