"""The heads' losses. Each is a sum over a count, so that any split of a batch gives the same update.

Shapes: R = scored rows, D = hidden size, S = sequences, L = padded length.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from .capabilities import is_plain, is_plain_linear, is_tracing
from .inputs import first_outside
from .kernels import choose
from .layers import LanguageModelHead
from .layout import widened

IGNORED = -100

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
    total = functional.cross_entropy(widened(logits), labels, reduction="sum", ignore_index=IGNORED)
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
    logits = widened(logits)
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
    # A traced graph keeps the ignored rows too, and a wrapped decoder need not say how large its vocabulary is.
    if is_tracing() or not (len(rows) and is_plain(head, LanguageModelHead) and is_plain_linear(head.decoder)):
        return class_loss(head(rows), targets, num_items_in_batch)
    _check_labels(targets, head.decoder.out_features)
    kernels = choose(rows.device)
    total = kernels.vocabulary_loss(head.decoder, head.transform(rows, kernels), targets.long())
    return mean_loss(total, len(targets), num_items_in_batch)


def _check_labels(labels: Tensor, classes: int) -> None:
    if (bad := first_outside(labels.masked_fill(labels == IGNORED, 0), classes)) is not None:
        raise ValueError(
            f"labels holds {bad}, but this head has classes 0 to {classes - 1}. Number the labels from 0, use "
            f"{IGNORED} for those to ignore, and check num_labels (or vocab_size) in the config."
        )
