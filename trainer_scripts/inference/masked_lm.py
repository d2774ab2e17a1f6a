"""What a pretrained model makes of hidden tokens: filling masks, and pseudo-log-likelihood (Salazar et al., 2020)."""

import importlib
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from tokenization.errors import InputError, needs_full_install
from tokenization.nfc import reads_nfc
from tokenization.saved_tokenizer import check_has_mask

from ..arrays import Floats, softmax
from ..checkpoints.config import longest_sequence
from ..checkpoints.sentence_modules import TextSettings
from ..declarations import takes
from ..files.columns import Columns
from ..files.in_memory import located
from ..files.json_rows import without_half_pairs
from ..files.progress import in_chunks
from ..results import UNPRINTED, Result
from ..settings import FillSettings, LanguageSettings, LoadSettings, RowSettings
from ..tasks.shared.confidence import interval
from ..tasks.shared.encoding import TextEncoder, windows
from ..tasks.shared.reader import RowList, WholeTexts
from .answers import Answers
from .engine import run_batches
from .language_scores import PairEvaluation, Query, log_probabilities, score_words
from .loaded import LoadedModel

log = logging.getLogger(__name__)

# A text costs a pass for each of its tokens.
SCORED_AT_ONCE, QUERIES_AT_ONCE = 32, 1024


@dataclass(frozen=True, kw_only=True)
class Candidate(Result):
    token: str
    id: int | None = None
    ids: list[int] | None = None  # For one of the `targets`, which may have several tokens.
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
    text: str = field(default="", repr=False, compare=False, metadata=UNPRINTED)


class Target(NamedTuple):
    """A word that may fill the mask in `place`."""

    word: str
    pieces: list[int]
    place: int


Likeliest = list[list[tuple[int, float]]]  # For each mask, ids and their probabilities.


class MaskedLM(LoadedModel):
    """Fills masks and scores texts with a pretrained model."""

    head = "ForMaskedLM"

    @takes(LoadSettings)
    def __init__(self, settings: LoadSettings) -> None:
        super().__init__(settings)
        config, tokenizer = self.config, self.description.tokenizer
        check_has_mask(tokenizer)
        self.backend, self.mask_token = tokenizer.backend_tokenizer, tokenizer.special_tokens_map["mask_token"]
        self.encoder = TextEncoder.of(self.description, replace(self.description.reading, text=TextSettings()))
        self._longest = longest_sequence(config)

    @classmethod
    @takes(LoadSettings)
    def from_pretrained(cls, settings: LoadSettings) -> Self:
        """Load a model that has its masked-LM head."""
        return cls(settings).load()

    @takes(FillSettings)
    def fill(self, settings: FillSettings) -> Filled:
        """Return the likeliest candidates for each `<mask>` in a text."""
        text, top = _valid(settings.text).replace("<mask>", self.mask_token), settings.top  # BERT's is [MASK].
        ids = self.ids_of(text)
        if not settings.targets:
            return Filled(text, self.candidates(self.likeliest([ids], top or 5)[0], top or 5))
        targets = self.targets_of(text, ids, settings.targets)
        masks = self.ranked(targets, self._in_turns(self.queries_for(ids, targets)))
        return Filled(text, [candidates[:top] for candidates in masks])

    @takes(RowSettings)
    def score(self, settings: RowSettings) -> RowList[TextScore]:
        """Return a list with each row's pseudo-log-likelihood: the sum of each token's, with that token masked."""
        answers = self.stream(settings)
        return RowList((score for _, chunk in answers for score in chunk), answers.assumed)

    @takes(LanguageSettings)
    def evaluate(self, settings: LanguageSettings) -> Any:
        """Score the model on running text, by `bits_per_character`, or on minimal pairs, by `accuracy`."""
        with needs_full_install("evaluate"):
            importlib.import_module("datasets")
            from .scored_text import read_pairs, read_words
        source = located(settings.rows, "rows")
        if not settings.text and (pairs := read_pairs(source, settings.encoding)):
            return self._on_pairs(pairs)
        words = read_words(source, settings.text, settings.encoding, reads_nfc(self.backend))
        evaluation = score_words(words, self.encoder, self.engine)
        if evaluation.unknown_share:
            log.warning(f"{evaluation.unknown_share:.1%} of the tokens are unknown to this model, which flatters it.")
        return replace(evaluation, assumed=words.assumed)

    def _on_pairs(self, pairs: RowList[list[str]]) -> PairEvaluation:
        right = 0
        for chunk in in_chunks(pairs, SCORED_AT_ONCE, "Evaluating"):
            found = [x.pseudo_log_likelihood or 0.0 for x in self.score_inputs([[x] for pair in chunk for x in pair])]
            right += sum(good > bad for good, bad in zip(found[::2], found[1::2], strict=True))
        share = right / len(pairs)
        return PairEvaluation(
            examples=len(pairs),
            accuracy=round(share, 4),
            accuracy_interval=interval(share, len(pairs)),
            assumed=pairs.assumed,
        )

    def stream(self, settings: RowSettings) -> Answers[list[TextScore]]:
        """`score`, a chunk of rows at a time."""
        rows = WholeTexts(self.encoder).input_rows(settings.rows, Columns.of(settings), settings.encoding)
        return Answers(rows, lambda inputs: (self.score_inputs(inputs), []), self.encoder, chunk_rows=SCORED_AT_ONCE)

    def score_inputs(self, inputs: Sequence[list[str] | None]) -> list[TextScore]:
        strings = [texts[0] if texts else "" for texts in inputs]
        encoded = [self.encoder.encode(text).ids if text else [] for text in strings]
        terms = self._in_turns(query for ids in encoded for query in self._each_masked(ids))
        scores = []
        for text, count in zip(strings, map(len, encoded), strict=True):
            total = math.fsum(itertools.islice(terms, count))
            scores.append(
                TextScore(total, math.exp(-total / count), count, text) if count else TextScore(None, None, 0)
            )
        return scores

    def ids_of(self, text: str) -> list[int]:
        """The ids of a text whose `<mask>` is a mask. One without a mask, or one that is too long, is refused."""
        ids, mask = list(self.backend.encode(_valid(text)).ids), self.mask_token
        if self.encoder.mask not in ids:
            raise InputError(f'The text has no {mask}. Put one in, as in "It is a {mask}."')
        if len(ids) > self._longest:
            raise InputError(f"The text has {len(ids)} tokens, but this model takes {self._longest}. Shorten it.")
        if len(ids) > self.encoder.max_length:
            log.warning(f"the text has {len(ids)} tokens, but this model was trained on {self.encoder.max_length}.")
        return ids

    def likeliest(self, sequences: list[list[int]], top: int) -> list[Likeliest]:
        """For each sequence, the `top` tokens at each of its masks."""

        def best_of(probabilities: Floats) -> list[tuple[int, float]]:
            best = np.argpartition(-probabilities, min(top, len(probabilities)) - 1)[:top]
            return sorted(zip(best.tolist(), probabilities[best].tolist(), strict=True), key=lambda pair: -pair[1])

        masks = [[place for place, token in enumerate(ids) if token == self.encoder.mask] for ids in sequences]
        batches = run_batches(self.engine, self.encoder, sequences, "logits", masks)
        found = {number: list(map(best_of, softmax(logits))) for number, logits in batches}
        return [found[number] for number in range(len(sequences))]

    def candidates(self, likeliest: Likeliest, top: int) -> list[list[Candidate]]:
        return [
            [
                Candidate(token=self.backend.decode([i], skip_special_tokens=False), id=i, probability=p)
                for i, p in row[:top]
            ]
            for row in likeliest
        ]

    def targets_of(self, text: str, ids: list[int], words: Sequence[str]) -> list[list[Target]]:
        """For each mask of a text, the words as they would be tokenized there."""

        def target(word: str, place: int, follows_space: bool) -> Target:
            token = f" {word}" if follows_space else word  # The mask swallowed that space.
            pieces = self.encoder.encode_enough(token)
            if not word or not pieces or len(ids) - 1 + len(pieces) > self._longest:
                raise InputError(f"The target {word[:40]!r} is empty, or makes the text too long. Leave it out.")
            return Target(token, pieces, place)

        distinct = dict.fromkeys(_valid(word).strip() for word in words)
        places = [place for place, token in enumerate(ids) if token == self.encoder.mask]
        masks = zip(places, text.split(self.mask_token), strict=False)
        return [[target(word, place, before[-1:].isspace()) for word in distinct] for place, before in masks]

    def queries_for(self, ids: list[int], targets: list[list[Target]]) -> Iterator[Query]:
        """A word of several tokens gets a mask for each, and they are filled from left to right."""
        for _, pieces, place in itertools.chain.from_iterable(targets):
            for done, piece in enumerate(pieces):
                masks = [self.encoder.mask] * (len(pieces) - done)
                yield Query([*ids[:place], *pieces[:done], *masks, *ids[place + 1 :]], place + done, piece)

    def ranked(self, targets: list[list[Target]], answers: Iterable[Any]) -> list[list[Candidate]]:
        """For each mask, its targets from the likeliest down. `answers` are those to `queries_for`."""
        terms = iter(answers)

        def candidate(target: Target) -> Candidate:
            total = sum(itertools.islice(terms, len(target.pieces)))
            return Candidate(token=target.word, ids=target.pieces, probability=math.exp(total))

        return [sorted(map(candidate, of_mask), key=lambda found: -found.probability) for of_mask in targets]

    def answers(self, queries: list[Query]) -> list[float]:
        """The log probability that each query asks for."""
        return log_probabilities(self.engine, self.encoder, queries)

    def _each_masked(self, ids: list[int]) -> Iterator[Query]:
        """The text once for each token, with that token masked. A long text is covered by windows."""
        for seen, owned in windows(len(ids), self.encoder.room(is_pair=False)):
            for place in owned:
                masked = [*ids[seen.start : place], self.encoder.mask, *ids[place + 1 : seen.stop]]
                yield Query(
                    self.encoder.joined(masked), len(self.encoder.around_one[0]) + place - seen.start, ids[place]
                )

    def _in_turns(self, queries: Iterator[Query]) -> Iterator[float]:
        """The answers to any number of queries, of which only a few are held at once."""
        while chunk := list(itertools.islice(queries, QUERIES_AT_ONCE)):
            yield from self.answers(chunk)


def _valid(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"The text is of type {type(text).__name__}. Masks are filled in one string at a time.")
    if without_half_pairs(text) != text:
        raise InputError("The text is not valid UTF-8. Check your terminal's encoding.")
    return text
