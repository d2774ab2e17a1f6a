"""Where fine-tuning's loss is not the model's own: for texts in windows, and for classes with weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from modeling_roberta_repro.losses import sequence_loss

from ..tasks.shared.examples import Example
from ..tasks.shared.task import Task


class BalancedLoss:
    """Cross-entropy in which every class counts alike. With several labels a row, so do each label's yes and no.

    The weights average 1 over the training rows, and not over a batch, so any split of a batch gives the same update.
    """

    def __init__(self, task: Task, examples: Sequence[Example], smoothing: float) -> None:
        self.has_one_class, self.smoothing = task.has_one_class, smoothing
        counts = class_counts(task, examples)
        if not task.has_one_class:
            counts = np.stack([len(examples) - counts, counts], 1)
        classes = np.count_nonzero(counts, axis=-1, keepdims=True)
        self.weights = torch.from_numpy(len(examples) / classes / counts.clip(min=1)).float()  # [C], or [C, 2]

    def __call__(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        logits, labels = model(**inputs).logits.float(), inputs["labels"]
        weights = self.weights.to(logits.device)
        if self.has_one_class:
            losses = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=self.smoothing)
            return (weights[labels] * losses).mean()
        return functional.binary_cross_entropy_with_logits(logits, labels, weights[:, 0].lerp(weights[:, 1], labels))


def class_counts(task: Task, examples: Sequence[Example]) -> Any:
    numbers: list[Any] = [number for example in examples for number in task.classes_of(example)]
    return np.bincount(np.array(numbers, int), minlength=len(task.labels))


def pool_windows(model: PreTrainedModel, task: Task, at_once: int) -> None:
    """Train on whole texts: let `forward` take `windows`, a count for each text, and pool their logits.

    It keeps the activations of `at_once` windows at most, and computes the others again in the backward pass.
    """
    plain = model.forward

    def logits_of(*inputs: Tensor) -> Tensor:
        logits: Tensor = plain(*inputs).logits
        return logits.float()

    def pooled(logits: Tensor) -> Tensor:
        """As `Task.logits` does it in NumPy."""
        if not task.classifies_texts:
            return logits.mean(0)
        temperature = task.config.temperature
        return ((temperature * logits).logsumexp(0) - math.log(len(logits))) / temperature

    def forward(windows: Tensor | None = None, **inputs: Any) -> Any:
        if windows is None:
            return plain(**inputs)
        names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in inputs]
        *earlier, last = zip(*(inputs[name].split(at_once) for name in names), strict=True)
        parts = [*(checkpoint(logits_of, *part, use_reentrant=False) for part in earlier), logits_of(*last)]
        logits = torch.stack(list(map(pooled, torch.cat(parts).split(windows.tolist()))))
        loss = sequence_loss(logits, inputs["labels"], model.config, inputs.get("num_items_in_batch"), None)
        return SequenceClassifierOutput(loss=loss, logits=logits)

    model.forward = forward
