"""Entities as spans of characters, as doccano, Label Studio, Prodigy, spaCy and `predict` write them."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any

from tokenization.errors import InputError
from tokenization.tables.columns import cell, is_blank
from tokenization.tables.json_rows import Record, numbered_items, without_half_pairs
from tokenization.tables.rows import Row

from .entities import Span
from .labels import label_key

Words = Sequence[tuple[int, int]]


def unnest_label_studio(document: object) -> Iterator[Record] | None:
    """Its full export keeps the text under `data`, and each annotator's spans under `annotations`."""
    tasks = document if isinstance(document, list) else []
    if not tasks or not all(isinstance(x, dict) and isinstance(x.get("data"), dict) for x in tasks):
        return None
    return numbered_items(map(_flat_task, tasks)) if any("annotations" in task for task in tasks) else None


def _flat_task(task: dict[str, Any]) -> dict[str, Any]:
    annotations = [x for x in _objects(task.get("annotations")) if not x.get("was_cancelled")]
    versions = [
        [part["value"] for part in _objects(x.get("result")) if "start" in _object(part.get("value"))]
        for x in annotations
    ]
    agreed = len({frozenset(map(repr, version)) for version in versions}) == 1
    problem = "has annotations that disagree" if versions else "was never annotated"
    return {**task["data"], "label": versions[0] if agreed else Unsettled(problem)}


class Unsettled(str):
    """Why a task has no one set of spans."""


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
    """In the scheme of the tags whose keys are `known`."""
    tags = ["O"] * length
    for kind, first, past in spans:
        for word in range(first, past):
            prefixes = ["IM", "BI", "ELI", "SUWBI"][(word == first) + 2 * (word == past - 1)]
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
