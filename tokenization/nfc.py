"""One Unicode form for all that we pretrain.

"é" is one character (NFC) or two (NFD), and looks the same. A tokenizer that composes a text first gives both the same
ids. Transformers' class for a family drops that step on loading, so such a tokenizer is of the generic class.
"""

import unicodedata
from typing import TYPE_CHECKING, Any

from tokenizers import Encoding, Tokenizer, normalizers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

KEPT_SETTINGS = ["name_or_path", "model_max_length", "model_input_names", "padding_side", "truncation_side"]
KEPT_SETTINGS += ["add_prefix_space", "clean_up_tokenization_spaces"]


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def reads_nfc(backend: Tokenizer) -> bool:
    """Whether composing is one of a tokenizer's steps."""
    return _composes(backend.normalizer)


def reading_nfc(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """A tokenizer that composes a text, and then does as this one does."""
    from transformers import PreTrainedTokenizerFast  # The light install lacks it.

    if reads_nfc(tokenizer.backend_tokenizer):
        return tokenizer
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    settings = {name: getattr(tokenizer, name) for name in KEPT_SETTINGS}
    settings |= {role: added[content] for role, content in tokenizer.special_tokens_map.items()}
    settings["extra_special_tokens"] = [added[str(token)] for token in tokenizer.extra_special_tokens]
    generic = PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **settings)  # It makes a copy.
    backend = generic.backend_tokenizer
    own_steps = backend.normalizer
    backend.normalizer = (
        normalizers.NFC() if own_steps is None else normalizers.Sequence([normalizers.NFC(), own_steps])
    )
    return generic


def whole_offsets(backend: Tokenizer, text: str, encoding: Encoding) -> list[tuple[int, int]]:
    """Each token's start and end in the text as it was given.

    The library gives a composed character the place of its first part alone, which would cut "é" down to "e".
    """
    offsets: list[tuple[int, int]] = encoding.offsets
    if not reads_nfc(backend) or unicodedata.is_normalized("NFC", text):
        return offsets
    starts = {start for start, _ in offsets}

    def past_its_parts(end: int) -> int:
        while 0 < end < len(text) and end not in starts and _can_be_a_later_part(text[end]):
            end += 1
        return end

    ends = {end: past_its_parts(end) for end in {end for _, end in offsets}}
    return [(start, ends[end]) for start, end in offsets]


def _can_be_a_later_part(character: str) -> bool:
    """Whether it is a combining mark, or the vowel or last consonant of a Korean syllable."""
    return unicodedata.category(character).startswith("M") or "\u1161" <= character <= "\u11c2"


def _composes(step: Any) -> bool:
    is_sequence = isinstance(step, normalizers.Sequence)
    return any(map(_composes, step)) if is_sequence else isinstance(step, normalizers.NFC)
