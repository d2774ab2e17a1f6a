"""Serving vectors, and the masks that a pretrained model fills."""

import base64
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..arrays import Floats
from ..checkpoints.sentence_modules import SIMILARITIES, normalized
from ..files.json_rows import without_half_pairs
from ..inference.embedder import USUAL_PROMPTS, Embedder, over_windows, sequence_vectors
from ..inference.loaded import LoadedModel
from ..inference.masked_lm import Candidate, MaskedLM
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.task import Encoded
from . import requests
from .limits import MOST_CANDIDATES, MOST_MASKED_PIECES, Refusal, check_characters, check_count
from .service import Service, Work, truncation_mark

Formatter = Callable[[list[Floats], list[Encoded]], Any]


class Embedding(Service):
    def __init__(self, loaded: LoadedModel, embedder: Embedder) -> None:
        texts = ["A fine film.", "Dull."]
        examples = {"/": {"inputs": texts}, "/embed": {"inputs": texts}, "/v1/embeddings": {"input": texts}}
        compared = {"/similarity": {"inputs": {"source_sentence": "A good movie.", "sentences": texts}}}
        super().__init__(loaded, {**examples, **compared})
        self.embedder, self.encoder = embedder, embedder.encoder
        # Requests share a batch if they have the same runner. A prompt can change the pooling, so each has its own.
        encoders = [self.encoder, *(self.prompted(self.encoder, name) for name in [*USUAL_PROMPTS, *embedder.prompts])]
        self.runners = {encoder.prompt: partial(self._pool, encoder) for encoder in encoders}
        embedder.warn_of_unused_prompts()

    def prompted(self, encoder: TextEncoder, prompt_name: str | None) -> TextEncoder:
        return self.embedder.with_prompt(encoder, prompt_name)

    def model_type(self) -> dict[str, Any]:
        return {"embedding": {"pooling": "+".join(self.embedder.modules.poolings)}}

    def infer(self, request: requests.Infer) -> Work:
        if not all(isinstance(text, str) for text in request.batch):
            raise Refusal(422, "This model embeds texts. Send a text, or a list of them.")
        request.check_asks_only("normalize", "dimensions", "prompt_name")
        texts = list(map(without_half_pairs, request.batch))
        if isinstance(request.inputs, dict):
            return self._similarities(texts, request)
        return self._vectors(texts, request, lambda vectors, _: vectors)

    def similarity(self, request: requests.Similarity) -> Work:
        return self._similarities(request.batch, request.parameters or requests.VectorOptions())

    def embed(self, request: requests.Embed) -> Work:
        return self._vectors(request.batch, request, lambda vectors, _: vectors)

    def embed_as_openai(self, request: requests.OpenAIEmbed) -> Work:
        def formatted(vector: Floats) -> Floats | str:
            is_packed = request.encoding_format == "base64"
            return base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_packed else vector

        def answer(vectors: list[Floats], encoded: list[Encoded]) -> dict[str, Any]:
            data = [
                {"object": "embedding", "embedding": formatted(vector), "index": n, **truncation_mark(encoded[n])}
                for n, vector in enumerate(vectors)
            ]
            tokens = sum(len(ids) for item in encoded for ids in item.sequences)
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return {"object": "list", "data": data, "model": self.name, "usage": usage}

        return self._vectors(request.batch, request, answer)

    def _similarities(self, texts: list[str], options: requests.VectorOptions) -> Work:
        """How alike the first text and each of the others are, by the model's own measure."""
        measure = SIMILARITIES[self.embedder.modules.similarity]
        as_they_are = options.model_copy(update={"normalize": False})
        return self._vectors(texts, as_they_are, lambda vectors, _: measure(vectors[0], np.stack(vectors)[1:]))

    def _vectors(
        self, inputs: Sequence[str | list[int]], request: requests.VectorOptions, format_as: Formatter
    ) -> Work:
        def vector(item: Encoded, outputs: list[Floats]) -> Floats:
            whole = over_windows(item, outputs, self.embedder.modules)
            if (request.dimensions or 0) > len(whole):
                raise Refusal(422, f"The vectors have {len(whole)} dimensions. Ask for no more.")
            part = whole[: request.dimensions]
            return normalized(part) if request.normalize else part

        check_characters(sum(map(len, inputs)) if self.embedder.windows else 0)
        encoder = self.prompted(self.encoder_for(request), request.prompt_name)
        encoded, run = list(map(partial(self._encoded, encoder), inputs)), self.runners[encoder.prompt]
        self.check_fit(encoded, request)
        return Work(lambda outputs: format_as(list(map(vector, encoded, outputs)), encoded), encoded, run)

    def _encoded(self, encoder: TextEncoder, given: str | list[int]) -> Encoded:
        if isinstance(given, str):
            return Encoded(*encoder.sequences(given.strip() if encoder.strips else given, whole=self.embedder.windows))
        if not given or max(given) >= encoder.backend.get_vocab_size():
            raise Refusal(
                422, "Token ids are those of /tokenize, and an input needs one. Send those, or the text.", "Tokenizer"
            )
        if encoder.prompt and not _has_prompt(encoder, given):
            # A prompt's last token may merge with the text's first, so their ids cannot just be joined.
            return self._encoded(encoder, _text_of(encoder, given))
        if (excess := len(given) - encoder.max_length) <= 0:
            return Encoded([given])
        kept = [given[0], *given[1 + excess :]] if encoder.cuts_start else [*given[: -1 - excess], given[-1]]
        return Encoded([kept], truncated=True)

    def _pool(self, encoder: TextEncoder, sequences: list[list[int]]) -> list[Floats]:
        return sequence_vectors(self.loaded.engine, encoder, self.embedder.modules, sequences)


class Filling(Embedding):
    """A pretrained model fills masks, and its encoder embeds."""

    loaded: MaskedLM

    def __init__(self, loaded: MaskedLM, embedder: Embedder) -> None:
        super().__init__(loaded, embedder)
        self.mask = loaded.mask_token
        self.tokens_hold_spaces = loaded.backend.decode(self.encoder.encode(" a").ids).startswith(" ")
        self.examples["/"] = {"inputs": f"She opened the {self.mask}."}

    def infer(self, request: requests.Infer) -> Work:
        has_mask, asked = any(isinstance(text, str) and self.mask in text for text in request.batch), request.asked()
        if (
            asked & {"normalize", "dimensions", "prompt_name"}
            or isinstance(request.inputs, dict)
            or not (has_mask or asked)
        ):
            return super().infer(request)
        if not has_mask or not isinstance(request.inputs, str):
            raise Refusal(
                422, f"To fill masks, send one text with {self.mask}. To embed any texts, send them to /embed."
            )
        request.check_asks_only("top_k", "targets")
        return self._fill(request.inputs, request.parameters or requests.Parameters())

    def _fill(self, text: str, asked: requests.Parameters) -> Work:
        def formatted(number: int, candidate: Candidate) -> dict[str, Any]:
            parts, token = text.split(self.mask), candidate.ids[0] if candidate.ids else candidate.id
            before, after = self.mask.join(parts[: number + 1]), self.mask.join(parts[number + 1 :])
            joins = self.tokens_hold_spaces or candidate.token.startswith((" ", "##"))
            filled = (before.rstrip() if joins else before) + candidate.token.removeprefix("##") + after
            return {"score": candidate.probability, "token": token, "token_str": candidate.token, "sequence": filled}

        def answer(outputs: list[list[Any]]) -> Any:
            masks = model.ranked(targets, outputs[0]) if targets else model.candidates(outputs[0][0], top)
            found = [[formatted(number, x) for x in candidates[:top]] for number, candidates in enumerate(masks)]
            return found if len(found) > 1 else found[0]

        model, top = self.loaded, asked.top_k or len(asked.targets) or 5
        if (asked.top_k or 0) > MOST_CANDIDATES:
            raise Refusal(413, f"A mask gets {MOST_CANDIDATES} candidates at most. Lower top_k.")
        check_characters(len(text))
        ids = model.ids_of(text)
        check_count(text.count(self.mask) * (len(asked.targets) or 1), MOST_MASKED_PIECES, "masks, times their targets")
        if not (targets := model.targets_of(text, ids, asked.targets) if asked.targets else []):
            return Work(answer, [Encoded([ids])], self._likeliest)
        check_count(sum(len(x.pieces) for of_mask in targets for x in of_mask), MOST_MASKED_PIECES, "tokens to score")
        return Work(answer, [Encoded(list(model.queries_for(ids, targets)))], model.answers)

    def _likeliest(self, sequences: list[list[int]]) -> list[Any]:
        return self.loaded.likeliest(sequences, MOST_CANDIDATES)


def _text_of(encoder: TextEncoder, ids: list[int]) -> str:
    around = {token for side in encoder.around_one for token in side}
    return str(encoder.backend.decode([token for token in ids if token not in around]))


def _has_prompt(encoder: TextEncoder, ids: list[int]) -> bool:
    """Whether ids begin with the encoder's prompt, as those from /tokenize do."""
    prompt = _text_of(encoder, encoder.encode(encoder.prompt).ids)
    return _text_of(encoder, ids).lstrip().startswith(prompt.strip())
