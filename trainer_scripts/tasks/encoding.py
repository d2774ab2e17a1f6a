"""Texts to token ids, in RoBERTa's layout. A literal `<s>` or `<mask>` stays text."""

import itertools
from collections.abc import Iterator

from tokenizers import Encoding
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from modeling_roberta_repro.configuration import longest_sequence
from tokenization.errors import InputError
from tokenization.tokenizer_files import literal_encoder

OPENING_CHARACTERS = 1 << 16


class TextEncoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, max_length: int | None = None
    ) -> None:
        if len(tokenizer) > config.vocab_size:
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} has more tokens than its model. Save them together."
            )
        self.backend = literal_encoder(tokenizer)
        self.max_length = int(min(max_length or tokenizer.model_max_length, longest_sequence(config)))
        self.mask, self.unknown = tokenizer.mask_token_id, tokenizer.unk_token_id
        start, end = tokenizer.cls_token_id, tokenizer.sep_token_id
        self.around_one, self.around_two = [[start], [end]], [[start], [end, end], [end]]
        # A few-shot model's tokenizer puts its template around each text.
        self.has_template = tokenizer("a")["input_ids"][0] == self.mask
        if self.has_template:
            self.around_one, self.around_two = _added(tokenizer, "a"), _added(tokenizer, "a", "b")

    def encode(self, text: str) -> Encoding:
        return self.backend.encode(text)

    def joined(self, first: list[int], second: list[int] | None = None) -> list[int]:
        if second is None:
            return [*self.around_one[0], *first, *self.around_one[1]]
        before, between, after = self.around_two
        return [*before, *first, *between, *second, *after]

    def room(self, is_pair: bool) -> int:
        return self.max_length - sum(map(len, self.around_two if is_pair else self.around_one))

    def fitted(self, text: str, pair: str | None = None, ending: str = "") -> tuple[list[int], bool]:
        """The ids, and whether they were cut. The longer of a pair loses its end first, but `text` not its `ending`."""
        first, second = self.opening(text), [] if pair is None else self.opening(pair)
        room = self.room(pair is not None)
        kept = min(len(first), max(room - len(second), (room + (len(first) > len(second))) // 2))
        last = self.opening(ending)[:kept] if kept < len(first) else []
        ids = self.joined(first[: kept - len(last)] + last, None if pair is None else second[: room - kept])
        return ids, len(first) + len(second) > room

    def sequences(self, *texts: str, whole: bool) -> tuple[list[list[int]], bool]:
        """Windows over the `whole` of the texts, or else as much as fits one. And whether they were cut."""
        if whole:
            return self.covered(*texts)
        ids, is_cut = self.fitted(*texts)
        return [ids], is_cut

    def covered(self, *texts: str) -> tuple[list[list[int]], bool]:
        """Windows over a text or the longer of a pair, and whether the shorter had to be cut to half a window."""
        parts, room = [list(self.encode(text).ids) for text in texts], self.room(len(texts) > 1)
        if sum(map(len, parts)) <= room:
            return [self.joined(*parts)], False
        longer = max(parts, key=len)
        others = [ids for ids in parts if ids is not longer]
        spans = (seen for seen, _ in windows(len(longer), room - sum(min(len(ids), room // 2) for ids in others)))
        cuts = ([ids[seen.start : seen.stop] if ids is longer else ids[: room // 2] for ids in parts] for seen in spans)
        return [self.joined(*cut) for cut in cuts], any(len(ids) > room // 2 for ids in others)

    def opening(self, text: str) -> list[int]:
        """The ids of the whole text, or of a start well beyond what fits: a character costs 200 bytes to encode."""
        size = OPENING_CHARACTERS
        while len(ids := self.encode(text[:size]).ids) < 2 * self.max_length and size < len(text):
            size *= 4
        return list(ids)


def _added(tokenizer: PreTrainedTokenizerBase, *texts: str) -> list[list[int]]:
    encoding = tokenizer(*texts).encodings[0]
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
