"""A labelled row, and how copies of one are recognised."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import xxhash


@dataclass
class Example:
    """A labelled row. Stored runs hold a digest of the `repr` of its inputs and target, so that may not change."""

    place: str
    inputs: Any  # None for a row without text.
    target: Any = None
    group: str | None = None  # Examples of one group are held out together. By default, only copies are.


def texts_of(inputs: Any) -> list[str]:
    """The strings in a row's inputs, which are a string, an object with a `text`, or lists of those."""
    if isinstance(inputs, list | tuple):
        return [text for part in inputs for text in texts_of(part)]
    return [getattr(inputs, "text", inputs)]


def folded(text: str) -> str:
    """A text without its letter case, spaces and punctuation."""
    import regex  # It is slow to import, and predicting does not need it.

    return regex.sub(r"[\p{P}\p{Z}\p{Cc}\p{Cf}]+", "", unicodedata.normalize("NFKC", text).casefold())


def copy_key(inputs: Any) -> str:
    """A key that is equal for inputs whose texts differ only in order, letter case, spaces or punctuation."""
    return "\n".join(sorted(map(folded, texts_of(inputs))))


def fingerprint(inputs: Any) -> int:
    """The number by which a model knows a row that it was trained on, or a copy. It is stored, so it cannot change."""
    return xxhash.xxh3_64_intdigest(copy_key(inputs).encode(errors="replace"))


def group_of(example: Example) -> str:
    return copy_key(example.inputs) if example.group is None else example.group


def first_copies(examples: Sequence[Example]) -> list[int]:
    """The positions of the examples that copy no earlier one. Only those add to the evidence for a score."""
    firsts: dict[str, int] = {}
    for position, example in enumerate(examples):
        firsts.setdefault(copy_key(example.inputs), position)
    return list(firsts.values())
