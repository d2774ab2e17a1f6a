"""The callers of the compiled code for training, and for single modules. It trusts addresses, so every check is here.

`dtype` is what products round their operands to: fp32, bf16 or int16. Tensors may be in fp32 or bf16.
Shapes: T = rows, D = hidden size, H = heads, d = head width, V = vocabulary.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roberta_kernels import library
from roberta_kernels.layers import starts_of
from roberta_kernels.library import PRECISIONS, Build

from .operators import PRECISION_OF, Unsupported, call, checked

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
    build: Build,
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
    job = library.Product(
        *map(_view, (left, right, result)),
        *(left_transposed, right_transposed, rows, columns, depth),
        *(0 if bias is None else bias.data_ptr(), scale, adding, gelu),
        library.View() if slopes is None else _view(_written(slopes, result.dtype, rows, columns)),
        0 if left_sums is None else _written(left_sums, torch.float32, rows).data_ptr(),
    )
    build.multiply(*_settings(dtype), job)
    return result


def attend(build: Build, inputs: Sequence[Tensor], lengths: Sequence[int], mask: DropoutMask) -> tuple[Tensor, Tensor]:
    """Query, key and value [T, H, d] give the context [T, H, d], and two numbers for each row of the softmax."""
    query, key, value = (_dense(x, 3) for x in inputs)
    context, softmax = _new(query.dtype, *query.shape), _new(torch.float32, query.shape[1], len(query), 2)
    _pass_attention(build, [query, key, value, context], softmax, lengths, mask)
    return context, softmax


def attend_backward(
    build: Build, saved: Sequence[Tensor], grad: Tensor, lengths: Sequence[int], mask: DropoutMask
) -> list[Tensor]:
    """The gradients of the query, the key and the value. `saved` is the inputs of `attend`, then its results."""
    query, key, value, context, softmax, grad = (_dense(x, 3) for x in (*saved, grad))
    grads = [_new(x.dtype, *x.shape) for x in (query, key, value)]
    _pass_attention(build, [query, key, value, context, *grads, grad], softmax, lengths, mask)
    return grads


def drop(build: Build, rows: Tensor, mask: DropoutMask) -> Tensor:
    """[T, D] in fp32."""
    rows = _dense(rows, 2).float()
    out = torch.empty_like(rows)
    build.drop(torch.get_num_threads(), *mask, *rows.shape, rows.data_ptr(), out.data_ptr())
    return out


def add_and_norm(
    build: Build, update: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float, mask: DropoutMask
) -> tuple[Tensor, Tensor, Tensor]:
    """The output [T, D], the sum that was normalised, and its moments [T, 2], all in fp32."""
    update = _dense(update, 2)
    rows, width = update.shape
    residual = checked(residual, torch.float32, rows, width)
    weight, bias = (checked(x, torch.float32, width) for x in (weight, bias))
    out, total, moments = (_new(torch.float32, rows, size) for size in (width, width, 2))
    norm = library.Norm(weight.data_ptr(), bias.data_ptr(), epsilon)
    job = library.AddAndNorm(norm, *mask, rows, width, total.data_ptr(), moments.data_ptr())
    build.add_and_norm(torch.get_num_threads(), job, _view(update), residual.data_ptr(), out.data_ptr())
    return out, total, moments


def add_and_norm_backward(
    build: Build,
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
    job = library.AddAndNorm(library.Norm(weight.data_ptr()), *mask, rows, width, total.data_ptr(), moments.data_ptr())
    results = _view(for_update), for_residual.data_ptr(), len(shares), shares.data_ptr()
    build.add_and_norm_backward(torch.get_num_threads(), job, grad.data_ptr(), *results)
    return for_update, for_residual, *shares.sum(0)


def cross_entropy_(build: Build, logits: Tensor, targets: Tensor) -> Tensor:
    """The losses [T] of logits [T, V], which are replaced by their gradients."""
    rows, width = _written(logits, logits.dtype, *_dense(logits, 2).shape).shape
    ids = checked(targets, torch.long, rows)
    if not 0 <= int(ids.min()) <= int(ids.max()) < width:
        raise Unsupported("A target is not in the vocabulary.")
    losses = _new(torch.float32, rows)
    build.cross_entropy(torch.get_num_threads(), _view(logits), rows, width, ids.data_ptr(), losses.data_ptr())
    return losses


def _pass_attention(
    build: Build, tensors: Sequence[Tensor], softmax: Tensor, lengths: Sequence[int], mask: DropoutMask
) -> None:
    rows, heads, width = tensors[0].shape
    if any((x.shape, x.dtype) != (tensors[0].shape, tensors[0].dtype) for x in tensors):
        raise Unsupported("Attention needs a query, a key and a value of one shape and type.")
    views = (library.View * len(tensors))(*(_view(x.flatten(1)) for x in tensors))
    starts, is_backward = call(starts_of, lengths, rows), len(tensors) > 4
    sequences = library.span_of(starts, len(starts) - 1)
    address = _written(softmax, torch.float32, heads, rows, 2).data_ptr()
    build.attend(*_settings(tensors[0].dtype), sequences, heads, width, views, is_backward, *mask, address)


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


def _view(matrix: Tensor) -> Any:
    return library.View(matrix.data_ptr(), matrix.shape[1], matrix.dtype == torch.bfloat16)


def _settings(dtype: torch.dtype) -> tuple[int, int]:
    if not (precision := "int16" if dtype == torch.int16 else PRECISION_OF.get(dtype)):
        raise Unsupported(f"There are no kernels for {dtype}.")
    return torch.get_num_threads(), PRECISIONS.index(precision)
