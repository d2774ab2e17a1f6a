"""Whether a model can read the labels' words, and so know each class before it has seen a row."""

from tokenization.errors import InputError

from ...files.columns import listed
from ...tasks.shared.encoding import TextEncoder
from ...tasks.shared.examples import Example
from ...tasks.shared.label_words import Words
from ...tasks.shared.task import Task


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
