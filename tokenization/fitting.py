"""Fitting a pretrained model's vocabulary to a text: its unused pieces go, and the text's frequent ones are added.

The pieces that stay are those that the model knows. Each new one is a run of them, and so can start from their vectors.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tokenizers.models import Unigram
from transformers import PreTrainedTokenizerBase

from .bpe import FEWEST_USES, Passages, extend_tokenizer, further_merges, is_byte_level, sampled_paragraphs
from .errors import InputError
from .literal import literal_encoder
from .nfc import reading_nfc
from .trimming import needed_ids, specification, trimmed, with_specification
from .words import is_part_of_a_word

MOST_NEW_PIECES = 16_000
# A new piece must be used often enough to be learned: so many times, and once in so many words.
USES_TO_LEARN, WORDS_PER_USE = 20, 200_000
MOST_CHARACTERS = 200_000_000  # That words are counted in.


def check_can_be_fitted(base: PreTrainedTokenizerBase) -> None:
    if not (is_byte_level(base) or isinstance(base.backend_tokenizer.model, Unigram)):
        raise InputError(
            f"`fit_vocabulary` needs a tokenizer like RoBERTa's or XLM-RoBERTa's, and {base.name_or_path} has a "
            f"{type(base).__name__}. Leave it out, or start from FacebookAI/xlm-roberta-base."
        )


def fit_tokenizer(base: PreTrainedTokenizerBase, text: Passages, scratch: Path) -> PreTrainedTokenizerBase:
    """Every single character or byte of `base` stays, so other texts are spelled out and not lost."""
    base = reading_nfc(base)
    words = _count_words(text)
    fewest_uses = max(USES_TO_LEARN, words.total() // WORDS_PER_USE)
    known = trimmed(base, needed_ids(base, _count_tokens(base, words)), scratch)
    if is_byte_level(base):
        return extend_tokenizer(known, text, len(known) + MOST_NEW_PIECES, fewest_uses)
    known = _with_pieces(known, _unknown_characters(known, words), scratch)
    candidates = _joined_pieces(known, text, fewest_uses)
    uses = _count_tokens(trial := _with_pieces(known, candidates, scratch), words)
    # Many pieces were only steps towards longer ones.
    used = {piece: x for piece, x in candidates.items() if uses[trial.convert_tokens_to_ids(piece)] >= fewest_uses}
    return _with_pieces(known, used, scratch)


def _count_words(text: Passages) -> Counter[str]:
    """Each with the space before it, if it has one."""
    words, characters = Counter[str](), 0
    for paragraphs in sampled_paragraphs(text):
        words.update(re.findall(r" ?\S+", joined := "\n".join(paragraphs)))
        if (characters := characters + len(joined)) > MOST_CHARACTERS:
            break
    return words


def _count_tokens(tokenizer: PreTrainedTokenizerBase, words: Counter[str]) -> Counter[int]:
    uses = Counter[int]()
    for count, encoding in zip(words.values(), literal_encoder(tokenizer).encode_batch_fast(list(words)), strict=True):
        for token_id in encoding.ids:
            uses[token_id] += count
    return uses


def _unigram_words(tokenizer: PreTrainedTokenizerBase, text: str) -> Iterator[str]:
    backend = tokenizer.backend_tokenizer
    normal = backend.normalizer.normalize_str(text) if backend.normalizer else text
    return (word for word, _ in backend.pre_tokenizer.pre_tokenize_str(normal))


def _unknown_characters(tokenizer: PreTrainedTokenizerBase, words: Counter[str]) -> dict[str, float]:
    """Those that would be `<unk>` more than once, each with the score of the rarest piece."""
    scores = dict(specification(tokenizer)["model"]["vocab"])
    uses = Counter[str]()
    for word, count in words.items():
        for character in "".join(_unigram_words(tokenizer, word)):
            uses[character] += count
    repeated = {character for character, count in uses.items() if count >= FEWEST_USES}
    return dict.fromkeys(sorted(repeated - scores.keys()), min(scores.values()))


def _joined_pieces(tokenizer: PreTrainedTokenizerBase, text: Passages, fewest_uses: int) -> dict[str, float]:
    """Frequent runs of pieces within words, with scores under which each is preferred to its parts."""
    backend, scores = tokenizer.backend_tokenizer, dict(specification(tokenizer)["model"]["vocab"])

    def pieces(word: str) -> list[int | None]:
        found = backend.model.tokenize(word)
        return [piece.id if piece.value in scores and is_part_of_a_word(piece.value) else None for piece in found]

    merges = further_merges(
        text, tokenizer.get_vocab(), lambda x: _unigram_words(tokenizer, x), pieces, MOST_NEW_PIECES, fewest_uses
    )
    new: dict[str, float] = {}
    for rank, (left, right) in enumerate(merges):
        if left + right not in scores:
            # The merges come in the order of their frequency, which falls about as Zipf's law has it.
            score = max(-math.log(10 * (rank + 10)), scores[left] + scores[right] + 1e-3)
            scores[left + right] = new[left + right] = score
    return new


def _with_pieces(
    tokenizer: PreTrainedTokenizerBase, scores: dict[str, float], scratch: Path
) -> PreTrainedTokenizerBase:
    spec = specification(tokenizer)
    vocabulary = spec["model"]["vocab"]
    # A piece's id is its place, so the added tokens that come after the last piece need places too.
    vocabulary += [[token["content"], 0.0] for token in spec["added_tokens"] if token["id"] >= len(vocabulary)]
    vocabulary += map(list, scores.items())
    return with_specification(tokenizer, spec, scratch)
