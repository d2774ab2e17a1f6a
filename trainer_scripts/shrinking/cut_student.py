"""A student that has the teacher's embeddings and head around some of its layers.

It learns the teacher's last hidden states, and what the head makes of them. Matching inner layers too did worse in
trials, and would multiply what is kept of the teacher's.

Shapes: T = real tokens laid end to end, D = hidden size.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_config, load_model, nearest_size
from ..hardware import total_memory
from ..inference.engine import Engine, run_sequences
from ..runs.batches import Sequences
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.examples import fingerprint, texts_of
from ..tasks.shared.task import Encoded, SequenceTask
from .adapters import ModelAdapter, TaskAdapter
from .data import Batch, DistillationExample, Texts
from .student import Finished, Loss, Student, softened_divergence
from .trimming import trim

# Several times those of fine-tuning, since every feature of every token has a target.
LEARNING_RATES = {"tiny": 2e-3, "small": 6e-4, "medium": 4e-4, "base": 3e-4, "large": 1e-4}
# A model of pairs learns poorly at those rates. docs/results.md has a run at this one. Only base size was tried.
PAIR_RATES = {"tiny": 7e-4, "small": 2e-4, "medium": 1.4e-4, "base": 1e-4, "large": 3e-5}
MEMORY_SHARE = 0.25


class CutStudent(Student):
    def __init__(self, teacher: ModelAdapter, depth: int, layers: int, trims: bool) -> None:
        """The student has so many `layers` of the teacher's `depth`, and then any that only pools."""
        self.teacher, self.encoder, self.trims = teacher, teacher.reader.encoder, trims
        self.config, self.learns = load_config(teacher.loaded.name), layers < depth
        # The last layer stays, since the head reads its output. A student of one has the first, which reads the
        # embeddings. In trials, a fine-tuned model missed its lower layers most, and an embedder its upper ones.
        lower = max(1, layers - 1 if isinstance(teacher, TaskAdapter) else layers // 3)
        self.kept_layers = [*range(lower), *range(depth - layers + lower, depth)]
        self.pooling_layers = list(range(depth, self.config.num_hidden_layers))

    def encode(self, item: Any) -> Encoded:
        return self.teacher.encode(item)

    def learning_rate(self, texts: Texts) -> float:
        gives_one_answer = isinstance(self.teacher, TaskAdapter) and isinstance(self.teacher.task, SequenceTask)
        scores_pairs = gives_one_answer and len(texts_of(texts.trained[0])) == 2
        return (PAIR_RATES if scores_pairs else LEARNING_RATES)[nearest_size(self.config)]

    def described(self) -> dict[str, Any]:
        copied = " ".join(str(number + 1) for number in self.kept_layers) if self.learns else None
        return {"layers": len(self.kept_layers), "trim_vocabulary": self.trims, "copied_teacher_layers": copied}

    def new_model(self, seed: int) -> PreTrainedModel:
        model = load_model(self.teacher.loaded.name, self.teacher.loaded.head, dtype=torch.float32)
        encoder = model.base_model.encoder
        encoder.layer = nn.ModuleList(encoder.layer[number] for number in self.kept_layers + self.pooling_layers)
        model.config.num_hidden_layers = len(encoder.layer)
        return model

    def learning_part(self, model: PreTrainedModel) -> PreTrainedModel:
        model.requires_grad_(False).base_model.encoder.layer[: len(self.kept_layers)].requires_grad_(True)
        return model.base_model

    def outputs(self, model: PreTrainedModel, sequences: Sequences) -> Tensor:
        return sequences.states(model)

    def loss(self, model: PreTrainedModel, teacher: ModelAdapter, texts: Texts, sample: Batch, repeats: bool) -> Loss:
        return StateLoss(teacher, model, TeachersStates(teacher.loaded.engine, self.encoder, repeats), sample)

    def finish(self, model: PreTrainedModel, texts: Texts, scratch: Path) -> Finished:
        given, tokenizer = self.teacher.loaded.description, load_tokenizer(self.teacher.loaded.name)
        learns_labels = self.learns and isinstance(self.teacher, TaskAdapter)
        provenance, rows = given.after_learning(list(map(fingerprint, texts.trained)) if learns_labels else [])
        is_kept = provenance.pooling_layer in self.kept_layers + self.pooling_layers
        provenance = replace(provenance, pooling_layer=model.config.num_hidden_layers - 1 if is_kept else None)
        if self.trims:
            tokenizer = trim(model, tokenizer, self.encoder, texts, scratch)
        return Finished(tokenizer, provenance, rows)


class TeachersStates:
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


class StateLoss:
    """The distance between the two models' states, plus that between their heads' outputs.

    The `sample` scales each part to about 1 for a student that gives every text the mean.
    """

    def __init__(self, adapter: ModelAdapter, model: PreTrainedModel, teacher: TeachersStates, sample: Batch) -> None:
        self.adapter, self.model, self.teacher = adapter, model, teacher
        states, count = self._wanted(sample), len(sample.examples)
        # A few of RoBERTa's features are many times the size of the others, and would be all that is learned.
        variances = states.var(0)
        self.feature_weights = 1 / (variances + 0.1 * variances.mean() + 1e-6)
        outputs = adapter.head_outputs(model, states, sample)
        self.mean_tokens, self.mean_outputs = len(states) / count, max(len(outputs), 1) / count
        self.output_variance = 1.0 if adapter.gives_distributions else float(outputs.var(0).mean()) or 1.0

    def __call__(self, got: Tensor, batch: Batch) -> Tensor:
        wanted = self._wanted(batch)  # [T, D]
        state_loss = ((got - wanted).square() * self.feature_weights).mean(1).sum() / self.mean_tokens
        true, given = (self.adapter.head_outputs(self.model, states, batch) for states in (wanted, got))
        return state_loss + self._output_loss(true, given) / self.mean_outputs

    def _output_loss(self, true: Tensor, given: Tensor) -> Tensor:
        if not self.adapter.gives_distributions:
            return (given - true).square().mean(1).sum() / self.output_variance
        return softened_divergence(true, given)

    def _wanted(self, batch: Batch) -> Tensor:
        return self.teacher.states(batch.examples).to(self.model.device).float()
