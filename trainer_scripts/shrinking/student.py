"""The student: the teacher's embeddings and head, around some of its layers."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel

from ..checkpoints.loading import load_model
from .subjects import Subject, TaskModel


def whole_model(subject: Subject) -> PreTrainedModel:
    return load_model(subject.loaded.name, subject.loaded.head, dtype=torch.float32)


def layers_to_keep(subject: Subject, depth: int, layers: int) -> list[int]:
    """One run of layers is cut out. The last stays, since only its output is in the terms that the head reads.
    A student of one layer has the first, which alone can read the embeddings.

    In trials, a fine-tuned model missed its lower layers most, and an embedder its upper ones.
    """
    lower = max(1, layers - 1 if isinstance(subject, TaskModel) else layers // 3)
    return [*range(lower), *range(depth - layers + lower, depth)]


def with_layers(model: PreTrainedModel, kept: list[int]) -> PreTrainedModel:
    encoder = model.base_model.encoder
    encoder.layer = nn.ModuleList(encoder.layer[number] for number in kept)
    model.config.num_hidden_layers = len(kept)
    return model


def ready_to_learn(student: PreTrainedModel) -> PreTrainedModel:
    """Only the layers learn, so words that the texts lack keep their meaning. Dropout would only blur the targets."""
    student.requires_grad_(False).base_model.encoder.requires_grad_(True)
    for module in student.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return student


def restore(student: PreTrainedModel, checkpoint: Path) -> None:
    student.base_model.load_state_dict(load_file(checkpoint / "model.safetensors"))
