"""Serving a fine-tuned model."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tokenization.errors import InputError

from ..arrays import Floats
from ..files.columns import Columns
from ..inference.engine import task_logits
from ..inference.evaluation import Outputs
from ..inference.predictor import Predictor
from ..tasks.shared.task import QUESTION, SENTENCE, Encoded, SequenceTask
from . import requests
from .limits import Refusal, check_characters, check_count
from .service import Service, Work

Respond = Callable[[list[Any], list[Encoded], Outputs], Any]  # From the inputs, their ids and their logits.


class Predicting(Service):
    loaded: Predictor

    def __init__(self, loaded: Predictor) -> None:
        self.task = task = replace(loaded.task, answers_blanks=True)
        examples: dict[str, Any] = {"/": {"inputs": (example := task.example_input())}}
        if isinstance(task, SequenceTask):
            examples["/predict"] = {"inputs": list(example.values()) if isinstance(example, dict) else example}
            if task.is_reranker:
                examples["/rerank"] = {"query": QUESTION, "texts": [SENTENCE, "It rained."]}
        super().__init__(loaded, examples)

    def model_type(self) -> dict[str, Any]:
        names = {name: self.task.config_fields()[name] for name in ("id2label", "label2id")}
        return {"reranker" if "/rerank" in self.examples else "classifier": names}

    def predict(self, request: requests.Predict) -> Work:
        def respond(_: Any, encoded: list[Encoded], outputs: Outputs) -> Any:
            found = self._label_scores(encoded, outputs, request.raw_scores)
            return found if request.is_batch else found[0]

        return self._work([tuple(texts) for texts in request.batch], request, respond)

    def rerank(self, request: requests.Rerank) -> Work:
        def respond(_: Any, encoded: list[Encoded], outputs: Outputs) -> Any:
            ranks = []
            for number, [found] in enumerate(self._label_scores(encoded, outputs, request.raw_scores)):
                text = {"text": request.texts[number]} if request.return_text else {}
                ranks.append({"index": number, **text, "score": found["score"], **encoded[number].truncation_mark()})
            return sorted(ranks, key=lambda rank: -rank["score"])

        return self._work([(request.query, text) for text in request.texts], request, respond)

    def infer(self, request: requests.Infer) -> Work:
        gives_scores = isinstance(self.task, SequenceTask)
        request.check_asks_only(*self.task.hub_parameters, *["raw_scores"] * gives_scores)
        parameters = (request.parameters or requests.Parameters()).model_dump(exclude_defaults=True)
        if request.raw_scores and parameters.setdefault("function_to_apply", "none") != "none":
            raise Refusal(422, "raw_scores contradicts function_to_apply. Leave one out.")
        is_one_pair = self._is_one_pair(request.inputs)
        task = self.task.for_hub_parameters(parameters)

        def respond(inputs: list[Any], encoded: list[Encoded], outputs: Outputs) -> Any:
            found = [task.hub_answer(*row, parameters) for row in zip(inputs, encoded, outputs, strict=True)]
            # The Hub's client expects labels with their scores in a list, also for one input.
            return found if (isinstance(request.inputs, list) or gives_scores) and not is_one_pair else found[0]

        rows = [request.inputs] if is_one_pair else list(map(_without_nesting, request.batch))
        return self._work(rows, request, respond)

    def _is_one_pair(self, inputs: Any) -> bool:
        """Two texts are a pair to Text Embeddings Inference, and a batch to the Hub. The model decides."""
        are_two_texts = isinstance(inputs, list) and [type(text) for text in inputs] == [str, str]
        task = self.task
        return are_two_texts and isinstance(task, SequenceTask) and (task.needs_pairs() or task.is_reranker)

    def _work(self, rows: list[Any], request: requests.Truncating, respond: Respond) -> Work:
        task = replace(self.task, encoder=self.encoder_for(request))
        try:
            inputs = [texts for _, texts in task.input_rows(rows, Columns()).each()]
        except InputError as error:  # Its remedy is a keyword, which a client cannot give.
            cause, example = error.cause.replace("`rows`", "inputs"), json.dumps(self.examples["/"])
            batch = ' At /predict, a batch is [["a"], ["b"]].' if isinstance(request, requests.Predict) else ""
            raise Refusal(422, f"{cause}{batch} This model takes, at /: {example}") from None
        if None in inputs:
            raise Refusal(400, f"Input {inputs.index(None)} is null. Leave it out.")
        if task.long_texts == "covered" or task.config.windows:
            check_characters(sum(len(text) for row in inputs for text in task.texts_of(row)))
        if choices := sum(map(task.choice_count, inputs)):
            check_count(choices, self.most_inputs, "choices")
        self.check_fit(encoded := task.encode_all(inputs), request)
        return Work(partial(respond, inputs, encoded), encoded, self._logits)

    def _logits(self, sequences: list[list[int]]) -> list[Floats]:
        return task_logits(self.loaded.engine, self.task, sequences)

    def _label_scores(self, encoded: list[Encoded], outputs: Outputs, raw: bool) -> list[list[dict[str, Any]]]:
        assert isinstance(self.task, SequenceTask)  # No other task has these routes.
        return [self.task.label_scores(*row, "none" if raw else None) for row in zip(encoded, outputs, strict=True)]


def _without_nesting(row: Any) -> Any:
    """No model reads a field that holds more than a list of texts, so such a field is dropped unread."""

    def is_flat(value: Any) -> bool:
        return not isinstance(value, dict) and not any(isinstance(x, list | dict) for x in requests.listed(value))

    return {name: value for name, value in row.items() if is_flat(value)} if isinstance(row, dict) else row
