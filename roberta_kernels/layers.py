"""The kernels for inference, on arrays. The compiled code trusts addresses, so every shape is checked here.

Shapes: T = rows, I = input width, O = output width, D = hidden size.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from . import library
from .library import PRECISIONS, Build, Index, span_of

# A tile reads int8 eight values at a time, and sums no more of them than fit 32 bits.
INPUT_MULTIPLE, MOST_INPUTS = 8, 1 << 16
# By NumPy's codes. It has no bf16, so that is held as uint16.
_PRECISION_OF = {"f": "fp32", "H": "bf16", "b": "int8"}


class Dense(NamedTuple):
    """Contiguous values. Wherever a NumPy array is taken, another library's may be given as one of these."""

    address: int
    shape: tuple[int, ...]
    precision: str
    owner: object  # It keeps the memory alive.


Array = np.ndarray | Dense


class Linear:
    """A linear layer, which reads `weight` [O, I] where it lies. int8.py describes `steps` and `smoothing`.

    With `in_int16`, a weight in fp32 is rounded as it is packed, or else each time that it is used.
    """

    def __init__(
        self,
        build: Build,
        weight: Array,
        bias: Array | None = None,
        steps: Array | None = None,
        smoothing: Array | None = None,
        in_int16: bool = False,
    ) -> None:
        weight = _dense(weight)
        if not fits(weight.shape) or (in_int16 and weight.precision != "fp32"):
            raise ValueError("The kernels cannot take a weight of this shape or type.")
        self.build, self.precision = build, "int16" if in_int16 else weight.precision
        self.outputs, self.inputs = outputs, inputs = weight.shape
        if (steps is not None) != (self.precision == "int8") or (steps is None and smoothing is not None):
            raise ValueError("The steps do not fit the weight.")
        self._weight: object = weight
        self._others = bias, steps, smoothing
        self.fields = library.Linear(
            weight.address,
            _address(bias, (outputs,), "The bias does not fit the weight."),
            _address(steps, (2, outputs), "The steps do not fit the weight."),
            _address(smoothing, (2, inputs), "The smoothing does not fit the weight."),
            outputs,
            inputs,
            PRECISIONS.index(self.precision),
        )

    def packed(self, threads: int) -> Self:
        """The same layer, with a copy of the weight in panels."""
        if self.fields.packed:
            return self
        panels = _Panels(self.build, self.build.panel_bytes(self.fields))
        self.build.pack(threads, self.fields, panels.address)
        packed = copy.copy(self)
        packed._weight, packed.fields = panels, library.Linear.from_buffer_copy(self.fields)
        packed.fields.weight, packed.fields.packed = panels.address, True
        return packed

    def apply(self, threads: int, rows: Array, out: Array, gelu: bool = False) -> None:
        count, unfit = rows.shape[0] if rows.shape else 0, "The rows do not fit the linear layer."
        source, target = _address(rows, (count, self.inputs), unfit), _written(out, (count, self.outputs), unfit)
        self.build.project(threads, self.fields, source, count, target, gelu)


class Norm:
    def __init__(self, build: Build, weight: Array, bias: Array, epsilon: float) -> None:
        self.build, self._arrays, self.width = build, (weight, bias), weight.shape[0] if weight.shape else 0
        addresses = (_address(x, (self.width,), "The norm's bias does not fit its weight.") for x in self._arrays)
        self.fields = library.Norm(*addresses, epsilon)

    def apply_in_place(self, rows: np.ndarray) -> None:
        address = _written(rows, (len(rows), self.width), "The rows do not fit the norm.")
        self.build.normalise_rows(self.fields, address, len(rows), self.width)


class Layer:
    """An encoder layer. Its `projections` are the query, the key and the value, or the three as one."""

    def __init__(
        self,
        heads: int,
        projections: Sequence[Linear],
        attention_output: Linear,
        attention_norm: Norm,
        intermediate: Linear,
        output: Linear,
        output_norm: Norm,
    ) -> None:
        self.heads, self.width, self.precision, self.build = heads, output.outputs, output.precision, output.build
        self._projections = projections
        self._others = attention_output, attention_norm, intermediate, output, output_norm
        width, inner, parts = self.width, output.inputs, len(projections)
        if heads <= 0 or width % heads or parts not in (1, 3):
            raise ValueError("The attention heads do not fit the layers.")
        if attention_norm.width != width or output_norm.width != width:
            raise ValueError("The norms do not fit the layers.")
        readers = [*((x, 3 * width // parts) for x in projections), (attention_output, width), (intermediate, inner)]
        for linear, outputs in readers:
            if (linear.outputs, linear.inputs, linear.precision, linear.build) != (outputs, width, *self.kind):
                raise ValueError("The linear layers do not fit each other.")
        self.fields = library.Layer(tuple(x.fields for x in projections), *(x.fields for x in self._others))

    @property
    def kind(self) -> tuple[str, Build]:
        return self.precision, self.build

    def packed(self, threads: int) -> "Layer":
        others: list[Any] = [x.packed(threads) if isinstance(x, Linear) else x for x in self._others]
        return Layer(self.heads, [x.packed(threads) for x in self._projections], *others)


def encode(
    threads: int,
    layers: Sequence[Layer],
    hidden: Array,
    lengths: Sequence[int],
    read: Sequence[int] | np.ndarray | None,
    out: Array,
    halfway: Array | None = None,
) -> None:
    """Run `hidden` [T, D] through the layers, and write the rows `read` to `out`. Without `read`, all are written.

    `halfway` gets those rows as the last layer's feed-forward network reads them.
    """
    if not layers or not (tokens := hidden.shape[0] if hidden.shape else 0):
        raise ValueError("The encoder needs at least one layer and one token.")
    first = layers[0]
    if any((x.heads, x.width, x.kind) != (first.heads, first.width, first.kind) for x in layers):
        raise ValueError("The layers do not fit each other.")
    rows = np.arange(tokens, dtype=np.int64) if read is None else np.array(read, np.int64).ravel()
    if read is not None and len(rows) and not (rows[0] >= 0 and rows[-1] < tokens and (rows[1:] > rows[:-1]).all()):
        raise ValueError("The rows to read must ascend, and lie among the tokens.")
    starts, fields = starts_of(lengths, tokens), (library.Layer * len(layers))(*(x.fields for x in layers))
    shape, unfit = (len(rows), first.width), "The result does not fit the rows to read."
    job = library.Job(
        span_of(fields, len(fields)),
        first.heads,
        span_of(starts, len(starts) - 1),
        _address(hidden, (tokens, first.width), "The rows do not fit the layers."),
        library.Span(rows.ctypes.data, len(rows)),
        _written(out, shape, unfit),
        _written(halfway, shape, unfit),
    )
    first.build.encode(threads, job)


def quantize(build: Build, threads: int, weight: np.ndarray, portable: bool) -> tuple[np.ndarray, np.ndarray]:
    """The int8 levels [O, I] of `weight`, and their steps [2, O]. Levels that are `portable` run on every build."""
    if not fits(weight.shape):
        raise ValueError("The kernels cannot take a weight of this shape.")
    levels, steps = np.empty(weight.shape, np.int8), np.empty((2, len(weight)), np.float32)
    source = _address(weight, weight.shape, "Only fp32 is rounded.")
    build.quantize(threads, source, *weight.shape, portable, levels.ctypes.data, steps.ctypes.data)
    return levels, steps


def round_to_bf16(build: Build, threads: int, weight: np.ndarray) -> np.ndarray:
    rounded, (outputs, inputs) = np.empty(weight.shape, np.uint16), weight.shape
    source = _address(weight, weight.shape, "Only fp32 is rounded.")
    build.round_to_bf16(threads, source, outputs, inputs, rounded.ctypes.data)
    return rounded


def fits(shape: Sequence[int]) -> bool:
    """Whether the kernels take a weight of this shape."""
    return len(shape) == 2 and shape[0] > 0 and 0 < shape[1] <= MOST_INPUTS and not shape[1] % INPUT_MULTIPLE


def starts_of(lengths: Sequence[int], tokens: int) -> Any:
    """Where each sequence that has tokens starts, and where the last one ends."""
    if sum(lengths) != tokens or min(lengths, default=0) < 0:
        raise ValueError(f"The sequences' lengths do not add up to the {tokens} tokens.")
    starts = [0, *itertools.accumulate(filter(None, lengths))]
    return (Index * len(starts))(*starts)


class _Panels:
    """The memory of packed weights."""

    def __init__(self, build: Build, size: int) -> None:
        self._release, self.address = build.release, build.allocate_for_weights(size)
        if not self.address:
            raise MemoryError("The compiled kernels found no memory for the weights.")

    def __del__(self) -> None:
        self._release(self.address)


def _dense(array: Array) -> Dense:
    if isinstance(array, Dense):
        return array
    if not (array.flags.c_contiguous and array.dtype.isnative and array.dtype.char in _PRECISION_OF):
        raise ValueError("The kernels take contiguous arrays in fp32, bf16 or int8.")
    return Dense(array.ctypes.data, array.shape, _PRECISION_OF[array.dtype.char], array)


def _address(array: Array | None, shape: tuple[int, ...], unfit: str) -> int | None:
    """That of an array in fp32, which must have this shape."""
    if array is None:
        return None
    dense = _dense(array)
    if dense.shape != shape or dense.precision != "fp32":
        raise ValueError(unfit)
    return dense.address


def _written(array: Array | None, shape: tuple[int, ...], unfit: str) -> int | None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError("The result cannot be written to.")
    return _address(array, shape, unfit)
