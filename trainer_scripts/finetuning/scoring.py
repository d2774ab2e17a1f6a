"""Scoring the trained model, and calibrating its probabilities by one temperature that changes no answer."""

import functools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from ..files import folders
from ..files.writers import RowWriter
from ..inference.engine import Engine
from ..inference.evaluation import run_examples, scores_of
from ..inference.predictor import Predictor
from ..inference.torch_engine import TorchEngine
from ..runs.folder import RunFolder
from ..tasks.classify import IMPOSSIBLE
from ..tasks.shared.confidence import Confidences, cross_fitted_error, fitted_temperature
from ..tasks.shared.examples import Example, texts_of
from ..tasks.shared.metrics import Scores
from ..tasks.shared.task import Answered, Task
from .data import FinetuningData
from .loss import class_counts
from .model import apply_temperature, shift_logits

SPREAD_ROWS = 64
MISTAKES_FILE = "mistakes.csv"


def calibrate(model: PreTrainedModel, task: Task, answered: list[Answered]) -> tuple[Task, list[Answered], Scores]:
    """Fit the model's temperature to answers on rows that it has not learned. Returns them as they then are."""

    @functools.lru_cache(maxsize=32)
    def confidences_at(temperature: float) -> Confidences:
        scaled_task, scaled = at_temperature(task, answered, temperature)
        return scaled_task.confidences(scaled)

    temperature = fitted_temperature(confidences_at)
    apply_temperature(model, temperature)
    calibrated = at_temperature(task, answered, temperature)
    scores = scores_of(*calibrated)
    if "calibration_error" in scores:  # The one score that a temperature flatters on its own rows.
        scores["calibration_error"] = cross_fitted_error(confidences_at)
    return *calibrated, scores | {"temperature": temperature}


def at_temperature(task: Task, answered: list[Answered], temperature: float) -> tuple[Task, list[Answered]]:
    scaled = [x._replace(outputs=[logits / temperature for logits in x.outputs]) for x in answered]
    return task.at_temperature(temperature), scaled


def balance_classes(model: PreTrainedModel, data: FinetuningData, answered: list[Answered]) -> list[Answered]:
    """Take the classes' frequencies out of the model's odds (Menon et al., 2021), and out of these answers."""
    shares = (class_counts(data.task, data.trained) + 1) / (len(data.trained) + 2)
    shift = -np.log(shares if data.task.has_one_class else shares / (1 - shares)).astype(np.float32)
    shift_logits(model, shift)
    return [x._replace(outputs=[logits + shift for logits in x.outputs]) for x in answered]


def logit_spread(engine: Engine, task: Task, data: FinetuningData) -> float:
    """How far apart a model puts the classes of a training row. Training raises that far more than it should."""
    examples = [*data.trained, *data.names]
    answered = run_examples(engine, task, examples[:: math.ceil(len(examples) / SPREAD_ROWS)])
    return max(float(np.mean([task.logits(x.outputs).std() for x in answered])), 1e-6)


def restore_spread(model: PreTrainedModel, data: FinetuningData, spread: float) -> float:
    """In place of calibrating, make a classifier about as sure as it was before training. Returns the temperature."""
    temperature = logit_spread(TorchEngine(model), data.task, data) / spread
    apply_temperature(model, temperature)
    return temperature


def score_before(given: Predictor, task: Task, examples: list[Example]) -> dict[str, float]:
    """The main score of the model as the user gave it. It gets the labels that `task` has added wrong."""
    answered = run_examples(given.engine, given.task, examples)
    if task.has_named_labels and (added := len(task.labels) - len(given.task.labels)):
        widths = [*[(0, 0)] * (answered[0].outputs[0].ndim - 1), (0, added)]
        for x in answered:
            x.outputs[:] = [np.pad(logits, widths, constant_values=IMPOSSIBLE) for logits in x.outputs]
    scores = replace(task, encoder=given.encoder, config=given.task.config).score(answered)
    return {task.main_score: scores[task.main_score]}


def mistakes_file(folder: RunFolder) -> Path:
    """It quotes the rows' texts, so it lies where nothing is uploaded from."""
    return folder.work / MISTAKES_FILE


def write_mistakes(folder: RunFolder, task: Task, answered: list[Answered]) -> None:
    """Write the surest first: those are the likeliest to have a wrong label. With none, there is no file."""
    rows: list[dict[str, Any]] = []
    for example, item, logits in answered:
        if mistake := task.mistake(example, item, logits):
            texts = {f"text_{n}" if n > 1 else "text": x for n, x in enumerate(texts_of(example.inputs), 1)}
            found = {"label": mistake.label, "predicted": mistake.predicted, task.mistake_size: mistake.size}
            rows.append({**texts, **found, "place": example.place})
    if not rows:
        return
    rows.sort(key=lambda row: -row[task.mistake_size])
    with folders.scratch_folder(folder.scratch / "mistakes", folder.path) as scratch:
        staging = folders.new_staging(scratch)
        RowWriter(mistakes_file(folder)).write([rows], staging / MISTAKES_FILE)
        folders.publish(staging, folder.work, MISTAKES_FILE)
