"""From words to entities: splitting raw text into words, and reading spans off their tags."""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from tokenization.words import UNSPACED

# Tagged corpora set punctuation and clitics apart. Scripts without spaces are tagged character by character.
WORD = regex.compile(
    rf"https?://\S*[\w/]|\d+(?:[.,:]\d+)+|(?<=\w)['’](?:s|re|ve|ll|d|m)\b|[@#]?[\w--{UNSPACED}]+|(?=\S)\X", regex.V1
)
PREFIXED = regex.compile(r"([BIESULMW])[-_](.+)|([BI])", regex.IGNORECASE)


class Span(NamedTuple):
    kind: str
    start: int
    end: int


def split_words(text: str, joins_hashtags: bool = True) -> list[tuple[int, int]]:
    spans = []
    for match in WORD.finditer(text):
        start, end = match.span()
        is_parted = not joins_hashtags and text[start] in "@#" and end > start + 1
        spans += [(start, start + 1), (start + 1, end)] if is_parted else [(start, end)]
    return spans


def is_unspaced(word: str) -> bool:
    return bool(regex.match(UNSPACED, word))


def marks_entities(tag_set: Sequence[str]) -> bool:
    """Whether these tags mark entities. Parts of speech do not, since every word has one."""
    return any(tag.upper() == "O" for tag in tag_set) or all(map(PREFIXED.fullmatch, tag_set))


def entity_spans(tags: Sequence[str]) -> list[Span]:
    """Word ranges under IO, BIO, BIOES, BMES or BILOU. As in CoNLL's scorer, a stray I- opens an entity."""
    spans: list[Span] = []
    is_open = False
    for number, tag in enumerate(tags):
        if tag.upper() == "O":
            is_open = False
            continue
        match = PREFIXED.fullmatch(tag)
        prefix, kind = ((match[1] or match[3]).upper(), match[2] or "entity") if match else ("I", tag)
        if is_open and prefix in "IMEL" and spans[-1].kind == kind:
            spans[-1] = spans[-1]._replace(end=number + 1)
        else:
            spans.append(Span(kind, number, number + 1))
        is_open = prefix in "BIM"
    return spans
