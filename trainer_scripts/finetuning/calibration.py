"""Calibrating a trained model's probabilities."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..inference.evaluation import run_examples
from ..tasks.confidence import as_choices, fitted_temperature
from ..tasks.label_sets import Marks, as_matrix
from ..tasks.task import Example, Task


@torch.no_grad()
def calibrate(model: PreTrainedModel, task: Task, examples: list[Example]) -> float:
    """Fit a temperature to the examples, fold it into the last layer, and return it."""
    outputs, targets = run_examples(model, task, examples)[1], [example.target for example in examples]
    marks = as_matrix(targets) if isinstance(targets[0], Marks) else None

    def pooled(temperature: float) -> tuple[Tensor, Tensor]:
        logits = torch.stack([task.logits([x / temperature for x in rows]) for rows in outputs])
        return (logits, torch.tensor(targets)) if marks is None else as_choices(logits, marks)

    temperature = fitted_temperature(pooled)
    for parameter in getattr(model.classifier, "out_proj", model.classifier).parameters():
        parameter /= temperature
    return temperature
