"""How far the student's last hidden states, and what the head makes of them, are from the teacher's.

Matching inner layers too did worse in trials, and would multiply what is kept of the teacher's.

Shapes: S = sequences, L = padded length, T = real tokens laid end to end, D = hidden size.
"""

import os
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from ..hardware import total_memory
from ..inference.batching import as_batch, checked, padded
from ..tasks.shared.encoding import TextEncoder
from .adapters import Subject, TaskModel, VectorModel
from .data import Lesson

TEMPERATURE = 2.0

MEMORY_SHARE = 0.25


class Teacher:
    """States are kept for the next pass while they fit. All are rounded alike, so that keeping them changes nothing."""

    def __init__(self, frozen: PreTrainedModel, encoder: TextEncoder, keeps_states: bool) -> None:
        self.model, self.encoder, self.kept = frozen, encoder, dict[int, Tensor]()
        memory = total_memory(torch.device("cpu")) / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.room = MEMORY_SHARE * memory * keeps_states

    def states(self, lessons: Sequence[Lesson]) -> Tensor:
        """[T, D], with the sequences laid end to end."""
        new = {lesson.number: lesson.ids for lesson in lessons if lesson.number not in self.kept}
        found = dict(zip(new, self._run(list(new.values())), strict=True)) if new else {}
        for number, states in found.items():
            if self.room >= states.nbytes:
                self.kept[number], self.room = states, self.room - states.nbytes
        parts = [(found if lesson.number in found else self.kept)[lesson.number] for lesson in lessons]
        return torch.cat(parts).to(self.model.device).float()

    @torch.no_grad()
    def _run(self, sequences: list[list[int]]) -> list[Tensor]:
        batch = as_batch(sequences, self.model.config.pad_token_id, self.model.device)
        states = self.model(**self.encoder.with_token_types(batch)).last_hidden_state
        states = checked(states[batch["attention_mask"] == 1], self.model)
        return [part.half() for part in states.split(list(map(len, sequences)))]


class Loss:
    """Near 1 for each of its two parts, if a student gives every text the mean. The `sample` sets those scales."""

    def __init__(self, subject: Subject, model: PreTrainedModel, teacher: Teacher, sample: Sequence[Lesson]) -> None:
        self.subject, self.model, self.teacher = subject, model, teacher
        has_classes = isinstance(subject, TaskModel) and subject.task.has_one_class
        self.compares_distributions = has_classes or subject.kind in ("tag", "qa", "fill-mask")
        states, (real, asked) = teacher.states(sample), self._masks(sample)
        # A few of RoBERTa's features are many times the size of the others, and would be all that is learned.
        variances = states.var(0)
        self.feature_weights = 1 / (variances + 0.1 * variances.mean() + 1e-6)
        outputs = self._outputs(states, real, asked)
        self.tokens, self.outputs = len(states) / len(sample), max(len(outputs), 1) / len(sample)
        self.output_variance = 1.0 if self.compares_distributions else float(outputs.var(0).mean()) or 1.0

    def summed(self, encoder: nn.Module, lessons: Sequence[Lesson]) -> Tensor:
        """Over the lessons, so that a step is the same however it is divided."""
        wanted, (real, asked) = self.teacher.states(lessons), self._masks(lessons)
        batch = as_batch([lesson.ids for lesson in lessons], self.model.config.pad_token_id, self.model.device)
        got = encoder(**self.teacher.encoder.with_token_types(batch)).last_hidden_state[real].float()  # [T, D]
        of_states = ((got - wanted).square() * self.feature_weights).mean(1).sum() / self.tokens
        true, given = (self._outputs(states, real, asked) for states in (wanted, got))
        return of_states + self._of_outputs(true, given) / self.outputs

    def _of_outputs(self, true: Tensor, given: Tensor) -> Tensor:
        if not self.compares_distributions:
            return (given - true).square().mean(1).sum() / self.output_variance
        true, given = ((logits / TEMPERATURE).log_softmax(1) for logits in (true, given))
        return functional.kl_div(given, true, reduction="sum", log_target=True) * TEMPERATURE**2

    def _outputs(self, last: Tensor, real: Tensor, asked: Tensor) -> Tensor:
        """From [T, D], a row for each vector, number or distribution."""
        model, kind = self.model, self.subject.kind
        if kind in ("tag", "fill-mask"):
            return (model.classifier if kind == "tag" else model.lm_head)(last[asked[real]])
        states = last.new_zeros(*real.shape, last.shape[1]).index_put((real,), last)  # [S, L, D]
        if isinstance(self.subject, VectorModel):
            return self.subject.loaded.modules.vectors(states, real.long()).to(last.device)
        if kind == "qa":
            return model.qa_outputs(states).masked_fill(~real[:, :, None], -1e4).transpose(1, 2).flatten(0, 1)
        return model.classifier(model.base_model.pooler(states) if kind == "choice" else states)

    def _masks(self, lessons: Sequence[Lesson]) -> tuple[Tensor, Tensor]:
        marks = padded([lesson.asked for lesson in lessons], -1).long().to(self.model.device)
        return marks >= 0, marks == 1
