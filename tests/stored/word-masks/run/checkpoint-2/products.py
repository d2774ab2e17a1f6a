"""The `cpu` set's products, on the fastest of torch's kernels. No weight is cached, so none can go stale.

Shapes: T = rows, I = input width, O = output width.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .capabilities import compute_dtype, cpu_has_bf16, onednn_beats_blas

# Below this size, setting up a oneDNN call costs more than it saves.
ONEDNN_MIN_MULTIPLICATIONS = 1 << 20


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` on the CPU: [T, I] and [O, I] give [T, O]."""
    dtype = compute_dtype(rows)
    if dtype == torch.bfloat16 and not cpu_has_bf16():
        # Native bf16 also sums in fp32, so this gives its numbers, many times faster than torch's emulation.
        with torch.autocast("cpu", enabled=False):
            operands = [x.to(dtype).float() for x in (rows, weight, bias) if x is not None]
            return product(*operands).to(dtype)
    if (
        dtype == rows.dtype == weight.dtype == torch.float32
        and len(rows) * weight.numel() >= ONEDNN_MIN_MULTIPLICATIONS
        and onednn_beats_blas()
        and _onednn_works()
    ):
        return (_OneDnnProduct.apply if torch.is_grad_enabled() else onednn_linear)(rows, weight, bias)
    return functional.linear(rows, weight, bias)


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        with torch.autocast("cpu", enabled=False):
            return (
                product(grad, weight.T) if for_rows else None,
                product(grad.T, rows.T) if for_weight else None,
                grad.sum(0) if for_bias else None,
            )


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """`weight` is a plain matrix, or one that oneDNN has packed."""
    # oneDNN has fast kernels for a dense matrix and for its transpose, and for no other strides.
    if not weight.is_mkldnn and not weight.T.is_contiguous():
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "gelu" if gelu else "none", [], "none")


@functools.cache
def _onednn_works() -> bool:
    """Try the private operator once: checkpoints carry this file to torch releases it has never met."""
    square = torch.arange(16, dtype=torch.float32, device="cpu").view(4, 4)
    try:
        with torch.no_grad():
            return all(
                torch.equal(onednn_linear(x, x, square[0]), functional.linear(x, x, square[0]))
                for x in (square, square.T)
            )
    except Exception:
        return False
