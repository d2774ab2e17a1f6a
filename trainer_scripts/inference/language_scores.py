"""How well a masked-LM model knows a language, in measures that can be compared between tokenizers.

A loss for each token cannot be: a tokenizer that cuts words finely has many easy tokens. So whole words are hidden,
their pieces are scored from left to right (Kauf and Ivanova, 2023), and the sum is divided by their characters.
The masks show how many pieces a word has, which tells more the finer the tokenizer is. So that number costs bits too.
"""

import logging
import math
import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenization.nfc import composed, whole_offsets

from ..arrays import log_sum_exp
from ..files.progress import in_chunks
from ..results import UNPRINTED, Result, list_fields
from ..tasks.shared.encoding import TextEncoder
from .engine import Engine, run_batches

log = logging.getLogger(__name__)

# Each word costs a pass for each of its tokens, over this many characters on either side.
SAMPLE_WORDS, CONTEXT_CHARACTERS = 1000, 120
MOST_CHARACTERS = 1_000_000  # That the words are drawn from.
MANY_TOKENS_A_WORD = 6
LONGEST_WORD = 24  # In characters. A longer run without spaces counts as several words.


@dataclass(frozen=True)
class Query:
    """Asks for the log probability of `token` at the mask in `place`."""

    ids: list[int]
    place: int
    token: int

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, kw_only=True)
class TextEvaluation(Result):
    """A masked-LM model's score on running text. Lower is better."""

    bits_per_character: float
    standard_error: float
    length_bits: float  # The part of `bits_per_character` that tells how many tokens each word has.
    words: int
    unknown_share: float  # Of the hidden tokens. `<unk>` is easy to guess, and its characters do not count.
    assumed: list[str] = field(default_factory=list, repr=False, compare=False, metadata=UNPRINTED)


@dataclass(frozen=True, kw_only=True)
class PairEvaluation(Result):
    """How often a masked-LM model finds the good sentence of a minimal pair the likelier."""

    examples: int
    accuracy: float
    accuracy_interval: list[float]  # At 95%.
    assumed: list[str] = field(default_factory=list, repr=False, compare=False, metadata=UNPRINTED)

    def __str__(self) -> str:
        return list_fields(self.as_json() | {"accuracy_interval": "{} to {}".format(*self.accuracy_interval)})


class WordInContext(NamedTuple):
    text: str
    start: int
    end: int


def sample_words(passages: Iterable[str]) -> list[WordInContext]:
    """The same words for any model, from the first of these passages."""
    import regex  # It is slow to import.

    from tokenization.words import UNSPACED

    parts, size = [], 0
    for passage in passages:
        parts.append(" ".join(passage.split()))
        if (size := size + len(parts[-1])) > MOST_CHARACTERS:
            break
    # A word has the space before it. Without spaces, two letters with their marks stand for one.
    word = regex.compile(rf" ?(?:(?:{UNSPACED}\p{{M}}*){{1,2}}|(?:(?! |{UNSPACED})\X){{1,{LONGEST_WORD}}})")
    spans = [WordInContext(text, *found.span()) for text in parts for found in word.finditer(text)]
    sample = []
    for text, start, end in random.Random(0).sample(spans, min(SAMPLE_WORDS, len(spans))):
        first, last = max(0, start - CONTEXT_CHARACTERS), end + CONTEXT_CHARACTERS
        sample.append(WordInContext(text[first:last], start - first, end - first))
    return sample


def log_probabilities(engine: Engine, encoder: TextEncoder, queries: Sequence[Query]) -> list[float]:
    """The answer to each query."""
    answers, sequences, masks = [0.0] * len(queries), [x.ids for x in queries], [[x.place] for x in queries]
    for number, (logits,) in run_batches(engine, encoder, sequences, "logits", masks):
        answers[number] = float(logits[queries[number].token] - log_sum_exp(logits))
    return answers


def score_words(words: Sequence[WordInContext], encoder: TextEncoder, engine: Engine) -> TextEvaluation:
    hidden = [_hidden(word, encoder) for word in words]
    if (passes := sum(len(queries) for queries, _ in hidden)) > MANY_TOKENS_A_WORD * len(words):
        log.info(f"The tokenizer fits this text badly: a word takes {passes / len(words):.0f} tokens, so this is slow.")
    chunks = in_chunks([query for queries, _ in hidden for query in queries], engine.batch_tokens // 16, "Evaluating")
    terms = (term for chunk in chunks for term in log_probabilities(engine, encoder, chunk))
    bits = [-math.fsum(next(terms) for _ in queries) / math.log(2) for queries, _ in hidden]
    length_bits = _bits_to_tell([len(queries) for queries, _ in hidden])
    bits = [of_tokens + of_length for of_tokens, of_length in zip(bits, length_bits, strict=True)]
    sizes, tokens = [size for _, size in hidden], [query.token for queries, _ in hidden for query in queries]
    characters = max(sum(sizes), 1)
    rate = sum(bits) / characters
    return TextEvaluation(
        bits_per_character=round(rate, 4),
        standard_error=round(math.dist(bits, [rate * size for size in sizes]) / characters, 4),
        length_bits=round(sum(length_bits) / characters, 4),
        words=len(words),
        unknown_share=round(tokens.count(encoder.unknown) / max(len(tokens), 1), 4),
    )


def _bits_to_tell(lengths: list[int]) -> list[float]:
    """What each word's number of tokens costs, by how common that number is. A word without tokens is not scored."""
    counts = Counter(filter(None, lengths))
    return [math.log2(counts.total() / counts[length]) if length else 0.0 for length in lengths]


def _hidden(word: WordInContext, encoder: TextEncoder) -> tuple[list[Query], int]:
    """A query for each of the word's tokens, and the characters that those spell. A token may reach beyond the word."""
    encoding, room = encoder.encode(word.text), encoder.room(is_pair=False)
    ids, offsets = encoding.ids, whole_offsets(encoder.backend, word.text, encoding)
    own = [n for n, (start, end) in enumerate(offsets) if start < word.end and end > word.start]
    if not own:  # The tokenizer drops these characters.
        return [], 0
    queries = []
    for place in own:
        masked = [*ids[:place], *[encoder.mask] * (own[-1] + 1 - place), *ids[own[-1] + 1 :]]
        first = max(0, min(place - room // 2, len(ids) - room))
        sequence = encoder.joined(masked[first : first + room])
        queries.append(Query(sequence, len(encoder.around_one[0]) + place - first, ids[place]))
    covered = word.text[min(word.start, offsets[own[0]][0]) : max(word.end, offsets[own[-1]][1])]
    unknown = [word.text[slice(*offsets[place])].strip() for place in own if ids[place] == encoder.unknown]
    return queries, _characters_read(covered, encoder) - sum(_characters_read(part, encoder) for part in unknown)


def _characters_read(text: str, encoder: TextEncoder) -> int:
    """A text's length in NFC, without what the tokenizer drops, as an uncased BERT does accents."""
    letters, normalizer = composed(text.strip()), encoder.backend.normalizer
    kept = composed(normalizer.normalize_str(letters)).strip() if normalizer else letters
    return len(text) - len(text.strip()) + min(len(letters), len(kept))
