"""Questions and answers as files have them: SQuAD's nested JSON, or a row for each question."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenization.errors import InputError

from ...files.columns import as_structure, as_text, cell, is_blank
from ...files.json_rows import Record
from ...files.table import Row
from .labels import label_key

NOWHERE = -1


class Answer(NamedTuple):
    text: str
    start: int


def unnest_squad(document: object) -> list[Record] | None:
    """A row for each question, or None if this is not SQuAD's layout."""
    articles = document.get("data") if isinstance(document, dict) else document
    if not isinstance(articles, list) or not any(isinstance(a, dict) and "paragraphs" in a for a in articles):
        return None
    return list(_questions(articles))


def _questions(articles: list[Any]) -> Iterator[Record]:
    for a, article in enumerate(articles, start=1):
        for p, paragraph in enumerate(_parts(article, "paragraphs"), start=1):
            for q, question in enumerate(_parts(paragraph, "qas"), start=1):
                shared = {
                    name: value
                    for level, nested in [(article, "paragraphs"), (paragraph, "qas")]
                    for name, value in (level.items() if isinstance(level, dict) else [])
                    if name != nested
                }
                yield f"article {a}, paragraph {p}, question {q}", shared | question


def _parts(level: object, key: str) -> list[dict[str, Any]]:
    """The objects under a key. A malformed one becomes a row without a question, which is reported with its place."""
    parts = level.get(key) if isinstance(level, dict) else None
    return [part if isinstance(part, dict) else {} for part in parts] if isinstance(parts, list) else [{}]


def read_answers(row: Row, column: str, context: str, for_training: bool) -> tuple[list[Answer], bool]:
    """The answers, none if the question has none, and whether a stated offset had to be corrected.

    Scoring needs only their text. Training needs one that is in the context, which comes first.
    """
    if label_key(str(cell(row, "is_impossible"))) in ("true", "1", "yes"):
        return [], False
    value = cell(row, column)
    if is_blank(value):
        raise InputError(f"{row.place}: has no answer in column {column!r}. Fill it in, or write [] if there is none.")
    if not (isinstance(value, str) and value.strip() in context):
        value = as_structure(value)
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # As the Hub stores SQuAD.
        starts = value["answer_start"] if isinstance(value.get("answer_start"), list) else []
        value = [
            {"text": text, "answer_start": starts[n] if n < len(starts) else None}
            for n, text in enumerate(value["text"])
        ]
    answers, corrected = [], False
    for item in value if isinstance(value, list) else [value]:
        fields = item if isinstance(item, dict) else {"text": item, "answer_start": cell(row, "answer_start")}
        typed = as_text(fields.get("text"), row, column)
        text, offset = typed.strip(), label_key(str(fields.get("answer_start")))
        places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)] if text else []
        if not places:
            answers.append(Answer(text, NOWHERE))
            continue
        if offset.isdecimal():
            stated = int(offset) + len(typed) - len(typed.lstrip())
            start = min(places, key=lambda place: abs(place - stated))
            corrected |= start != stated
        else:  # "19" is likelier to be a word of its own than the start of "1990".
            whole = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
            start = whole.start() if whole else places[0]
        answers.append(Answer(text, start))
    answers.sort(key=lambda answer: answer.start == NOWHERE)
    if answers and answers[0].start == NOWHERE and (for_training or not answers[0].text):
        raise InputError(
            f"{row.place}: the answer {answers[0].text[:60]!r} is not in its context. Copy it from there exactly, or "
            "write [] if there is none."
        )
    return answers, corrected
