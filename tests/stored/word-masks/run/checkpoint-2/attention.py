"""The `cpu` set's attention, over tokens laid end to end.

Shapes: S = sequences, L = a sequence's length, T = tokens in the batch, H = heads, d = head width.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .block_attention import BlockAttention, beats_fused_kernel
from .capabilities import cpu_has_bf16
from .layout import Layout

# What one more call of `BlockAttention` costs, in scores.
CALL_SCORES = 1 << 16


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
