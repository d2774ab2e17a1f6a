"""The `cuda` set: attention over sequences laid end to end, from torch's own operators.

The public `varlen_attn` has neither dropout nor fp32, so this calls the two private operators that do.

Shapes: T = tokens laid end to end, H = heads, d = head width.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .layout import Kernels, Layout
from .padding import Selection

# Query, key and value [T, H, d], the sequences' offsets, the longest length and the dropout give the context.
Operator = Callable[[Tensor, Tensor, Tensor, Tensor, int, float], Tensor]

# Uneven, and one is longer than the operators' blocks.
PROBE_LENGTHS = (3, 150, 1, 38)
PROBE_DROPOUT = 0.5
# Relative errors. In fp32 the operator may multiply in TF32.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class CudaKernels(Kernels):
    name = "cuda"

    def accepts(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, dropout: float
    ) -> tuple[Tensor, Tensor | None]:
        if query.dtype == key.dtype == value.dtype and dropout < 1:
            operator = working_operator(query.device, query.dtype, query.shape[-1], dropout > 0)
            if operator is not None:
                return operator(query, key, value, layout.offsets(query.device), max(layout.lengths), dropout), None
        return super().attend(query, key, value, layout, dropout)


def flash(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, dropout: float) -> Tensor:
    """In fp16 and bf16, on sm80 and later."""
    sequences = offsets, offsets, longest, longest
    return torch.ops.aten._flash_attention_forward(query, key, value, *sequences, dropout, False, False)[0]


def efficient(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, dropout: float) -> Tensor:
    """In fp32 too, and on older cards."""
    for_backward = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    inputs = query[None], key[None], value[None], None, offsets, offsets, longest, longest
    return torch.ops.aten._efficient_attention_forward(*inputs, dropout, 0, for_backward)[0].squeeze(0)


@functools.cache
def working_operator(device: torch.device, dtype: torch.dtype, width: int, with_dropout: bool) -> Operator | None:
    """Try the private operators once: checkpoints carry this file to releases and cards that it has never met."""
    if dtype not in TOLERANCES:
        return None
    cards = [device] if device.type == "cuda" else []
    # A new thread has none of the caller's modes: no_grad, autocast, or checkpointing's hooks.
    with torch.random.fork_rng(cards, device_type="cuda"), ThreadPoolExecutor(1) as thread:
        for operator in (flash, efficient):
            trial = thread.submit(_agrees_with_reference, operator, device, dtype, width, with_dropout)
            if trial.exception() is None and trial.result():
                return operator
    return None


def _agrees_with_reference(
    operator: Operator, device: torch.device, dtype: torch.dtype, width: int, with_dropout: bool
) -> bool:
    tokens, longest, tolerance = sum(PROBE_LENGTHS), max(PROBE_LENGTHS), TOLERANCES[dtype]
    drawn = torch.randn(4, tokens, 2, width, generator=torch.Generator().manual_seed(0), device="cpu").to(dtype)
    starts = torch.cat([torch.arange(length, device="cpu") == 0 for length in PROBE_LENGTHS])[None]
    layout = Layout(Selection(starts), Kernels(), None, True, starts, PROBE_LENGTHS)

    def outcome(attend: Callable[..., Tensor], numbers: Tensor) -> list[Tensor]:
        """The context, and the gradients of the query, the key and the value."""
        inputs = [x.clone().requires_grad_() for x in numbers[:3]]
        context = attend(*inputs)
        return [x.detach().cpu().double() for x in (context, *torch.autograd.grad(context, inputs, numbers[3]))]

    def tried(dropout: float) -> list[Tensor]:
        return outcome(lambda q, k, v: operator(q, k, v, layout.offsets(device), longest, dropout), drawn.to(device))

    expected = outcome(lambda q, k, v: layout.kernels.attend(q, k, v, layout, 0.0)[0], drawn.double())
    if not all((got - x).norm() <= tolerance * x.norm() for got, x in zip(tried(0.0), expected, strict=True)):
        return False
    if not with_dropout:
        return True
    context, *gradients = tried(PROBE_DROPOUT)
    # The context is linear in the values, so these sums agree for each head only if both passes drop the same scores.
    forward, backward = (context * drawn[3]).sum((0, 2)), (gradients[2] * drawn[2]).sum((0, 2))
    is_dropped = (context - expected[0]).norm() > 0.1 * expected[0].norm()
    is_consistent = (forward - backward).abs().max() <= tolerance * (context * drawn[3]).norm()
    return bool(is_dropped and is_consistent and all(x.isfinite().all() for x in gradients))
