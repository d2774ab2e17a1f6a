"""Serving a fine-tuned model, with each task's answers in the shape that the Hub's `InferenceClient` expects."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tokenization.errors import InputError

from ..arrays import Floats, sigmoid, softmax
from ..files.columns import Columns
from ..inference.engine import task_logits
from ..inference.predictor import Predictor
from ..tasks.choice import Choice
from ..tasks.qa import QuestionAnswering
from ..tasks.shared.examples import texts_of
from ..tasks.shared.task import Encoded, SequenceTask, Task
from ..tasks.tag import Tag
from . import requests
from .limits import Refusal, check_characters, check_count
from .service import Service, Work, truncation_mark

QUESTION, SENTENCE = "Where does Ada live?", "Ada lives in London."
PAIR = {"text": QUESTION, "text_pair": SENTENCE}

Outputs = list[list[Floats]]
Parameters = dict[str, Any]
Respond = Callable[[list[Any], list[Encoded], Outputs], Any]  # From the inputs, their ids and their logits.


class Predicting(Service):
    """Serves any task, with the fields of its predictions."""

    loaded: Predictor
    parameters: ClassVar[tuple[str, ...]] = ()  # Those of a request that it applies.

    def __init__(self, loaded: Predictor) -> None:
        self.task = loaded.task
        super().__init__(loaded, {"/": {"inputs": self.example()}})

    def example(self) -> Any:
        """An input as a client sends it, for the server's documentation."""
        return PAIR if self.task.needs_pairs() else SENTENCE

    def model_type(self) -> dict[str, Any]:
        names = {name: self.task.config_fields()[name] for name in ("id2label", "label2id")}
        return {"reranker" if "/rerank" in self.examples else "classifier": names}

    def infer(self, request: requests.Infer) -> Work:
        task = self.task_for(parameters := self.parameters_of(request))

        def respond(inputs: list[Any], encoded: list[Encoded], outputs: Outputs) -> Any:
            found = [self.answer(task.decode(*row), parameters) for row in zip(inputs, encoded, outputs, strict=True)]
            return found if isinstance(request.inputs, list) else found[0]

        return self.work(list(map(_without_nesting, request.batch)), request, respond)

    def parameters_of(self, request: requests.Infer) -> Parameters:
        request.check_asks_only(*self.parameters)
        return (request.parameters or requests.Parameters()).model_dump(exclude_defaults=True)

    def task_for(self, parameters: Parameters) -> Task:
        """The task that answers a request with these parameters. Values that cannot be applied are refused."""
        return self.task

    def answer(self, prediction: Any, parameters: Parameters) -> Any:
        found = prediction.as_json()
        renamed = {key.replace("probability", "score"): 0 if value is None else value for key, value in found.items()}
        return {key: value for key, value in renamed.items() if key != "truncated" or value}

    def check_size(self, inputs: list[Any]) -> None:
        if self.task.long_texts == "covered" or self.task.config.windows:
            check_characters(sum(map(len, texts_of(inputs))))

    def work(self, rows: list[Any], request: requests.Truncating, respond: Respond) -> Work:
        task = replace(self.task, encoder=self.encoder_for(request))
        try:
            inputs = [texts for _, texts in task.reader(answers_blanks=True).input_rows(rows, Columns()).each()]
        except InputError as error:  # Its remedy is a keyword, which a client cannot give.
            cause, example = error.cause.replace("`rows`", "inputs"), json.dumps(self.examples["/"])
            batch = ' At /predict, a batch is [["a"], ["b"]].' if isinstance(request, requests.Predict) else ""
            raise Refusal(422, f"{cause}{batch} This model takes, at /: {example}") from None
        if None in inputs:
            raise Refusal(400, f"Input {inputs.index(None)} is null. Leave it out.")
        self.check_size(inputs)
        self.check_fit(encoded := task.encode_all(inputs), request)
        return Work(partial(respond, inputs, encoded), encoded, self._logits)

    def _logits(self, sequences: list[list[int]]) -> list[Floats]:
        return task_logits(self.loaded.engine, self.task, sequences)


class Scoring(Predicting):
    """Gives a text or a pair a score for each label, also on the routes of Text Embeddings Inference."""

    task: SequenceTask
    parameters = ("top_k", "function_to_apply", "raw_scores")

    def __init__(self, loaded: Predictor) -> None:
        self.gives_numbers = len(loaded.task.labels) == 1
        # Of a model from elsewhere, nothing says that it takes single texts.
        self.takes_pairs = loaded.task.needs_pairs() or (self.gives_numbers and loaded.task.is_foreign)
        super().__init__(loaded)
        self.examples["/predict"] = {"inputs": list(PAIR.values()) if self.takes_pairs else SENTENCE}
        if self.gives_numbers and self.takes_pairs:
            self.examples["/rerank"] = {"query": QUESTION, "texts": [SENTENCE, "It rained."]}
        self.examples["/tokenize"] = self.examples.pop("/tokenize")

    def example(self) -> Any:
        return PAIR if self.takes_pairs else SENTENCE

    def predict(self, request: requests.Predict) -> Work:
        def respond(_: Any, encoded: list[Encoded], outputs: Outputs) -> Any:
            found = self._label_scores(encoded, outputs, "none" if request.raw_scores else None)
            return found if request.is_batch else found[0]

        return self.work([tuple(texts) for texts in request.batch], request, respond)

    def rerank(self, request: requests.Rerank) -> Work:
        def respond(_: Any, encoded: list[Encoded], outputs: Outputs) -> Any:
            ranks, scores = [], self._label_scores(encoded, outputs, "none" if request.raw_scores else None)
            for number, [found] in enumerate(scores):
                text = {"text": request.texts[number]} if request.return_text else {}
                ranks.append({"index": number, **text, "score": found["score"], **truncation_mark(encoded[number])})
            return sorted(ranks, key=lambda rank: -rank["score"])

        return self.work([(request.query, text) for text in request.texts], request, respond)

    def infer(self, request: requests.Infer) -> Work:
        parameters = self.parameters_of(request)
        function = parameters.get("function_to_apply", "none" if request.raw_scores else self._pipelines_function())
        if request.raw_scores and function != "none":
            raise Refusal(422, "raw_scores contradicts function_to_apply. Leave one out.")
        # Two texts are a pair to Text Embeddings Inference, and a batch to the Hub. The model decides.
        are_two_texts = isinstance(request.inputs, list) and list(map(type, request.inputs)) == [str, str]
        is_one_pair = are_two_texts and self.takes_pairs

        def respond(_: Any, encoded: list[Encoded], outputs: Outputs) -> Any:
            found = [scores[: parameters.get("top_k")] for scores in self._label_scores(encoded, outputs, function)]
            return found[0] if is_one_pair else found  # The Hub's client expects a list also for one text.

        rows = [request.inputs] if is_one_pair else list(map(_without_nesting, request.batch))
        return self.work(rows, request, respond)

    def _pipelines_function(self) -> str | None:
        """What Transformers' pipeline applies to the logits, where that is not the model's own function."""
        if not self.gives_numbers:
            return None
        return "none" if self.loaded.config.problem_type == "regression" else "sigmoid"

    def _label_scores(self, encoded: list[Encoded], outputs: Outputs, function: str | None) -> list[list[Any]]:
        """For each input, each label with its score, the best first. `function` replaces the model's own."""
        functions: Any = {"softmax": softmax, "sigmoid": sigmoid, "none": np.asarray, None: self.task.activated}
        found = []
        for item, logits in zip(encoded, outputs, strict=True):
            scores = functions[function](Task.logits(self.task, logits))  # Classes of one name are not merged.
            ranked = sorted(zip(scores.tolist(), self.task.labels, strict=True), key=lambda pair: -pair[0])
            found.append([{"score": score, "label": label, **truncation_mark(item)} for score, label in ranked])
        return found


class Tagging(Predicting):
    parameters = ("aggregation_strategy", "ignore_labels")

    def task_for(self, parameters: Parameters) -> Task:
        if parameters.get("aggregation_strategy", "first") != "first":
            raise InputError('A word gets the tag of its first token. Send the aggregation_strategy "first", or none.')
        return self.task

    def answer(self, prediction: Any, parameters: Parameters) -> Any:
        return [
            {"entity_group": x.label, "word": x.text, "start": x.start, "end": x.end, "score": x.probability}
            for x in prediction.entities
            if x.label not in parameters.get("ignore_labels", ())
        ]


class Extracting(Predicting):
    parameters = ("top_k", "handle_impossible_answer")

    def example(self) -> Any:
        return {"question": QUESTION, "context": SENTENCE}

    def task_for(self, parameters: Parameters) -> Task:
        if parameters.get("top_k", 1) > 1:
            raise InputError("Only the best answer is given. Leave top_k out.")
        may_abstain = parameters.get("handle_impossible_answer", not self.task.config.always_answers)
        return self.task.with_config(always_answers=not may_abstain)


class Choosing(Predicting):
    def example(self) -> Any:
        return {"text": "It rained, so", "choices": ["we got wet.", "we got a tan."]}

    def check_size(self, inputs: list[Any]) -> None:
        check_count(sum(len(choices) for _, choices in inputs), self.most_inputs, "choices")


def predicting(loaded: Predictor) -> Predicting:
    """The service that suits a model's task."""
    services = {SequenceTask: Scoring, Tag: Tagging, QuestionAnswering: Extracting, Choice: Choosing, Task: Predicting}
    return next(service for kind, service in services.items() if isinstance(loaded.task, kind))(loaded)


def _without_nesting(row: Any) -> Any:
    """No model reads a field that holds more than a list of texts, so such a field is dropped unread."""

    def is_flat(value: Any) -> bool:
        return not isinstance(value, dict) and not any(isinstance(x, list | dict) for x in requests.listed(value))

    return {name: value for name, value in row.items() if is_flat(value)} if isinstance(row, dict) else row
