"""The compiled code for inference, called on torch tensors. It checks their shapes, and `checked` their memory.

Shapes: T = rows, I = input width, O = output width, D = hidden size.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import to_dlpack

PRECISIONS = ("fp32", "bf16", "int8")  # In the order of `Precision` in formats.h.
PRECISION_OF = {torch.float32: "fp32", torch.bfloat16: "bf16"}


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


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a compiled function for inference. It reads and writes contiguous tensors in place."""
    try:
        return function(*[to_dlpack(x) if isinstance(x, Tensor) else x for x in arguments])
    except ValueError as error:
        raise Unsupported(str(error)) from None


def fits(build: ModuleType, weight: Tensor) -> bool:
    outputs, inputs = weight.shape
    return bool(0 < inputs <= build.MOST_INPUTS and not inputs % build.INPUT_MULTIPLE and outputs > 0)


def linear(build: ModuleType, dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> Any:
    """A linear layer that reads `weight` [O, I] where it lies, if that is in `dtype`."""
    if weight.ndim != 2:
        raise Unsupported("A weight must be a matrix.")
    bias = None if bias is None else checked(bias, torch.float32, len(weight))
    return call(build.Linear, checked(weight, dtype, *weight.shape), bias)


def norm(build: ModuleType, module: nn.LayerNorm, width: int) -> Any:
    if module.normalized_shape != (width,):
        raise Unsupported(f"Needed a layer norm of width {width}.")
    weight, bias = (checked(module._parameters.get(name), torch.float32, width) for name in ("weight", "bias"))
    return call(build.Norm, weight, bias, module.eps)


def project(weights: Any, rows: Tensor, gelu: bool) -> Tensor:
    """[T, I] -> [T, O] in fp32."""
    rows = _matrix(rows)
    out = rows.new_empty(len(rows), weights.outputs)
    call(weights.apply, torch.get_num_threads(), rows, out, gelu)
    return out


def encode(build: ModuleType, layers: list[Any], hidden: Tensor, lengths: Sequence[int], rows: Tensor | None) -> Tensor:
    """[T, D] through the layers, in fp32. Gives the `rows` alone, if there are any."""
    hidden, read = _matrix(hidden), None if rows is None else rows.tolist()
    out = hidden.new_empty(len(hidden if read is None else read), hidden.shape[1])
    call(build.encode, torch.get_num_threads(), layers, hidden, lengths, read, out)
    return out


def _matrix(rows: Tensor) -> Tensor:
    if rows.ndim != 2:
        raise Unsupported("The rows must be a matrix.")
    return checked(rows, torch.float32, *rows.shape)
