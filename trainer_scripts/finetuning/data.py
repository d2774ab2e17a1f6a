"""The rows that `finetune` trains on, and the examples that it scores."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from modeling_roberta_repro.inputs import IGNORED
from tokenization.errors import InputError

from ..checkpoints.card import public_name
from ..files.columns import Columns, listed
from ..files.in_memory import IN_MEMORY, Rows, located
from ..files.table import Table
from ..inference.evaluation import new_to
from ..runs.batches import TrainingRow, padded, padded_batch
from ..settings import FinetuneSettings
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.examples import Example
from ..tasks.shared.labels import LabelSet, as_matrix, label_key
from ..tasks.shared.reader import RowList
from ..tasks.shared.task import Task
from ..tasks.shared.task_reader import TaskReader
from .digests import examples_digest
from .label_words import Words, given_words, known_words
from .method import Method
from .origin import Origin
from .roles import Roles

Parting = Callable[[TaskReader[Task], list[Example], list[Example]], tuple[Task, Roles]]
NAME_WEIGHT = 2  # A class's name is worth about so many rows.


@dataclass(frozen=True)
class FinetuningData:
    task: Task
    trained: list[Example]
    set_aside: list[Example]  # To choose an epoch on, if one is chosen.
    scored: list[Example]
    cross_validated: list[Example]  # Those of the `trained` that repeats of the run may be scored on.
    train_digest: str
    eval_digest: str | None
    report: dict[str, Any]
    assumed: list[str]
    is_few_shot: bool
    words: Words  # For each class, what few-shot training takes its label to mean.
    keeps_head: bool
    rows: list[TrainingRow] = field(default_factory=list)  # More than the examples, where long texts become windows.
    tokens: int = 0

    @property
    def named(self) -> list[Example]:
        """The labels' words, as examples of their own classes."""
        task = self.task
        if task.needs_pairs():
            return []
        targets = (n if task.has_one_class else LabelSet(len(task.labels), (n,)) for n in range(len(self.words)))
        return [Example("", [" ".join(own)], target) for own, target in zip(self.words, targets, strict=True) if own]


def read_data(
    task: Task, settings: FinetuneSettings, fields: dict[str, Any], method: Method, origin: Origin, roles_of: Parting
) -> FinetuningData:
    """Read the rows, and part them by use."""
    reader, columns = task.reader(names=settings.labels or (), multi_label=settings.multi_label), Columns.of(settings)
    if settings.train is None:
        reader, examples = replace(reader, task=task_of_names(reader)), RowList[Example]()
        report = {"train": "the labels' names alone"}
    else:
        sources = _sources(settings.train)
        reader, examples = reader.read(sources, columns, settings.encoding, origin.earlier)
        report = {"train": ", ".join(map(_public_name, sources))}
    task = reader.task
    _check_labels_repeat(task, examples, method.few_shot)
    train_digest = examples_digest(task, examples, with_labels=True)
    given, assumed, eval_digest = list[Example](), examples.assumed, None
    if settings.eval is not None:
        source = located(settings.eval, "eval")
        found = replace(reader, task=reader.with_related_labels()).read([source], columns, settings.encoding)[1]
        given, assumed = new_to(origin.model, found), [*assumed, *(f"eval: {what}" for what in found.assumed)]
        eval_digest, report["eval"] = examples_digest(task, found, with_labels=False), _public_name(source)
    is_few_shot = method.is_few_shot(task, len(examples), reader.keeps_head)
    task, roles = roles_of(reader, examples, given)
    if roles.scored and not given:
        report["eval"] = "held out of the training file"
    task = replace(task, trained_on=roles.trained)
    words = given_words(settings.label_words, task.labels) if is_few_shot else []
    words = known_words(words, task.encoder)
    _check_each_class_is_known(task, roles.trained, words)
    digests = train_digest, eval_digest
    return encoded_for(
        task, FinetuningData(task, *roles, *digests, report, assumed, is_few_shot, words, reader.keeps_head)
    )


def task_of_names(reader: TaskReader[Task]) -> Task:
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


def _check_labels_repeat(task: Task, examples: RowList[Example], is_few_shot: bool | None) -> None:
    counts = Counter(number for example in examples for number in task.classes_of(example))
    single = [name for number, name in enumerate(task.labels) if counts[number] == 1 and task.classifies_texts]
    if is_few_shot is None:
        is_few_shot = len(single) <= 1000 and all(re.fullmatch(r"(?!(.*\s){4})[^\d@]{1,60}\d?", x) for x in single)
    if len(single) > max(20, len(examples) / 2) and not is_few_shot:
        raise InputError(
            f"{examples.source}: {len(single):,} of {len(examples):,} rows have a label of their own, such as "
            f"{listed(single, 3)}. Check `label`. Use `task` regress for numbers, or `few_shot` for one row a class."
        )


def _check_each_class_is_known(task: Task, trained: list[Example], words: Words) -> None:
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


def encoded_for(task: Task, data: FinetuningData) -> FinetuningData:
    """The data with its training rows, as this task encodes them."""
    rows, tokens, truncated = [], 0, 0
    for example in [*data.trained, *data.named * NAME_WEIGHT]:
        encoded = task.encode(example.inputs)
        rows += task.training_rows(example, encoded)
        tokens, truncated = tokens + sum(map(len, encoded.sequences)), truncated + encoded.truncated
    report = data.report | {"train_examples": len(data.trained), "train_truncated": truncated}
    return replace(data, task=task, rows=rows, tokens=tokens, report=report)


def collate(rows: Sequence[TrainingRow], encoder: TextEncoder) -> dict[str, Tensor]:
    sequences = [row["input_ids"] for row in rows]
    if isinstance(sequences[0][0], list):  # A sequence for each window, or for each choice.
        batch = padded_batch([ids for several in sequences for ids in several], encoder)
        if "windows" not in rows[0]:
            batch = {name: tensor.unflatten(0, (len(rows), -1)) for name, tensor in batch.items()}
    else:
        batch = padded_batch(sequences, encoder)
    for name in rows[0].keys() - batch.keys():
        values = [row[name] for row in rows]
        if isinstance(values[0], LabelSet):
            batch[name] = torch.from_numpy(as_matrix(values)).float()
        elif isinstance(values[0], list) and not any(isinstance(x, float) for row in values for x in row):
            batch[name] = padded(values, IGNORED)  # A class for each token.
        else:
            batch[name] = torch.tensor(values)
    return batch


def _public_name(rows: str | Table) -> str:
    return public_name(rows) if isinstance(rows, str) else IN_MEMORY
