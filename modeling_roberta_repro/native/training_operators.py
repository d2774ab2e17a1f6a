"""The callers of the compiled code for training, and for single modules. It trusts addresses, so every check is here.

`dtype` is what products round their operands to. Tensors may be in fp32 or bf16.
Shapes: T = rows, D = hidden size, H = heads, d = head width, V = vocabulary.
"""

import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from .operators import PRECISION_OF, PRECISIONS, Unsupported, checked

NORM_PARTS = 64  # The norm's gradient is summed in this many parts, however many threads there are.


class DropoutMask(NamedTuple):
    """A dropout mask of any size, as the seed from which the kernels draw it."""

    probability: float
    seed: int

    @classmethod
    def draw(cls, probability: float) -> "DropoutMask":
        """Draw the seed from torch's generator, which activation checkpointing rewinds for its second pass."""
        if not 0 <= probability <= 1:
            raise Unsupported("The probability of dropout is out of range, which is for torch to report.")
        return cls(probability, int(torch.randint(1 << 62, (), device="cpu")) if probability else 0)


def multiply(
    build: ModuleType,
    dtype: torch.dtype,
    left: Tensor,
    right: Tensor,
    out: Tensor | torch.dtype,
    bias: Tensor | None = None,
    scale: float = 1.0,
    gelu: bool = False,
    slopes: Tensor | None = None,
    left_sums: Tensor | None = None,
) -> Tensor:
    """`left @ right * scale + bias`, as a new matrix of the type `out`, or added to the fp32 matrix `out`.

    Writes GELU's derivative to `slopes`, and adds `left.sum(1) * scale` to `left_sums`.
    """
    (left, left_transposed), (right, right_transposed) = _as_stored(left), _as_stored(right)
    rows, depth = left.shape[::-1] if left_transposed else left.shape
    right_depth, columns = right.shape[::-1] if right_transposed else right.shape
    if depth != right_depth:
        raise Unsupported(f"Rows of {depth} cannot be multiplied by columns of {right_depth}.")
    adding = isinstance(out, Tensor)
    result = _written(out, torch.float32, rows, columns) if isinstance(out, Tensor) else _new(out, rows, columns)
    bias = None if bias is None else checked(bias, torch.float32, columns)
    build.multiply(
        *_settings(dtype),
        *map(_view, (left, right, result)),
        *(left_transposed, right_transposed, rows, columns, depth),
        *(0 if bias is None else bias.data_ptr(), scale, adding, gelu),
        0 if slopes is None else _written(slopes, result.dtype, rows, columns).data_ptr(),
        0 if left_sums is None else _written(left_sums, torch.float32, rows).data_ptr(),
    )
    return result


def attend(
    build: ModuleType, inputs: Sequence[Tensor], lengths: Sequence[int], mask: DropoutMask
) -> tuple[Tensor, Tensor]:
    """Query, key and value [T, H, d] give the context [T, H, d], and two numbers for each row of the softmax."""
    query, key, value = (_dense(x, 3) for x in inputs)
    context, softmax = _new(query.dtype, *query.shape), _new(torch.float32, query.shape[1], len(query), 2)
    _pass_attention(build, [query, key, value, context], softmax, lengths, mask)
    return context, softmax


def attend_backward(
    build: ModuleType, saved: Sequence[Tensor], grad: Tensor, lengths: Sequence[int], mask: DropoutMask
) -> list[Tensor]:
    """The gradients of the query, the key and the value. `saved` is the inputs of `attend`, then its results."""
    query, key, value, context, softmax, grad = (_dense(x, 3) for x in (*saved, grad))
    grads = [_new(x.dtype, *x.shape) for x in (query, key, value)]
    _pass_attention(build, [query, key, value, context, *grads, grad], softmax, lengths, mask)
    return grads


def drop(build: ModuleType, rows: Tensor, mask: DropoutMask) -> Tensor:
    """[T, D] in fp32."""
    rows = _dense(rows, 2).float()
    out = torch.empty_like(rows)
    build.drop(torch.get_num_threads(), mask, *rows.shape, rows.data_ptr(), out.data_ptr())
    return out


def add_and_norm(
    build: ModuleType, update: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float, mask: DropoutMask
) -> tuple[Tensor, Tensor, Tensor]:
    """The output [T, D], the sum that was normalised, and its moments [T, 2], all in fp32."""
    update = _dense(update, 2)
    rows, width = update.shape
    residual = checked(residual, torch.float32, rows, width)
    weight, bias = (checked(x, torch.float32, width) for x in (weight, bias))
    out, total, moments = (_new(torch.float32, rows, size) for size in (width, width, 2))
    job = (weight.data_ptr(), bias.data_ptr(), epsilon), mask, rows, width, total.data_ptr(), moments.data_ptr()
    build.add_and_norm(torch.get_num_threads(), job, _view(update), residual.data_ptr(), out.data_ptr())
    return out, total, moments


def add_and_norm_backward(
    build: ModuleType,
    grad: Tensor,
    total: Tensor,
    moments: Tensor,
    weight: Tensor,
    mask: DropoutMask,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """The gradients of the update, in `dtype`, and of the residual, the weight and the bias."""
    rows, width = _dense(total, 2).shape
    grad, total = (checked(x, torch.float32, rows, width) for x in (grad, total))
    moments, weight = checked(moments, torch.float32, rows, 2), checked(weight, torch.float32, width)
    for_update, for_residual = _new(dtype, rows, width), _new(torch.float32, rows, width)
    shares = _new(torch.float32, min(NORM_PARTS, rows), 2, width)
    job = (weight.data_ptr(), 0, 0.0), mask, rows, width, total.data_ptr(), moments.data_ptr()
    results = _view(for_update), for_residual.data_ptr(), len(shares), shares.data_ptr()
    build.add_and_norm_backward(torch.get_num_threads(), job, grad.data_ptr(), *results)
    return for_update, for_residual, *shares.sum(0)


def cross_entropy_(build: ModuleType, logits: Tensor, targets: Tensor) -> Tensor:
    """The losses [T] of logits [T, V], which are replaced by their gradients."""
    rows, width = _written(logits, logits.dtype, *_dense(logits, 2).shape).shape
    ids = checked(targets, torch.long, rows).tolist()
    if not 0 <= min(ids) <= max(ids) < width:
        raise Unsupported("A target is not in the vocabulary.")
    losses = _new(torch.float32, rows)
    build.cross_entropy(torch.get_num_threads(), _view(logits), width, ids, losses.data_ptr())
    return losses


def _pass_attention(
    build: ModuleType, tensors: Sequence[Tensor], softmax: Tensor, lengths: Sequence[int], mask: DropoutMask
) -> None:
    rows, heads, width = tensors[0].shape
    if any((x.shape, x.dtype) != (tensors[0].shape, tensors[0].dtype) for x in tensors):
        raise Unsupported("Attention needs a query, a key and a value of one shape and type.")
    views = [_view(x.flatten(1)) for x in tensors]
    address = _written(softmax, torch.float32, heads, rows, 2).data_ptr()
    build.attend(*_settings(tensors[0].dtype), _starts(lengths, rows), heads, width, views, mask, address)


def _starts(lengths: Sequence[int], rows: int) -> list[int]:
    if sum(lengths) != rows or min(lengths) < 0:
        raise Unsupported(f"The sequences' lengths do not add up to the {rows} tokens.")
    return [0, *itertools.accumulate(length for length in lengths if length)]


def _dense(tensor: Tensor, dimensions: int) -> Tensor:
    if tensor.ndim != dimensions or 0 in tensor.shape or tensor.dtype not in PRECISION_OF:
        raise Unsupported(
            f"Needed {dimensions} dimensions in fp32 or bf16, not {tuple(tensor.shape)} in {tensor.dtype}."
        )
    return checked(tensor, tensor.dtype, *tensor.shape)


def _as_stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """A contiguous matrix, and whether it is the transpose."""
    transposed = matrix.ndim == 2 and not matrix.is_contiguous() and matrix.T.is_contiguous()
    return _dense(matrix.T if transposed else matrix, 2), transposed


def _written(tensor: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    if checked(tensor, dtype, *shape) is not tensor:
        raise Unsupported(f"A result needs a contiguous tensor in {dtype}.")
    return tensor


def _new(dtype: torch.dtype, *shape: int) -> Tensor:
    return _dense(torch.empty(shape, dtype=dtype, device="cpu"), len(shape))


def _view(matrix: Tensor) -> tuple[int, int, bool]:
    return matrix.data_ptr(), matrix.shape[1], matrix.dtype == torch.bfloat16


def _settings(dtype: torch.dtype) -> tuple[int, int]:
    if dtype not in PRECISION_OF:
        raise Unsupported(f"There are no kernels for {dtype}.")
    return torch.get_num_threads(), PRECISIONS.index(PRECISION_OF[dtype])
