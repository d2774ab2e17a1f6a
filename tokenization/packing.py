"""FULL-SENTENCES and DOC-SENTENCES: paragraphs to blocks, with every token once and in order."""

import functools
import json
import operator
import re
from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from .literal import literal_encoder
from .paragraphs import DOCUMENT_END, sentence_ends
from .words import splits_like, word_splitter

Packing = Literal["full", "doc"]

# A word with the spaces before it. No match of GPT-2's pre-tokenizer runs on from a word into a space.
WORD = re.compile(r" *[^ ]+| +")
MOST_KNOWN_CHARACTERS = 2_000_000


class Packer:
    """Packs text into blocks of at most `max_length` ids, cutting between sentences where it can."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_length: int, packing: Packing) -> None:
        self.encoder, self.max_length, self.packing = ParagraphEncoder(literal_encoder(tokenizer)), max_length, packing
        self.start_id, self.end_id = tokenizer.cls_token_id, tokenizer.sep_token_id

    def __call__(self, text: str) -> list[list[int]]:
        """Pack text in which a newline ends a paragraph and a blank line ends a document."""
        documents = [[line for line in part.split("\n") if line] for part in text.split(DOCUMENT_END)]
        blocks = [[self.start_id]]
        for lines in documents:
            if self.packing == "doc" and len(blocks[-1]) > 1:
                blocks.append([self.start_id])
            separator = [self.end_id]
            for line in lines:
                if ids := self.encoder.encode(line):
                    self._add(blocks, line, ids, separator)
                    separator = []
        return [block for block in blocks if len(block) > 1]

    def _add(self, blocks: list[list[int]], text: str, ids: list[int], separator: list[int]) -> None:
        """Append a paragraph, after `separator` unless it opens a block. What does not fit opens new ones."""
        start, cuts = 0, None
        while True:
            block = blocks[-1]
            is_open = len(block) > 1
            lead = separator if is_open else []
            limit = start + self.max_length - len(block) - len(lead) - 1
            if limit >= len(ids):
                block += [*lead, *ids[start:], self.end_id]
                return
            cuts = cuts or _Cuts(text, self.encoder.starts(text, ids))
            end = cuts.at_sentence(start, limit) or (None if is_open else cuts.within_sentence(start, limit))
            if end:
                block += [*lead, *ids[start:end], self.end_id]
                start = end
            blocks.append([self.start_id])


class _Cuts:
    """Finds the best token index in (start, limit] at which to cut one paragraph."""

    def __init__(self, text: str, token_starts: list[int]) -> None:
        self.text, self.token_starts = text, token_starts

    @cached_property
    def ends(self) -> list[int]:
        return sentence_ends(self.text)

    def at_sentence(self, start: int, limit: int) -> int | None:
        return self._last_of(self.ends, start, limit) if limit > start else None

    def within_sentence(self, start: int, limit: int) -> int:
        first, last = self.token_starts[start], self.token_starts[limit]
        # The splitter keeps a quotation whole. With the quotes blanked, it finds the sentences inside.
        window = self.text[first : last + 20].translate(_QUOTES_TO_BLANKS)
        inner_ends = [self._past_closing_marks(first + end) for end in sentence_ends(window)]
        return (
            self._last_of(inner_ends, start, limit)
            or self._last_of([self.text.rfind(" ", first + 1, last + 1)], start, limit)
            or self._last_of([last], start, limit)  # The bytes of one character share an offset.
            or limit
        )

    def _past_closing_marks(self, offset: int) -> int:
        while offset < len(self.text) and ord(self.text[offset]) in _QUOTES_TO_BLANKS:
            offset += 1
        return offset

    def _last_of(self, offsets: list[int], start: int, limit: int) -> int | None:
        fitting = bisect_right(offsets, self.token_starts[limit])
        if not fitting:
            return None
        cut = bisect_left(self.token_starts, offsets[fitting - 1], start, limit + 1)
        return cut if cut > start else None


_QUOTES_TO_BLANKS = dict.fromkeys(map(ord, "\"'“”‘’„«»‹›「」『』《》()[]（）"), " ")


class ParagraphEncoder:
    """Gives a paragraph the tokenizer's ids. For plain byte-level BPE, each distinct word is encoded only once."""

    def __init__(self, encoder: Tokenizer) -> None:
        self.encoder = encoder
        spec = json.loads(encoder.to_str())
        self.by_words = (
            any(splits_like(encoder, word_splitter(keeping_marks)) for keeping_marks in (False, True))
            and spec["model"]["type"] == "BPE"
            and spec["normalizer"] in (None, {"type": "NFC"})  # Nothing composes across a space.
            and not spec["model"]["dropout"]
            and all(token["special"] for token in spec["added_tokens"])
        )
        self._known = _KnownWords(encoder)

    def encode(self, line: str) -> list[int]:
        if not (self.by_words and line.isprintable()):  # It has other white space than the plain space.
            return self._known.encode(line)
        words = WORD.findall(line) if "  " in line else line.replace(" ", "\n ").split("\n")
        return functools.reduce(operator.iadd, map(self._known.__getitem__, words), [])

    def starts(self, line: str, ids: list[int]) -> list[int]:
        """The offset of the character in which each token begins."""
        if self.by_words:
            data = np.frombuffer(line.encode(), dtype=np.uint8)
            sizes = self._token_bytes[ids]
            if sizes.sum() == len(data):  # A foreign vocabulary may lack a byte, and composing changes some.
                characters = np.cumsum(data & 0xC0 != 0x80) - 1
                return list(characters[sizes.cumsum() - sizes].tolist())
        return [start for start, _ in self.encoder.encode(line).offsets]

    @functools.cached_property
    def _token_bytes(self) -> NDArray[np.int64]:
        vocabulary = self.encoder.get_vocab()  # It spells each byte with one character.
        sizes = np.zeros(max(vocabulary.values()) + 1, dtype=np.int64)
        sizes[list(vocabulary.values())] = list(map(len, vocabulary))
        return sizes


class _KnownWords(dict[str, list[int]]):
    def __init__(self, encoder: Tokenizer) -> None:
        self.encoder, self.characters = encoder, 0

    def encode(self, text: str) -> list[int]:
        self.encoder.encode_special_tokens = True  # Pickling for a worker process forgets this.
        return self.encoder.encode(text).ids

    def __missing__(self, word: str) -> list[int]:
        if self.characters > MOST_KNOWN_CHARACTERS:
            self.clear()
            self.characters = 0
        self.characters += len(word)
        self[word] = ids = self.encode(word)
        return ids
