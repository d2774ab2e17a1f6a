"""The compiled CPU kernels, with a build for each instruction set. The C++ is in `src/`.

This package imports neither torch nor any other package of ours, and has no public names.
"""

import functools
import importlib
import os
from collections.abc import Mapping
from types import ModuleType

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


class Unavailable(Exception):
    """Says why there are no compiled kernels, and what to do about it."""


def supported(features: Mapping[str, object]) -> list[str]:
    """The builds that a processor with these `features` can run."""
    return [name for name, needed in FEATURES.items() if all(map(features.get, needed))]


def allowed() -> list[str]:
    """The builds that the cap in the environment allows."""
    names = list(FEATURES)
    cap = os.environ.get(CAP, "").lower() or names[-1]
    if cap not in names:
        raise Unavailable(f"{CAP} is {cap!r}. Choose from: {', '.join(names)}.")
    return names[: names.index(cap) + 1]


def load(features: Mapping[str, object]) -> ModuleType:
    """The widest build that the processor runs and the cap allows."""
    if not (names := [name for name in allowed() if name in supported(features)]):
        raise Unavailable("The compiled kernels need an x86 processor with AVX2.")
    for name in reversed(names):
        try:
            return load_build(name)
        except ModuleNotFoundError:  # An older compiler builds only some.
            continue
        except ImportError as error:
            raise Unavailable(f"The kernels were compiled, but this system cannot load them: {error}") from None
    raise Unavailable(
        "The kernels were not compiled. On x86-64 Linux, install g++ and Python's headers, then install this package "
        "again with `pip install --no-cache-dir --force-reinstall --no-deps`."
    )


@functools.cache
def load_build(name: str) -> ModuleType:
    # If torch is imported by now, the module finds torch's OpenMP runtime and loads no second one.
    build = importlib.import_module(f"._{name}", __package__)
    # A child would wait for ever for its parent's threads. They start again when they are needed.
    os.register_at_fork(before=build.end_threads)
    return build
