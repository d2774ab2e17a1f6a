"""What a pretrained model makes of hidden tokens: filling masks, and pseudo-log-likelihood (Salazar et al., 2020)."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from modeling_roberta_repro.configuration import longest_sequence
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_config
from ..checkpoints.provenance import trained_under
from ..files.columns import Columns
from ..files.in_memory import Rows
from ..files.json_rows import without_half_pairs
from ..results import Result
from ..settings import Place, setting
from ..tasks.shared.encoding import TextEncoder, windows
from ..tasks.shared.reader import FromTable, WholeTexts
from .batching import Batch, batches, checked, in_chunks, run_sequences
from .loaded import Loaded

log = logging.getLogger(__name__)

# A text costs a pass for each of its tokens.
SCORED_AT_ONCE, QUERIES_AT_ONCE = 32, 1024


@dataclass(frozen=True, kw_only=True)
class Candidate(Result):
    token: str
    id: int | None = None
    ids: list[int] | None = None  # For one of the `targets`, which may have several pieces.
    probability: float


@dataclass(frozen=True)
class Filled(Result):
    text: str
    masks: list[list[Candidate]]

    def __str__(self) -> str:
        lines = [self.text]
        for number, candidates in enumerate(self.masks, start=1):
            lines += [f"mask {number}"] if len(self.masks) > 1 else []
            lines += [
                f"  {x.probability:{'.4f' if x.probability >= 1e-4 else '6.0e'}}  {x.token!r}" for x in candidates
            ]
        return "\n".join(lines)


@dataclass(frozen=True)
class TextScore(Result):
    pseudo_log_likelihood: float | None
    pseudo_perplexity: float | None
    tokens: int


@dataclass(frozen=True)
class Query:
    """Asks for the log probability of `token` at the mask in `place`."""

    ids: list[int]
    place: int
    token: int

    def __len__(self) -> int:
        return len(self.ids)


class Target(NamedTuple):
    """A word that may fill the mask in `place`."""

    word: str
    pieces: list[int]
    place: int


Likeliest = list[list[tuple[int, float]]]  # For each mask, ids and their probabilities.


class MaskedLM(Loaded):
    head = "ForMaskedLM"

    def __init__(self, model: Place, device: str | None = None, precision: str | None = None) -> None:
        super().__init__(model, device, precision)
        config, self.tokenizer = load_config(self.name), load_tokenizer(self.name)
        self.encoder = TextEncoder(self.tokenizer, config, version=trained_under(self.name, config))
        self._longest = longest_sequence(config)

    def fill(self, text: str, *, top: int | None = None, targets: Sequence[str] | None = None) -> Filled:
        """The five likeliest tokens for each `<mask>`, or the `targets` in order."""
        ids, top, targets = self.ids_of(text), setting("top", top), setting("targets", targets)
        if not targets:
            return Filled(text, self.candidates(self.likeliest([ids], top or 5)[0], top or 5))
        words = self.targets_of(text, ids, targets)
        masks = self.ranked(words, self._in_turns(self.queries_for(ids, words)))
        return Filled(text, [candidates[:top] for candidates in masks])

    def score(self, rows: Rows, *, text: str | None = None, encoding: str | None = None) -> FromTable[TextScore]:
        """`rows` are a path, a Hub name, a list, a `DataFrame` or a `Dataset`."""
        inputs = WholeTexts(self.encoder).all_inputs(rows, Columns(setting("text", text)), encoding)
        chunks = in_chunks(inputs, SCORED_AT_ONCE, "Scoring")
        return FromTable((score for chunk in chunks for score in self.score_inputs(chunk)), inputs.assumed)

    def score_inputs(self, inputs: Sequence[list[str] | None]) -> list[TextScore]:
        encoded = [self.encoder.encode(texts[0]).ids if texts else [] for texts in inputs]
        terms = self._in_turns(query for ids in encoded for query in self._each_masked(ids))
        totals = [(math.fsum(itertools.islice(terms, len(ids))), len(ids)) for ids in encoded]
        return [TextScore(x, math.exp(-x / count), count) if count else TextScore(None, None, 0) for x, count in totals]

    def ids_of(self, text: str) -> list[int]:
        ids, mask = list(self.tokenizer(_valid(text), verbose=False)["input_ids"]), self.tokenizer.mask_token
        if self.encoder.mask not in ids:
            raise InputError(f'The text has no {mask}. Put one in, as in "It is a {mask}."')
        if len(ids) > self._longest:
            raise InputError(f"The text has {len(ids)} tokens, but this model takes {self._longest}. Shorten it.")
        if len(ids) > self.encoder.max_length:
            log.warning(f"the text has {len(ids)} tokens, but this model was trained on {self.encoder.max_length}.")
        return ids

    @torch.inference_mode()
    def likeliest(self, sequences: list[list[int]], top: int) -> list[Likeliest]:
        def forward(model: PreTrainedModel, batch: Batch) -> Tensor:
            states: Tensor = model.roberta(**batch, _read=batch["input_ids"] == self.encoder.mask).last_hidden_state
            return states

        def at_masks(ids: list[int], states: Tensor) -> Likeliest:
            masks = states[[place for place, token in enumerate(ids) if token == self.encoder.mask]]
            probabilities = self._log_probabilities(masks.to(self.device, self.model.dtype)).exp()
            best = probabilities.topk(min(top, probabilities.shape[1]))
            rows = zip(best.indices.tolist(), checked(best.values, self.model).tolist(), strict=True)
            return [list(zip(*row, strict=True)) for row in rows]

        return list(map(at_masks, sequences, run_sequences(self.model, sequences, forward)))

    def candidates(self, likeliest: Likeliest, top: int) -> list[list[Candidate]]:
        spelt = self.tokenizer.decode
        return [[Candidate(token=spelt([i]), id=i, probability=p) for i, p in row[:top]] for row in likeliest]

    def targets_of(self, text: str, ids: list[int], words: Sequence[str]) -> list[list[Target]]:
        """For each mask."""

        def target(word: str, place: int, follows_space: bool) -> Target:
            token = f" {word}" if follows_space else word  # The mask swallowed that space.
            pieces = self.encoder.opening(token)
            if not word or not pieces or len(ids) - 1 + len(pieces) > self._longest:
                raise InputError(f"The target {word[:40]!r} is empty, or makes the text too long. Leave it out.")
            return Target(token, pieces, place)

        distinct = dict.fromkeys(_valid(word).strip() for word in words)
        places = [place for place, token in enumerate(ids) if token == self.encoder.mask]
        masks = zip(places, text.split(self.tokenizer.mask_token), strict=False)
        return [[target(word, place, before[-1:].isspace()) for word in distinct] for place, before in masks]

    def queries_for(self, ids: list[int], targets: list[list[Target]]) -> Iterator[Query]:
        """A word of several pieces gets a mask for each, and they are filled from left to right."""
        for _, pieces, place in itertools.chain.from_iterable(targets):
            for done, piece in enumerate(pieces):
                masks = [self.encoder.mask] * (len(pieces) - done)
                yield Query([*ids[:place], *pieces[:done], *masks, *ids[place + 1 :]], place + done, piece)

    def ranked(self, targets: list[list[Target]], answers: Iterable[Any]) -> list[list[Candidate]]:
        """From the answers to `queries_for`."""
        terms = iter(answers)

        def candidate(target: Target) -> Candidate:
            total = sum(itertools.islice(terms, len(target.pieces)))
            return Candidate(token=target.word, ids=target.pieces, probability=math.exp(total))

        return [sorted(map(candidate, of_mask), key=lambda found: -found.probability) for of_mask in targets]

    @torch.inference_mode()
    def answers(self, queries: list[Query]) -> list[float]:
        answers = np.zeros(len(queries))
        for numbers, batch in batches(self.model, [query.ids for query in queries]):
            asked, rows = torch.zeros_like(batch["input_ids"], dtype=torch.bool), range(len(numbers))
            asked[rows, [queries[n].place for n in numbers]] = True
            states = self.model.roberta(**batch, _read=asked).last_hidden_state[asked]
            found = self._log_probabilities(states)[rows, [queries[n].token for n in numbers]]
            answers[numbers] = checked(found, self.model).numpy()
        return list(answers.tolist())

    def _each_masked(self, ids: list[int]) -> Iterator[Query]:
        """The text once for each token, with that token masked. A long text is covered by windows."""
        for seen, owned in windows(len(ids), self.encoder.room(is_pair=False)):
            for place in owned:
                masked = [*ids[seen.start : place], self.encoder.mask, *ids[place + 1 : seen.stop]]
                yield Query(
                    self.encoder.joined(masked), len(self.encoder.around_one[0]) + place - seen.start, ids[place]
                )

    def _in_turns(self, queries: Iterator[Query]) -> Iterator[float]:
        while chunk := list(itertools.islice(queries, QUERIES_AT_ONCE)):
            yield from self.answers(chunk)

    def _log_probabilities(self, states: Tensor) -> Tensor:
        logits: Tensor = self.model.lm_head(states)
        return logits.float().log_softmax(-1)


def _valid(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"The text is of type {type(text).__name__}. Masks are filled in one string at a time.")
    if without_half_pairs(text) != text:
        raise InputError("The text is not valid UTF-8. Check your terminal's encoding.")
    return text
