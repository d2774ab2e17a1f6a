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
from ..inference.engine import Engine, run_sequences
from ..runs.batches import padded, padded_batch
from ..tasks.shared.encoding import TextEncoder
from .adapters import ModelAdapter
from .data import DistillationExample

TEMPERATURE = 2.0

MEMORY_SHARE = 0.25


def softened_divergence(true: Tensor, given: Tensor) -> Tensor:
    """The summed Kullback-Leibler divergence between rows of logits, at a raised temperature (Hinton et al., 2015)."""
    true, given = ((logits / TEMPERATURE).log_softmax(1) for logits in (true, given))
    return functional.kl_div(given, true, reduction="sum", log_target=True) * TEMPERATURE**2


class Teacher:
    """Gives the teacher's last hidden states, and keeps them for the next pass while they fit.

    All are rounded to fp16, so that keeping them changes nothing.
    """

    def __init__(self, engine: Engine, encoder: TextEncoder, keeps_states: bool) -> None:
        self.engine, self.encoder, self.kept = engine, encoder, dict[int, Tensor]()
        memory = total_memory(torch.device("cpu")) / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.room = MEMORY_SHARE * memory if keeps_states else 0

    def states(self, examples: Sequence[DistillationExample]) -> Tensor:
        """[T, D], with the sequences laid end to end."""
        new = {example.number: example.ids for example in examples if example.number not in self.kept}
        found = dict(zip(new, self._run(list(new.values())), strict=True)) if new else {}
        for number, states in found.items():
            if self.room >= states.nbytes:
                self.kept[number], self.room = states, self.room - states.nbytes
        parts = [(found if example.number in found else self.kept)[example.number] for example in examples]
        return torch.cat(parts)

    def _run(self, sequences: list[list[int]]) -> list[Tensor]:
        found = run_sequences(self.engine, self.encoder, sequences, "states", None)
        return [torch.from_numpy(states).half() for states in found]


class Loss:
    """The distance between the two models' states, plus that between their heads' outputs.

    The `sample` scales each part to about 1 for a student that gives every text the mean.
    """

    def __init__(
        self, adapter: ModelAdapter, model: PreTrainedModel, teacher: Teacher, sample: Sequence[DistillationExample]
    ) -> None:
        self.adapter, self.model, self.teacher = adapter, model, teacher
        states, (real, asked) = self._wanted(sample), self._masks(sample)
        # A few of RoBERTa's features are many times the size of the others, and would be all that is learned.
        variances = states.var(0)
        self.feature_weights = 1 / (variances + 0.1 * variances.mean() + 1e-6)
        outputs = self.adapter.head_outputs(self.model, states, real, asked)
        self.mean_tokens, self.mean_outputs = len(states) / len(sample), max(len(outputs), 1) / len(sample)
        self.output_variance = 1.0 if self.adapter.gives_distributions else float(outputs.var(0).mean()) or 1.0

    def summed(self, encoder: nn.Module, examples: Sequence[DistillationExample]) -> Tensor:
        """The sum over the examples, so that a step is the same however it is split."""
        wanted, (real, asked) = self._wanted(examples), self._masks(examples)
        batch = padded_batch([example.ids for example in examples], self.teacher.encoder)
        batch = {name: tensor.to(self.model.device) for name, tensor in batch.items()}
        got = encoder(**batch).last_hidden_state[real].float()  # [T, D]
        state_loss = ((got - wanted).square() * self.feature_weights).mean(1).sum() / self.mean_tokens
        true, given = (self.adapter.head_outputs(self.model, states, real, asked) for states in (wanted, got))
        return state_loss + self._output_loss(true, given) / self.mean_outputs

    def _output_loss(self, true: Tensor, given: Tensor) -> Tensor:
        if not self.adapter.gives_distributions:
            return (given - true).square().mean(1).sum() / self.output_variance
        return softened_divergence(true, given)

    def _wanted(self, examples: Sequence[DistillationExample]) -> Tensor:
        return self.teacher.states(examples).to(self.model.device).float()

    def _masks(self, examples: Sequence[DistillationExample]) -> tuple[Tensor, Tensor]:
        """[S, L] twice: the real tokens, and those whose outputs are compared."""
        marks = padded([example.asked for example in examples], -1).long().to(self.model.device)
        return marks >= 0, marks == 1
