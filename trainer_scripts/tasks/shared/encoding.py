"""Texts to token ids, laid out as the model's own tokenizer does it. A literal `<s>` or `<mask>` stays text."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, normalizers

from tokenization.accents import AccentCheck
from tokenization.errors import InputError
from tokenization.literal import literal_encoder
from tokenization.saved_tokenizer import control_id

from ...checkpoints.config import Config, longest_sequence
from ...checkpoints.provenance import FORMAT_VERSION
from ...checkpoints.sentence_modules import TextSettings
from ...checkpoints.tokenizer import AnyTokenizer

CHARACTERS_PER_TOKEN = 6  # A first guess, on the high side.
COMPARED_CHARACTERS = 1 << 16
# From this many characters, encoding lets other threads run.
LONG_TEXT = 1 << 13


class TextEncoder:
    """A model's tokenizer, with the rules by which its texts are laid out, cut or covered by windows."""

    def __init__(
        self,
        tokenizer: AnyTokenizer,
        config: Config,
        settings: TextSettings | None = None,
        version: int | None = FORMAT_VERSION,
    ) -> None:
        """`version` is the one that we trained the model under, or None. provenance.py says what it changes."""
        if tokenizer.backend_tokenizer.get_vocab_size() > config.vocab_size:
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} has more tokens than its model. Save them together."
            )
        settings, follows_tokenizer = settings or TextSettings(), version is None or version >= 3
        self.version, self.strips, self.prompt = version, version is not None, settings.prompt
        self.backend = literal_encoder(tokenizer, keeps_markers=follows_tokenizer)
        if settings.lower_case:
            steps = [normalizers.Lowercase(), self.backend.normalizer]
            self.backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self.check_accents = AccentCheck(self.backend)
        self.max_length = int(min(settings.max_length or tokenizer.model_max_length, longest_sequence(config)))
        self.cuts_start = follows_tokenizer and tokenizer.truncation_side == "left"
        roles = ("mask", "unk", "sep", "pad")
        self.mask, self.unknown, self.end, self.pad = (control_id(tokenizer, role) for role in roles)
        one, two = self._laid_out(tokenizer, "a"), self._laid_out(tokenizer, "a", "b")
        # A few-shot model's tokenizer puts its template around each text.
        self.has_template = one.ids[0] == self.mask
        self.around_one, self.around_two = _added(one), _added(two)
        if not follows_tokenizer and not self.has_template:
            start, end = control_id(tokenizer, "cls"), self.end
            self.around_one, self.around_two = [[start], [end]], [[start], [end, end], [end]]
        has_types = follows_tokenizer and config.type_vocab_size > 1 and "token_type_ids" in tokenizer.model_input_names
        self.ends_of_first = _ends_of_first_text(two, self.end, tokenizer.name_or_path) if has_types else 0
        self.has_token_types = self.ends_of_first > 0  # Whether it tells the texts of a pair apart by type.
        self._known: dict[str, list[int]] = {}

    def knowing(self, texts: Iterable[str]) -> Self:
        """A copy that has the ids of these texts ready, from one call of the tokenizer."""
        short = [text for text in dict.fromkeys(texts) if len(text) <= 2 * CHARACTERS_PER_TOKEN * self.max_length]
        if len(short) < 2:
            return self
        encoder = copy.copy(self)
        encoder._known = {text: x.ids for text, x in zip(short, self.backend.encode_batch_fast(short), strict=True)}
        return encoder

    def encode(self, text: str) -> Encoding:
        """A text's own tokens, with no special ones and nothing cut."""
        self.check_accents(text)
        return self.backend.encode(text) if len(text) < LONG_TEXT else self.backend.encode_batch([text])[0]

    def token_types(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """The token types for ids [..., L], for a model that `has_token_types`.

        No text holds a separator, so the separators among the ids show where the second text begins.
        """
        is_end = (ids == self.end).astype(np.int64)
        return (is_end.cumsum(-1) - is_end >= self.ends_of_first).astype(np.int64)

    def joined(self, first: list[int], second: list[int] | None = None) -> list[int]:
        """One or two texts' ids with the special tokens around them."""
        if second is None:
            return [*self.around_one[0], *first, *self.around_one[1]]
        before, between, after = self.around_two
        return [*before, *first, *between, *second, *after]

    def prompt_length(self) -> int:
        """How many of a sequence's first tokens sentence-transformers counts as the prompt."""
        return len(self.around_one[0]) + len(self.encode(self.prompt)) if self.prompt else 0

    def room(self, is_pair: bool) -> int:
        """How many tokens of text fit one sequence."""
        return self.max_length - sum(map(len, self.around_two if is_pair else self.around_one))

    def encode_truncated(self, text: str, pair: str | None = None, ending: str = "") -> tuple[list[int], bool]:
        """One sequence for a text or a pair, and whether it was cut.

        The longer of a pair is cut first. If `text` is cut, it still closes with its `ending`.
        """
        first, second = self._kept_side(text), [] if pair is None else self._kept_side(pair)
        room, is_longer = self.room(pair is not None), len(first) > len(second)
        if pair and room % 2 and min(len(first), len(second)) > room:  # The odd token goes to the longer.
            is_longer = len(self.encode(text[:COMPARED_CHARACTERS])) > len(self.encode(pair[:COMPARED_CHARACTERS]))
        kept = min(len(first), max(room - len(second), (room + is_longer) // 2))
        last = self.encode_enough(ending)[:kept] if kept < len(first) and not self.cuts_start else []
        ids = self.joined(
            self._cut(first, kept - len(last)) + last, None if pair is None else self._cut(second, room - kept)
        )
        return ids, len(first) + len(second) > room

    def sequences(self, text: str, *pair: str, whole: bool) -> tuple[list[list[int]], bool]:
        """The sequences for a text or a pair, and whether it was cut: windows over the `whole` of it, or else one."""
        if whole:
            return self.encode_windows(self.prompt + text, *pair)
        ids, is_cut = self.encode_truncated(self.prompt + text, *pair)
        return [ids], is_cut

    def encode_windows(self, *texts: str) -> tuple[list[list[int]], bool]:
        """Windows over a text or the longer of a pair, and whether the shorter had to be cut to half a window."""
        parts, room = [list(self.encode(text).ids) for text in texts], self.room(len(texts) > 1)
        if sum(map(len, parts)) <= room:
            return [self.joined(*parts)], False
        longer = max(parts, key=len)
        others = [ids for ids in parts if ids is not longer]
        spans = (seen for seen, _ in windows(len(longer), room - sum(min(len(ids), room // 2) for ids in others)))
        cuts = ([ids[seen.start : seen.stop] if ids is longer else ids[: room // 2] for ids in parts] for seen in spans)
        return [self.joined(*cut) for cut in cuts], any(len(ids) > room // 2 for ids in others)

    def encode_enough(self, text: str, from_end: bool = False) -> list[int]:
        """The ids of a text, or of a part of it that is well beyond what fits. Encoding takes 200 bytes a character."""
        if text in self._known:
            self.check_accents(text)
            return self._known[text]
        enough = 2 * self.max_length
        size = CHARACTERS_PER_TOKEN * enough
        while len(ids := self.encode(text[-size:] if from_end else text[:size]).ids) < enough and size < len(text):
            size *= 4
        return list(ids)

    def _laid_out(self, tokenizer: AnyTokenizer, text: str, pair: str | None = None) -> Encoding:
        """A text or a pair with all that the tokenizer puts around it."""
        if (processor := tokenizer.backend_tokenizer.post_processor) is None:
            return self.backend.encode(text, pair)
        return processor.process(self.encode(text), pair and self.encode(pair))

    def _kept_side(self, text: str) -> list[int]:
        return self.encode_enough(text, from_end=self.cuts_start)

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self.cuts_start else ids[:count]


def _ends_of_first_text(pair: Encoding, end: int, name: str) -> int:
    """How many separators have the type of a pair's first text. 0 if the tokenizer gives no types."""
    if not any(types := pair.type_ids):
        return 0
    first = pair.ids[: types.index(1)] if 1 in types else []
    if first[-1:] != [end] or set(types[: len(first)]) != {0} or set(types[len(first) :]) != {1}:
        raise InputError(
            f"The tokenizer of {name} gives a pair the token types {types}, which cannot be followed "
            "here. Use our model classes directly, with that tokenizer."
        )
    return int(first.count(end))


def _added(encoding: Encoding) -> list[list[int]]:
    """The ids that the tokenizer has put before, between and after the texts."""
    runs = itertools.groupby(zip(encoding.ids, encoding.sequence_ids, strict=True), lambda token: token[1])
    parts: list[list[int]] = [[]]
    for text, run in runs:
        if text is None:
            parts[-1] += [number for number, _ in run]
        else:
            parts.append([])
    return parts


def windows(length: int, room: int) -> Iterator[tuple[range, range]]:
    """Cover `length` tokens with windows that overlap by a quarter.

    With each window comes the part that it answers for. Those parts tile the text, away from the cuts.
    """
    overlap, start, owned = room // 4, 0, 0
    while start + room < length:
        handed_over = start + room - overlap // 2
        yield range(start, start + room), range(owned, handed_over)
        start, owned = start + room - overlap, handed_over
    yield range(start, length), range(owned, length)
