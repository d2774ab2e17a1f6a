"""Attention over tokens laid end to end.

Shapes: S = sequences, L = a sequence's length, T = tokens in the batch, H = heads, d = head width.
"""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from .block_attention import BlockAttention, beats_fused_kernel, goes_head_by_head
from .capabilities import cpu_has_bf16
from .padding import Layout

# What one more call of `BlockAttention` costs, in scores.
CALL_SCORES = 1 << 16


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float) -> tuple[Tensor, Tensor | None]:
    """Map [T, H, d] inputs to the context [T, H, d] and, for an explicit layout, the maps [S, H, L, L]."""
    if layout.lengths is None:
        return _attend_densely(query, key, value, layout, dropout)
    dtype = query.dtype
    if dtype == torch.bfloat16 and not cpu_has_bf16():
        query, key, value = query.float(), key.float(), value.float()
    with torch.autocast("cpu", enabled=False):
        if _padding_pays(query, layout.lengths, layout.tokens.shape[1], dropout):
            q, k, v = (layout.tokens.scatter(x).transpose(1, 2) for x in (query, key, value))
            context = BlockAttention.apply(q, k, v, _score_bias(layout, q), dropout)
            context = layout.tokens.gather(context.transpose(1, 2))
        else:
            context = _attend_in_runs(query, key, value, layout.lengths, dropout)
    return context.to(dtype), None


def _padding_pays(query: Tensor, lengths: list[int], padded_length: int, dropout: float) -> bool:
    """Whether one call on the padded batch is faster than one for each run of equally long sequences."""
    runs, heads = len(list(itertools.groupby(lengths))), query.shape[1]
    real, padded = heads * sum(length**2 for length in lengths), heads * len(lengths) * padded_length**2
    if dropout:
        return padded - real < CALL_SCORES * (runs - 1)
    return runs > 1 and padded < 1.5 * real and beats_fused_kernel(query.dtype, padded)


def _attend_in_runs(query: Tensor, key: Tensor, value: Tensor, lengths: list[int], dropout: float) -> Tensor:
    """One call, with no mask, for each run of equally long sequences."""
    runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths) if length]
    sizes = [count * length for count, length in runs]
    # Splitting into one part would still copy the gradient.
    parts = ([x] if len(runs) == 1 else x.split(sizes) for x in (query, key, value))
    contexts = []
    for run, *inputs in zip(runs, *parts, strict=True):
        q, k, v = (x.unflatten(0, run).transpose(1, 2) for x in inputs)  # [S, H, L, d]
        if dropout or beats_fused_kernel(q.dtype, q.shape[:3].numel() * run[1]) or goes_head_by_head(q):
            context = BlockAttention.apply(q, k, v, None, dropout)
        else:
            context = functional.scaled_dot_product_attention(q, k, v)
        contexts.append(context.transpose(1, 2).flatten(0, 1))
    return contexts[0] if len(contexts) == 1 else torch.cat(contexts)


def _attend_densely(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float
) -> tuple[Tensor, Tensor | None]:
    """Attention on the padded batch: for attention maps, traced graphs and accelerators."""
    q, k, v = (layout.tokens.scatter(x).transpose(1, 2) for x in (query, key, value))  # [S, H, L, d]
    bias = _score_bias(layout, q)
    if not layout.explicit:
        context = functional.scaled_dot_product_attention(q, k, v, bias, dropout)
        return layout.tokens.gather(context.transpose(1, 2)), None

    scores = q @ k.transpose(2, 3) * q.shape[-1] ** -0.5
    maps = functional.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
    if layout.tokens.chosen is not None:
        maps = maps * layout.tokens.chosen[:, None, :, None].to(maps.device)
    return layout.tokens.gather((maps.to(v.dtype) @ v).transpose(1, 2)), maps


def _score_bias(layout: Layout, like: Tensor) -> Tensor | None:
    bias = layout.visible
    if bias is not None and not bias.is_floating_point():
        # A finite bias, so that a sequence with no real token gives no NaN.
        bias = torch.zeros_like(bias, dtype=like.dtype).masked_fill(bias == 0, torch.finfo(like.dtype).min)
    return None if bias is None else bias.to(like.device, like.dtype)
