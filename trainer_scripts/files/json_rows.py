"""JSON and JSON Lines, whichever the file holds, whatever its name says."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenization.errors import InputError, first_line

from .lines import LONGEST_RECORD, read_lines, too_long

# Where a record is ("line 7") and what it holds.
Record = tuple[str, object]
DEEPEST = 100
SPLIT_NAME = re.compile(r"(?i)(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|eval|test)(?![a-z])")


def is_json_lines(path: Path, encoding: str | None, named_so: bool) -> bool:
    """Whether a file has a record on each line. Many corpora, C4 among them, do in files named `.json`."""
    lines = list(itertools.islice(filter(str.strip, read_lines(path, encoding)), 2))
    if named_so:
        return not lines or lines[0].strip() not in ("[", "{")
    if len(lines) < 2:
        return False
    try:
        _parse(lines[0], str(path), 1)
    except InputError:
        return False
    return True


def parse_lines(lines: Iterable[str], source: str) -> Iterator[Record]:
    return ((f"line {n}", _parse(line, source, n)) for n, line in enumerate(lines, start=1) if line.strip())


def read_document(path: Path, encoding: str | None) -> object:
    lines, size = [], 0
    for line in read_lines(path, encoding):
        lines.append(line)
        if (size := size + len(line)) > LONGEST_RECORD:
            raise too_long(str(path), "A JSON file is read whole: save it as JSON Lines instead.")
    text = "".join(lines)
    return _parse(text, str(path), 1) if text.strip() else []


def split_of(document: object, wanted: str | None, path: Path) -> object:
    """The part of a document that `file.json@NAME` names. A document of several splits needs such a name."""
    parts = document if isinstance(document, dict) else {}
    names = [name for name, part in parts.items() if isinstance(part, list | dict)]
    if wanted:
        if matches := [name for name in names if name.casefold() == wanted.casefold()]:
            return parts[matches[0]]
        remedy = f"Name one of: {', '.join(names[:12])}" if names else f"Leave out @{wanted}"
        raise InputError(f"{path} has no split {wanted!r}. {remedy}.")
    if len(splits := list(filter(SPLIT_NAME.search, names))) > 1:
        usual = "train" if "train" in splits else splits[0]
        raise InputError(f"{path} has the splits {', '.join(splits[:12])}. Name one, as in {path}@{usual}.")
    return document


def items_of(document: object) -> list[object]:
    """The records of a JSON document: a list, a list under some key, or pandas' "split" layout."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return [
            dict(zip(map(str, document["columns"]), row, strict=False)) if isinstance(row, list) else row
            for row in document["data"]
        ]
    lists = [value for value in document.values() if isinstance(value, list) and value]
    return lists[0] if len(lists) == 1 else [document]


def numbered_items(items: Iterable[object]) -> Iterator[Record]:
    return ((f"item {n}", item) for n, item in enumerate(items, start=1))


def depth(value: object) -> int:
    level: list[Any] = [value]
    count = 0
    while level := [x.values() if isinstance(x, dict) else x for x in level if isinstance(x, list | dict)]:
        level, count = list(itertools.chain.from_iterable(level)), count + 1
    return count


def without_half_pairs(text: str) -> str:
    """The text with U+FFFD for each lone surrogate. JSON can hold half an emoji, and scraped text often does."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def _parse(text: str, source: str, first_line_number: int) -> object:
    try:
        document = json.loads(text.rstrip(), strict=False)
        if text.count("[") + text.count("{") > DEEPEST and depth(document) > DEEPEST:
            raise RecursionError
        return document
    except json.JSONDecodeError as error:
        raise InputError(
            f"{source}, line {first_line_number + error.lineno - 1}: not valid JSON at column {error.colno} "
            f"({error.msg}). Correct it or, if the file is truncated, copy it again."
        ) from None
    except RecursionError:
        raise InputError(f"{source}, line {first_line_number}: is nested over {DEEPEST} deep. Flatten it.") from None
    except ValueError as error:
        raise InputError(
            f"{source}, line {first_line_number}: unreadable JSON ({first_line(error)}). Remove it."
        ) from None
