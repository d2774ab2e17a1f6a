"""The rows that `finetune` trains on, and the examples that it scores."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from modeling_roberta_repro.losses import IGNORED
from tokenization.errors import InputError
from tokenization.tables.columns import Columns
from tokenization.tables.in_memory import IN_MEMORY
from tokenization.tables.rows import Table

from ..checkpoints.card import public_name
from ..inference.batching import Batch, as_batch, padded
from ..runs.order import TrainingRow
from ..tasks.label_sets import Marks, as_matrix
from ..tasks.task import Example, Task
from .digests import digest, examples_digest

log = logging.getLogger(__name__)

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 2000
FEW_ROWS_A_CLASS, MOST_FEW_SHOT_ROWS = 50, 5000


@dataclass(frozen=True)
class FinetuningData:
    task: Task
    rows: list[TrainingRow]  # More than the examples, where long texts become windows.
    trained: list[Example]
    scored: list[Example]
    train_digest: str
    eval_digest: str | None
    tokens: int
    report: dict[str, Any]


@dataclass(frozen=True)
class LabelledRows:
    train: str | Table
    eval: str | Table | None
    columns: Columns
    encoding: str | None
    labels: Sequence[str] | None
    multi_label: bool | None


def read_data(task: Task, given: LabelledRows, earlier: Task | None, holds_out: bool) -> FinetuningData:
    """`earlier` is the task of a head that is to be trained further."""
    task = replace(task.told(given.labels, given.multi_label), takes_single_rows=not holds_out)
    task, examples = task.read(given.train, given.columns, given.encoding, earlier)
    train_digest = examples_digest(task, examples, with_labels=True)
    if given.eval:
        scored = task.read(given.eval, given.columns, given.encoding)[1]
        seen = {task.spell_inputs(example.inputs) for example in examples}
        if shared := sum(task.spell_inputs(example.inputs) in seen for example in scored):
            log.warning(f"{shared:,} of the {len(scored):,} rows of `eval` are in `train` too, and flatter the scores.")
    else:
        examples, scored = hold_out(task, examples) if holds_out else (examples, [])
        if holds_out and not scored:
            raise InputError("`train` has too few different rows to hold some out. Add rows, or give `eval`.")
    held_out = "held out of the training file" if holds_out else None
    report = {"train": _public_name(given.train), "eval": _public_name(given.eval) if given.eval else held_out}
    eval_digest = examples_digest(task, scored, with_labels=False) if given.eval else None
    return encoded_for(task, FinetuningData(task, [], examples, scored, train_digest, eval_digest, 0, report))


def encoded_for(task: Task, data: FinetuningData) -> FinetuningData:
    rows, tokens, truncated = [], 0, 0
    for example in data.trained:
        encoded = task.encode(example.inputs)
        rows += task.training_rows(example, encoded)
        tokens, truncated = tokens + sum(map(len, encoded.sequences)), truncated + encoded.truncated
    report = data.report | {"train_examples": len(data.trained), "train_truncated": truncated}
    return replace(data, task=task, rows=rows, tokens=tokens, report=report)


def check_row_count(data: FinetuningData, few_shot: bool) -> None:
    task, count = data.task, len(data.trained)
    if few_shot and not task.has_one_class:
        raise InputError("`few_shot` gives one label a row, and these rows have several. Leave it out.")
    if few_shot and count > MOST_FEW_SHOT_ROWS:
        raise InputError(f"`few_shot` takes {MOST_FEW_SHOT_ROWS:,} rows, and there are {count:,}. Leave it out.")
    if not few_shot and task.has_one_class and count < min(FEW_ROWS_A_CLASS * len(task.labels), MOST_FEW_SHOT_ROWS):
        log.info(f"{count:,} rows are few for {len(task.labels):,} classes. `few_shot` may do much better.")


def hold_out(task: Task, examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Chosen by content. Copies stay together, and each class gives up its share but never its last example."""
    groups = defaultdict[str, list[int]](list)
    for number, example in enumerate(examples):
        groups[digest([task.group_of(example)])].append(number)
    left = Counter(label for example in examples for label in task.classes_of(example))
    share = min(HELD_OUT_SHARE, MOST_HELD_OUT / len(examples))
    strata = [tuple(task.classes_of(example)) if task.has_one_class else () for example in examples]
    room = {stratum: share * count for stratum, count in Counter(strata).items()}
    held = set[int]()
    for _, numbers in sorted(groups.items()):
        taken = Counter(label for number in numbers for label in task.classes_of(examples[number]))
        leaves_enough = all(count < left[label] for label, count in taken.items())
        if room[strata[numbers[0]]] > 0 and leaves_enough and len(numbers) <= (len(examples) - len(held)) // 2:
            held.update(numbers)
            left -= taken
            room[strata[numbers[0]]] -= len(numbers)
    return [x for n, x in enumerate(examples) if n not in held], [x for n, x in enumerate(examples) if n in held]


def collate(rows: Sequence[TrainingRow], pad_token_id: int) -> Batch:
    sequences = [row["input_ids"] for row in rows]
    if isinstance(sequences[0][0], list):  # A sequence for each window, or for each choice.
        batch = as_batch([ids for several in sequences for ids in several], pad_token_id)
        if "windows" not in rows[0]:
            batch = {name: tensor.unflatten(0, (len(rows), -1)) for name, tensor in batch.items()}
    else:
        batch = as_batch(sequences, pad_token_id)
    for name in rows[0].keys() - batch.keys():
        values = [row[name] for row in rows]
        if isinstance(values[0], Marks):
            batch[name] = torch.from_numpy(as_matrix(values)).float()
        else:
            batch[name] = padded(values, IGNORED) if isinstance(values[0], list) else torch.tensor(values)
    return batch


def _public_name(rows: str | Table) -> str:
    return public_name(rows) if isinstance(rows, str) else IN_MEMORY
