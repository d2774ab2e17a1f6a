"""Lines to paragraphs and documents, with hard-wrapped prose rejoined.

The result is a stream of text in fairseq's layout: a newline ends a paragraph, a blank line a document.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

import regex
import sentencex

from .words import UNSPACED

DocumentRule = Literal["file", "line", "blank-line"]

DOCUMENT_END = "\n\n"
# Wrapping is judged anew for each stretch of a file, since files are often pieced together.
WINDOW_LINES, WINDOW_CHARACTERS = 400, 1 << 20
WRAP_WIDTHS = range(20, 141)

SENTENCE_END = regex.compile(r"(?r)[\p{Sentence_Terminal}…:][\p{Pe}\p{Pf}\p{Pi}\"'_*]*$")
UNSPACED_CHARACTER = regex.compile(rf"{UNSPACED}|[\u3000-\u303f\uff00-\uffef]")  # With their punctuation.
DIALOGUE_DASHES = ("—", "–", "―")


class Paragraphs:
    """Lays out one file or record. Afterwards, `rejoined` says whether it was hard-wrapped."""

    def __init__(self, rule: DocumentRule) -> None:
        self.rule, self.rejoined = rule, False

    def of_text(self, text: str) -> Iterable[str]:
        if "\n" not in text and "\r" not in text:
            return [text.strip(), DOCUMENT_END]
        return self.of_lines(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))

    def of_lines(self, lines: Iterable[str]) -> Iterator[str]:
        after_line = DOCUMENT_END if self.rule == "line" else "\n"
        after_blank = "\n" if self.rule == "file" else DOCUMENT_END
        previous, blank, width, capitalised = "", False, None, False
        for window in _windows(lines):
            # A short last window says too little to overrule the one before it.
            if self.rule != "line" and (len(window) > WINDOW_LINES // 4 or not previous):
                width, capitalised = _wrap_width(window), _starts_sentences_with_capitals(window)
            pieces = []
            for line in window:
                if not line:
                    blank = True
                    continue
                if width and previous and not blank and "a" <= line[0] <= "z" and "a" <= previous[-1] <= "z":
                    pieces.append(" ")  # Most wrapped lines, settled without the calls below.
                    self.rejoined = True
                elif previous:
                    ending = after_blank if blank else after_line
                    if (width and not blank and _continues(previous, line, width)) or (
                        capitalised and ending != DOCUMENT_END and _breaks_a_sentence(previous, line)
                    ):
                        ending, self.rejoined = _joint(previous, line), True
                    pieces.append(ending)
                pieces.append(line)
                previous, blank = line, False
            yield "".join(pieces)
        if previous:
            yield DOCUMENT_END


def _windows(lines: Iterable[str]) -> Iterator[list[str]]:
    window, size = [], 0
    for line in itertools.dropwhile(lambda line: not line, map(str.strip, lines)):
        window.append(line)
        size += len(line)
        if len(window) == WINDOW_LINES or size > WINDOW_CHARACTERS:
            yield window
            window, size = [], 0
    if window:
        yield window


def _wrap_width(window: list[str]) -> int | None:
    """The margin, if many lines run up to one and mostly stop there in mid-sentence."""
    lengths = sorted(len(line) for line in window if line)
    width = lengths[len(lengths) * 9 // 10] if lengths else 0
    if width not in WRAP_WIDTHS:
        return None
    full = [line for line, following in itertools.pairwise(window) if following and len(line) >= 0.8 * width]
    if len(full) < 0.3 * len(lengths):
        return None
    sample = full[:40]
    mid_sentence = sum(not SENTENCE_END.match(line) for line in sample)
    # Lines of even length that never end a sentence are a list, not prose.
    is_prose = any(map(SENTENCE_END.match, window))
    return width if is_prose and mid_sentence > 0.6 * len(sample) else None


def _starts_sentences_with_capitals(window: list[str]) -> bool:
    pairs = itertools.pairwise(filter(None, window))
    openings = list(itertools.islice((following[0] for line, following in pairs if line[-1] in ".!?"), 40))
    return len(openings) >= 5 and sum(map(str.islower, openings)) <= 0.05 * len(openings)


def _breaks_a_sentence(line: str, following: str) -> bool:
    """Whether a line ends in mid-sentence. This finds wrapping with no steady margin, such as a letter in a novel."""
    return following[0].islower() and len(line) in WRAP_WIDTHS and not SENTENCE_END.match(line)


def _continues(line: str, following: str, width: int) -> bool:
    if following[0].islower():
        return True
    # The wrapper broke the line here only if the next word would not have fitted.
    next_word = 1 if UNSPACED_CHARACTER.match(following) else len(following.partition(" ")[0])
    full = len(line) + 1 + next_word >= 0.9 * width
    if SENTENCE_END.match(line):
        return (
            full and len(line) < 1.5 * width and not following.startswith(DIALOGUE_DASHES) and not following.isupper()
        )
    return full or len(line) >= 0.6 * width or line.endswith((",", ";"))  # Shorter still, it is a heading.


def _joint(line: str, following: str) -> str:
    if line[-1] == "-" and line[-2:-1].isalpha() and following[0].islower():
        return ""
    return "" if not line[-1].isascii() and all(map(UNSPACED_CHARACTER.match, (line[-1], following))) else " "


def sentence_ends(text: str) -> list[int]:
    """The offset just past each sentence but the last, before the space that follows it.

    The English rules know every script's full stop. Only their abbreviations are English.
    """
    sentences = sentencex.get_sentence_boundaries("en", text)[:-1]
    return [sentence["start_index"] + len(sentence["text"].rstrip()) for sentence in sentences]
