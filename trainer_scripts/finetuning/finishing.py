"""What is done with the trained model and the scored rows: calibrating, and the spread of a score."""

import torch
from scipy import stats
from transformers import PreTrainedModel

from ..inference.evaluation import run_examples, scores_of
from ..tasks.confidence import as_choices, fitted_temperature
from ..tasks.label_sets import Marks, as_matrix
from ..tasks.metrics import Scores
from ..tasks.task import Example, Task


@torch.no_grad()
def calibrated(model: PreTrainedModel, task: Task, examples: list[Example]) -> tuple[float, Scores]:
    """Fold a temperature into the last layer. Returns it, and the scores after it."""
    layer = getattr(model.classifier, "out_proj", model.classifier)
    encoded, outputs = run_examples(model.eval(), task, examples)
    targets = [example.target for example in examples]

    def pooled(temperature: float) -> tuple[torch.Tensor, list[int]]:
        logits = torch.stack([task.logits([x / temperature for x in rows]) for rows in outputs])
        return as_choices(logits, as_matrix(targets)) if isinstance(targets[0], Marks) else (logits, targets)

    temperature = fitted_temperature(pooled)
    for parameter in layer.parameters():
        parameter /= temperature
    return temperature, scores_of(task, examples, encoded, [[x / temperature for x in rows] for rows in outputs])


def accuracy_interval(scores: Scores) -> list[float]:
    """Wilson's, at 95%. It allows for the choice of scored rows, and not for that of the training rows."""
    trial = stats.binomtest(round(scores["accuracy"] * scores["examples"]), scores["examples"])
    return [round(float(end), 4) for end in trial.proportion_ci(method="wilson")]
