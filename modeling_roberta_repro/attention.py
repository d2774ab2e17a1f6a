"""Attention over tokens laid end to end.

Shapes: S = sequences, L = a sequence's length, T = tokens in the batch, H = heads, d = head width.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from .capabilities import cpu_has_bf16
from .dropout import draw_kept
from .padding import Layout

# How many attention scores to hold at once: few enough to stay in the processor's cache.
BLOCK_SCORES = 1 << 20
# Up to this padded length, a loop over the sequences costs more than attention to their padding does.
SHORT_LENGTH = 40


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float) -> tuple[Tensor, Tensor | None]:
    """Map [T, H, d] inputs to the context [T, H, d] and, for an explicit layout, the maps [S, H, L, L]."""
    if layout.lengths is None:
        return _attend_densely(query, key, value, layout, dropout)
    dtype = query.dtype
    if dtype == torch.bfloat16 and not cpu_has_bf16():
        query, key, value = query.float(), key.float(), value.float()
    with torch.autocast("cpu", enabled=False):
        if dropout and layout.tokens.shape[1] <= SHORT_LENGTH:
            context, _ = _attend_densely(query, key, value, layout, dropout)
        elif dropout:
            context = _AttentionWithDropout.apply(query, key, value, layout.lengths, dropout)
        else:
            context = _attend_fused(query, key, value, layout.lengths)
    return context.to(dtype), None


def _attend_fused(query: Tensor, key: Tensor, value: Tensor, lengths: list[int]) -> Tensor:
    """torch's fused kernel, with no mask, once for each run of equally long sequences."""
    runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths) if length]
    sizes = [count * length for count, length in runs]
    contexts = []
    for run, *inputs in zip(runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        q, k, v = (x.unflatten(0, run).transpose(1, 2) for x in inputs)  # [count, H, L, d]
        contexts.append(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1))
    return contexts[0] if len(contexts) == 1 else torch.cat(contexts)


class _AttentionWithDropout(torch.autograd.Function):
    """torch's fused CPU kernel has no dropout, and its fallback stores three floats a score.

    This stores the dropout mask, one byte a score, and computes the weights again on the way back.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], dropout: float) -> Tensor:
        context = query.new_empty(query.shape)
        masks = []
        for q, k, v, out in _blocks(lengths, query, key, value, context):
            weights = _weights(q, k)  # [heads in the block, L, L]
            kept, ctx.scale = draw_kept(weights.shape, dropout)
            torch.mul(weights.mul_(kept) @ v, ctx.scale, out=out)
            masks.append(kept)
        ctx.lengths = lengths
        ctx.save_for_backward(query, key, value, context, *masks)
        return context

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_context: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, context, *masks = ctx.saved_tensors
        grads = [query.new_empty(query.shape) for _ in range(3)]
        # The softmax's gradient subtracts each row's weighted mean, which equals this product.
        row_means = (grad_context * context).sum(-1, keepdim=True)  # [T, H, 1]
        blocks = _blocks(ctx.lengths, query, key, value, grad_context * ctx.scale, row_means, *grads)
        with torch.autocast("cpu", enabled=False):
            for mask, (q, k, v, grad, row_mean, grad_q, grad_k, grad_v) in zip(masks, blocks, strict=True):
                weights, kept = _weights(q, k), mask.to(q.dtype)
                grad_scores = (grad @ v.mT).mul_(kept).sub_(row_mean).mul_(weights)
                torch.mul(grad_scores @ k, q.shape[-1] ** -0.5, out=grad_q)
                torch.mul(grad_scores.mT @ q, q.shape[-1] ** -0.5, out=grad_k)
                grad_v.copy_(weights.mul_(kept).mT @ grad)
        return *grads, None, None


def _blocks(lengths: list[int], *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views [a few heads, L, d] of [T, H, d] tensors, sequence by sequence."""
    for length, *parts in zip(lengths, *(x.transpose(0, 1).split(lengths, dim=1) for x in tensors), strict=True):
        if length:
            heads = max(2, BLOCK_SCORES // length**2)
            yield from zip(*(part.split(heads) for part in parts), strict=True)


def _weights(query: Tensor, key: Tensor) -> Tensor:
    return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1)


def _attend_densely(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float
) -> tuple[Tensor, Tensor | None]:
    """Attention on the padded batch: for attention maps, traced graphs, accelerators and very short texts."""
    q, k, v = (layout.tokens.scatter(x).transpose(1, 2) for x in (query, key, value))  # [S, H, L, d]
    bias = layout.visible
    if bias is not None and not bias.is_floating_point():
        # A finite bias, so that a sequence with no real token gives no NaN.
        bias = torch.zeros_like(bias, dtype=q.dtype).masked_fill(bias == 0, torch.finfo(q.dtype).min)
    bias = None if bias is None else bias.to(q.device, q.dtype)
    if not layout.explicit:
        context = functional.scaled_dot_product_attention(q, k, v, bias, dropout)
        return layout.tokens.gather(context.transpose(1, 2)), None

    scores = q @ k.transpose(2, 3) * q.shape[-1] ** -0.5
    maps = functional.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
    if layout.tokens.chosen is not None:
        maps = maps * layout.tokens.chosen[:, None, :, None].to(maps.device)
    return layout.tokens.gather((maps.to(v.dtype) @ v).transpose(1, 2)), maps
