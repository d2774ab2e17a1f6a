"""The `cpu` set's attention, over tokens laid end to end.

Shapes: S = sequences, L = a sequence's length, T = tokens in the batch, H = heads, d = head width.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from ..kernels import Layout
from .dropout import draw_kept
from .features import cpu_has_amx, cpu_has_bf16

# What one more call of `BlockAttention` costs, in scores.
CALL_SCORES = 1 << 16

BLOCK_SCORES = 1 << 20
# oneDNN compiles a kernel for each shape, which pays from this many scores.
BF16_MIN_SCORES = 1 << 19


def attend_on_cpu(query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float) -> Tensor:
    """Map [T, H, d] inputs to the context [T, H, d]."""
    dtype, lengths = query.dtype, layout.lengths
    if dtype == torch.bfloat16 and not cpu_has_bf16():
        query, key, value = query.float(), key.float(), value.float()
    with torch.autocast("cpu", enabled=False):
        if layout.starts is None and _padding_pays(query, lengths, layout.tokens.shape[1], dropout):
            q, k, v = (layout.tokens.scatter(x).transpose(1, 2) for x in (query, key, value))
            context = BlockAttention.apply(q, k, v, layout.score_bias(q), dropout)
            context = layout.tokens.gather(context.transpose(1, 2))
        else:
            context = _attend_in_runs(query, key, value, lengths, dropout)
    return context.to(dtype)


def _padding_pays(query: Tensor, lengths: Sequence[int], padded_length: int, dropout: float) -> bool:
    """Whether one call on the padded batch is faster than one for each run of equally long sequences."""
    runs, heads = len(list(itertools.groupby(lengths))), query.shape[1]
    real, padded = heads * sum(length**2 for length in lengths), heads * len(lengths) * padded_length**2
    if dropout:
        return padded - real < CALL_SCORES * (runs - 1)
    return runs > 1 and padded < 1.5 * real and beats_fused_kernel(query.dtype, padded)


def _attend_in_runs(query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], dropout: float) -> Tensor:
    """One call, with no mask, for each run of equally long sequences."""
    runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths) if length]
    sizes = [count * length for count, length in runs]
    # Splitting into one part would still copy the gradient.
    parts = ([x] if len(runs) == 1 else x.split(sizes) for x in (query, key, value))
    contexts = []
    for run, *inputs in zip(runs, *parts, strict=True):
        q, k, v = (x.unflatten(0, run).transpose(1, 2) for x in inputs)  # [S, H, L, d]
        if dropout or beats_fused_kernel(q.dtype, q.shape[:3].numel() * run[1]):
            context = BlockAttention.apply(q, k, v, None, dropout)
        else:
            context = functional.scaled_dot_product_attention(q, k, v)
        contexts.append(context.transpose(1, 2).flatten(0, 1))
    return contexts[0] if len(contexts) == 1 else torch.cat(contexts)


def beats_fused_kernel(dtype: torch.dtype, scores: int) -> bool:
    """Whether `BlockAttention` is faster than torch's fused kernel, which is slow in bf16 unless it has AMX."""
    return dtype == torch.bfloat16 and scores >= BF16_MIN_SCORES and not cpu_has_amx()


class BlockAttention(torch.autograd.Function):
    """Attention on [S, H, L, d] from plain products, in blocks that stay in the cache. `bias` hides padding.

    torch's fused CPU kernel has no dropout, and its fallback stores three floats a score. This stores the dropout
    mask, one byte a score, and computes the weights again in the backward pass.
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
    """The indices of each block: a few short sequences, or a few heads of a long one."""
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
