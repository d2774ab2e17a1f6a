"""What a model answers, in the shapes that clients expect. Each method plans a `Work`, on the model's thread."""

import base64
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenization.errors import InputError
from tokenization.tables.columns import Columns
from tokenization.tables.json_rows import without_half_pairs

from ..checkpoints.card import public_name
from ..checkpoints.loading import saved_head
from ..checkpoints.sentence_modules import has_modules
from ..inference.batching import run_sequences
from ..inference.embedder import Embedder, over_windows, pooled
from ..inference.evaluation import Outputs
from ..inference.loaded import Loaded
from ..inference.masked_lm import Candidate, MaskedLM
from ..inference.predictor import Predictor
from ..settings import place
from ..tasks.classify import Classify
from ..tasks.regress import Regress
from ..tasks.task import Encoded
from . import requests
from .batcher import Work
from .limits import MOST_CANDIDATES, Refusal, check_characters, check_count

SQUASHINGS: dict[str, Callable[[Tensor], Tensor]] = {"softmax": lambda x: x.softmax(0), "sigmoid": torch.sigmoid}


def service_for(name: str, device: str | None, precision: str | None, windows: bool = False) -> "Service":
    head = saved_head(name := place("model", name))
    if head not in ("Model", "ForMaskedLM"):
        return Predicting(Predictor(name, device, precision, windows))
    embedder = Embedder(name, device, precision, windows=windows)
    is_encoder = head == "Model" or has_modules(name)
    return Embedding(embedder, embedder) if is_encoder else Filling(MaskedLM(name, device, precision), embedder)


class Service:
    def __init__(self, loaded: Loaded, examples: dict[str, Any]) -> None:
        self.loaded, self.name, self.encoder = loaded, public_name(loaded.name), loaded.encoder
        self.examples = examples | {"/tokenize": {"inputs": "A fine film."}}  # One for each route that it serves.

    def model_type(self) -> dict[str, Any]:
        raise NotImplementedError

    def tokenize(self, request: requests.Tokenize) -> Work:
        check_characters(sum(map(len, texts := request.batch)))
        return Work(lambda _: [self._tokens(text, request.add_special_tokens) for text in texts])

    def check_fit(self, encoded: Sequence[Encoded], may_truncate: bool | None) -> None:
        if not may_truncate and (long := [number for number, item in enumerate(encoded) if item.truncated]):
            limit = self.encoder.max_length
            raise Refusal(413, f'Input {long[0]} has over {limit} tokens. Shorten it, or send "truncate": true.')

    def _tokens(self, text: str, with_special: bool) -> list[dict[str, Any]]:
        """Offsets count bytes of UTF-8."""
        encoding, tokens, seen, size = self.encoder.encode(text), [], 0, 0
        for number, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            seen, size = start, size + len(text[seen:start].encode()) - len(text[start:seen].encode())
            span = {"start": size, "stop": size + len(text[start:stop].encode())}
            tokens.append({"id": number, "text": text[start:stop], "special": False, **span})
        special, named = {"special": True, "start": None, "stop": None}, self.encoder.backend.id_to_token
        before, after = ([{"id": n, "text": named(n), **special} for n in ids] for ids in self.encoder.around_one)
        return [*before, *tokens, *after] if with_special else tokens


class Embedding(Service):
    def __init__(self, loaded: Loaded, embedder: Embedder) -> None:
        texts = ["A fine film.", "Dull."]
        super().__init__(
            loaded, {"/": {"inputs": texts}, "/embed": {"inputs": texts}, "/v1/embeddings": {"input": texts}}
        )
        self.embedder, self.encoder = embedder, embedder.encoder

    def model_type(self) -> dict[str, Any]:
        return {"embedding": {"pooling": "+".join(self.embedder.modules.poolings)}}

    def infer(self, request: requests.Infer) -> Work:
        if not all(isinstance(text, str) for text in request.batch):
            raise Refusal(422, "This model embeds texts. Send a text, or a list of them.")
        texts = list(map(without_half_pairs, request.batch))
        return self._vectors(texts, request, _may_truncate(request), lambda vectors, _: vectors.tolist())

    def embed(self, request: requests.Embed) -> Work:
        texts = [text if isinstance(text, str) else self._decoded(text) for text in request.batch]
        return self._vectors(texts, request, request.truncate, lambda vectors, _: vectors.tolist())

    def embed_as_openai(self, request: requests.OpenAIEmbed) -> Work:
        def answer(vectors: Tensor, tokens: int) -> dict[str, Any]:
            rows, is_packed = vectors.numpy().astype("<f4"), request.encoding_format == "base64"
            spelt = (base64.b64encode(row.tobytes()).decode() if is_packed else row.tolist() for row in rows)
            data = [{"object": "embedding", "embedding": row, "index": number} for number, row in enumerate(spelt)]
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return {"object": "list", "data": data, "model": self.name, "usage": usage}

        return self._vectors(request.batch, request, request.truncate, answer)

    def _vectors(
        self,
        texts: list[str],
        request: requests.Embedding,
        may_truncate: bool | None,
        spell: Callable[[Tensor, int], Any],
    ) -> Work:
        def answer(outputs: Outputs) -> Any:
            vectors = over_windows(encoded, outputs, self.embedder.modules)
            if (request.dimensions or 0) > vectors.shape[1]:
                raise Refusal(422, f"The vectors have {vectors.shape[1]} dimensions. Ask for no more.")
            vectors, tokens = vectors[:, : request.dimensions], sum(len(x) for item in encoded for x in item.sequences)
            return spell(functional.normalize(vectors) if request.normalize else vectors, tokens)

        check_characters(sum(map(len, texts)) if self.embedder.windows else 0)
        _check_filled([text.strip() or None for text in texts])
        self.check_fit(encoded := [self.embedder.encode([text.strip()]) for text in texts], may_truncate)
        return Work(answer, encoded, self._pool)

    def _pool(self, sequences: list[list[int]]) -> list[Tensor]:
        return run_sequences(self.loaded.model.base_model, sequences, partial(pooled, modules=self.embedder.modules))

    def _decoded(self, ids: list[int]) -> str:
        if max(ids, default=0) >= (size := self.encoder.backend.get_vocab_size()):
            raise Refusal(422, f"Token ids are below {size:,} here. Send those of /tokenize, or the text.", "Tokenizer")
        return str(self.encoder.backend.decode(ids))


class Filling(Embedding):
    """A pretrained model fills masks, and its encoder embeds."""

    loaded: MaskedLM

    def __init__(self, loaded: MaskedLM, embedder: Embedder) -> None:
        super().__init__(loaded, embedder)
        self.examples["/"] = {"inputs": "She opened the <mask>."}

    def infer(self, request: requests.Infer) -> Work:
        model, text, asked = self.loaded, request.inputs, request.parameters or requests.Parameters()
        mask = model.tokenizer.mask_token
        if isinstance(text, dict) or not (request.parameters or (isinstance(text, str) and mask in text)):
            return super().infer(request)
        if not isinstance(text, str) or mask not in text:
            raise Refusal(422, f"This model is not fine-tuned: it embeds, and fills masks. Send one text with {mask}.")
        if (asked.top_k or 0) > MOST_CANDIDATES:
            raise Refusal(413, f"A mask gets {MOST_CANDIDATES} candidates at most. Lower top_k.")

        def answer(outputs: Outputs) -> Any:
            top = asked.top_k or len(asked.targets) or 5
            masks = (
                model.ranked(text, ids, asked.targets) if asked.targets else model.likeliest(ids, outputs[0][0], top)
            )
            found = [[spelt(number, x) for x in candidates[:top]] for number, candidates in enumerate(masks)]
            return found if found[1:] else found[0]

        def spelt(number: int, candidate: Candidate) -> dict[str, Any]:
            parts, token = text.split(mask), candidate.ids[0] if candidate.ids else candidate.id
            filled = mask.join(parts[: number + 1]).rstrip() + candidate.token + mask.join(parts[number + 1 :])
            return {"score": candidate.probability, "token": token, "token_str": candidate.token, "sequence": filled}

        check_characters(len(text))
        ids = model.ids_of(text)
        check_count(text.count(mask) * (len(asked.targets) or 1), "masks, times their targets")
        return Work(answer) if asked.targets else Work(answer, [Encoded([ids])], model.states_at_masks)


class Predicting(Service):
    loaded: Predictor

    def __init__(self, loaded: Predictor) -> None:
        self.task = task = loaded.task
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
        def answer(_: Any, __: Any, outputs: Outputs) -> Any:
            found = [self._labels(rows, "none" if request.raw_scores else None) for rows in outputs]
            return found if request.is_batch else found[0]

        return self._work([tuple(x) if x[1:] else x[0] for x in request.batch], request.truncate, answer)

    def rerank(self, request: requests.Rerank) -> Work:
        def answer(_: Any, __: Any, outputs: Outputs) -> Any:
            scores = [self._labels(rows, "none" if request.raw_scores else None)[0]["score"] for rows in outputs]
            texts = [{"text": text} if request.return_text else {} for text in request.texts]
            ranks = ({"index": number, **texts[number], "score": score} for number, score in enumerate(scores))
            return sorted(ranks, key=lambda rank: -rank["score"])

        return self._work([(request.query, text) for text in request.texts], request.truncate, answer)

    def infer(self, request: requests.Infer) -> Work:
        task, asked = self.task, request.parameters or requests.Parameters()
        if asked.handle_impossible_answer is not None:
            task = task.remembering(always_answers=not asked.handle_impossible_answer)
        if task.name == "qa" and (asked.top_k or 1) > 1:
            raise Refusal(422, "Only the best answer is given. Leave top_k out.")

        def answer(inputs: list[Any], encoded: list[Encoded], outputs: Outputs) -> Any:
            if isinstance(task, Classify | Regress):
                return [self._labels(rows, asked.function_to_apply)[: asked.top_k] for rows in outputs]
            found = [_as_the_hub_spells(x.as_json(), asked) for x in map(task.decode, inputs, encoded, outputs)]
            return found if isinstance(request.inputs, list) else found[0]

        return self._work(request.batch, _may_truncate(request), answer)

    def _work(self, rows: list[Any], may_truncate: bool | None, answer: Callable[[Any, Any, Outputs], Any]) -> Work:
        if self.task.long_texts == "covered" or self.task.remembered.windows:
            check_characters(sum(map(_characters, rows)))
        try:
            _check_filled(inputs := self.task.all_inputs(rows, Columns()))
        except InputError as error:  # Its remedy is a keyword, which a client cannot give.
            cause, example = str(error).split(". ")[0], json.dumps(self.examples["/"])
            raise Refusal(422, f"{cause.replace('`rows`', 'inputs')}. This model takes, at /: {example}") from None
        if self.task.name == "choice":
            check_count(sum(len(choices) for _, choices in inputs), "choices")
        self.check_fit(encoded := list(map(self.task.encode, inputs)), may_truncate)
        return Work(partial(answer, inputs, encoded), encoded, self._logits)

    def _logits(self, sequences: list[list[int]]) -> list[Tensor]:
        return run_sequences(self.loaded.model, sequences, self.task.outputs)

    def _labels(self, outputs: list[Tensor], squashing: str | None) -> list[dict[str, Any]]:
        assert isinstance(self.task, Classify | Regress)
        logits = self.task.logits(outputs)
        scores = logits if squashing == "none" else SQUASHINGS.get(squashing or "", self.task.squashed)(logits)
        ranked = sorted(zip(scores.tolist(), self.task.labels, strict=True), key=lambda pair: -pair[0])
        return [{"score": score, "label": label} for score, label in ranked]


def _as_the_hub_spells(found: dict[str, Any], asked: requests.Parameters) -> Any:
    if "entities" in found:
        names = {"label": "entity_group", "text": "word", "probability": "score"}
        kept = (entity for entity in found["entities"] if entity["label"] not in asked.ignore_labels)
        return [{names.get(key, key): value for key, value in entity.items()} for entity in kept]
    return {key.replace("probability", "score"): 0 if value is None else value for key, value in found.items()}


def _may_truncate(request: requests.Infer) -> bool:
    """Most of the Hub's clients cannot ask for it, so here it is the default, as in `predict`."""
    return request.truncate is not False and not (request.parameters and request.parameters.truncation is False)


def _check_filled(inputs: list[Any]) -> None:
    if None in inputs:
        raise Refusal(400, f"Input {inputs.index(None)} has no text. Leave it out.")


def _characters(row: Any) -> int:
    parts = row.values() if isinstance(row, dict) else row if isinstance(row, list) else [row]
    return sum(len(str(part)) for part in parts)
