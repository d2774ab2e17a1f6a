"""Serving a fine-tuned model."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenization.errors import InputError

from ..files.columns import Columns
from ..inference.batching import run_sequences
from ..inference.evaluation import Outputs
from ..inference.predictor import Predictor
from ..tasks.classify import Classify
from ..tasks.regress import Regress
from ..tasks.shared.task import Encoded
from . import requests
from .limits import MOST_INPUTS, Refusal, check_characters, check_count
from .service import Service, Work, mark_of

SQUASHINGS: dict[str, Callable[[Tensor], Tensor]] = {"softmax": lambda x: x.softmax(0), "sigmoid": torch.sigmoid}
PARAMETERS = {
    "classify": ("top_k", "function_to_apply"),
    "regress": ("top_k", "function_to_apply"),
    "tag": ("aggregation_strategy", "ignore_labels"),
    "qa": ("top_k", "handle_impossible_answer"),
    "choice": (),
}

Answer = Callable[[list[Any], list[Encoded], Outputs], Any]


class Predicting(Service):
    loaded: Predictor

    def __init__(self, loaded: Predictor) -> None:
        self.task = task = replace(loaded.task, answers_blanks=True)
        takes_pairs = task.needs_pairs() or (isinstance(task, Regress) and task.is_foreign)
        text, pair = "Ada lives in London.", ["Where does Ada live?", "Ada lives in London."]
        inputs = {
            "qa": dict(zip(["question", "context"], pair, strict=True)),
            "choice": {"text": "It rained, so", "choices": ["we got wet.", "we got a tan."]},
        }
        usual = dict(zip(["text", "text_pair"], pair, strict=True)) if takes_pairs else text
        examples: dict[str, Any] = {"/": {"inputs": inputs.get(task.name, usual)}}
        if isinstance(task, Classify | Regress):
            examples["/predict"] = {"inputs": pair if takes_pairs else text}
        if isinstance(task, Regress) and takes_pairs:
            examples["/rerank"] = {"query": pair[0], "texts": [text, "It rained."]}
        super().__init__(loaded, examples)

    def model_type(self) -> dict[str, Any]:
        names = {"id2label": dict(enumerate(self.task.labels)), "label2id": self.task.config_fields()["label2id"]}
        return {"reranker" if "/rerank" in self.examples else "classifier": names}

    def predict(self, request: requests.Predict) -> Work:
        def answer(_: Any, encoded: list[Encoded], outputs: Outputs) -> Any:
            found = list(map(partial(self._labels, squashing="none" if request.raw_scores else None), encoded, outputs))
            return found if request.is_batch else found[0]

        return self._work([tuple(texts) for texts in request.batch], request, answer)

    def rerank(self, request: requests.Rerank) -> Work:
        def rank(number: int, item: Encoded, outputs: list[Tensor]) -> dict[str, Any]:
            [found] = self._labels(item, outputs, "none" if request.raw_scores else None)
            text = {"text": request.texts[number]} if request.return_text else {}
            return {"index": number, **text, "score": found["score"], **mark_of(item)}

        def answer(_: Any, encoded: list[Encoded], outputs: Outputs) -> Any:
            return sorted(map(rank, range(len(encoded)), encoded, outputs), key=lambda found: -found["score"])

        return self._work([(request.query, text) for text in request.texts], request, answer)

    def infer(self, request: requests.Infer) -> Work:
        task, asked = self.task, request.parameters or requests.Parameters()
        request.check_asks_only(*PARAMETERS[task.name])
        if asked.handle_impossible_answer is not None:
            task = task.remembering(always_answers=not asked.handle_impossible_answer)
        if task.name == "qa" and (asked.top_k or 1) > 1:
            raise Refusal(422, "Only the best answer is given. Leave top_k out.")
        if asked.aggregation_strategy not in (None, "first"):
            raise Refusal(
                422, 'A word gets the tag of its first token. Send the aggregation_strategy "first", or none.'
            )

        def answer(inputs: list[Any], encoded: list[Encoded], outputs: Outputs) -> Any:
            if isinstance(task, Classify | Regress):
                squashing = asked.function_to_apply or (task.pipeline_function if isinstance(task, Regress) else None)
                return [self._labels(*row, squashing)[: asked.top_k] for row in zip(encoded, outputs, strict=True)]
            found = [_as_the_hub_spells(x.as_json(), asked) for x in map(task.decode, inputs, encoded, outputs)]
            return found if isinstance(request.inputs, list) else found[0]

        return self._work(list(map(_without_nesting, request.batch)), request, answer)

    def _work(self, rows: list[Any], request: requests.Truncating, answer: Answer) -> Work:
        task = replace(self.task, encoder=self.encoder_for(request))
        try:
            inputs = task.all_inputs(rows, Columns())
        except InputError as error:  # Its remedy is a keyword, which a client cannot give.
            cause, example = str(error).split(". ")[0], json.dumps(self.examples["/"])
            raise Refusal(422, f"{cause.replace('`rows`', 'inputs')}. This model takes, at /: {example}") from None
        if None in inputs:
            raise Refusal(400, f"Input {inputs.index(None)} is null. Leave it out.")
        if task.long_texts == "covered" or task.remembered.windows:
            check_characters(sum(len(text) for row in inputs for text in task.texts_of(row)))
        if task.name == "choice":
            check_count(sum(len(choices) for _, choices in inputs), MOST_INPUTS, "choices")
        self.check_fit(encoded := list(map(task.encode, inputs)), request)
        return Work(partial(answer, inputs, encoded), encoded, self._logits)

    def _logits(self, sequences: list[list[int]]) -> list[Tensor]:
        return run_sequences(self.loaded.model, sequences, self.task.outputs)

    def _labels(self, item: Encoded, outputs: list[Tensor], squashing: str | None) -> list[dict[str, Any]]:
        assert isinstance(self.task, Classify | Regress)
        logits = self.task.logits(outputs)
        scores = logits if squashing == "none" else SQUASHINGS.get(squashing or "", self.task.squashed)(logits)
        ranked = sorted(zip(scores.tolist(), self.task.labels, strict=True), key=lambda pair: -pair[0])
        return [{"score": score, "label": label, **mark_of(item)} for score, label in ranked]


def _as_the_hub_spells(found: dict[str, Any], asked: requests.Parameters) -> Any:
    if "entities" in found:
        names = {"label": "entity_group", "text": "word", "probability": "score"}
        kept = (entity for entity in found["entities"] if entity["label"] not in asked.ignore_labels)
        return [{names.get(key, key): value for key, value in entity.items()} for entity in kept]
    spelt = {key.replace("probability", "score"): 0 if value is None else value for key, value in found.items()}
    return {key: value for key, value in spelt.items() if key != "truncated" or value}


def _without_nesting(row: Any) -> Any:
    """No model reads a field that holds more than a list of texts, so such a field is dropped unread."""

    def is_flat(value: Any) -> bool:
        return not isinstance(value, dict) and not any(isinstance(x, list | dict) for x in requests.listed(value))

    return {name: value for name, value in row.items() if is_flat(value)} if isinstance(row, dict) else row
