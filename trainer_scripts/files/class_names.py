"""A file that lists the classes."""

from pathlib import Path

from tokenization.errors import InputError

from .lines import read_lines


def read_class_names(file: str, encoding: str | None) -> tuple[list[str], list[str]]:
    """The labels, and the LABEL=WORDS of those that have words. Blank lines are passed over."""
    labels, described = dict[str, str](), []
    for number, line in enumerate(read_lines(Path(file), encoding), start=1):
        label, has_words, words = (part.strip() for part in line.partition("="))
        if has_words and not (label and words and "=" not in words):
            raise InputError(f"{file}, line {number}: is not LABEL=WORDS, with one =. Correct it.")
        if label.casefold() in labels:
            raise InputError(f"{file}, line {number}: has the label {label[:60]!r} again. Keep one line for each.")
        if label:
            labels[label.casefold()] = label
            described += [f"{label}={words}"] if words else []
    if len(labels) < 2:
        raise InputError(f"{file} names {len(labels)} class(es). Write two or more, each on a line of its own.")
    return list(labels.values()), described
