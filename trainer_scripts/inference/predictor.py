"""Running a task's model on examples: the part that `finetune`, `evaluate` and `predict` share."""

import itertools
from argparse import Namespace
from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedModel

from tokenization.tables.rows import Table
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_config, saved_head
from ..checkpoints.sentence_modules import score_activation
from ..cli.rows import progress_bar, say_how_read
from ..tasks.encoding import TextEncoder
from ..tasks.metrics import Scores
from ..tasks.registry import column_flags, task_of
from ..tasks.regress import Regress
from ..tasks.task import Encoded, Example, Task
from .batching import batch_tokens, run_sequences


def load_task(name: str) -> Task:
    config = load_config(name)
    task = task_of(name, saved_head(config), config)(TextEncoder(load_tokenizer(name), config), config)
    if isinstance(task, Regress) and task.is_foreign:
        task.activation = score_activation(name, config)
    return task


def read_examples(task: Task, argument: str, options: Namespace, purpose: str) -> tuple[Table, list[Example]]:
    table, columns = task.open(argument, column_flags(options, task), options.encoding, purpose)
    examples = task.examples(table, columns)
    say_how_read(table, columns, len(examples))
    return table, examples


def run_encoded(model: PreTrainedModel, task: Task, encoded: Sequence[Encoded]) -> list[list[Tensor]]:
    outputs = iter(run_sequences(model, [ids for item in encoded for ids in item.sequences], task.outputs))
    return [list(itertools.islice(outputs, len(item.sequences))) for item in encoded]


def score_examples(model: PreTrainedModel, task: Task, examples: list[Example]) -> Scores:
    encoded: list[Encoded] = []
    outputs, at_once = [], batch_tokens(model) // 16  # Enough to fill batches, and few enough for the bar to move.
    with progress_bar(len(examples), "Evaluating") as bar:
        for start in range(0, len(examples), at_once):
            chunk = [task.encode(example.inputs) for example in examples[start : start + at_once]]
            encoded += chunk
            outputs += run_encoded(model, task, chunk)
            bar.update(len(chunk))
    counts = {"examples": len(examples), "truncated": sum(item.truncated for item in encoded)}
    return counts | task.score(examples, encoded, outputs)
