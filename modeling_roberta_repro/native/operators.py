"""The callers of the compiled code for inference. It takes addresses and trusts them, so every check is here.

Shapes: T = rows, I = input width, O = output width, D = hidden size.
"""

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

PRECISIONS = ("fp32", "bf16", "int8")  # In the order of `Precision` in module.cpp.
STORED_AS = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}
PRECISION_OF = {torch.float32: "fp32", torch.bfloat16: "bf16"}
# A tile reads int8 eight values at a time, and sums no more of them than fit 32 bits.
INPUT_MULTIPLE, MOST_INPUTS = 8, 1 << 16


class Unsupported(ValueError):
    """The kernels cannot take these arguments. Nothing was computed, so the caller may step aside."""


def checked(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor:
    """`tensor`, or a contiguous copy in `dtype`. The caller holds it for as long as its address is in use."""
    if (
        tensor is None
        or type(tensor) not in (Tensor, nn.Parameter)
        or not tensor.is_cpu
        or tensor.layout != torch.strided
        or tensor.shape != shape
        or (tensor.dtype != dtype and not (tensor.dtype in PRECISION_OF and dtype in PRECISION_OF))
        or (tensor.is_contiguous() and tensor.untyped_storage().nbytes() < tensor.nbytes)  # Sharding frees it.
    ):
        raise Unsupported(f"The compiled kernels need a dense CPU tensor of shape {shape} in fp32 or bf16 here.")
    return tensor if tensor.dtype == dtype and tensor.is_contiguous() else tensor.to(dtype).contiguous()


def fits(inputs: int, outputs: int) -> bool:
    return 0 < inputs <= MOST_INPUTS and not inputs % INPUT_MULTIPLE and outputs > 0


class Weights:
    """A linear layer as linear.h reads it. Holds the tensors whose addresses are in `fields`."""

    def __init__(
        self,
        precision: str,
        weight: Tensor,  # [O, I]
        bias: Tensor | None,
        steps: Tensor | None = None,  # [2, O], for int8
        smoothing: Tensor | None = None,  # [2, I], for int8
        packed_by: ModuleType | None = None,
    ) -> None:
        if weight.ndim != 2 or not fits(weight.shape[1], weight.shape[0]) or (steps is None) == (precision == "int8"):
            raise Unsupported(
                f"The compiled kernels cannot take weights of shape {tuple(weight.shape)} in {precision}."
            )
        self.precision, self.packed_by = precision, packed_by
        self.outputs, self.inputs = outputs, inputs = weight.shape
        weight = checked(weight, STORED_AS[precision], outputs, inputs)
        self.tensors = (
            weight if packed_by is None else _panels(packed_by, weight),
            None if bias is None else checked(bias, torch.float32, outputs),
            None if steps is None else checked(steps, torch.float32, 2, outputs),
            None if smoothing is None else checked(smoothing, torch.float32, 2, inputs),
        )
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in self.tensors)
        self.fields = (*addresses, outputs, inputs, packed_by is not None)

    def fields_for(self, build: ModuleType, precision: str, outputs: int, inputs: int) -> tuple[int, ...]:
        if (self.precision, self.outputs, self.inputs, self.packed_by or build) != (precision, outputs, inputs, build):
            raise Unsupported(
                f"Needed {precision} weights of shape {(outputs, inputs)}, not {(self.outputs, self.inputs)}."
            )
        return self.fields


class Norm:
    def __init__(self, norm: nn.LayerNorm, width: int) -> None:
        if norm.normalized_shape != (width,):
            raise Unsupported(f"Needed a layer norm of width {width}.")
        self.width = width
        self.tensors = [checked(norm._parameters.get(name), torch.float32, width) for name in ("weight", "bias")]
        self.fields = (self.tensors[0].data_ptr(), self.tensors[1].data_ptr(), norm.eps)


class Layer(NamedTuple):
    heads: int
    projections: Sequence[Weights]  # Query, key and value, or the three as one.
    attention_output: Weights
    attention_norm: Norm
    intermediate: Weights
    output: Weights
    output_norm: Norm


def project(build: ModuleType, weights: Weights, rows: Tensor, gelu: bool) -> Tensor:
    """[..., I] -> [..., O] in fp32."""
    batch = rows.shape[:-1]
    rows = checked(rows, torch.float32, *batch, weights.inputs)
    out = rows.new_empty(*batch, weights.outputs)
    fields = weights.fields_for(build, weights.precision, weights.outputs, weights.inputs)
    sides = (rows.data_ptr(), weights.inputs), batch.numel(), (out.data_ptr(), weights.outputs)
    build.project(*settings(weights.precision), fields, *sides, gelu)
    return out


def encode(
    build: ModuleType, layers: Sequence[Layer], hidden: Tensor, lengths: Sequence[int], rows: Tensor | None
) -> Tensor:
    """[T, D] through the layers, in fp32. Gives the `rows` alone, if there are any."""
    if not layers or hidden.ndim != 2 or 0 in hidden.shape:
        raise Unsupported("The encoder needs at least one layer and one token.")
    (tokens, width), heads, precision = hidden.shape, layers[0].heads, layers[0].output.precision
    hidden = checked(hidden, torch.float32, tokens, width)
    read = range(tokens) if rows is None else rows.tolist()
    if rows is not None and not all(a < b for a, b in itertools.pairwise([-1, *read, tokens])):
        raise Unsupported("The rows to read must ascend, and lie among the tokens.")
    fields = [_layer_fields(build, layer, precision, width, heads) for layer in layers]
    starts, out = starts_of(lengths, tokens), hidden.new_empty(len(read), width)
    build.encode(*settings(precision), fields, heads, starts, hidden.data_ptr(), read, out.data_ptr())
    return out


def _layer_fields(build: ModuleType, layer: Layer, precision: str, width: int, heads: int) -> tuple[object, ...]:
    parts, inner = len(layer.projections), layer.intermediate.outputs
    widths = layer.attention_norm.width, layer.output_norm.width
    if layer.heads != heads or heads < 1 or width % heads or parts not in (1, 3) or widths != (width, width):
        raise Unsupported("The layers do not fit each other.")
    return (
        [weights.fields_for(build, precision, 3 * width // parts, width) for weights in layer.projections],
        layer.attention_output.fields_for(build, precision, width, width),
        layer.attention_norm.fields,
        layer.intermediate.fields_for(build, precision, inner, width),
        layer.output.fields_for(build, precision, width, inner),
        layer.output_norm.fields,
    )


def _panels(build: ModuleType, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    panels = weight.new_empty(-(-outputs // build.PANEL) * build.PANEL, inputs)
    build.pack(torch.get_num_threads(), weight.data_ptr(), outputs, inputs * weight.itemsize // 4, panels.data_ptr())
    return panels


def starts_of(lengths: Sequence[int], rows: int) -> list[int]:
    if sum(lengths) != rows or min(lengths) < 0:
        raise Unsupported(f"The sequences' lengths do not add up to the {rows} tokens.")
    return [0, *itertools.accumulate(length for length in lengths if length)]


def settings(precision: str) -> tuple[int, int]:
    return torch.get_num_threads(), PRECISIONS.index(precision)
