"""Texts to token ids, laid out as the model's own tokenizer does it."""

import copy
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from tokenizers import Encoding, models, normalizers

from tokenization.errors import InputError
from tokenization.literal import literal_encoder
from tokenization.saved_tokenizer import control_id

from ...checkpoints.config import Config, longest_sequence
from ...checkpoints.description import Description, Reading
from ...checkpoints.tokenizer import AnyTokenizer

CHARACTERS_PER_TOKEN = 6  # A first guess, on the high side.
LONGEST_WORD = 128  # In tokens. A word that is cut may have other tokens than it has whole.
COMPARED_CHARACTERS = 1 << 16
# From this many characters, encoding lets other threads run.
LONG_TEXT = 1 << 13


class Pair(list[int]):
    """The ids of two texts, for a model that tells them apart by type. A text may hold a separator of its own."""

    def __init__(self, ids: Iterable[int], second: int) -> None:
        super().__init__(ids)
        self.second = second  # Where the second text begins.


def token_types(ids: Sequence[int]) -> list[int]:
    first = ids.second if isinstance(ids, Pair) else len(ids)
    return [0] * first + [1] * (len(ids) - first)


class TextEncoder:
    """A model's tokenizer, with the rules by which its texts are laid out, cut or covered by windows."""

    def __init__(self, tokenizer: AnyTokenizer, config: Config, reading: Reading | None = None) -> None:
        self.name, self.vocab_size, self.reading = tokenizer.name_or_path, config.vocab_size, reading or Reading()
        if tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False) > config.vocab_size:
            raise InputError(f"The tokenizer of {self.name} has more tokens than its model. Save them together.")
        settings, follows_tokenizer = self.reading.text, self.reading.rules != "roberta"
        self.is_foreign = self.reading.rules == "library"
        self.strips, self.prompt = not self.is_foreign, settings.prompt
        self.backend = literal_encoder(tokenizer, keeps_markers=follows_tokenizer, keeps_controls=self.is_foreign)
        if settings.lower_case:
            steps = [normalizers.Lowercase(), self.backend.normalizer]
            self.backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self.max_length = int(min(settings.max_length or tokenizer.model_max_length, longest_sequence(config)))
        self.cuts_start = follows_tokenizer and tokenizer.truncation_side == "left"
        roles = ("mask", "unk", "sep", "pad")
        self.mask, self.unknown, self.end, self.pad = (control_id(tokenizer, role) for role in roles)
        self._has_rowless_tokens = self.backend.get_vocab_size() > config.vocab_size
        one, two = self._laid_out(tokenizer, "a"), self._laid_out(tokenizer, "a", "b")
        self.around_one, self.around_two = _added(one), _added(two)
        if not follows_tokenizer and not self.reading.has_template:
            start, end = control_id(tokenizer, "cls"), self.end
            self.around_one, self.around_two = [[start], [end]], [[start], [end, end], [end]]
        has_types = follows_tokenizer and config.type_vocab_size > 1 and "token_type_ids" in tokenizer.model_input_names
        self.has_token_types = has_types and any(two.type_ids)  # Whether it tells the texts of a pair apart by type.
        self._added_to_second = _added_to_second(two, self.name) if self.has_token_types else 0
        self._known: dict[str, list[int]] = {}

    @classmethod
    def of(cls, model: Description, reading: Reading | None = None) -> Self:
        return cls(model.tokenizer, model.config, reading or model.reading)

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
        return self.backend.encode(text) if len(text) < LONG_TEXT else self.backend.encode_batch([text])[0]

    def joined(self, first: list[int], second: list[int] | None = None) -> list[int]:
        """One or two texts' ids with the special tokens around them."""
        if self._has_rowless_tokens and (last := max([0, *first, *(second or [])])) >= self.vocab_size:
            raise InputError(
                f"A text has {self.backend.id_to_token(last)!r}, which the tokenizer of {self.name} knows and its "
                "model does not. Remove it from the text, or save the model and its tokenizer together."
            )
        if second is None:
            return [*self.around_one[0], *first, *self.around_one[1]]
        before, between, after = self.around_two
        ids = [*before, *first, *between, *second, *after]
        return Pair(ids, len(ids) - len(second) - self._added_to_second) if self.has_token_types else ids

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
            return self.encode_windows(text, *pair)
        ids, is_cut = self.encode_truncated(self.prompt + text, *pair)
        return [ids], is_cut

    def encode_windows(self, text: str, *pair: str) -> tuple[list[list[int]], bool]:
        """Windows over a text or the longer of a pair, and whether the shorter had to be cut to half a window.

        Each window has the prompt.
        """
        first = self.encode(self.prompt + text)
        parts, room = [first.ids, *(self.encode(second).ids for second in pair)], self.room(bool(pair))
        if sum(map(len, parts)) <= room:
            return [self.joined(*parts)], False
        prompt_tokens = sum(end <= len(self.prompt) for _, end in first.offsets[: room // 4]) if self.prompt else 0
        prompt, parts[0], room = parts[0][:prompt_tokens], parts[0][prompt_tokens:], room - prompt_tokens
        longer = max(parts, key=len)
        others = [ids for ids in parts if ids is not longer]
        spans = (seen for seen, _ in windows(len(longer), room - sum(min(len(ids), room // 2) for ids in others)))
        cuts = ([ids[seen.start : seen.stop] if ids is longer else ids[: room // 2] for ids in parts] for seen in spans)
        return [self.joined(prompt + cut[0], *cut[1:]) for cut in cuts], any(len(ids) > room // 2 for ids in others)

    def encode_enough(self, text: str, from_end: bool = False) -> list[int]:
        """The ids of a text, or of a part of it that is well beyond what fits. Encoding takes 200 bytes a character."""
        if text in self._known:
            return self._known[text]
        enough = self.max_length + max(self.max_length, LONGEST_WORD)
        size = CHARACTERS_PER_TOKEN * enough
        while True:
            part = text[-size:] if from_end else text[:size]
            if len(ids := self.encode(self._without_endless_words(part)).ids) >= enough or size >= len(text):
                return list(ids)
            size *= 4

    def _without_endless_words(self, text: str) -> str:
        """To WordPiece, a word past some length is one unknown token, however long it is."""
        if len(text) < LONG_TEXT or not isinstance(self.backend.model, models.WordPiece):
            return text
        longest = self.backend.model.max_input_chars_per_word
        return re.sub(r"[A-Za-z0-9]+", lambda word: word[0][: longest + 1], text)

    def _laid_out(self, tokenizer: AnyTokenizer, text: str, pair: str | None = None) -> Encoding:
        """A text or a pair with all that the tokenizer puts around it."""
        if (processor := tokenizer.backend_tokenizer.post_processor) is None:
            return self.backend.encode(text, pair)
        return processor.process(self.encode(text), pair and self.encode(pair))

    def _kept_side(self, text: str) -> list[int]:
        return self.encode_enough(text, from_end=self.cuts_start)

    def _cut(self, ids: list[int], count: int) -> list[int]:
        return ids[max(len(ids) - count, 0) :] if self.cuts_start else ids[:count]


def _added_to_second(pair: Encoding, name: str) -> int:
    """How many of the tokens that a tokenizer adds to a pair have the type of the second text."""
    types, second = pair.type_ids, pair.sequence_ids.count(1)
    changes = types.index(1) if 1 in types else 0
    is_in_order = types == [0] * changes + [1] * (len(types) - changes)
    if not is_in_order or 0 in pair.sequence_ids[changes:] or 1 in pair.sequence_ids[:changes]:
        raise InputError(
            f"The tokenizer of {name} gives a pair the token types {types}, which cannot be followed "
            "here. Use our model classes directly, with that tokenizer."
        )
    return len(types) - changes - second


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
