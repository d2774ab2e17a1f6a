"""A fine-tuned model's predictions and scores."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tokenization.errors import InputError

from ..files.columns import Columns
from ..files.in_memory import Rows, located
from ..settings import Place, gathered, setting
from ..tasks.shared.reader import FromTable
from ..tasks.shared.registry import load_task
from ..tasks.shared.task import Prediction, Task
from .batching import CHUNK_ROWS, in_chunks, run_encoded
from .evaluation import Evaluation, run_examples, scores_of
from .loaded import Loaded, marked, warn_of_blanks, warn_of_truncation

log = logging.getLogger(__name__)


class Predictor(Loaded):
    """For any RoBERTa that is fine-tuned for one of the five tasks.

    `rows` are a path, a Hub name, a list, a `DataFrame` or a `Dataset`. The keywords name their columns.
    """

    def __init__(
        self, model: Place, device: str | None = None, precision: str | None = None, windows: bool = False
    ) -> None:
        super().__init__(model, device, precision, windows=windows)
        self.task = load_task(self.name).with_windows(windows)
        self.encoder = self.task.encoder

    def predict(
        self,
        rows: Rows,
        *,
        text: str | None = None,
        text_pair: str | None = None,
        choices: Sequence[str] | None = None,
        encoding: str | None = None,
        probabilities: bool = False,
        windows: bool = False,
    ) -> FromTable[Any]:
        """A prediction for each row, or None if it has no text. In a list, a row is a text, a pair or a mapping."""
        task, flags = self.task.with_windows(windows), gathered(Columns, locals())
        check_request(task, flags, probabilities)
        warn_of_blanks(inputs := task.all_inputs(rows, flags, encoding))
        chunks = in_chunks(inputs, CHUNK_ROWS, "Predicting")
        found = [prediction for chunk in chunks for prediction in self.predict_inputs(task, chunk, probabilities)]
        warn_of_truncation(
            marked(bool(x and x.truncated) for x in found), len(found), task.encoder, task.could_take_windows
        )
        return FromTable(found, inputs.assumed)

    def evaluate(
        self,
        rows: Rows,
        *,
        text: str | None = None,
        text_pair: str | None = None,
        choices: Sequence[str] | None = None,
        label: str | Sequence[str] | None = None,
        labels: Sequence[str] | None = None,
        encoding: str | None = None,
        windows: bool = False,
    ) -> Evaluation:
        """Score labelled rows. `labels` names the classes that a file's numbers 0, 1 and so on stand for."""
        task = self.task.with_windows(windows).told(setting("labels", labels))
        _, examples = task.read(located(rows, "rows"), gathered(Columns, locals()), encoding)
        encoded, outputs = run_examples(self.model, task, examples)
        warn_of_truncation(marked(x.truncated for x in encoded), len(examples), task.encoder, task.could_take_windows)
        scores = scores_of(task, examples, encoded, outputs)
        evaluation = Evaluation.of_json({"task": task.name, **scores, "assumed": examples.assumed})
        for doubt in evaluation.doubts():
            log.warning(doubt)
        return evaluation

    def predict_inputs(self, task: Task, inputs: Sequence[Any], probabilities: bool) -> list[Prediction | None]:
        texts = [texts for texts in inputs if texts is not None]
        encoded = list(map(task.encode, texts))
        decoded: Iterator[Any] = map(task.decode, texts, encoded, run_encoded(self.model, encoded, task.outputs))
        if task.gives_probabilities and not probabilities:
            decoded = (replace(prediction, probabilities=None) for prediction in decoded)
        return [None if texts is None else next(decoded) for texts in inputs]


def check_request(task: Task, flags: Columns, probabilities: bool) -> None:
    task.check_roles(flags)
    if probabilities and not task.gives_probabilities:
        raise InputError(
            f"`probabilities` is for the tasks classify and choice, and this is {task.name}. Leave it out."
        )
