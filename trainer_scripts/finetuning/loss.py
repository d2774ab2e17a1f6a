"""From a micro-batch of training rows to its loss, under any task's head."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from modeling_roberta_repro.losses import class_loss, sequence_loss, span_loss

from ..runs.batches import Sequences, TrainingRow
from ..tasks.shared.examples import Example
from ..tasks.shared.labels import LabelSet, as_matrix
from ..tasks.shared.task import Task


def collate(rows: Sequence[TrainingRow], has_token_types: bool) -> dict[str, Any]:
    """A row has one sequence, or one for each of its windows or choices. `counts` says how many."""
    several = [row["input_ids"] if isinstance(row["input_ids"][0], list) else [row["input_ids"]] for row in rows]
    batch = Sequences([ids for sequences in several for ids in sequences], has_token_types).as_batch()
    batch["counts"] = tuple(map(len, several))
    for name in rows[0].keys() - {"input_ids"}:
        values = [row[name] for row in rows]
        if isinstance(values[0], LabelSet):
            batch[name] = torch.from_numpy(as_matrix(values)).float()
        elif isinstance(values[0], list):  # A class for each token, or a number for each label.
            batch[name] = torch.tensor([x for row in values for x in row])
        else:
            batch[name] = torch.tensor(values)
    return batch


class TaskLoss:
    """Gives a collated batch's logits and its loss, as the model's own `forward` does for a padded one.

    It keeps the activations of `most_windows` at once, and computes the others again in the backward pass.
    """

    def __init__(self, model: PreTrainedModel, task: Task, most_windows: int) -> None:
        self.model, self.task, self.most_windows = model, task, most_windows

    def __call__(self, sequences: Sequences, counts: Sequence[int], **inputs: Any) -> SequenceClassifierOutput:
        model, labels, label_count = self.model, inputs.get("labels"), inputs.get("num_items_in_batch")
        if self.task.head == "ForQuestionAnswering":
            by_sequence = model.logits_of(sequences.states(model)).split(sequences.lengths)
            logits = pad_sequence(by_sequence, batch_first=True, padding_value=torch.finfo(by_sequence[0].dtype).min)
            positions = torch.column_stack([inputs["start_positions"], inputs["end_positions"]])
            return SequenceClassifierOutput(loss=span_loss(logits, positions, None, None), logits=logits)
        if self.task.head == "ForTokenClassification":
            logits = model.logits_of(sequences.states(model))
        elif self.task.config.windows:
            logits = torch.stack(list(map(self._pooled, self._of_windows(sequences).split(counts))))
        else:  # One sequence's logits for the labels, or the logits of a row's choices.
            logits = self._of_first_tokens(sequences).view(len(counts), -1)
        if labels is None:  # `Trainer` has taken them, to smooth them.
            return SequenceClassifierOutput(logits=logits)
        if self.task.head == "ForSequenceClassification":
            loss = sequence_loss(logits, labels, model.config, label_count, None)
        else:
            loss = class_loss(logits, labels, label_count, None)
        return SequenceClassifierOutput(loss=loss, logits=logits)

    def _of_first_tokens(self, sequences: Sequences) -> Tensor:
        logits: Tensor = self.model.logits_of(sequences.states(self.model, sequences.starts()))
        return logits

    def _of_windows(self, windows: Sequences) -> Tensor:
        firsts = range(0, len(windows.ids), self.most_windows)
        *earlier, last = (Sequences(windows.ids[n : n + self.most_windows], windows.has_token_types) for n in firsts)
        # A tensor among its arguments tells `checkpoint` whose random numbers to draw again.
        on_device = torch.empty(0, device=self.model.device)
        parts = [
            checkpoint(lambda x, _: self._of_first_tokens(x), part, on_device, use_reentrant=False) for part in earlier
        ]
        return torch.cat([*parts, self._of_first_tokens(last)]).float()

    def _pooled(self, logits: Tensor) -> Tensor:
        """As `Task.logits` does it in NumPy."""
        if not self.task.classifies_texts:
            return logits.mean(0)
        temperature = self.task.config.temperature
        return ((temperature * logits).logsumexp(0) - math.log(len(logits))) / temperature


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
