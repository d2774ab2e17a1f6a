"""Tagged text as tools write it: CoNLL, a row for each word, or the spans of doccano, Label Studio and Prodigy."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenization.errors import InputError

from ...files.columns import as_structure, cell, find_column, guess_column, is_blank, normalized_name
from ...files.conll import open_conll
from ...files.json_rows import Record, numbered_items, without_half_pairs
from ...files.layouts import BRAT, not_read
from ...files.lines import read_lines
from ...files.opening import TableOptions, open_table, table_format
from ...files.table import Row, Table
from .entities import Span
from .labels import label_key

# The prefixes that a word's tag may have, best first, by whether it is its entity's first word and its last.
PREFIXES = {(False, False): "IM", (True, False): "BI", (False, True): "ELI", (True, True): "SUWBI"}
CONLL_SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes"}
WORD_NAMES = ["tokens", "words", "form", "token", "word"]
SENTENCE_NAMES = {x + y for x in ("sentence", "sent") for y in ("", "id", "idx", "index", "no", "num", "number")}
GROUP_NAMES = SENTENCE_NAMES | {"id", "doc", "docid", "document", "documentid"}

Words = Sequence[tuple[int, int]]


def open_tagged(
    argument: str | Table, options: TableOptions, words: str | None, known_tags: Sequence[str] | None
) -> Table:
    """Open tagged text as a table with a row for each sentence.

    `known_tags` are given for a file that need not be tagged. They tell whether it is.
    """
    form, path = (
        table_format(argument, options.encoding),
        Path(argument if isinstance(argument, str) else "").expanduser(),
    )
    if known_tags is None and path.suffix == ".txt" and path.with_suffix(".ann").is_file():
        raise not_read(path, BRAT)
    if form in ("text", "TSV"):
        lines = [line for line in itertools.islice(read_lines(path, options.encoding), 50) if line.strip()]
        is_tagged = known_tags is None or 2 * sum(_has_tag(line, known_tags) for line in lines) > len(lines)
        if CONLL_SUFFIXES & {x.lower() for x in path.suffixes} or (is_tagged and not _is_table(lines)):
            return open_conll(path, options)
    table = open_table(argument, replace(options, unnest=unnest_label_studio), form, labelled=known_tags is None)
    return _by_sentence(table, words)


def _has_tag(line: str, tags: Sequence[str]) -> bool:
    fields = line.split()
    return len(fields) > 1 and (fields[-1] in tags or (fields[0].isdecimal() and "".join(fields[2:3]) in tags))


def _is_table(lines: list[str]) -> bool:
    """Whether it has a header with a sentence id, or lists in its cells."""
    header, *rows = [line.split("\t") for line in lines] or [[]]
    has_lists = any(
        x.lstrip('"').startswith(("['", '["', "[[", "[{")) and "]" in x for row in rows[:5] for x in row[1:]
    )
    return has_lists or (len(header) > 2 and not SENTENCE_NAMES.isdisjoint(map(normalized_name, header)))


def _by_sentence(table: Table, words: str | None) -> Table:
    """Join the rows of a table that has one for each word. A blank id is the one above it."""
    column = find_column(table, words) if words else guess_column(table, [WORD_NAMES])
    cells = [as_structure(row.values.get(column or "")) for row in table.sample]
    if not column or table.is_stream or 2 * sum(isinstance(x, list) or " " in str(x) for x in cells) > len(cells):
        return table
    keys = [name for name in table.columns if normalized_name(name) in GROUP_NAMES and name != column]
    # An id that changes with every row counts the words.
    keys = [key for key in keys if len({str(row.values.get(key)) for row in table.sample}) < len(table.sample)]
    keys = (
        [key for key in keys if normalized_name(key) != "id"]
        if SENTENCE_NAMES & set(map(normalized_name, keys))
        else keys
    )
    if not keys:
        return table

    def sentences() -> Iterator[Row]:
        latest: dict[str, object] = {}

        def ids_of(row: Row) -> dict[str, object]:
            latest.update({key: row.values[key] for key in keys if not is_blank(row.values.get(key))})
            return dict(latest)

        filled = (row for row in table.rows() if not all(map(is_blank, row.values.values())))
        for ids, run in itertools.groupby(filled, ids_of):
            rows = list(run)
            values = {name: ids.get(name) if name in keys else [cell(x, name) for x in rows] for name in table.columns}
            yield Row(f"{table.source}, sentence at {rows[0].line}", values)

    table.note(f"a row is a word, and {keys[-1]!r} tells the sentences apart")
    return replace(table, rows=sentences, sample=[], schema=None, column_rows=None)


def unnest_label_studio(document: object) -> Iterator[Record] | None:
    """A row for each task of Label Studio's full export, or None for another layout, as its export of classes is."""
    tasks = document if isinstance(document, list) else []
    if not tasks or not all(isinstance(x, dict) and isinstance(x.get("data"), dict) for x in tasks):
        return None
    values = [value for task in tasks for x in _objects(task.get("annotations")) for value in _values(x)]
    if values and not any("start" in value for value in values):
        return None
    return numbered_items(map(_flat_task, tasks)) if any("annotations" in task for task in tasks) else None


def _values(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    return [_object(part.get("value")) for part in _objects(annotation.get("result"))]


def _flat_task(task: dict[str, Any]) -> dict[str, Any]:
    annotations = [x for x in _objects(task.get("annotations")) if not x.get("was_cancelled")]
    standing = [x for x in annotations if x.get("last_action") != "rejected"]
    versions = [[value for value in _values(x) if "start" in value] for x in standing]
    agreed = len({frozenset(map(repr, version)) for version in versions}) == 1
    problem = "has annotations that disagree" if versions else "was rejected" if annotations else "was never annotated"
    return {**task["data"], "label": versions[0] if agreed else Unsettled(problem)}


class Unsettled(str):
    """Stands in for the spans of a task that has no one set of them, and says why."""


def holds_spans(value: object) -> bool:
    if isinstance(value, dict):
        return "entities" in value
    return isinstance(value, Unsettled) or (isinstance(value, list) and any(isinstance(x, list | dict) for x in value))


def was_annotated(row: Row) -> bool:
    return row.values.get("answer") == "accept" or any(
        not is_blank(cell(row, x)) for x in ("annotation_id", "annotator")
    )


def character_spans(value: Any, text: str, place: str) -> list[Span]:
    if isinstance(value, Unsettled):
        raise InputError(f"{place}: {value}. Settle it in the annotation tool, or remove it.")
    items = value.get("entities") if isinstance(value, dict) else value
    return sorted({_span(item, text, place) for item in (items if isinstance(items, list) else [items])}, key=_start)


def word_spans(spans: list[Span], words: Words, text: str, place: str) -> tuple[list[Span], list[str]]:
    """The words that each span touches, and what was widened to whole words."""
    starts, ends = zip(*words, strict=True)
    found, widened = [], []
    for kind, start, end in spans:
        first, past = bisect_right(ends, start), bisect_left(starts, end)
        if first >= past:
            raise InputError(f"{place}: the span from {start} to {end} holds no word. Correct or remove it.")
        if starts[first] < start or ends[past - 1] > end:
            widened.append(
                f"{place}, where {text[start:end][:40]!r} is in {text[starts[first] : ends[past - 1]][:60]!r}"
            )
        found.append(Span(kind, first, past))
    for before, span in itertools.pairwise(found):
        if span.start < before.end:
            word = text[slice(*words[span.start])]
            raise InputError(f"{place}: two spans overlap at {word[:40]!r}, and a word takes one tag. Remove one.")
    return found, widened


def tags_of(spans: list[Span], length: int, known: set[str]) -> list[str]:
    """A tag for each word, in the scheme (such as BIO or BIOES) of the tags whose keys are `known`."""
    tags = ["O"] * length
    for kind, first, past in spans:
        for word in range(first, past):
            prefixes = PREFIXES[word == first, word == past - 1]
            tags[word] = next((f"{x}-{kind}" for x in prefixes if label_key(f"{x}-{kind}") in known), kind)
    return tags


def _span(item: Any, text: str, place: str) -> Span:
    start = end = kind = quoted = None
    if isinstance(item, list | tuple) and len(item) == 3:
        start, end, kind = item
    elif isinstance(item, dict):
        start, end = (item.get(side, item.get(f"{side}_offset")) for side in ("start", "end"))
        kind = next((item[key] for key in ("label", "labels", "type", "tag", "entity_group") if key in item), None)
        kind, quoted = kind[0] if isinstance(kind, list) and len(kind) == 1 else kind, item.get("text")
    if type(start) is not int or type(end) is not int or not isinstance(kind, str | int) or not str(kind).strip():
        raise InputError(f'{place}: {str(item)[:60]} is no span with one label. Write it like [0, 3, "person"].')
    if isinstance(quoted, str) and text[start:end].split() != quoted.split():
        # A browser counts an emoji as two characters.
        start, end = (len(text.encode("utf-16-le")[: 2 * x].decode("utf-16-le", "ignore")) for x in (start, end))
        if text[start:end].split() != quoted.split():
            raise InputError(f"{place}: the span {quoted[:40]!r} is not at its offsets. Export the annotations again.")
    if not 0 <= start < end <= len(text):
        raise InputError(f"{place}: the span from {start} to {end} is not within the text. Correct or remove it.")
    return Span(without_half_pairs(str(kind)).strip(), start, end)


def _start(span: Span) -> tuple[int, int, str]:
    return span.start, span.end, span.kind


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
