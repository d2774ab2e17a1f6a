"""What every served model has in common."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenization.nfc import whole_offsets

from ..checkpoints.card import public_name
from ..inference.answers import marked
from ..inference.loaded import LoadedModel
from ..settings import MOST_INPUTS
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.task import Encoded
from . import requests
from .batcher import Runner
from .limits import Refusal, check_characters


@dataclass(frozen=True)
class Work:
    """What a request asks of the model, and how to make the response from the outputs."""

    answer: Callable[[list[list[Any]]], Any]  # From the outputs for each encoded input.
    encoded: Sequence[Encoded] = ()
    run: Runner | None = None


def truncation_mark(encoded: Encoded) -> dict[str, bool]:
    return {"truncated": True} if encoded.truncated else {}


class Service:
    """A served model. It has a method for each route, which plans the `Work` for a request."""

    most_inputs = MOST_INPUTS  # In a request. Each choice of a row is one.

    def __init__(self, loaded: LoadedModel, examples: dict[str, Any]) -> None:
        self.loaded, self.name, self.encoder = loaded, public_name(loaded.name), loaded.encoder
        self.examples = examples | {"/tokenize": {"inputs": "A fine film."}}  # One for each route that it serves.

    def model_type(self) -> dict[str, Any]:
        raise NotImplementedError

    def infer(self, request: requests.Infer) -> Work:
        raise NotImplementedError

    def tokenize(self, request: requests.Tokenize) -> Work:
        prompt = (self.prompted(self.encoder, request.prompt_name) if request.prompt_name else self.encoder).prompt
        check_characters(sum(map(len, texts := [prompt + text for text in request.batch])))
        return Work(lambda _: [self._tokens(text, request.add_special_tokens) for text in texts])

    def encoder_for(self, request: requests.Truncating) -> TextEncoder:
        """The encoder, set to cut on the side that the request names."""
        if not request.truncation_direction:
            return self.encoder
        encoder = copy.copy(self.encoder)
        encoder.cuts_start = request.truncation_direction.lower() == "left"
        return encoder

    def prompted(self, encoder: TextEncoder, prompt_name: str | None) -> TextEncoder:
        """The encoder, set to the prompt that a request names."""
        raise Refusal(422, "prompt_name is for a model that embeds. Leave it out.")

    def check_fit(self, encoded: Sequence[Encoded], request: requests.Truncating) -> None:
        """Refuse a request that forbids truncation, if any of its inputs was cut."""
        if not request.may_truncate and (long := marked(item.truncated for item in encoded)):
            limit = self.encoder.max_length
            raise Refusal(413, f'Input {long[0]} has over {limit} tokens. Shorten it, or send "truncate": true.')

    def _tokens(self, text: str, with_special: bool) -> list[dict[str, Any]]:
        """Offsets count bytes of UTF-8."""
        encoding, tokens, seen, size = self.encoder.encode(text), [], 0, 0
        offsets = whole_offsets(self.encoder.backend, text, encoding)
        for number, (start, stop) in zip(encoding.ids, offsets, strict=True):
            seen, size = start, size + len(text[seen:start].encode()) - len(text[start:seen].encode())
            span = {"start": size, "stop": size + len(text[start:stop].encode())}
            tokens.append({"id": number, "text": text[start:stop], "special": False, **span})
        special, named = {"special": True, "start": None, "stop": None}, self.encoder.backend.id_to_token
        before, after = ([{"id": n, "text": named(n), **special} for n in ids] for ids in self.encoder.around_one)
        return [*before, *tokens, *after] if with_special else tokens
