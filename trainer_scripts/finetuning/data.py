"""The rows that `finetune` trains on, and the examples that it scores."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import xxhash

from tokenization.errors import InputError

from ..checkpoints.card import public_name
from ..files.columns import Columns, listed
from ..files.in_memory import IN_MEMORY, Rows, located
from ..files.table import Table
from ..inference.evaluation import new_to
from ..labelling.sample import labelled_sample
from ..runs.batches import TrainingRow
from ..settings import FinetuneSettings
from ..tasks.shared.examples import Example, fingerprint
from ..tasks.shared.label_words import NAME_WEIGHT
from ..tasks.shared.labels import label_key
from ..tasks.shared.reader import RowList
from ..tasks.shared.task import Task
from ..tasks.shared.task_reader import TaskReader
from .origin import Origin

DIGESTED_KEYS = ("input_ids", "labels", "start_positions", "end_positions")


class TrainingRows(NamedTuple):
    """The rows of `train`, with the reader that has learned their labels."""

    reader: TaskReader[Task]
    examples: RowList[Example]
    name: str  # It is safe to publish.

    @property
    def task(self) -> Task:
        return self.reader.task

    def digest(self) -> str:
        return digest([ascii(list(self.task.labels)), *_spelled([*self.examples, *self.reader.unlabelled])])

    def like_new_rows(self) -> list[Example]:
        """The examples that may be scored. Where `review` chose them, those are only its random sample."""
        if not self.reader.rows_were_chosen:
            return list(self.examples)
        keys = [fingerprint(example.inputs) for example in self.examples]
        sample = labelled_sample(keys, [fingerprint(example.inputs) for example in self.reader.unlabelled])
        return [example for example, key in zip(self.examples, keys, strict=True) if key in sample]


class EvalRows(NamedTuple):
    """The rows of `eval` that the starting model was not trained on."""

    examples: list[Example]
    name: str | None = None
    digest: str | None = None
    assumed: Sequence[str] = ()


class Encoding(NamedTuple):
    rows: list[TrainingRow]  # More than the examples, where long texts become windows.
    tokens: int
    truncated: int  # How many examples were cut.


@dataclass(frozen=True)
class FinetuningData:
    """The examples, parted by their use."""

    task: Task
    trained: list[Example]
    scored: list[Example] = field(default_factory=list)
    set_aside: list[Example] = field(default_factory=list)  # To choose an epoch on, if one is chosen.
    cross_validated: list[Example] = field(default_factory=list)  # Those of the `trained` that folds may leave out.
    names: list[Example] = field(default_factory=list)  # The labels' names, if they are trained on too.
    unlabelled: Sequence[Example] = ()
    guessed: list[Example] = field(default_factory=list)  # Some of those, with a guessed label. None is ever scored.

    @cached_property
    def encoded(self) -> Encoding:
        rows, tokens, truncated = [], 0, 0
        for example in [*self.trained, *self.names * NAME_WEIGHT, *self.guessed]:
            encoded = self.task.encode(example.inputs)
            rows += self.task.training_rows(example, encoded)
            tokens += sum(map(len, encoded.sequences))
            truncated += encoded.truncated
        return Encoding(rows, tokens, truncated)

    def tokens_digest(self) -> str:
        return digest(ascii({key: row[key] for key in DIGESTED_KEYS if key in row}) for row in self.encoded.rows)


def read_training_rows(settings: FinetuneSettings, task: Task, origin: Origin) -> TrainingRows:
    reader = task.reader(names=settings.labels or (), multi_label=settings.multi_label)
    if settings.train is None:
        return TrainingRows(replace(reader, task=_task_of_names(reader)), RowList(), "the labels' names alone")
    sources = _sources(settings.train)
    reader, examples = reader.read(sources, Columns.of(settings), settings.encoding, origin.earlier)
    return TrainingRows(reader, examples, ", ".join(map(_public_name, sources)))


def read_eval_rows(settings: FinetuneSettings, reader: TaskReader[Task], origin: Origin) -> EvalRows:
    if settings.eval is None:
        return EvalRows([])
    source = located(settings.eval, "eval")
    _, found = reader.read([source], Columns.of(settings), settings.encoding)
    assumed = [f"eval: {what}" for what in found.assumed]
    return EvalRows(new_to(origin.model, found), _public_name(source), digest(_spelled(found)), assumed)


def digest(spellings: Iterable[str]) -> str:
    """A stored run knows its rows by such digests, so what is hashed may not change."""
    hashed = xxhash.xxh3_128()
    for spelling in spellings:
        hashed.update(spelling.encode())
    return hashed.hexdigest()


def _spelled(examples: list[Example]) -> list[str]:
    return [ascii((example.inputs, example.target)) for example in examples]


def _task_of_names(reader: TaskReader[Task]) -> Task:
    """The task with the user's names for its labels, for a run without rows."""
    names = [name.strip() for name in reader.names]
    if len(names) < 2 or not all(names) or len(set(map(label_key, names))) < len(names):
        raise InputError(
            f"`labels` is {listed(names)}. Give two or more different names, each as an argument of its own."
        )
    if reader.multi_label:
        raise InputError("Names do not show how many labels a text gets. Give `train`, or leave out `multi_label`.")
    return replace(reader.task, labels=tuple(names))


def _sources(train: Rows) -> list[str | Table]:
    """Each of several files, or else the one file or the rows in memory."""
    are_paths = isinstance(train, list | tuple) and train and all(isinstance(x, str | os.PathLike) for x in train)
    return [located(rows, "train") for rows in (train if are_paths else [train])]


def _public_name(rows: str | Table) -> str:
    return public_name(rows) if isinstance(rows, str) else IN_MEMORY
