"""How byte-level BPE splits a text into words, within which it merges.

GPT-2's pattern ends a word at every combining mark, and so at most vowels of Hindi, Tamil or Thai. Ours is the same,
except that marks and joiners stay with their letters.
"""

from collections.abc import Iterable
from typing import Any

import regex
from tokenizers import Regex, Tokenizer, pre_tokenizers, processors

# A letter of a script that is written without spaces.
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
# After the marks come the zero-width non-joiner and joiner, and the dot that closes each Tibetan syllable.
_MARKS = "\\p{M}\u200c\u200d\u0f0b"
PATTERN = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}[\p{{L}}{_MARKS}]*| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
# Below one mark in this many characters, the text is as good as without them.
CHARACTERS_PER_MARK = 2000


def has_marks(texts: Iterable[str]) -> bool:
    """Whether GPT-2's pattern would cut enough of these texts' words to matter."""
    text = " ".join(texts)
    return CHARACTERS_PER_MARK * len(regex.findall(rf"(?<=\p{{L}})[{_MARKS}]", text)) > len(text)


def is_part_of_a_word(piece: str) -> bool:
    """Whether a SentencePiece piece has only letters, their marks and the sign for a space."""
    return bool(regex.fullmatch(rf"[\p{{L}}{_MARKS}▁]+", piece))


def word_splitter(keeping_marks: bool, adds_space: bool = False) -> pre_tokenizers.PreTokenizer:
    """`adds_space` gives a text's first word the space that the others have."""
    if not keeping_marks:
        return pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    # After a split, `ByteLevel` would put a space before every word.
    space = [pre_tokenizers.Metaspace(" ", prepend_scheme="always", split=False)] if adds_space else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*space, pre_tokenizers.Split(Regex(PATTERN), "isolated"), to_bytes])


def keeps_marks(backend: Tokenizer) -> bool:
    return any(splits_like(backend, word_splitter(True, adds_space)) for adds_space in (False, True))


def splits_like(backend: Tokenizer, splitter: Any) -> bool:
    return backend.pre_tokenizer is not None and backend.pre_tokenizer.__getstate__() == splitter.__getstate__()


def add_prefix_space(backend: Tokenizer) -> None:
    """Let a byte-level tokenizer read a text as if it followed a word. Others do so already."""
    if keeps_marks(backend):
        backend.pre_tokenizer = word_splitter(True, adds_space=True)
    elif isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = True
    if isinstance(backend.post_processor, processors.RobertaProcessing):
        # Otherwise it takes the added space for one of the text's, and starts the first token a character late.
        backend.post_processor.add_prefix_space = True
