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
from ..files.columns import Columns, listed
from ..files.in_memory import IN_MEMORY, located
from ..files.table import Table
from ..runs.batches import TrainingRow, padded, padded_batch
from ..settings import FinetuneSettings
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.labels import LabelSet, as_matrix
from ..tasks.shared.reader import RowList
from ..tasks.shared.task import Example, Task
from .digests import examples_digest
from .holding_out import HELD_OUT_SHARE, Parts, hold_out, hold_out_before_version_3
from .label_words import Words, given_words
from .method import Method, can_spare_rows

log = logging.getLogger(__name__)

FEWEST_CALIBRATING = 30
NAME_WEIGHT = 2  # A class's name is worth about so many rows.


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
    is_few_shot: bool
    words: Words  # For each class, what few-shot training takes its label to mean.
    rows: list[TrainingRow] = field(default_factory=list)  # More than the examples, where long texts become windows.
    tokens: int = 0

    @property
    def named(self) -> list[Example]:
        """The labels' words, as examples of their own classes."""
        task = self.task
        if task.needs_pairs() or task.encoder.version != FORMAT_VERSION:
            return []
        targets = (n if task.has_one_class else LabelSet(len(task.labels), (n,)) for n in range(len(self.words)))
        return [Example("", [" ".join(own)], target) for own, target in zip(self.words, targets, strict=True) if own]


def read_data(
    task: Task, settings: FinetuneSettings, method: Method, earlier: Task | None, chooses_epoch: bool
) -> FinetuningData:
    """Read the rows, and part them by use. `earlier` is the task of a head that is to be trained further."""
    task, columns = task.with_label_settings(settings.labels, settings.multi_label), Columns.of(settings)
    if settings.train is None:
        task, examples, report = task.of_names_alone(), RowList[Example](), {"train": "the labels' names alone"}
    else:
        train, task = located(settings.train, "train"), replace(task, allows_single_row_classes=method.few_shot)
        (task, examples), report = task.read(train, columns, settings.encoding, earlier), {"train": _public_name(train)}
    is_few_shot, is_current = method.is_few_shot(task, len(examples)), task.encoder.version == FORMAT_VERSION
    needs_all = is_few_shot and not (is_current and can_spare_rows(task, len(examples)))
    trained, scored, assumed, eval_digest = list(examples), list[Example](), examples.assumed, None
    if settings.eval is not None:
        scored = found = task.read(given := located(settings.eval, "eval"), columns, settings.encoding)[1]
        eval_digest, report["eval"] = examples_digest(task, scored, with_labels=False), _public_name(given)
        assumed = [*assumed, *(f"eval: {what}" for what in found.assumed)]
        trained = _without_copies_of(scored, trained, task) if is_current and trained else trained
    elif not needs_all:
        trained, scored = (hold_out if is_current else hold_out_before_version_3)(task, trained)
        report["eval"] = "held out of the training file"
        if not scored:
            raise InputError("`train` has too few different rows to hold some out. Add rows, or give `eval`.")
    set_aside = [] if is_current else scored
    if needs_all and settings.calibrate and not scored:
        raise InputError("`few_shot` holds out none of so few rows to `calibrate` on. Give `eval`, or leave one out.")
    if is_current and needs_all and settings.calibrate:
        scored, set_aside = _set_aside(task, scored, "`eval`", FEWEST_CALIBRATING, share=0.5)
    elif is_current and (settings.calibrate or chooses_epoch):
        trained, set_aside = _set_aside(task, trained, "`train`", FEWEST_CALIBRATING if settings.calibrate else 1)
    task = replace(task.with_config(few_shot=True) if is_few_shot else task, trained_on=trained)
    words = given_words(settings.label_words, task.labels) if is_few_shot else []
    _check_each_class_is_known(task, trained, words)
    digests = examples_digest(task, examples, with_labels=True), eval_digest
    data = FinetuningData(task, trained, set_aside, scored, *digests, report, assumed, is_few_shot, words)
    return encoded_for(task, data)


def _check_each_class_is_known(task: Task, trained: list[Example], words: Words) -> None:
    """Few-shot training knows a class by its rows, or else by its name."""
    with_rows = {number for example in trained for number in task.classes_of(example)}
    if unknown := [task.labels[n] for n, own in enumerate(words) if not own and n not in with_rows]:
        raise InputError(
            f"Nothing says what {listed(unknown, 5)} stands for: it has no rows, and its name is no word. Add rows, or "
            "describe it with `label_words` LABEL=WORD."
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
