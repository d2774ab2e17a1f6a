"""The compiled CPU kernels, with a build for each instruction set. The C++ is in `src/`, and model.py calls it.

This package imports neither torch nor any other package of ours, and has no public names.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .library import Build

CAP = "ROBERTA_REPRO_MAX_ISA"
COMPILED = Path(__file__).with_name("compiled")
SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")

_AVX2 = {"avx2", "fma"}
_AVX512 = {*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"}
_BF16 = {*_AVX512, "avx512_vnni", "avx512_bf16"}
# From narrowest to widest, with what each needs, under the names in processor.cpp. hatch_build.py compiles each.
FEATURES = {
    "neon": {"asimddp"},
    "avx2": _AVX2,
    "avx2_vnni": {*_AVX2, "avx_vnni"},
    "avx512": _AVX512,
    "avx512_vnni": {*_AVX512, "avx512_vnni"},
    "avx512_bf16": _BF16,
    "avx512_winograd": {*_BF16, "spare_adders"},
    "avx512_amx": {*_BF16, "amx_tile", "amx_bf16", "amx_int8"},
}
# The builds past this one have run only under emulation, so they are taken only if the cap names them.
USUAL_CAP = "avx512_bf16"
NEEDS = "x86-64 with AVX2, on Linux or Windows, or 64-bit ARM with the dot product on Linux or macOS"


class Unavailable(Exception):
    """Says why there are no compiled kernels, and what to do about it."""


@functools.cache
def processor_features() -> frozenset[str]:
    """What this processor can do, of all that a build needs."""
    if not COMPILED.is_dir():
        raise Unavailable(f"{COMPILED.parent} has no compiled kernels. Installing with pip makes them for {NEEDS}.")
    with _loading():
        has_feature = ctypes.CDLL(str(COMPILED / f"processor{SUFFIX}")).has_feature
    has_feature.restype = ctypes.c_bool
    return frozenset(name for name in set().union(*FEATURES.values()) if has_feature(name.encode()))


def supported() -> list[str]:
    """The builds that this machine could run."""
    return [name for name, needed in FEATURES.items() if needed <= processor_features()]


def allowed() -> list[str]:
    """The builds that the cap in the environment allows."""
    names = list(FEATURES)
    cap = os.environ.get(CAP, "").lower() or USUAL_CAP
    if cap not in names:
        raise Unavailable(f"{CAP} is {cap!r}. Choose from: {', '.join(names)}.")
    # The cap is the only way to ask for the builds past the usual one, so it must not quietly give another.
    if names.index(cap) > names.index(USUAL_CAP) and cap not in supported():
        raise Unavailable(f"{CAP} is {cap}, which this processor cannot run. Unset it.")
    return names[: names.index(cap) + 1]


def load() -> Build:
    """The widest build that the processor runs and the cap allows."""
    if not (names := [name for name in allowed() if name in supported()]):
        capped = f"{CAP} allows none of the kernels that this processor runs. Unset it."
        raise Unavailable(capped if supported() else f"The compiled kernels need {NEEDS}.")
    return load_build(names[-1])


@functools.cache
def load_build(name: str) -> Build:
    with _loading():
        build = Build(name, COMPILED / f"{name}{SUFFIX}")
    if not build.may_run():
        raise Unavailable(f"The system does not let the kernels {name} run. Unset {CAP}.")
    return build


def gains_from_int16() -> bool:
    """Whether products in int16 are clearly faster than in fp32. Older processors lack the units for that."""
    return bool(processor_features() & {"spare_adders", "avx_vnni", "avx512_vnni"})


@contextmanager
def _loading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"The compiled kernels cannot be loaded: {error}. In the project's folder, run: "
            "pip install --no-cache-dir --force-reinstall --no-deps ."
        ) from None
