"""Paragraphs to ids, exactly as the tokenizer gives them, but encoding each distinct word only once."""

import functools
import json
import operator
import re

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

# A word with the spaces before it. No match of GPT-2's pre-tokenizer runs on from a word into a space.
WORD = re.compile(r" *[^ ]+| +")
MOST_KNOWN_CHARACTERS = 2_000_000


class ParagraphEncoder:
    """Tokenizers other than plain byte-level BPE are simply called."""

    def __init__(self, encoder: Tokenizer) -> None:
        self.encoder = encoder
        spec = json.loads(encoder.to_str())
        splitter = spec["pre_tokenizer"] or {}
        self.by_words = (
            (splitter.get("type"), splitter.get("add_prefix_space"), splitter.get("use_regex"))
            == ("ByteLevel", False, True)
            and spec["model"]["type"] == "BPE"
            and not (spec["normalizer"] or spec["model"]["dropout"])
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
            if sizes.sum() == len(data):  # A foreign vocabulary may lack a byte.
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
