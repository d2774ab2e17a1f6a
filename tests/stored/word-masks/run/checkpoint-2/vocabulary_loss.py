"""The `cpu` set's language-model loss.

Shapes: R = scored rows, V = vocabulary.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .layout import widened
from .products import product

# How many logits to work on at once: few enough to stay in the processor's cache.
BLOCK_LOGITS = 1 << 20


class VocabularyLoss(torch.autograd.Function):
    """Projection and summed cross-entropy, a slice of the vocabulary at a time.

    torch's operators would allocate four [R, V] matrices, and touching that much fresh memory
    takes a CPU as long as the products do. This keeps one, in slices.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        ctx.width = width = max(256, BLOCK_LOGITS // len(rows) // 64 * 64)
        slices, peaks, sums = [], [], []
        target_logits = widened(rows.new_zeros(len(rows)))
        for start in range(0, len(weight), width):
            logits = widened(product(rows, weight[start : start + width], bias[start : start + width]))
            hits, columns = _targets_within(targets, start, width)
            target_logits[hits] = logits[hits, columns]
            peaks.append(logits.amax(1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min))
            sums.append(logits.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
            if any(ctx.needs_input_grad):
                slices.append(logits)
        all_peaks = torch.cat(peaks, dim=1)  # [R, slices]
        peak = all_peaks.amax(1, keepdim=True)
        factors = (all_peaks - peak).exp()
        total = (factors * torch.cat(sums, dim=1)).sum(1, keepdim=True)
        # A slice times its factor is that slice of the softmax.
        ctx.save_for_backward(rows, weight, targets, factors / total, *slices)
        return (peak.squeeze(1) - target_logits + total.squeeze(1).log()).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, targets, factors, *slices = ctx.saved_tensors
        grad_rows = widened(torch.zeros_like(rows))
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = weight.new_empty(len(weight))
        with torch.autocast("cpu", enabled=False):
            for number, exponentials in enumerate(slices):
                part = slice(number * ctx.width, (number + 1) * ctx.width)
                grad_logits = exponentials * (factors[:, number, None] * grad)
                grad_logits[_targets_within(targets, part.start, ctx.width)] -= grad
                grad_bias[part] = grad_logits.sum(0)
                grad_logits = grad_logits.to(rows.dtype)
                grad_rows += product(grad_logits, weight[part].T)
                if grad_weight is not None:
                    grad_weight[part] = product(grad_logits.T, rows.T)
        return grad_rows.to(rows.dtype), grad_weight, grad_bias, None


def _targets_within(targets: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    hits = ((targets >= start) & (targets < start + width)).nonzero().squeeze(1)
    return hits, targets[hits] - start
