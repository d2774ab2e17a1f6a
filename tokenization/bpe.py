"""Training and extending byte-level BPE, and judging how well it suits a corpus."""

import functools
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerBase, RobertaTokenizer

from .errors import InputError
from .literal import literal_encoder
from .nfc import composed, reading_nfc
from .words import has_marks, keeps_marks, word_splitter

log = logging.getLogger(__name__)

OFFICIAL_VOCAB_SIZE = 50265
DEFAULT_NEW_TOKENS = 8000
LEADING_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
SMALLEST_VOCAB_SIZE = len(LEADING_SPECIAL_TOKENS) + 256 + 1
# A vocabulary is published with its model, so what a corpus says only once must not become a token.
FEWEST_USES = 2
# A model needs about so many uses to learn a token. Where the size is ours to choose, it follows from this.
ENOUGH_USES = 10

# The trainer's memory follows the bytes of distinct words, and its time the length of the sample.
MOST_DISTINCT_BYTES, MOST_SAMPLE_CHARACTERS = 8_000_000, 1_000_000_000
# Merging inside one word takes time quadratic in its length.
LONGEST_WORD = 256
_OVERLONG = re.compile(rf"\S{{{LONGEST_WORD}}}| {{{LONGEST_WORD}}}")
# Where stand-in characters for existing tokens begin: nothing from here up counts as a space.
FIRST_STAND_IN = 0x10000


class Passages(Protocol):
    """A corpus to learn from. Its length is in characters."""

    def __len__(self) -> int: ...

    def shuffled_passages(self) -> Iterator[str]: ...


def check_vocab_size(vocab_size: int, base: PreTrainedTokenizerBase | None = None) -> None:
    if base is None and vocab_size < SMALLEST_VOCAB_SIZE:
        raise InputError(
            f"`vocab_size` {vocab_size} cannot hold 256 bytes and 5 special tokens. Use {SMALLEST_VOCAB_SIZE} or more."
        )
    if base is not None and not is_byte_level(base):
        raise InputError(
            f"{base.name_or_path} is a {type(base).__name__}, and `extend` needs RoBERTa's byte-level BPE. "
            "Use it as it is, or extend FacebookAI/roberta-base."
        )
    if base is not None and vocab_size <= len(base):
        raise InputError(
            f"`vocab_size` {vocab_size} is the total, and {base.name_or_path} has {len(base)} entries already. "
            f"Ask for more, such as {len(base) + DEFAULT_NEW_TOKENS}."
        )


def is_byte_level(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether its steps are RoBERTa's or ours, whatever its class."""
    backend = tokenizer.backend_tokenizer
    return (
        isinstance(backend.model, models.BPE)
        and isinstance(backend.normalizer, normalizers.NFC | None)
        and (isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) or keeps_marks(backend))
        and isinstance(backend.post_processor, processors.RobertaProcessing)
    )


def train_tokenizer(
    text: Passages, vocab_size: int, keeping_marks: bool | None = None, fewest_uses: int = FEWEST_USES
) -> PreTrainedTokenizerBase:
    """Train a tokenizer with the official special ids: `<s>`, `<pad>`, `</s>` and `<unk>` first, and `<mask>` last.

    By default, combining marks stay with their letters if the text has any to speak of.
    """
    keeping_marks = has_marks(_short_sample(text)) if keeping_marks is None else keeping_marks
    learned = _learn(
        sampled_paragraphs(text),
        word_splitter(keeping_marks),
        vocab_size=vocab_size - 1,
        special_tokens=LEADING_SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        min_frequency=fewest_uses,
    )
    vocab = {**learned["vocab"], "<mask>": len(learned["vocab"])}
    return _as_tokenizer(vocab, learned["merges"], keeping_marks, adds_space=False, max_length=512)


def extend_tokenizer(
    base: PreTrainedTokenizerBase, text: Passages, vocab_size: int, fewest_uses: int = FEWEST_USES
) -> PreTrainedTokenizerBase:
    """Carry on merging from where `base` stopped. Every old token keeps its id."""
    backend, vocab = base.backend_tokenizer, base.get_vocab()
    keeping_marks = keeps_marks(backend) or has_marks(_short_sample(text))
    splitter = word_splitter(keeping_marks, base.add_prefix_space)
    learned = further_merges(
        text,
        vocab,
        lambda paragraph: (word for word, _ in splitter.pre_tokenize_str(paragraph)),
        lambda word: [piece.id for piece in backend.model.tokenize(word)],
        2 * (vocab_size - len(vocab)),  # Some merges spell a token that exists, and add no entry.
        fewest_uses,
    )
    merges = json.loads(backend.to_str())["model"]["merges"]
    for left, right in learned:
        if len(vocab) == vocab_size:
            break
        vocab.setdefault(left + right, len(vocab))
        merges.append([left, right])
    extended = _as_tokenizer(vocab, merges, keeping_marks, base.add_prefix_space, base.model_max_length)
    extended.add_tokens([token for token in base.added_tokens_decoder.values() if token.content != "<mask>"])
    return extended


def further_merges(
    text: Passages,
    vocab: dict[str, int],
    words: Callable[[str], Iterable[str]],
    pieces: Callable[[str], Sequence[int | None]],
    count: int,
    fewest_uses: int,
) -> list[tuple[str, str]]:
    """About `count` merges on top of a vocabulary. `pieces` gives a word's ids, and None for one that joins no other.

    The library can only start from single characters, so each old token is shown to it as one.
    """
    tokens = {chr(FIRST_STAND_IN + token_id): token for token, token_id in vocab.items()}

    @functools.lru_cache(maxsize=1 << 18)
    def stand_ins(word: str) -> str:
        return "".join(" " if piece is None else chr(FIRST_STAND_IN + piece) for piece in pieces(word))

    def rewritten(paragraphs: list[str]) -> list[str]:
        return [" ".join(stand_ins(word) for paragraph in paragraphs for word in words(paragraph))]

    def spelled(side: str) -> str:
        return "".join(tokens[stand_in] for stand_in in side)

    learned = _learn(
        map(rewritten, sampled_paragraphs(text)),
        pre_tokenizers.WhitespaceSplit(),
        vocab_size=len(vocab) + count,
        initial_alphabet=list(tokens),
        min_frequency=fewest_uses,
    )
    return [(spelled(left), spelled(right)) for left, right in learned["merges"]]


def describe_fit(tokenizer: PreTrainedTokenizerBase, text: Passages) -> dict[str, Any]:
    """Tokens per word on a sample, and what to beware of."""
    sample = _short_sample(text)
    tokens = sum(len(encoding.ids) for encoding in literal_encoder(tokenizer).encode_batch_fast(sample))
    joined, warnings = " ".join(sample), []
    if len(joined) > 20 * (words := len(joined.split())):
        warnings.append("This text has few spaces, so tokens per word says little. Judge it by characters per token.")
    return {
        "vocab_size": len(tokenizer),
        "tokens_per_word": round(tokens / words, 3),
        "characters_per_token": round(len(joined) / max(tokens, 1), 3),
        "warnings": warnings,
    }


def _short_sample(text: Passages) -> list[str]:
    """Paragraphs from all over the corpus, of about a million characters."""
    sample, size = list[str](), 0
    for passage in map(composed, text.shuffled_passages()):
        sample += filter(None, passage.split("\n"))
        if (size := size + len(passage)) > 1_000_000:
            break
    return sample


def sampled_paragraphs(text: Passages) -> Iterator[list[str]]:
    """The paragraphs of passages from all over the corpus: all of them, unless a bound is reached."""
    seen, distinct_bytes, characters = set[str](), 0, 0
    for passage in map(composed, text.shuffled_passages()):
        new_words = set(passage.split()) - seen
        seen |= new_words
        distinct_bytes += len("".join(new_words).encode())
        characters += len(passage)
        if max(map(len, new_words), default=0) > LONGEST_WORD or " " * LONGEST_WORD in passage:
            passage = _OVERLONG.sub("\\g<0>\n", passage)
        yield passage.split("\n")
        if distinct_bytes > MOST_DISTINCT_BYTES or characters > MOST_SAMPLE_CHARACTERS:
            log.info(f"Learning from a random sample of {characters:,} of {len(text):,} characters.")
            return


def _learn(batches: Iterable[list[str]], splitter: pre_tokenizers.PreTokenizer, **settings: Any) -> dict[str, Any]:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = splitter
    # The library's own progress bar writes to standard output.
    learner.train_from_iterator(batches, trainers.BpeTrainer(show_progress=False, **settings))
    return dict(json.loads(learner.to_str())["model"])


def _as_tokenizer(
    vocab: dict[str, int], merges: list[list[str]], keeping_marks: bool, adds_space: bool, max_length: int
) -> PreTrainedTokenizerBase:
    # `lstrip` makes "a <mask>" stand for "a" and a word with its leading space, as in training.
    mask = AddedToken("<mask>", lstrip=True, normalized=False, special=True)
    settings: dict[str, Any] = {"model_max_length": max_length, "add_prefix_space": adds_space}
    stock = RobertaTokenizer(vocab=vocab, merges=[tuple(pair) for pair in merges], mask_token=mask, **settings)
    stock.backend_tokenizer.pre_tokenizer = word_splitter(keeping_marks, adds_space)
    return reading_nfc(stock)
