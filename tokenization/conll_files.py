"""CoNLL and CoNLL-U files, as tables with a row for each sentence and a list in each cell."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from .errors import InputError
from .files import read_lines
from .tables import Row, Table, TableReading

CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
SAMPLE_LINES = 200
COMMENT = re.compile(r"#\s*[\w. -]+\s*=\s|# (newdoc|newpar)\b")


def open_conll(path: Path, reading: TableReading) -> Table:
    filled = (line for line in read_lines(path, reading.encoding) if line.strip() and not line.startswith("#"))
    sample = list(itertools.islice(filled, SAMPLE_LINES))
    tabbed = 2 * sum("\t" in line.strip() for line in sample) > len(sample)
    widths = [len(_fields(line, tabbed)) for line in sample]
    width = max(set(widths), key=widths.count, default=1)
    universal = width == len(CONLLU_COLUMNS) and all(line[0].isdecimal() for line in sample)
    columns = CONLLU_COLUMNS if universal else ["tokens", *map(str, range(2, width)), "tags"][:width]
    # The only sign of a header is that every field is a column's usual name, which no tag is.
    header = sample[0] if sample and all(reading.is_header([name]) for name in _fields(sample[0], tabbed)) else None

    def words() -> Iterator[tuple[int, list[str] | None]]:
        for number, line in enumerate(read_lines(path, reading.encoding), start=1):
            fields = _fields(line, tabbed)
            if not line.strip() or line.startswith("-DOCSTART-"):
                yield number, None
            elif line.startswith("#") and (universal or COMMENT.match(line) or (tabbed and " " in fields[0])):
                continue  # Any other line that starts so is a word: hashtags are.
            elif len(fields) != width:
                raise InputError(
                    f"{path}, line {number}: has {len(fields)} field(s), but most lines have {width}. Give each word "
                    "a line with its tag, and leave a blank line between sentences."
                )
            elif not (universal and not fields[0].isdecimal()) and (width == 1 or line != header):
                yield number, fields  # CoNLL-U's ranges (3-4) and empty nodes (8.1) are not words.

    def rows() -> Iterator[Row]:
        for is_break, run in itertools.groupby(words(), key=lambda word: word[1] is None):
            if not is_break:
                numbers, lines = zip(*run, strict=True)
                cells = map(list, zip(*lines, strict=True))
                yield Row(f"{path}, sentence at line {numbers[0]}", dict(zip(columns, cells, strict=True)))

    return Table(str(path), "CoNLL", list(columns), rows)


def _fields(line: str, tabbed: bool) -> list[str]:
    if tabbed and "\t" in line.rstrip():
        return [field.strip() for field in line.rstrip().split("\t")]
    return re.split(r"[ \t]+", line.strip(" \t\n"))
