"""The words that a label stands for, by which a class is known before any row has it."""

import re
from collections.abc import Sequence

from tokenization.errors import InputError

from ...files.columns import listed
from .labels import label_key

NAME_WEIGHT = 2  # A class's name is worth about so many rows.
MEANINGLESS = re.compile(r"((label|class|category|cat|type|group|topic)[\W\d_]+)?[\W\d_]*[a-z]?[\W\d_]*", re.IGNORECASE)
RARE_SHARE = 0.1

Words = list[list[str]]  # For each class.


def given_words(pairs: Sequence[str] | None, labels: Sequence[str]) -> Words:
    """The words for each label: the user's, or else the label's own name if that means anything."""
    given: dict[str, list[str]] = {label_key(label): [] for label in labels}
    for pair in pairs or []:
        label, _, word = pair.rpartition("=")
        if label_key(label) not in given or not word.strip():
            raise InputError(f"`label_words` has {pair!r}. Write LABEL=WORD, for the labels {listed(labels)}.")
        given[label_key(label)].append(word.strip())
    names = [re.sub(r"[_/\s]+|(?<=[a-z])(?=[A-Z])", " ", label).lower().strip() for label in labels]
    if len(chosen := [tuple(words) for words in given.values() if words]) > len(set(chosen)):
        raise InputError("`label_words` gives two labels the same word. Give each its own.")
    codes = list(filter(MEANINGLESS.fullmatch, names))
    if len(codes) <= RARE_SHARE * len(names):  # Among so many words, "w2" or "c" is the name of something too.
        codes.clear()
    return [words or ([] if name in codes else [name]) for words, name in zip(given.values(), names, strict=True)]
