"""A student that is a small pretrained model, started as `finetune` would start it. It learns the teacher's logits."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from modeling_roberta_repro.families import longest_sequence
from tokenization.errors import InputError

from ..arrays import Floats
from ..checkpoints.card import public_name
from ..checkpoints.config import FINETUNING
from ..checkpoints.description import Reading, describe
from ..checkpoints.loading import load_config, nearest_size
from ..checkpoints.older_formats import OlderRun
from ..checkpoints.provenance import Provenance
from ..checkpoints.sentence_modules import ACTIVATION_FIELDS
from ..finetuning.model import fold_in_target_scale, with_task_head
from ..finetuning.older_runs import origin_as_begun
from ..finetuning.origin import Origin
from ..inference.engine import task_logits
from ..inference.predictor import Predictor
from ..runs.batches import Sequences
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.examples import fingerprint
from ..tasks.shared.registry import tasks_that
from ..tasks.shared.task import Encoded, SequenceTask
from .adapters import ModelAdapter
from .data import Batch, Texts
from .student import Finished, Loss, Student, softened_divergence

LEARNING_RATES = {"tiny": 5e-4, "small": 1.5e-4, "medium": 8e-5, "base": 4e-5, "large": 1.5e-5}
SCALE_SAMPLE = 64


class PretrainedStudent(Student):
    """The model `name`, with its own tokenizer and a new head for the teacher's task."""

    needs_logits_alone = True

    def __init__(self, name: str, adapter: ModelAdapter, older: OlderRun | None) -> None:
        teacher = adapter.loaded
        if not isinstance(teacher, Predictor) or not isinstance(teacher.task, SequenceTask):
            able = tasks_that(lambda kind: issubclass(kind, SequenceTask))
            raise InputError(f"`student` is for {able}, and {teacher.name} is for {adapter.kind}. Leave it out.")
        if teacher.task.config.windows:
            raise InputError(
                f"{teacher.name} reads windows, which another tokenizer would cut elsewhere. Leave out `student`."
            )
        self.teacher, self.config, self.kept_layers = teacher, load_config(name), []
        if (model := describe(name)).provenance.has_template:
            raise InputError(f"{name} puts a few-shot template around its texts. Give a pretrained `student`.")

        max_length = min(teacher.encoder.max_length, longest_sequence(self.config))
        self.origin = Origin.of(model, type(teacher.task), max_length, wants_head=False)
        if older:
            self.origin = origin_as_begun(self.origin, type(teacher.task), max_length, older)
        self.origin.tokenizer.truncation_side = "left" if teacher.encoder.cuts_start else "right"
        # The student of a model that was made elsewhere counts as made elsewhere too, so both read a text alike.
        reading = Reading("library" if teacher.encoder.is_foreign else "ours", teacher.description.reading.text)
        self.encoder = TextEncoder(self.origin.tokenizer, self.config, reading)
        self.task = replace(teacher.task, encoder=self.encoder)
        self.digest = with_task_head(self.origin, self.task, [], seed=0)[1]

    def encode(self, item: Any) -> Encoded:
        return self.task.encode(item)

    def learning_rate(self, texts: Texts) -> float:
        return LEARNING_RATES[nearest_size(self.config)]

    def described(self) -> dict[str, Any]:
        return {"student": public_name(self.origin.model.name)}

    def new_model(self, seed: int) -> PreTrainedModel:
        model, teachers = with_task_head(self.origin, self.task, [], seed)[0], vars(self.teacher.config)
        copied = ["problem_type", *ACTIVATION_FIELDS, *([FINETUNING] if self.task.is_foreign else [])]
        for field in copied:
            vars(model.config).pop(field, None)
        model.config.update({field: teachers[field] for field in copied if field in teachers})
        return model

    def learning_part(self, model: PreTrainedModel) -> PreTrainedModel:
        model.base_model.embeddings.requires_grad_(False)
        return model

    def outputs(self, model: PreTrainedModel, sequences: Sequences) -> Tensor:
        logits: Tensor = model.logits_of(sequences.states(model, sequences.starts()))
        return logits

    def loss(self, model: PreTrainedModel, teacher: ModelAdapter, texts: Texts, sample: Batch, repeats: bool) -> Loss:
        assert isinstance(teacher.loaded, Predictor)
        return LogitLoss(teacher.loaded, texts, *self._scale(texts))

    def finish(self, model: PreTrainedModel, texts: Texts, scratch: Path) -> Finished:
        """It has learned its teacher's rows and its own, but has an ordinary head, and neither template nor pooling."""
        fold_in_target_scale(model, self._scale(texts))
        teachers, rows = self.teacher.description.after_learning(list(map(fingerprint, texts.trained)))
        own, rows = self.origin.model.after_learning(rows)
        provenance = Provenance(
            self.encoder.reading.rules,
            has_long_word_vectors=own.has_long_word_vectors,
            training_rows=len(rows),
            has_unrecorded_rows=own.has_unrecorded_rows or teachers.has_unrecorded_rows,
        )
        return Finished(self.origin.tokenizer, provenance, rows)

    def _scale(self, texts: Texts) -> tuple[float, float]:
        """The mean and the spread by which a teacher's numbers are standardised. Classes need none."""
        if len(self.task.labels) > 1:
            return 0.0, 1.0
        numbers = _logits_of(self.teacher, texts.trained[:SCALE_SAMPLE])
        return float(numbers.mean()), float(numbers.std()) or 1.0


class LogitLoss:
    """How far the student's logits are from the teacher's. The teacher reads a text once, when it first comes up."""

    def __init__(self, teacher: Predictor, texts: Texts, mean: float, spread: float) -> None:
        self.teacher, self.texts, self.mean, self.spread = teacher, texts, mean, spread
        self.kept: dict[int, Floats] = {}

    def __call__(self, given: Tensor, batch: Batch) -> Tensor:
        true = torch.from_numpy(self._wanted([example.number for example in batch.examples])).to(given.device)
        if true.shape[1] == 1:
            return (given - (true - self.mean) / self.spread).square().sum()
        if self.teacher.task.has_one_class:
            return softened_divergence(true, given)
        # Each label is a choice between no and yes.
        return softened_divergence(*(functional.pad(x.reshape(-1, 1), (1, 0)) for x in (true, given))) / true.shape[1]

    def _wanted(self, numbers: list[int]) -> Floats:
        if new := [number for number in numbers if number not in self.kept]:
            items = [self.texts.trained[n] if n >= 0 else self.texts.held_out[-1 - n] for n in new]
            self.kept.update(zip(new, _logits_of(self.teacher, items), strict=True))
        return np.stack([self.kept[number] for number in numbers])


def _logits_of(teacher: Predictor, items: Sequence[Any]) -> Floats:
    return np.stack(task_logits(teacher.engine, teacher.task, [teacher.task.encode(x).sequences[0] for x in items]))
