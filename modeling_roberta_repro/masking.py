"""RoBERTa's masking, as a pure function of token ids and a random generator."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from transformers import PreTrainedTokenizerBase

from .inputs import IGNORED

Masking = Literal["token", "word", "span"]
Ids = NDArray[np.int64]

MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1
# In a script without spaces, a "word" would otherwise be a whole paragraph.
LONGEST_WORD = 12
# SpanBERT's span lengths (Joshi et al., 2020): geometric, in words.
SPAN_END_CHANCE, LONGEST_SPAN = 0.2, 10

# Byte-level BPE writes a space, newline, tab and return as these letters. SentencePiece has its own mark.
BYTE_LEVEL_SPACES = ("Ġ", "Ċ", "ĉ", "č")
SENTENCEPIECE_SPACE = "▁"
# How byte-level BPE writes 0x80 to 0xBF, the bytes that continue a UTF-8 character.
CONTINUATION_BYTES = frozenset(map(chr, [*range(0xA1, 0xAD), *range(0xAE, 0xC0), *range(0x122, 0x144)]))


class Masker:
    """Picks targets among a sequence's ordinary tokens, then hides 80%, replaces 10% and leaves 10%."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, probability: float = 0.15, masking: Masking = "token"):
        if tokenizer.mask_token_id is None:
            raise ValueError("This tokenizer has no mask token. Use a RoBERTa tokenizer, or set tokenizer.mask_token.")
        if not 0 <= probability <= 1:
            raise ValueError(f"mlm_probability is {probability}, but must be between 0 and 1. RoBERTa used 0.15.")
        if masking not in get_args(Masking):
            raise ValueError(f"Unknown masking {masking!r}. Choose one of: {', '.join(get_args(Masking))}.")
        self.probability, self.masking, self.mask_id = probability, masking, tokenizer.mask_token_id

        vocabulary = tokenizer.get_vocab()
        tokens = [""] * (max(vocabulary.values()) + 1)
        for token, token_id in vocabulary.items():
            tokens[token_id] = token
        self.ordinary = np.array([token != "" for token in tokens])
        self.ordinary[tokenizer.all_special_ids] = False
        self.ordinary[[i for i, token in tokenizer.added_tokens_decoder.items() if token.special]] = False
        self.replacements = np.flatnonzero(self.ordinary)

        byte_level = SENTENCEPIECE_SPACE not in vocabulary and "Ġ" in vocabulary
        spaces = BYTE_LEVEL_SPACES if byte_level else (SENTENCEPIECE_SPACE,)
        self.opens_word = np.array([token.startswith(spaces) for token in tokens])
        self.closes_word = np.array([token.endswith(spaces[1:]) for token in tokens])
        self.continues_character = np.array([byte_level and token[:1] in CONTINUATION_BYTES for token in tokens])

    def __call__(self, token_ids: ArrayLike, random: np.random.Generator, real: ArrayLike = True) -> tuple[Ids, Ids]:
        """The masked ids and their labels. Positions where `real` is false are left alone."""
        ids = np.array(token_ids, dtype=np.int64)
        if ids.size and not 0 <= ids.min() <= ids.max() < len(self.ordinary):
            raise ValueError(
                f"input_ids runs from {ids.min()} to {ids.max()}, but the tokenizer has ids 0 to "
                f"{len(self.ordinary) - 1}. Mask with the tokenizer that encoded the text."
            )
        candidates = np.flatnonzero(self.ordinary[ids] & np.asarray(real, dtype=bool))
        # Rounding at random keeps the expected share exact, however short the sequence.
        wanted = int(self.probability * len(candidates) + random.random())
        labels = np.full_like(ids, IGNORED)
        if not wanted:
            return ids, labels

        # A unit is a token, a word or a span. All of its tokens share one fate.
        units = self._number_units(ids[candidates], candidates, random)
        picked = _pick_units(np.bincount(units), wanted, random)[units]
        targets, fate = candidates[picked], random.random(units[-1] + 1)[units[picked]]
        labels[targets] = ids[targets]
        ids[targets[fate < MASKED_SHARE]] = self.mask_id
        replaced = targets[fate >= 1 - RANDOM_SHARE]
        ids[replaced] = self.replacements[random.integers(len(self.replacements), size=len(replaced))]
        return ids, labels

    def _number_units(self, ids: Ids, positions: Ids, random: np.random.Generator) -> Ids:
        if self.masking == "token":
            return np.arange(len(ids))
        after_gap = np.diff(positions, prepend=-2) > 1
        starts = self._word_starts(ids, after_gap)
        if self.masking == "span":
            words = np.flatnonzero(starts)
            lengths = random.geometric(SPAN_END_CHANCE, len(words)).clip(max=LONGEST_SPAN)
            first_words = lengths.cumsum()
            starts = after_gap.copy()
            starts[words[first_words[first_words < len(words)]]] = True
        return starts.cumsum() - 1

    def _word_starts(self, ids: Ids, after_gap: NDArray[np.bool_]) -> NDArray[np.bool_]:
        starts = after_gap | self.opens_word[ids] | np.roll(self.closes_word[ids], 1)
        bounds = np.append(np.flatnonzero(starts), len(ids))
        for word in np.flatnonzero(np.diff(bounds) > LONGEST_WORD):
            start, end = bounds[word], bounds[word + 1]
            cuts = start + np.flatnonzero(~self.continues_character[ids[start:end]])
            for cut, next_cut in zip(cuts, [*cuts[1:], end][: len(cuts)], strict=True):
                if next_cut - start > LONGEST_WORD:
                    starts[cut], start = True, cut
        return starts


def _pick_units(sizes: Ids, wanted: int, random: np.random.Generator) -> NDArray[np.bool_]:
    """Take units in random order until they hold `wanted` tokens."""
    order = random.permutation(len(sizes))
    room = wanted - (sizes[order].cumsum() - sizes[order])
    picked = np.zeros(len(sizes), dtype=bool)
    # The unit that overshoots is taken by chance, in proportion to the part that fits.
    picked[order] = room > random.random() * sizes[order]
    return picked
