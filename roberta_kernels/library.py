"""The C interface of one build of the kernels, as `src/module.cpp` defines it, and the threads that it runs on.

It depends on neither Python's headers nor torch's, so one wheel serves every release of both.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, Structure, c_bool, c_double, c_float, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any

PRECISIONS = ("fp32", "bf16", "int8", "int16")  # In the order of `Precision` in formats.h.
Address, Index, Precision, Threads = c_void_p, c_int64, c_int32, c_int32


def _structure(name: str, **fields: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


# The headers explain each field.
Span = _structure("Span", data=Address, count=Index)
View = _structure("View", data=Address, stride=Index, is_bf16=c_bool)
Norm = _structure("Norm", weight=Address, bias=Address, epsilon=c_float)
Linear = _structure(
    "Linear",
    weight=Address,
    bias=Address,
    column_steps=Address,
    smoothing=Address,
    outputs=Index,
    inputs=Index,
    precision=Precision,
    packed=c_bool,
)
Layer = _structure(
    "Layer",
    projections=Linear * 3,
    attention_output=Linear,
    attention_norm=Norm,
    intermediate=Linear,
    output=Linear,
    output_norm=Norm,
)
Job = _structure(
    "Job", layers=Span, heads=Index, sequences=Span, hidden=Address, read=Span, out=Address, halfway=Address
)
Product = _structure(
    "Product",
    left=View,
    right=View,
    out=View,
    left_transposed=c_bool,
    right_transposed=c_bool,
    rows=Index,
    columns=Index,
    depth=Index,
    bias=Address,
    scale=c_float,
    adding=c_bool,
    gelu=c_bool,
    slopes=View,
    left_sums=Address,
)
AddAndNorm = _structure(
    "AddAndNorm", norm=Norm, probability=c_double, seed=c_uint64, rows=Index, width=Index, sum=Address, moments=Address
)

# The type of each function's result, and then those of its arguments.
HELPERS: dict[str, tuple[Any, ...]] = {
    "may_run": (c_bool,),
    "has_vnni": (c_bool,),
    "panel_bytes": (Index, POINTER(Linear)),
    "allocate_for_weights": (Address, Index),
    "release": (None, Address),
    "normalise_rows": (None, POINTER(Norm), Address, Index, Index),
    "borrow_threads": (None, Address, Address),
    "end_threads": (None,),
}
# These take the number of threads first, and say whether they had memory.
KERNELS: dict[str, tuple[Any, ...]] = {
    "pack": (POINTER(Linear), Address),
    "project": (POINTER(Linear), Address, Index, Address, c_bool),
    "encode": (POINTER(Job),),
    "quantize": (Address, Index, Index, c_bool, Address, Address),
    "round_to_bf16": (Address, Index, Index, Address),
    "multiply": (Precision, POINTER(Product)),
    "attend": (Precision, POINTER(Span), Index, Index, POINTER(View), c_bool, c_double, c_uint64, Address),
    "drop": (c_double, c_uint64, Index, Index, Address, Address),
    "add_and_norm": (POINTER(AddAndNorm), POINTER(View), Address, Address),
    "add_and_norm_backward": (POINTER(AddAndNorm), Address, POINTER(View), Address, Index, Address),
    "cross_entropy": (POINTER(View), Index, Index, Address, Address),
}


class Build:
    """The kernels of one instruction set, with a method for each function above. None checks its arguments."""

    def __init__(self, name: str, file: Path) -> None:
        self.name, self._library = name, ctypes.CDLL(str(file))
        self._torch: ctypes.CDLL | None = None
        for function, (result, *arguments) in HELPERS.items():
            setattr(self, function, self._declared(function, result, arguments))
        for function, types in KERNELS.items():
            setattr(self, function, self._kernel(self._declared(function, c_bool, [Threads, *types])))
        if sys.platform != "win32":
            os.register_at_fork(before=self._end_all_threads)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The kernels have no function {name}.")

    def _declared(self, name: str, result: Any, arguments: list[Any]) -> Any:
        function = self._library[name]
        function.restype, function.argtypes = result, arguments
        return function

    def _kernel(self, function: Any) -> Callable[..., None]:
        def run(threads: int, *arguments: Any) -> None:
            if self._torch is None and hasattr(sys.modules.get("torch"), "get_num_threads"):
                self._borrow_torchs_threads()
            if not function(max(threads, 1), *arguments):
                raise MemoryError("The compiled kernels found no memory for their work.")

        return run

    def _borrow_torchs_threads(self) -> None:
        """They keep their cores busy between torch's calls, so threads of our own would have to compete with them."""
        # Windows finds a loaded library by its name. The others also search what a library depends on.
        self._torch = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else sys.modules["torch._C"].__file__)
        with suppress(AttributeError):  # The light install may lie beside a torch from before 2.10.
            self.borrow_threads(self._torch.torch_parallel_for, self._torch.torch_get_num_threads)

    def _end_all_threads(self) -> None:
        """The child of a fork would wait for ever for its parent's threads. They start again when they are needed."""
        self.end_threads()
        if end_openmps := getattr(self._torch, "omp_pause_resource_all", None):
            end_openmps(1)  # `omp_pause_soft`


def span_of(values: "ctypes.Array[Any]", count: int) -> Any:
    """The caller holds `values` for as long as the span is in use."""
    return Span(ctypes.addressof(values), count)
