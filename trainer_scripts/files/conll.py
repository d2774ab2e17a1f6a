"""CoNLL and CoNLL-U files, as tables with a row for each sentence and a list in each cell."""

import itertools
import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from tokenization.errors import InputError

from .lines import read_lines
from .opening import TableOptions
from .table import Row, Table

CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
SAMPLE_LINES = 200
COMMENT = re.compile(r"#\s*[\w. -]+\s*=\s|# (newdoc|newpar|id [\w-]{6,})\b")
ENTITY_TAG = re.compile(r"O|[BIESULMW][-_].+")


def open_conll(path: Path, options: TableOptions) -> Table:
    filled = (line for line in read_lines(path, options.encoding) if line.strip() and not line.startswith("#"))
    lines = list(itertools.islice(filled, SAMPLE_LINES))
    tabbed = 2 * sum("\t" in line.strip() for line in lines) > len(lines)
    sample = [_fields(line, tabbed) for line in lines]
    width = statistics.mode(list(map(len, sample)) or [1])
    header = sample.pop(0) if width > 1 and _is_header(sample, options) else None
    numbering = _numbering([fields[0] for fields in sample]) if width > 2 else None
    columns = _columns([fields for fields in sample if len(fields) == width], width, numbering)

    def words() -> Iterator[tuple[int, list[str] | None]]:
        for number, line in enumerate(read_lines(path, options.encoding), start=1):
            fields = _fields(line, tabbed)
            if not line.strip() or line.startswith("-DOCSTART-"):
                yield number, None
            elif line.startswith("#") and (numbering or COMMENT.match(line) or (tabbed and " " in fields[0])):
                continue  # Any other line that starts so is a word: hashtags are.
            elif len(fields) != width:
                raise InputError(
                    f"{path}, line {number}: has {len(fields)} field(s), but most lines have {width}. Give each word "
                    "a line with its tag, and leave a blank line between sentences."
                )
            elif fields != header and (columns is not CONLLU_COLUMNS or fields[0].isdecimal()):
                yield number, fields  # CoNLL-U's ranges (3-4) and empty nodes (8.1) are not words.

    def sentence_of(word: tuple[int, list[str] | None]) -> str | None:
        return None if word[1] is None else word[1][0] if numbering == "sentences" else ""

    def rows() -> Iterator[Row]:
        for sentence, run in itertools.groupby(words(), sentence_of):
            if sentence is not None:
                numbers, lines = zip(*run, strict=True)
                cells = map(list, zip(*lines, strict=True))
                yield Row(f"{path}, sentence at line {numbers[0]}", dict(zip(columns, cells, strict=True)))

    notes = [f"column 1 numbers the {numbering}"] if numbering and columns is not CONLLU_COLUMNS else []
    return Table(str(path), "CoNLL", list(columns), rows, header="none" if notes else "certain", notes=notes)


def _is_header(sample: list[list[str]], options: TableOptions) -> bool:
    """Whether the first line names the columns: all its fields are usual names, or some are and its last is no tag."""
    first, usual = sample[0], [options.is_header([name]) for name in sample[0]]
    is_tag = first[-1].isupper() or ENTITY_TAG.fullmatch(first[-1]) or any(first[-1] in fields for fields in sample[1:])
    return all(usual) or (any(usual[:2]) and not is_tag and len(sample) > 20)


def _numbering(firsts: list[str]) -> str | None:
    """What the first column counts, if it is not the words."""
    if not all(re.fullmatch(r"\d{1,9}([-.]\d+)?", first) for first in firsts):
        return None
    return "sentences" if 2 * sum(a == b for a, b in itertools.pairwise(firsts)) >= len(firsts) else "words"


def _columns(sample: list[list[str]], width: int, numbering: str | None) -> list[str]:
    """The columns' names. In numbered lines, a column is called the tags only if no other could be."""
    if numbering == "words" and width == len(CONLLU_COLUMNS):
        return CONLLU_COLUMNS
    if not numbering:
        return ["tokens", *map(str, range(2, width)), "tags"][:width]
    fitting = [n for n in range(2, width) if width == 3 or all(ENTITY_TAG.fullmatch(fields[n]) for fields in sample)]
    return ["tokens" if n == 1 else "tags" if fitting == [n] else str(n + 1) for n in range(width)]


def _fields(line: str, tabbed: bool) -> list[str]:
    if tabbed and "\t" in line.rstrip():
        return [field.strip() for field in line.rstrip().split("\t")]
    return re.split(r"[ \t]+", line.strip(" \t\n"))
