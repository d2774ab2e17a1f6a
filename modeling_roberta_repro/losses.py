"""The heads' losses. Each is a sum over a count, so that any split of a batch gives the same update.

Shapes: R = scored rows, D = hidden size, V = vocabulary, S = sequences, L = padded length.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from transformers import PreTrainedConfig

from .capabilities import compute_dtype, is_eager_cpu, is_hooked, is_plain_linear
from .inputs import first_outside
from .layers import LanguageModelHead
from .products import product

IGNORED = -100

# How many logits to work on at once: few enough to stay in the processor's cache.
BLOCK_LOGITS = 1 << 20

# `Trainer` counts the labels of a whole optimizer step, over micro-batches and processes.
ItemCount = Tensor | int | None


def mean_loss(total: Tensor, own_count: Tensor | int, num_items_in_batch: ItemCount) -> Tensor:
    """With nothing to predict the total is zero, and so is the mean."""
    count = torch.as_tensor(own_count if num_items_in_batch is None else num_items_in_batch, device=total.device)
    return total / count.clamp(min=1).reshape(())


def class_loss(logits: Tensor, labels: Tensor, num_items_in_batch: ItemCount) -> Tensor:
    """Cross-entropy of logits [R, classes] against labels [R]."""
    labels = labels.to(logits.device).reshape(-1).long()
    _check_labels(labels, logits.shape[-1])
    total = functional.cross_entropy(_widened(logits), labels, reduction="sum", ignore_index=IGNORED)
    return mean_loss(total, (labels != IGNORED).sum(), num_items_in_batch)


def sequence_loss(logits: Tensor, labels: Tensor, config: PreTrainedConfig, num_items_in_batch: ItemCount) -> Tensor:
    """Regression, one class or several, told apart by stock's rule and recorded in the config as stock does."""
    if config.problem_type is None:
        if config.num_labels == 1:
            config.problem_type = "regression"
        elif labels.dtype in (torch.long, torch.int):
            config.problem_type = "single_label_classification"
        else:
            config.problem_type = "multi_label_classification"
    if config.problem_type == "single_label_classification":
        return class_loss(logits, labels, num_items_in_batch)
    if labels.numel() != logits.numel():
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but {config.problem_type} needs {tuple(logits.shape)}. "
            "For one class a row, pass integer labels; for one number a row, set num_labels=1."
        )
    logits = _widened(logits)
    loss = functional.mse_loss if config.problem_type == "regression" else functional.binary_cross_entropy_with_logits
    total = loss(logits, labels.to(logits).reshape(logits.shape), reduction="sum")
    return mean_loss(total, labels.numel(), num_items_in_batch)


def boundary_loss(logits: Tensor, positions: Tensor, real: Tensor | None, first: Tensor) -> Tensor:
    """The loss of one end of an answer, from logits [S, L]. A position past the text or on padding is ignored."""
    positions = positions.to(logits.device).reshape(-1)
    positions = torch.where(positions < 0, first.to(logits.device), positions)
    inside = positions < logits.shape[1]
    if real is not None:
        inside = inside & real.to(logits.device).gather(1, (positions * inside)[:, None]).squeeze(1)
    return class_loss(logits, positions.masked_fill(~inside, IGNORED), None)


def target_loss(head: nn.Module, rows: Tensor, targets: Tensor, num_items_in_batch: ItemCount) -> Tensor:
    """The language-model loss of hidden states [R, D] against target ids [R]."""
    if not (
        is_eager_cpu(rows)
        and len(rows)
        and type(head) is LanguageModelHead
        and not is_hooked(head)
        and is_plain_linear(head.decoder)
    ):
        return class_loss(head(rows), targets, num_items_in_batch)
    _check_labels(targets, head.decoder.out_features)
    features = head.transform(rows)
    operands = [x.to(compute_dtype(features)) for x in (features, head.decoder.weight, head.decoder.bias)]
    with torch.autocast("cpu", enabled=False):
        total = _VocabularyLoss.apply(*operands, targets.long())
    return mean_loss(total, len(targets), num_items_in_batch)


class _VocabularyLoss(torch.autograd.Function):
    """Projection and summed cross-entropy, a slice of the vocabulary at a time.

    torch's operators would allocate four [R, V] matrices, and touching that much fresh memory
    takes a CPU as long as the products do. This keeps one, in slices.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        ctx.width = width = max(256, BLOCK_LOGITS // len(rows) // 64 * 64)
        slices, peaks, sums = [], [], []
        target_logits = _widened(rows.new_zeros(len(rows)))
        for start in range(0, len(weight), width):
            logits = _widened(product(rows, weight[start : start + width], bias[start : start + width]))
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
        grad_rows = _widened(torch.zeros_like(rows))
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


def _widened(tensor: Tensor) -> Tensor:
    """A sum of many losses would lose most of its digits in a 16-bit type."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _check_labels(labels: Tensor, classes: int) -> None:
    if (bad := first_outside(labels.masked_fill(labels == IGNORED, 0), classes)) is not None:
        raise ValueError(
            f"labels holds {bad}, but this head has classes 0 to {classes - 1}. Number the labels from 0, use "
            f"{IGNORED} for those to ignore, and check num_labels (or vocab_size) in the config."
        )
