"""The compiled code for inference, called on torch tensors. It checks their shapes, and `checked` their memory.

Shapes: T = rows, I = input width, O = output width, D = hidden size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from roberta_kernels import layers
from roberta_kernels.library import Build

PRECISION_OF = {torch.float32: "fp32", torch.bfloat16: "bf16"}


class Unsupported(ValueError):
    """The kernels cannot take these arguments. Nothing was computed, so the caller may step aside."""


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matrix product of this CPU tensor runs."""
    if torch.is_autocast_enabled("cpu") and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype("cpu")
    return tensor.dtype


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
        return function(*[_as_array(x) if isinstance(x, Tensor) else x for x in arguments])
    except ValueError as error:
        raise Unsupported(str(error)) from None


def linear(build: Build, dtype: torch.dtype, weight: Tensor, bias: Tensor | None, in_int16: bool = False) -> Any:
    """A linear layer that reads `weight` [O, I] where it lies, if that is in `dtype`."""
    if weight.ndim != 2:
        raise Unsupported("A weight must be a matrix.")
    bias = None if bias is None else checked(bias, torch.float32, len(weight))
    return call(layers.Linear, build, checked(weight, dtype, *weight.shape), bias, None, None, in_int16)


def norm(build: Build, module: nn.LayerNorm, width: int) -> Any:
    if module.normalized_shape != (width,):
        raise Unsupported(f"Needed a layer norm of width {width}.")
    weight, bias = (checked(module._parameters.get(name), torch.float32, width) for name in ("weight", "bias"))
    return call(layers.Norm, build, weight, bias, module.eps)


def project(weights: layers.Linear, rows: Tensor, gelu: bool) -> Tensor:
    """[T, I] -> [T, O] in fp32."""
    rows = _matrix(rows)
    out = rows.new_empty(len(rows), weights.outputs)
    call(weights.apply, torch.get_num_threads(), rows, out, gelu)
    return out


def encode(whole: list[layers.Layer], hidden: Tensor, lengths: Sequence[int], rows: Tensor | None) -> Tensor:
    """[T, D] through the layers, in fp32. Gives the `rows` alone, if there are any."""
    hidden, read = _matrix(hidden), None if rows is None else rows.tolist()
    out = hidden.new_empty(len(hidden if read is None else read), hidden.shape[1])
    call(layers.encode, torch.get_num_threads(), whole, hidden, lengths, read, out)
    return out


def _as_array(tensor: Tensor) -> layers.Dense:
    # The storage is held too, since another thread may give the tensor a new one.
    return layers.Dense(tensor.data_ptr(), tensor.shape, PRECISION_OF[tensor.dtype], tensor.untyped_storage())


def _matrix(rows: Tensor) -> Tensor:
    if rows.ndim != 2:
        raise Unsupported("The rows must be a matrix.")
    return checked(rows, torch.float32, *rows.shape)
