"""Attention from plain products, in blocks that stay in the processor's cache.

torch's fused CPU kernel has no dropout, and its fallback stores three floats a score. It also multiplies with MKL,
which is slow in bf16.

Shapes: S = equally long sequences, H = heads, L = their length, d = head width.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .capabilities import cpu_has_amx
from .dropout import draw_kept

BLOCK_SCORES = 1 << 20
# oneDNN compiles a kernel for each shape, which pays from this many scores.
BF16_MIN_SCORES = 1 << 19


def beats_fused_kernel(dtype: torch.dtype, scores: int) -> bool:
    """With AMX, the fused kernel has a fast bf16 route of its own."""
    return dtype == torch.bfloat16 and scores >= BF16_MIN_SCORES and not cpu_has_amx()


class BlockAttention(torch.autograd.Function):
    """On [S, H, L, d], with a `bias` [S, 1, 1, L] that hides padding.

    Stores the dropout mask, one byte a score, and computes the weights again on the way back.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float) -> Tensor:
        context, masks, ctx.scale = _empty_by_token(query), [], 1.0
        for block in _blocks(query):
            weights = _weights(_scaled(query[block]), key[block].contiguous(), bias, block)
            if dropout:
                kept, ctx.scale = draw_kept(weights.shape, dropout)
                weights.mul_(kept)
                masks.append(kept)
            torch.mul(weights @ value[block].contiguous(), ctx.scale, out=context[block])
        ctx.save_for_backward(query, key, value, bias, context, *masks)
        return context

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_context: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias, context, *masks = ctx.saved_tensors
        grad_query, grad_key, grad_value = (_empty_by_token(query) for _ in range(3))
        # The softmax's gradient subtracts each row's weighted mean, which equals this product.
        row_means = (grad_context * context).sum(-1, keepdim=True)  # [S, H, L, 1]
        with torch.autocast("cpu", enabled=False):
            for number, block in enumerate(_blocks(query)):
                q, k, grad = _scaled(query[block]), key[block].contiguous(), _scaled(grad_context[block], ctx.scale)
                weights = kept_weights = _weights(q, k, bias, block)
                if masks:
                    kept_weights = masks[number].to(q.dtype).mul_(weights)
                grad_value[block] = (grad.mT @ kept_weights).mT
                grad_scores = (grad @ value[block].contiguous().mT).mul_(kept_weights)
                grad_scores.addcmul_(weights, row_means[block], value=-1)
                torch.mul(grad_scores @ k, q.shape[-1] ** -0.5, out=grad_query[block])
                grad_key[block] = (q.mT @ grad_scores).mT
        return grad_query, grad_key, grad_value, None, None


def _blocks(query: Tensor) -> Iterator[tuple[slice, slice]]:
    """A few short sequences, or a few heads of a long one."""
    sequences, heads, length, _ = query.shape
    heads_at_once = max(2, BLOCK_SCORES // length**2)
    sequences_at_once = max(1, heads_at_once // heads)
    for sequence in range(0, sequences, sequences_at_once):
        for head in range(0, heads, heads_at_once):
            yield slice(sequence, sequence + sequences_at_once), slice(head, head + heads_at_once)


def _weights(query: Tensor, key: Tensor, bias: Tensor | None, block: tuple[slice, slice]) -> Tensor:
    scores = query @ key.mT
    return (scores if bias is None else scores.add_(bias[block[0]])).softmax(-1)


def _scaled(part: Tensor, scale: float | None = None) -> Tensor:
    """A contiguous copy times `scale`, which defaults to that of a query."""
    return torch.mul(part, part.shape[-1] ** -0.5 if scale is None else scale, out=part.new_empty(part.shape))


def _empty_by_token(like: Tensor) -> Tensor:
    """[S, H, L, d], stored as [S, L, H, d], which is how the next product reads it."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)
