"""The order of the sequences, and their masks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from modeling_roberta_repro.inputs import IGNORED
from modeling_roberta_repro.masking import Masker

from ..inference.batching import as_batch
from ..runs.order import TrainingRow, shuffled
from .texts import Ids


class Lesson(NamedTuple):
    number: int  # Lessons of one number have the same ids.
    ids: list[int]
    asked: list[bool]  # Where the outputs are compared.


class Lessons:
    """Pass after pass. A sequence keeps its place in the batch, and so its process, which has the teacher's states."""

    def __init__(self, sequences: list[Ids], batch_size: int, seed: int, masker: Masker | None) -> None:
        self.sequences, self.batch_size, self.seed, self.masker = sequences, batch_size, seed, masker
        self.pass_steps = math.ceil(len(sequences) / batch_size)

    def __getitem__(self, item: int) -> TrainingRow:
        step, place = divmod(item, self.batch_size)
        done, step = divmod(step, self.pass_steps)
        turn = shuffled(step, self.pass_steps, f"{self.seed} {done} {place}")
        number = (turn * self.batch_size + place) % len(self.sequences)
        return {"lesson": self.lesson(self.sequences[number], item if self.masker else number)}

    def lesson(self, ids: Ids, number: int) -> Lesson:
        if not self.masker:
            return Lesson(number, ids.tolist(), [True] * len(ids))
        masked, labels = self.masker(ids, np.random.default_rng([self.seed, abs(number)]))
        return Lesson(number, masked.tolist(), (labels != IGNORED).tolist())


def collate(rows: Sequence[TrainingRow | None], pad_token_id: int) -> dict[str, Any]:
    """An empty micro-batch still goes through the model, since the other processes wait for its gradients."""
    lessons = [row["lesson"] for row in rows if row]
    return {**as_batch([lesson.ids for lesson in lessons] or [[0]], pad_token_id), "lessons": Bundle(lessons)}


class Bundle:
    """It is no list, because `Trainer` would search that for tensors."""

    def __init__(self, lessons: list[Lesson]) -> None:
        self.lessons = lessons
