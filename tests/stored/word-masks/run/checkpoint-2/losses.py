"""The heads' losses. Each is a sum over a count, so that any split of a batch gives the same update.

Shapes: R = scored rows, D = hidden size, S = sequences, L = padded length.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from .capabilities import has_values, is_on_host, is_plain, is_plain_linear
from .inputs import IGNORED as IGNORED
from .inputs import Integers, check_labels
from .kernels import choose
from .layers import LanguageModelHead
from .layout import widened
from .padding import beside

# `Trainer` counts the labels of a whole optimizer step, over micro-batches and processes.
ItemCount = Tensor | int | None


def mean_loss(total: Tensor, own_count: Tensor | int, num_items_in_batch: ItemCount) -> Tensor:
    """With nothing to predict the total is zero, and so is the mean."""
    count = own_count if num_items_in_batch is None else num_items_in_batch
    return total / (beside(count, total).clamp(min=1).reshape(()) if isinstance(count, Tensor) else max(count, 1))


def class_loss(logits: Tensor, labels: Tensor, num_items_in_batch: ItemCount, on_host: Integers | None) -> Tensor:
    """Cross-entropy of logits [R, classes] against labels [R]. `on_host` is their copy, if the batch made one."""
    if labels.dtype.is_floating_point and has_values(labels) and is_on_host(labels):
        if labels.frac().any():
            raise ValueError("labels holds fractions, but this head needs class numbers. Pass integer labels.")
        on_host = labels.long().numpy()
    check_labels(on_host, logits.shape[-1])
    labels = beside(labels if labels.dtype == torch.long else labels.long(), logits).reshape(-1)
    total = functional.cross_entropy(widened(logits), labels, reduction="sum", ignore_index=IGNORED)
    count = (labels != IGNORED).sum() if on_host is None else int((on_host != IGNORED).sum())
    return mean_loss(total, count, num_items_in_batch)


def choice_loss(logits: Tensor, labels: Tensor, num_items_in_batch: ItemCount, on_host: Integers | None) -> Tensor:
    """Like stock's, it also takes a probability for each choice. `Trainer` then counts each of those."""
    if not (labels.dtype.is_floating_point and labels.shape == logits.shape):
        return class_loss(logits, labels, num_items_in_batch, on_host)
    total = functional.cross_entropy(widened(logits), beside(labels, logits), reduction="sum")
    return mean_loss(total * logits.shape[1], labels.numel(), num_items_in_batch)


def sequence_loss(
    logits: Tensor, labels: Tensor, config: PreTrainedConfig, num_items_in_batch: ItemCount, on_host: Integers | None
) -> Tensor:
    """Regression, one class or several, told apart by stock's rule and recorded in the config as stock does."""
    if config.problem_type is None:
        if config.num_labels == 1:
            config.problem_type = "regression"
        elif labels.dtype in (torch.long, torch.int):
            config.problem_type = "single_label_classification"
        else:
            config.problem_type = "multi_label_classification"
    if config.problem_type == "single_label_classification":
        return class_loss(logits, labels, num_items_in_batch, on_host)
    if labels.numel() != logits.numel():
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but {config.problem_type} needs {tuple(logits.shape)}. "
            "For one class a row, pass integer labels; for one number a row, set num_labels=1."
        )
    logits = widened(logits)
    loss = functional.mse_loss if config.problem_type == "regression" else functional.binary_cross_entropy_with_logits
    total = loss(logits, labels.to(logits).reshape(logits.shape), reduction="sum")
    return mean_loss(total, labels.numel(), num_items_in_batch)


def span_loss(logits: Tensor, positions: Tensor, real: Tensor | None, first: Tensor | None) -> Tensor:
    """From logits [S, L, 2] and each answer's start and end [S, 2]. One past the text or on padding is ignored."""
    positions, length = beside(positions, logits).long(), logits.shape[1]
    positions = torch.where(positions < 0, 0 if first is None else beside(first, logits)[:, None] % length, positions)
    inside = positions < length
    if real is not None:
        inside = inside & beside(real, logits).gather(1, positions * inside)
    losses = functional.cross_entropy(widened(logits), torch.where(inside, positions, IGNORED), reduction="none")
    return (losses / inside.sum(0).clamp(min=1)).sum() / 2


def target_loss(
    head: nn.Module, rows: Tensor, targets: Tensor, num_items_in_batch: ItemCount, on_host: Integers | None = None
) -> Tensor:
    """The language-model loss of hidden states [R, D] against target ids [R], none of which is ignored."""
    # A wrapped decoder need not say how large its vocabulary is.
    if not (len(rows) and is_plain(head, LanguageModelHead) and is_plain_linear(head.decoder)):
        return class_loss(head(rows), targets, num_items_in_batch, on_host)
    check_labels(on_host, head.decoder.out_features)
    kernels = choose(rows.device)
    total = kernels.vocabulary_loss(head.decoder, head.transform(rows, kernels), targets.long())
    return mean_loss(total, len(targets), num_items_in_batch)
