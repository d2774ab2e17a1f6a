"""What both kinds of few-shot training do: learn from the labels' names, and fit the head before the first step."""

import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from ...arrays import Floats
from ...files.columns import listed
from ...files.progress import in_chunks
from ...inference.engine import run_sequences
from ...inference.torch_engine import TorchEngine
from ...runs.run import Run
from ...settings import FinetuneSettings
from ...tasks.shared.examples import Example
from ...tasks.shared.label_words import Words, given_words
from ...tasks.shared.labels import LabelSet
from ...tasks.shared.task import Task
from ..data import FinetuningData
from ..holding_out import folds_of
from ..method import Found, Method, Start
from ..origin import Origin
from .label_words import check_each_class_is_known, known_words
from .readout import NEVER_HELD_OUT, LabelledStates

log = logging.getLogger(__name__)

MOST_ROWS = 5000  # A head is fitted to no more.
INNER_FOLDS = 10


class FewShot(Method, ABC):
    is_few_shot = fixes_head = True
    scores_each_epoch = False

    def __init__(self, run: Run[Any, Any], settings: FinetuneSettings, origin: Origin, task: Task) -> None:
        self.run, self.settings, self.origin = run, settings, origin
        self.words = known_words(given_words(settings.label_words, task.labels), task.encoder)

    def with_names(self, data: FinetuningData) -> FinetuningData:
        task = data.task
        check_each_class_is_known(task, data.trained, self.words)
        names = list[Example]()
        for number, words in enumerate(self.words):
            if words and not task.needs_pairs():
                target = number if task.has_one_class else LabelSet(len(task.labels), (number,))
                names.append(Example("", [" ".join(words)], target))
        return replace(data, names=names)

    @abstractmethod
    def fit_start(self, start: Start, found: Found | None) -> Start: ...

    @abstractmethod
    def reading(self, found: Found) -> str:
        """How a text is read, for the user."""

    def explain(self, data: FinetuningData, found: Found) -> None:
        words = listed(found["label_words"].values(), 4)
        sources = filter(None, ["their rows" if data.trained else "", words and f"the words {words}"])
        log.info(f"Each text is read {self.reading(found)}. The classes start from {' and '.join(sources)}.")
        self.explain_unlabelled(data, found)

    def explain_unlabelled(self, data: FinetuningData, found: Found) -> None:
        super().explain(data, found)


def words_by_label(task: Task, words: Words) -> dict[str, str]:
    return {label: " ".join(own) for label, own in zip(task.labels, words, strict=True) if own}


def labelled_states(
    model: PreTrainedModel, task: Task, trained: list[Example], names: list[Example], place: int
) -> LabelledStates:
    """The states at the first token: of the training rows, and then of the labels' names.

    A template's tokenizer puts its mask first, for a model whose position vectors are rotated to match. This `model` is
    not, so the first token goes back to its `place` in the template.
    """
    trained = _at_most(MOST_ROWS, task, trained)
    examples, marks = [*trained, *names], torch.zeros(len(trained) + len(names), len(task.labels))
    for row, example in zip(marks, examples, strict=True):
        row[list(task.classes_of(example))] = 1.0
    engine, states, windows = TorchEngine(model.eval()), list[Floats](), list[int]()
    for chunk in in_chunks(examples, engine.batch_tokens // 4, "Reading the rows"):
        encoded = task.encode_all([example.inputs for example in chunk])
        moved = [[*ids[1 : place + 1], ids[0], *ids[place + 1 :]] for item in encoded for ids in item.sequences]
        states += run_sequences(engine, task.encoder, moved, "states", [[place]] * len(moved))
        windows += [len(item.sequences) for item in encoded]
    folds = torch.tensor(folds_of(task, trained, INNER_FOLDS) + [NEVER_HELD_OUT] * len(names))
    joined = torch.from_numpy(np.concatenate(states)).double()
    return LabelledStates(joined, torch.tensor(windows), marks.double(), folds, task.has_one_class)


def _at_most(count: int, task: Task, examples: list[Example]) -> list[Example]:
    """About so many examples, evenly from each class."""
    step, seen = math.ceil(len(examples) / count), defaultdict[Hashable, Iterator[int]](itertools.count)
    turns = ([next(seen[label]) for label in task.classes_of(example) or [None]] for example in examples)
    return [example for example, own in zip(examples, turns, strict=True) if any(turn % step == 0 for turn in own)]
