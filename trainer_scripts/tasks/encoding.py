"""Texts to token ids, in RoBERTa's layout. A literal `<s>` or `<mask>` stays text."""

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
        self.start, self.end, self.unknown = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.unk_token_id
        self.mask = tokenizer.mask_token_id

    def encode(self, text: str) -> Encoding:
        return self.backend.encode(text)

    def joined(self, first: list[int], second: list[int] | None = None) -> list[int]:
        return [self.start, *first, self.end, *([] if second is None else [self.end, *second, self.end])]

    def fitted(self, text: str, pair: str | None = None, ending: str = "") -> tuple[list[int], bool]:
        """The ids, and whether they were cut. The longer of a pair loses its end first, but `text` not its `ending`."""
        first, second = self.opening(text), [] if pair is None else self.opening(pair)
        room = self.max_length - (2 if pair is None else 4)
        kept = min(len(first), max(room - len(second), (room + (len(first) > len(second))) // 2))
        last = self.opening(ending)[:kept] if kept < len(first) else []
        ids = self.joined(first[: kept - len(last)] + last, None if pair is None else second[: room - kept])
        return ids, len(first) + len(second) > room

    def opening(self, text: str) -> list[int]:
        """The ids of the whole text, or of a start well beyond what fits: a character costs 200 bytes to encode."""
        size = OPENING_CHARACTERS
        while len(ids := self.encode(text[:size]).ids) < 2 * self.max_length and size < len(text):
            size *= 4
        return list(ids)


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
