"""Layouts that a file's content shows and its name does not: those that we read, and those that we refuse."""

import html
import itertools
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenization.errors import InputError

from .json_rows import Record
from .lines import LONGEST_RECORD, read_lines, too_long
from .sources import FileSource

WIKI = "WikiExtractor"
WIKI_START = re.compile(r'<doc( \w+="[^\n]*")+>\s*')
WIKI_FIELD = re.compile(r'(\w+)="(.*?)"(?= \w+="|>\s*$)')
LABEL_AFTER_AT = re.compile(r".+@([\w-]+)\s*")  # As in the Financial PhraseBank.
LABEL_FIRST = re.compile(r"([A-Z]+:[a-z]+) .+\s*")  # As in TREC.


def format_of(path: Path, encoding: str | None) -> str:
    """The format that the file's name gives, unless its first lines are records."""
    named = FileSource(path, False).format
    if named in ("Parquet", "Excel", "JSON", "JSON Lines"):
        return named
    lines = first_lines(path, encoding, 2)
    if lines and WIKI_START.fullmatch(lines[0]):
        return WIKI
    if lines and all(map(_is_an_object, lines)):
        return "JSON Lines" if len(lines) > 1 else "JSON"
    return "JSON" if re.match(r'\s*\[\s*\{\s*("|$)', "".join(line[:100] for line in lines)) else named


def first_lines(path: Path, encoding: str | None, count: int) -> list[str]:
    """The first lines of a file that are not blank."""
    return list(itertools.islice(filter(str.strip, read_lines(path, encoding)), count))


def wiki_records(lines: Iterable[str], source: str) -> Iterator[Record]:
    """Each article between <doc ...> and </doc>, with the fields of its first line."""
    numbered = enumerate(lines, start=1)
    for number, opening in numbered:
        if not opening.strip():
            continue
        if not WIKI_START.fullmatch(opening):
            raise InputError(f"{source}, line {number}: is outside any <doc> element. Remove it.")
        body, size = list[str](), 0
        for _, line in numbered:
            if line.strip() == "</doc>":
                break
            body.append(line)
            if (size := size + len(line)) > LONGEST_RECORD:
                raise too_long(f"{source}, line {number}", "Look for a missing </doc>.")
        else:
            raise InputError(f"{source}, line {number}: this <doc> is never closed. Copy the file again.")
        fields = {name: html.unescape(value) for name, value in WIKI_FIELD.findall(opening)}
        yield f"line {number}", fields | {"text": "".join(body).strip()}


def check_labels_are_in_a_column(path: Path, lines: list[str]) -> None:
    """Refuse the layouts that join a label to its text, with the command that parts them."""
    file = shlex.quote(str(path))
    for pattern, layout, program, flags in [
        (LABEL_AFTER_AT, "each label after an @", r"s/@([^@]*)$/\t\1/", "`text` 1 `label` 2"),
        (LABEL_FIRST, "each label before the first space, as TREC does", r"s/ /\t/", "`text` 2 `label` 1"),
    ]:
        labels = [match[1] for match in map(pattern.fullmatch, lines) if match]
        if len(labels) == len(lines) > len(set(labels)) and not all("\t" in line for line in lines):
            raise InputError(
                f"{path} has {layout}, a layout that is not read here. Run: LC_ALL=C sed -E '{program}' {file} > "
                f"rows.tsv\nThen give rows.tsv, with {flags}."
            )


def no_labels(path: Path) -> InputError:
    """The error for plain lines where labelled rows are needed. The labels may be in a second file."""
    twin = path.with_name(re.sub("text", "labels", path.name))
    labels = shlex.quote(str(twin)) if twin != path and twin.is_file() else "LABELS"
    return InputError(
        f"{path} has plain lines, and no column of labels. If a second file has a label for each line, run: paste "
        f"{shlex.quote(str(path))} {labels} > rows.tsv\nThen give rows.tsv, with `text` 1 `label` 2."
    )


def _is_an_object(line: str) -> bool:
    try:
        return bool(re.match(r'\s*\{\s*"', line) and json.loads(line, strict=False))
    except (ValueError, RecursionError):
        return False
