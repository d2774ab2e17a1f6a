"""RoBERTa's dynamic masking: a function of token ids and a random generator, and the collator that applies it."""

import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from .inputs import IGNORED

Masking = Literal["token", "word", "span"]
Ids = NDArray[np.int64]

MASKED_SHARE, RANDOM_SHARE = 0.8, 0.1
# In these scripts, which have no spaces, a word opens with each token that opens with a letter.
UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# Where the tokens are bytes of such letters, a "word" would otherwise be a whole paragraph.
LONGEST_WORD = 12
# SpanBERT's span lengths (Joshi et al., 2020): geometric, in words.
SPAN_END_CHANCE, LONGEST_SPAN = 0.2, 10

# Byte-level BPE writes a space, newline, tab and return as these letters. SentencePiece has its own mark.
BYTE_LEVEL_SPACES = ("Ġ", "Ċ", "ĉ", "č")
SENTENCEPIECE_SPACE = "▁"
WORDPIECE_CONTINUES = "##"  # It marks the pieces that do not open a word.
# How byte-level BPE writes 0x80 to 0xBF, the bytes that continue a UTF-8 character.
CONTINUATION_BYTES = frozenset(map(chr, [*range(0xA1, 0xAD), *range(0xAE, 0xC0), *range(0x122, 0x144)]))


class Masker:
    """Picks targets among a sequence's ordinary tokens, then hides 80%, replaces 10% and leaves 10%."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, probability: float = 0.15, masking: Masking = "token"
    ) -> None:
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
        if sum(token.startswith(WORDPIECE_CONTINUES) for token in tokens) > self.opens_word.sum():
            self.opens_word = np.array([not token.startswith(WORDPIECE_CONTINUES) for token in tokens])
        self.closes_word = np.array([token.endswith(spaces[1:]) for token in tokens])
        self.continues_character = np.array([byte_level and token[:1] in CONTINUATION_BYTES for token in tokens])
        if masking != "token":
            self._follow_scripts(tokenizer, tokens)

    def _follow_scripts(self, tokenizer: PreTrainedTokenizerBase, tokens: list[str]) -> None:
        """Keep a combining mark with its letter, and find words where no spaces show them."""
        for number, token in enumerate(tokens):
            if not token[:1].isascii() and (first := tokenizer.convert_tokens_to_string([token])[:1]):
                self.continues_character[number] |= unicodedata.category(first).startswith("M")
                self.opens_word[number] |= first.isalpha() and unicodedata.name(first, "").startswith(UNSPACED_SCRIPTS)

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


class DataCollatorForDynamicMasking:
    """Pads a batch and masks it as RoBERTa does, differently on every call.

    Examples are lists of ids, or mappings with `input_ids` and optionally `attention_mask`. Other
    columns are not needed and not returned. Randomness comes from torch, so `set_seed` repeats a run.

    Args:
        tokenizer: The RoBERTa, XLM-RoBERTa or CamemBERT tokenizer that encoded the examples.
        mlm_probability: The share of ordinary tokens that become targets.
        masking: Whether a target is a "token", a whole "word" or a "span" of words.
        pad_to_multiple_of: Round the padded length up to a multiple of this.
        mlm: As in stock's collator. If false, nothing is masked, and every real token is its own label.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        mlm_probability: float = 0.15,
        *,
        masking: Masking = "token",
        pad_to_multiple_of: int | None = None,
        mlm: bool = True,
    ) -> None:
        if isinstance(mlm_probability, bool):
            raise ValueError("The second argument is mlm_probability here, and mlm in stock's. Pass both by name.")
        self.mlm = mlm
        self.tokenizer = tokenizer
        self._masker = Masker(tokenizer, mlm_probability, masking)
        self._multiple = pad_to_multiple_of or 1

    def __call__(self, examples: Sequence[Mapping[str, Any] | Sequence[int] | Tensor]) -> dict[str, Tensor]:
        # `DataLoader` gives each worker its own torch seed in each epoch, and does no such thing for NumPy.
        seed = int(torch.randint(2**62, (), device="cpu"))
        rows = []
        for number, example in enumerate(examples):
            columns = example if isinstance(example, Mapping) else {"input_ids": example}
            if "input_ids" not in columns:
                raise ValueError(f"An example has columns {list(columns)} but no input_ids. Tokenize the text first.")
            ids = np.asarray(columns["input_ids"], dtype=np.int64)
            real = np.asarray(columns.get("attention_mask", ids != self.tokenizer.pad_token_id), dtype=np.int64)
            # Processes of one run share their torch seed. The ids tell their batches apart.
            random = np.random.default_rng([seed, number, zlib.crc32(ids.tobytes())])
            masked, labels = self._masker(ids, random, real) if self.mlm else (ids, np.where(real, ids, IGNORED))
            rows.append({"input_ids": masked, "attention_mask": real, "labels": labels})
        return pad_masked_rows(rows, self.tokenizer.pad_token_id, self.tokenizer.padding_side, self._multiple)


def pad_masked_rows(
    rows: Sequence[Mapping[str, Any]], pad_token_id: int, side: str = "right", multiple: int = 1
) -> dict[str, Tensor]:
    """Rows of `input_ids`, `attention_mask` and `labels` as one padded batch."""
    width = -(-max(len(row["input_ids"]) for row in rows) // multiple) * multiple
    batch = {}
    for name, filler in (("input_ids", pad_token_id), ("attention_mask", 0), ("labels", IGNORED)):
        padded = np.full((len(rows), width), filler, dtype=np.int64)
        for line, row in zip(padded, rows, strict=True):
            start = width - len(row[name]) if side == "left" else 0
            line[start : start + len(row[name])] = row[name]
        batch[name] = torch.from_numpy(padded)
    return batch
