"""A student that is a small pretrained model with its own tokenizer. It shares only the task with its teacher, and so
it learns the teacher's logits alone.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from modeling_roberta_repro.families import longest_sequence
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..arrays import Floats
from ..checkpoints.config import FINETUNING
from ..checkpoints.description import Reading, describe
from ..checkpoints.loading import load_config, load_weights
from ..checkpoints.provenance import Provenance
from ..checkpoints.sentence_modules import ACTIVATION_FIELDS
from ..checkpoints.shapes import check_none_missing
from ..inference.engine import task_logits
from ..inference.predictor import Predictor
from ..runs.batches import padded_batch
from ..runs.starting_model import draw_new_head, drop_pooling_layer, with_text_settings
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.registry import tasks_that
from ..tasks.shared.task import Encoded, SequenceTask
from .adapters import ModelAdapter
from .data import DistillationExample, Texts
from .loss import softened_divergence

SCALE_SAMPLE = 64


class PretrainedStudent:
    """The model `name`, with a new head for the teacher's task."""

    def __init__(self, name: str, adapter: ModelAdapter, is_current: bool) -> None:
        """`is_current` is false for an `OlderRun`."""
        teacher = adapter.loaded
        if not isinstance(teacher, Predictor) or not isinstance(teacher.task, SequenceTask):
            able = tasks_that(lambda kind: issubclass(kind, SequenceTask))
            raise InputError(f"`student` is for {able}, and {teacher.name} is for {adapter.kind}. Leave it out.")
        if teacher.task.config.windows:
            raise InputError(
                f"{teacher.name} reads windows, which another tokenizer would cut elsewhere. Leave out `student`."
            )
        self.name, self.teacher, self.config, self.origin = name, teacher, load_config(name), describe(name)
        if self.origin.provenance.has_template:
            raise InputError(f"{name} puts a few-shot template around its texts. Give a pretrained `student`.")
        self.tokenizer = load_tokenizer(name)
        self.tokenizer.model_max_length = min(teacher.encoder.max_length, longest_sequence(self.config))
        self.tokenizer.truncation_side = "left" if teacher.encoder.cuts_start else "right"
        if is_current:
            self.tokenizer = with_text_settings(self.tokenizer, self.origin, with_prompt=True)
        self.drops_pooling_layer = is_current and self.origin.provenance.pooling_layer is not None
        # The student of a model that was made elsewhere counts as made elsewhere too, so both read a text alike.
        is_foreign = teacher.task.is_foreign
        reading = Reading("library" if teacher.encoder.is_foreign else "ours", teacher.description.reading.text)
        self.task = replace(teacher.task, encoder=TextEncoder(self.tokenizer, self.config, reading))
        for field in (FINETUNING, *ACTIVATION_FIELDS):
            self.config.__dict__.pop(field, None)
        own = {field: getattr(teacher.config, field) for field in ACTIVATION_FIELDS if hasattr(teacher.config, field)}
        own |= {field: x for field, x in self.task.config_fields().items() if not (is_foreign and field == FINETUNING)}
        self.config.update(own | {"problem_type": teacher.config.problem_type})

    def encode(self, item: Any) -> Encoded:
        return self.task.encode(item)

    def new_model(self, seed: int) -> PreTrainedModel:
        torch.manual_seed(seed)
        options = {"config": copy.deepcopy(self.config), "dtype": torch.float32, "ignore_mismatched_sizes": True}
        model, missing = load_weights(self.name, self.task.head, **options)
        check_none_missing(self.name, [key for key in missing if not key.startswith("classifier.")])
        if self.drops_pooling_layer:
            drop_pooling_layer(model)
        draw_new_head(model, self.origin)
        return model

    def provenance(self, teachers: Provenance, rows: frozenset[int]) -> tuple[Provenance, frozenset[int]]:
        """It has learned its teacher's rows and its own, but has an ordinary head, and neither template nor pooling."""
        own, rows = self.origin.after_learning(rows)
        return Provenance(
            self.task.encoder.reading.rules,
            has_long_word_vectors=own.has_long_word_vectors,
            training_rows=len(rows),
            has_unrecorded_rows=own.has_unrecorded_rows or teachers.has_unrecorded_rows,
        ), rows

    def scale(self, texts: Texts) -> tuple[float, float]:
        """The mean and the spread by which a teacher's numbers are standardised. Classes need none."""
        if len(self.task.labels) > 1:
            return 0.0, 1.0
        numbers = teachers_logits(self.teacher, texts.trained[:SCALE_SAMPLE])
        return float(numbers.mean()), float(numbers.std()) or 1.0

    @torch.no_grad()
    def fold_in_scale(self, model: PreTrainedModel, texts: Texts) -> None:
        mean, spread = self.scale(texts)
        model.classifier.out_proj.weight.mul_(spread)
        model.classifier.out_proj.bias.mul_(spread).add_(mean)


def teachers_logits(teacher: Predictor, items: Sequence[Any]) -> Floats:
    return np.stack(task_logits(teacher.engine, teacher.task, [teacher.task.encode(x).sequences[0] for x in items]))


class LogitLoss:
    """How far the student's logits are from the teacher's. The teacher reads a text once, when it first comes up."""

    def __init__(self, student: PretrainedStudent, teacher: Predictor, texts: Texts, device: torch.device) -> None:
        self.task, self.teacher, self.texts, self.device = student.task, teacher, texts, device
        (self.mean, self.spread), self.kept = student.scale(texts), dict[int, Floats]()

    def summed(self, model: nn.Module, examples: Sequence[DistillationExample]) -> Tensor:
        batch = padded_batch([example.ids for example in examples], self.task.encoder)
        given = model(**{name: tensor.to(self.device) for name, tensor in batch.items()}).logits.float()
        true = torch.from_numpy(self._wanted([example.number for example in examples])).to(self.device)
        if len(self.task.labels) == 1:
            return (given - (true - self.mean) / self.spread).square().sum()
        if self.task.has_one_class:
            return softened_divergence(true, given)
        # Each label is a choice between no and yes.
        return softened_divergence(*(functional.pad(x.reshape(-1, 1), (1, 0)) for x in (true, given))) / true.shape[1]

    def _wanted(self, numbers: list[int]) -> Floats:
        if new := [number for number in numbers if number not in self.kept]:
            items = [self.texts.trained[n] if n >= 0 else self.texts.held_out[-1 - n] for n in new]
            self.kept.update(zip(new, teachers_logits(self.teacher, items), strict=True))
        return np.stack([self.kept[number] for number in numbers])
