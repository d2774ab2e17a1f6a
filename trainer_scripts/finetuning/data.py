"""The rows that `finetune` trains on, and the examples that it scores."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from modeling_roberta_repro.inputs import IGNORED
from tokenization.errors import InputError

from ..checkpoints.card import public_name
from ..checkpoints.provenance import FORMAT_VERSION
from ..files.columns import Columns
from ..files.in_memory import IN_MEMORY, located
from ..files.table import Table
from ..runs.batches import TrainingRow, padded, padded_batch
from ..settings import FinetuneSettings
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.labels import LabelSet, as_matrix
from ..tasks.shared.task import Example, Task
from .digests import examples_digest
from .holding_out import HELD_OUT_SHARE, Parts, hold_out, hold_out_before_version_3

log = logging.getLogger(__name__)

FEWEST_CALIBRATING = 30
FEW_ROWS_PER_CLASS, MOST_FEW_SHOT_ROWS = 50, 5000


@dataclass(frozen=True)
class FinetuningData:
    task: Task
    trained: list[Example]
    set_aside: list[Example]  # For an epoch or a temperature, if one is chosen.
    scored: list[Example]
    train_digest: str
    eval_digest: str | None
    report: dict[str, Any]
    assumed: list[str]
    rows: list[TrainingRow] = field(default_factory=list)  # More than the examples, where long texts become windows.
    tokens: int = 0


def read_data(task: Task, settings: FinetuneSettings, earlier: Task | None, chooses_epoch: bool) -> FinetuningData:
    """Read the rows, and part them by use. `earlier` is the task of a head that is to be trained further."""
    train, columns = located(settings.train, "train"), Columns.of(settings)
    task = replace(
        task.with_label_settings(settings.labels, settings.multi_label), allows_single_row_classes=settings.few_shot
    )
    task, examples = task.read(train, columns, settings.encoding, earlier)
    report, is_current = {"train": _public_name(train)}, task.encoder.version == FORMAT_VERSION
    trained, scored, assumed, eval_digest = list(examples), list[Example](), examples.assumed, None
    if settings.eval is not None:
        scored = found = task.read(given := located(settings.eval, "eval"), columns, settings.encoding)[1]
        eval_digest, report["eval"] = examples_digest(task, scored, with_labels=False), _public_name(given)
        assumed = [*assumed, *(f"eval: {what}" for what in found.assumed)]
        trained = _without_copies_of(scored, trained, task) if is_current else trained
    elif not settings.few_shot:
        trained, scored = (hold_out if is_current else hold_out_before_version_3)(task, trained)
        report["eval"] = "held out of the training file"
        if not scored:
            raise InputError("`train` has too few different rows to hold some out. Add rows, or give `eval`.")
    set_aside = [] if is_current else scored
    if is_current and settings.few_shot and settings.calibrate:  # Its own few rows are all needed.
        scored, set_aside = _set_aside(task, scored, "`eval`", FEWEST_CALIBRATING, share=0.5)
    elif is_current and (settings.calibrate or chooses_epoch):
        trained, set_aside = _set_aside(task, trained, "`train`", FEWEST_CALIBRATING if settings.calibrate else 1)
    task = replace(task, trained_on=trained)
    train_digest = examples_digest(task, examples, with_labels=True)
    return encoded_for(
        task, FinetuningData(task, trained, set_aside, scored, train_digest, eval_digest, report, assumed)
    )


def _without_copies_of(scored: list[Example], examples: list[Example], task: Task) -> list[Example]:
    seen = set(map(task.copy_key, scored))
    kept = [example for example in examples if task.copy_key(example) not in seen]
    if not kept:
        raise InputError(
            "Every row of `train` is in `eval` too. Give other rows, or leave `eval` out to hold some out."
        )
    if copies := len(examples) - len(kept):
        log.warning(f"{copies:,} of the {len(examples):,} rows of `train` are in `eval` too, and are not trained on.")
    return kept


def _set_aside(task: Task, examples: list[Example], name: str, fewest: int, share: float | None = None) -> Parts:
    """Split off rows to choose an epoch or a temperature on. They are neither trained on nor scored."""
    if not share and HELD_OUT_SHARE * len(examples) < 1.2 * fewest:
        share = min(1.2 * fewest / len(examples), 0.5)  # With a margin for copies, which move together.
    kept, set_aside = hold_out(task, examples, share)
    if len(set_aside) < fewest:
        setting = "calibrate" if fewest > 1 else "metric_for_best_model"
        raise InputError(
            f"`{setting}` needs {fewest} row(s) of its own, and {name} can spare {len(set_aside)}. Add rows, or "
            "leave it out."
        )
    return kept, set_aside


def encoded_for(task: Task, data: FinetuningData) -> FinetuningData:
    """The data with its training rows, as this task encodes them."""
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
    if (
        not (few_shot or task.keeps_head)
        and task.has_one_class
        and count < min(FEW_ROWS_PER_CLASS * len(task.labels), MOST_FEW_SHOT_ROWS)
    ):
        log.info(f"{count:,} rows are few for {len(task.labels):,} classes. `few_shot` may do much better.")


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
