"""Noticing a text whose accents are stored otherwise than those that a tokenizer was trained on.

"é" is one character (NFC) or two (NFD), and looks the same. Byte-level BPE gives back exactly the bytes that it got,
so it cannot take one form for the other.
"""

import logging
import unicodedata

from tokenizers import Tokenizer

log = logging.getLogger(__name__)

CHECKED_TEXTS, CHECKED_CHARACTERS = 20, 500
# Another form is named if it saves so many tokens, and this share of them.
FEWEST_SAVED, SAVED_SHARE = 3, 0.2


class AccentCheck:
    """Looks at the first texts that are not ASCII, and warns once."""

    def __init__(self, backend: Tokenizer) -> None:
        self.backend, self.texts_left = backend, CHECKED_TEXTS

    def __call__(self, text: str) -> None:
        if self.texts_left <= 0 or text.isascii():
            return
        self.texts_left, start = self.texts_left - 1, text[:CHECKED_CHARACTERS]
        tokens = len(self.backend.encode(start))
        for form in ("NFC", "NFD"):
            fewer = len(self.backend.encode(unicodedata.normalize(form, start)))
            if tokens - fewer >= max(FEWEST_SAVED, SAVED_SHARE * tokens):
                self.texts_left = 0
                log.warning(
                    f"a text stores its accents in a Unicode form that this model knows badly: it takes {tokens} "
                    f"tokens, and {fewer} as {form}. Convert the texts, as with unicodedata.normalize({form!r}, text)."
                )
                return
