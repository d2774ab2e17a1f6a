"""A fine-tuned model's predictions and scores."""

from collections.abc import Sequence
from typing import Any

from tokenization.tables.columns import Columns
from tokenization.tables.in_memory import Rows, located

from ..settings import Place, gathered
from ..tasks.registry import load_task
from ..tasks.task import Prediction
from .batching import CHUNK_ROWS, in_chunks, run_encoded
from .evaluation import Evaluation, score_examples
from .loaded import Loaded


class Predictor(Loaded):
    """For any RoBERTa that is fine-tuned for one of the five tasks.

    `rows` are a path, a Hub name, a list, a `DataFrame` or a `Dataset`. The keywords name their columns.
    """

    def __init__(self, model: Place, device: str | None = None, precision: str | None = None) -> None:
        super().__init__(model, device, precision)
        self.task = load_task(self.name)
        self.encoder = self.task.encoder

    def predict(
        self,
        rows: Rows,
        *,
        text: str | None = None,
        text_pair: str | None = None,
        choices: Sequence[str] | None = None,
        encoding: str | None = None,
    ) -> list[Any]:
        """A prediction for each row, or None if it has no text. In a list, a row is a text, a pair or a mapping."""
        self.task.check_roles(flags := gathered(Columns, locals()))
        chunks = in_chunks(self.task.all_inputs(rows, flags, encoding), CHUNK_ROWS, "Predicting")
        return [prediction for chunk in chunks for prediction in self.predict_inputs(chunk)]

    def evaluate(
        self,
        rows: Rows,
        *,
        text: str | None = None,
        text_pair: str | None = None,
        choices: Sequence[str] | None = None,
        label: str | Sequence[str] | None = None,
        encoding: str | None = None,
    ) -> Evaluation:
        _, examples = self.task.read(located(rows, "rows"), gathered(Columns, locals()), encoding)
        return Evaluation.of_json({"task": self.task.name, **score_examples(self.model, self.task, examples)})

    def predict_inputs(self, inputs: Sequence[Any]) -> list[Prediction | None]:
        texts = [texts for texts in inputs if texts is not None]
        encoded = list(map(self.task.encode, texts))
        decoded = map(self.task.decode, texts, encoded, run_encoded(self.model, encoded, self.task.outputs))
        return [None if texts is None else next(decoded) for texts in inputs]
