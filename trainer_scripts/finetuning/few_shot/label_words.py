"""The words that a label stands for, by which few-shot training knows a class before it has seen a row."""

import re
from collections.abc import Sequence

from tokenization.errors import InputError

from ...files.columns import listed
from ...tasks.shared.encoding import TextEncoder
from ...tasks.shared.examples import Example
from ...tasks.shared.labels import label_key
from ...tasks.shared.task import Task

MEANINGLESS = re.compile(r"((label|class|category|cat|type|group|topic)[\W\d_]+)?[\W\d_]*[a-z]?[\W\d_]*", re.IGNORECASE)

Words = list[list[str]]  # For each class.


def given_words(pairs: Sequence[str] | None, labels: Sequence[str]) -> Words:
    """The words for each label: the user's, or else the label's own name if that means anything."""
    given: dict[str, list[str]] = {label_key(label): [] for label in labels}
    for pair in pairs or []:
        label, _, word = pair.rpartition("=")
        if label_key(label) not in given or not word.strip():
            raise InputError(f"`label_words` has {pair!r}. Write LABEL=WORD, for the labels {listed(labels)}.")
        given[label_key(label)].append(word.strip())
    names = (re.sub(r"[_/\s]+|(?<=[a-z])(?=[A-Z])", " ", label).lower().strip() for label in labels)
    if len(chosen := [tuple(words) for words in given.values() if words]) > len(set(chosen)):
        raise InputError("`label_words` gives two labels the same word. Give each its own.")
    named = zip(given.values(), names, strict=True)
    return [words or ([] if MEANINGLESS.fullmatch(name) else [name]) for words, name in named]


def known_words(words: Words, encoder: TextEncoder) -> Words:
    """Without those that are nothing but unknown tokens to the model."""
    return [own if set(encoder.encode(" ".join(own)).ids) - {encoder.unknown} else [] for own in words]


def check_each_class_is_known(task: Task, trained: list[Example], words: Words) -> None:
    """Few-shot training knows a class by its rows, or else by its name."""
    with_rows = {number for example in trained for number in task.classes_of(example)}
    if unknown := [task.labels[n] for n, own in enumerate(words) if not own and n not in with_rows]:
        raise InputError(
            f"Nothing says what {listed(unknown, 5)} stands for: it has no rows, and its name is no word that the "
            "model can read. Add rows, or describe it with `label_words` LABEL=WORD."
        )
    first_with: dict[tuple[int, ...], int] = {}
    for number, own in enumerate(words):
        first = first_with.setdefault(tuple(task.encoder.encode(" ".join(own)).ids), number)
        if own and first != number and not with_rows >= {first, number}:
            raise InputError(
                f"The model reads {task.labels[first]!r} and {task.labels[number]!r} alike, so it cannot tell them "
                "apart. Leave one out, add rows of both, or describe them with `label_words` LABEL=WORD."
            )
