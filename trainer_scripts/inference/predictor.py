"""A fine-tuned model's predictions and scores."""

import importlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from tokenization.errors import InputError, needs_full_install

from ..declarations import takes
from ..files.columns import Columns
from ..files.in_memory import located
from ..files.table import Row
from ..settings import EvaluateSettings, PredictorSettings, PredictSettings
from ..tasks.shared.reader import RowList
from ..tasks.shared.registry import load_task, tasks_that
from ..tasks.shared.task import Prediction, Task
from .answers import Answers, marked, warn_of_truncation
from .engine import by_example, task_logits
from .evaluation import CLAIMS_ABOUT_NEW_ROWS, Evaluation, are_learned, new_to, run_examples, scores_of
from .loaded import LoadedModel

log = logging.getLogger(__name__)


class Predictor(LoadedModel):
    """Runs any RoBERTa that is fine-tuned for one of the tasks, here or elsewhere."""

    @takes(PredictorSettings)
    def __init__(self, settings: PredictorSettings) -> None:
        super().__init__(settings)
        self.task = load_task(self.description).with_windows(settings.windows)
        self.encoder = self.task.encoder

    @classmethod
    @takes(PredictorSettings)
    def from_pretrained(cls, settings: PredictorSettings) -> Self:
        """Load a fine-tuned model."""
        return cls(settings).load()

    @takes(PredictSettings)
    def predict(self, settings: PredictSettings) -> RowList[Any]:
        """Return a list with a prediction for each row, or None for a row without text."""
        answers = self.stream(settings)
        return RowList((prediction for _, chunk in answers for prediction in chunk), answers.assumed)

    @takes(EvaluateSettings)
    def evaluate(self, settings: EvaluateSettings) -> Evaluation:
        """Score the model on labelled rows. Any that it was trained on are left out, and counted.

        Given its training rows alone, it reports how well it fits them, and sets `trained_on`.

        A classifier's rows with a label that it lacks are `out_of_scope`. `best_threshold` gets the most rows right,
        with those weighed as at least a fifth of all, since labelled sets tend to have few. Under a `threshold`,
        `accuracy`, `f1` and `matthews` are over the other rows, and count a rejected one as wrong. In
        `calibration_error` and `automation`, a row out of scope is a wrong answer.
        """
        with needs_full_install("evaluate"):  # Now, and not after the model has run.
            importlib.import_module("sklearn.metrics")
        task = self.task.with_windows(settings.windows).with_threshold(settings.threshold)
        reader = task.reader(names=settings.labels or (), takes_unknown_labels=True)
        reader, rows = reader.read([located(settings.rows, "rows")], Columns.of(settings), settings.encoding)
        task, is_fit = reader.task, all(are_learned(self.description, rows))
        examples = rows if is_fit else new_to(self.description, rows)
        answered = run_examples(self.engine, task, examples)
        truncated = marked(x.encoded.truncated for x in answered)
        warn_of_truncation(truncated, len(examples), task.encoder, task.could_take_windows)
        scores = scores_of(task, answered)
        if is_fit:
            scores = {name: x for name, x in scores.items() if name not in CLAIMS_ABOUT_NEW_ROWS}
            scores["trained_on"] = len(rows)
        counts = {"left_out": len(rows) - len(examples) or None, "assumed": rows.assumed}
        evaluation = Evaluation.of_json({"task": task.name, **scores, **counts})
        for doubt in evaluation.doubts():
            log.warning(doubt)
        return evaluation

    def stream(
        self, settings: PredictSettings, check_row: Callable[[Row], None] | None = None
    ) -> Answers[list[Prediction | None]]:
        """`predict`, a chunk of rows at a time."""
        task = self.task.with_windows(settings.windows).with_threshold(settings.threshold)
        reader, columns = task.reader(), Columns.of(settings)
        reader.check_roles(columns)
        if settings.probabilities and not task.gives_probabilities:
            able = tasks_that(lambda kind: kind.gives_probabilities)
            raise InputError(f"`probabilities` is for {able}, and this is {task.name}. Leave it out.")

        def answer(inputs: list[Any]) -> tuple[list[Prediction | None], list[bool]]:
            found = self.predict_inputs(task, inputs, settings.probabilities)
            return found, [prediction is not None and prediction.truncated for prediction in found]

        rows = reader.input_rows(settings.rows, columns, settings.encoding)
        return Answers(rows, answer, task.encoder, task.could_take_windows, check_row)

    def predict_inputs(self, task: Task, inputs: Sequence[Any], probabilities: bool) -> list[Prediction | None]:
        """Encode, run and decode inputs that have been read from their rows."""
        filled = [texts for texts in inputs if texts is not None]
        encoded = task.encode_all(filled)
        outputs = by_example(encoded, partial(task_logits, self.engine, task))
        decoded: Iterator[Any] = map(task.decode, filled, encoded, outputs)
        if task.gives_probabilities and not probabilities:
            decoded = (replace(prediction, probabilities=None) for prediction in decoded)
        return [None if texts is None else next(decoded) for texts in inputs]
