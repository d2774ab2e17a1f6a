"""The seam between tasks and models: token ids go in, and NumPy arrays come out.

Everything else in `inference/`, `tasks/` and `serving/` is above this seam, and does not know what runs the model.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenization.errors import InputError

from ..arrays import Floats
from ..tasks.shared.encoding import TextEncoder, token_types
from ..tasks.shared.task import Encoded, Task

Integers = NDArray[np.int64]
Output = Literal["states", "logits"]  # The encoder's last hidden states, or what the model's head makes of them.
Positions = Sequence[Sequence[int]]  # For each sequence, the tokens whose output is wanted, in ascending order.
HEADS_ON_EVERY_TOKEN = ("ForTokenClassification", "ForQuestionAnswering")  # The others read the first token alone.
# On a CPU, larger batches only fall out of the cache.
CPU_BATCH_TOKENS, ACCELERATOR_BATCH_TOKENS = 2048, 32_768


class NotFiniteError(InputError):
    """The model gave NaN or infinity."""


class Engine(Protocol):
    """Runs a model on one batch."""

    name: str  # The model's, for messages.
    batch_tokens: int  # How many tokens a batch should have.

    def run(
        self, sequences: Sequence[list[int]], token_types: Integers | None, rows: Integers | None, output: Output
    ) -> Floats:
        """A row of `output` for each token in `rows`, or for every token.

        `token_types` and `rows` count through all the sequences, laid end to end.
        """


def batch_tokens(device: str) -> int:
    return CPU_BATCH_TOKENS if device == "cpu" else ACCELERATOR_BATCH_TOKENS


def run_batches(
    engine: Engine, encoder: TextEncoder, sequences: Sequence[list[int]], output: Output, positions: Positions | None
) -> Iterator[tuple[int, Floats]]:
    """Run any number of sequences. Yields each one's number with its rows of `output`, in no set order."""
    # The longest come first, so that a batch is even for an engine that has to pad its attention.
    order, start = sorted(range(len(sequences)), key=lambda number: -len(sequences[number])), 0
    while start < len(order):
        numbers = order[start : start + max(1, engine.batch_tokens // len(sequences[order[start]]))]
        batch, start = [sequences[number] for number in numbers], start + len(numbers)
        counts, rows, types = list(map(len, batch)), None, None
        if positions is not None:
            starts = zip(numbers, itertools.accumulate(counts, initial=0), strict=False)
            rows = np.array([first + position for number, first in starts for position in positions[number]], np.int64)
            counts = [len(positions[number]) for number in numbers]
        if encoder.has_token_types:
            types = np.array([kind for ids in batch for kind in token_types(ids)], np.int64)
        found = engine.run(batch, types, rows, output)
        if not np.isfinite(found).all():
            raise NotFiniteError(
                f"{engine.name} gives NaN or infinity, so its weights are damaged. Train or copy it again."
            )
        yield from zip(numbers, np.split(found, np.cumsum(counts)[:-1]), strict=True)


def run_sequences(
    engine: Engine, encoder: TextEncoder, sequences: Sequence[list[int]], output: Output, positions: Positions | None
) -> list[Floats]:
    """As `run_batches`, but all at once and in order."""
    found = dict(run_batches(engine, encoder, sequences, output, positions))
    return [found[number] for number in range(len(sequences))]


def task_logits(engine: Engine, task: Task, sequences: Sequence[list[int]]) -> list[Floats]:
    """For each sequence, the logits that a task decodes."""
    if task.head in HEADS_ON_EVERY_TOKEN:
        return run_sequences(engine, task.encoder, sequences, "logits", None)
    return [rows[0] for rows in run_sequences(engine, task.encoder, sequences, "logits", [[0]] * len(sequences))]


def by_example(encoded: Sequence[Encoded], run: Callable[[list[Any]], Sequence[Any]]) -> list[list[Any]]:
    """Call `run` once on all the examples' sequences, and give each example the outputs of its own."""
    outputs = iter(run([ids for item in encoded for ids in item.sequences]))
    return [list(itertools.islice(outputs, len(item.sequences))) for item in encoded]
