"""One interface over the three kinds of model that can be shrunk: fine-tuned, embedder and masked LM.

Shapes: T = real tokens laid end to end, D = hidden size.
"""

import math
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from modeling_roberta_repro.masking import Masker
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..arrays import Floats
from ..checkpoints.description import describe
from ..checkpoints.sentence_modules import normalized
from ..files.columns import Columns
from ..files.table import Table
from ..inference.embedder import Embedder
from ..inference.engine import HEADS_ON_EVERY_TOKEN, by_example
from ..inference.evaluation import new_to, run_examples, scores_of
from ..inference.loaded import LoadedModel
from ..inference.masked_lm import MaskedLM
from ..inference.predictor import Predictor
from ..settings import Precision, ShrinkSettings
from ..tasks.regress import Regress
from ..tasks.shared.examples import Example
from ..tasks.shared.metrics import TASK_SCORES, number_scores, overlap_scores
from ..tasks.shared.reader import TextReader, WholeTexts
from ..tasks.shared.task import Encoded, Prediction
from ..tasks.tag import Entities
from .data import Batch

PASSAGE_CHARACTERS = (64, 2000)
MASKED_EVERY = 7  # Near RoBERTa's 15%.


class ModelAdapter(ABC):
    """A teacher or a student. Its weights are loaded, and frozen, when they are first needed."""

    kind: str
    item_name: ClassVar[str] = "texts"
    gives_distributions = False  # Whether `head_outputs` are the logits of a softmax.
    loaded: LoadedModel
    reader: TextReader

    def items(self, rows: list[Any]) -> list[Any]:
        """What the model takes at once: each row, its texts one by one, or several rows joined."""
        return rows

    def masker(self) -> Masker | None:
        """What masks the texts for training, if anything does."""
        return None

    @abstractmethod
    def encode(self, item: Any) -> Encoded: ...

    @abstractmethod
    def head_outputs(self, model: PreTrainedModel, states: Tensor, batch: Batch) -> Tensor:
        """A row for each vector, number or distribution, from the batch's last states [T, D]."""

    @abstractmethod
    def answers(self, items: list[Any]) -> list[Any]: ...

    @abstractmethod
    def agreement(self, wanted: list[Any], got: list[Any]) -> float:
        """How alike two models' answers are. It is 1 for the same answers."""

    @abstractmethod
    def least_agreement(self, wanted: list[Any]) -> float:
        """Below this, a student is much worse than its teacher."""

    def labelled(self, source: str | Table, columns: Columns, settings: ShrinkSettings) -> list[Example]:
        raise InputError(f"{self.loaded.name} is not fine-tuned, so it has no task to score. Leave out `eval`.")

    def scores(self, examples: list[Example]) -> dict[str, float]:
        """The scores on labelled examples, with the main one first."""
        return {}


class TaskAdapter(ModelAdapter):
    loaded: Predictor

    def __init__(self, name: str, device: str, precision: Precision) -> None:
        self.loaded = Predictor(name, device=device, precision=precision)
        self.task = self.loaded.task
        self.kind, self.reader = self.task.name, self.task.reader()
        self.gives_distributions = self.task.has_one_class or self.task.head in HEADS_ON_EVERY_TOKEN

    def head_outputs(self, model: PreTrainedModel, states: Tensor, batch: Batch) -> Tensor:
        if self.task.head == "ForQuestionAnswering":  # Its starts and its ends are distributions over the tokens.
            logits = pad_sequence(model.logits_of(states).split(batch.lengths), True, padding_value=-1e4)
            return logits.transpose(1, 2).flatten(0, 1)
        return model.logits_of(states if self.task.head in HEADS_ON_EVERY_TOKEN else states[batch.starts()])

    def encode(self, item: Any) -> Encoded:
        return self.task.encode(item)

    def answers(self, items: list[Any]) -> list[Any]:
        return self.loaded.predict_inputs(self.task, items, probabilities=False)

    def agreement(self, wanted: list[Any], got: list[Any]) -> float:
        """The correlation of numbers, or else the F1 of what the predictions claim."""
        if isinstance(self.task, Regress):
            true, given = ([prediction.label for prediction in side] for side in (wanted, got))
            return 1.0 if true == given else float(number_scores(true, given)["pearson"])
        claimed, found = ({(n, x) for n, answer in enumerate(side) for x in _claims(answer)} for side in (wanted, got))
        return float(overlap_scores(len(claimed & found), len(found), len(claimed))["f1"]) if claimed | found else 1.0

    def least_agreement(self, wanted: list[Any]) -> float:
        if not self.task.classifies_texts:
            return 0.85 if isinstance(self.task, Regress) else 0.75
        # Where nearly every text has one label, a student that knows no other would agree well.
        commonest = max(Counter(frozenset(_claims(prediction)) for prediction in wanted).values()) / len(wanted)
        return max(0.85, (1 + commonest) / 2)

    def labelled(self, source: str | Table, columns: Columns, settings: ShrinkSettings) -> list[Example]:
        examples = self.task.reader(names=settings.labels or ()).read([source], columns, settings.encoding)[1]
        return new_to(self.loaded.description, examples)

    def scores(self, examples: list[Example]) -> dict[str, float]:
        scores = scores_of(self.task, run_examples(self.loaded.engine, self.task, examples))
        return {name: scores[name] for name in (self.task.main_score, *TASK_SCORES) if name in scores}


class EmbedderAdapter(ModelAdapter):
    kind = "embed"
    loaded: Embedder

    def __init__(self, name: str, device: str, precision: Precision) -> None:
        self.loaded = Embedder(name, device=device, precision=precision)
        self.reader = TextReader(self.loaded.encoder)

    def items(self, rows: list[Any]) -> list[Any]:
        return [text for row in rows for text in row]

    def encode(self, item: str) -> Encoded:
        return self.loaded.encode([item])

    def head_outputs(self, model: PreTrainedModel, states: Tensor, batch: Batch) -> Tensor:
        modules = self.loaded.modules
        ones = states.new_ones(len(states), dtype=torch.long)
        padded, mask = (pad_sequence(x.split(batch.lengths), batch_first=True) for x in (states, ones))
        return modules.project(modules.pool(padded, mask, torch).cpu(), torch).to(states.device)

    def answers(self, items: list[Any]) -> list[Any]:
        return list(self.loaded.vectors(list(map(self.encode, items))))

    def agreement(self, wanted: list[Any], got: list[Any]) -> float:
        """The mean cosine, around the teacher's mean: the vectors of some encoders all point one way."""
        centre = np.mean(wanted, axis=0) if len(wanted) > 1 else 0
        return float(_cosines(np.array(wanted) - centre, np.array(got) - centre).mean())

    def least_agreement(self, wanted: list[Any]) -> float:
        return 0.8

    def labelled(self, source: str | Table, columns: Columns, settings: ShrinkSettings) -> list[Example]:
        reader = Regress(self.loaded.encoder).reader(names=settings.labels or ())
        reader, examples = reader.read([source], columns, settings.encoding)
        if not reader.needs_pairs():
            raise InputError(
                f"{examples[0].place}: has one text, and an embedder is scored on pairs with their similarity. Name "
                "the second with `text_pair`."
            )
        return examples

    def scores(self, examples: list[Example]) -> dict[str, float]:
        first, second = (np.array(self.answers([x.inputs[side] for x in examples])) for side in (0, 1))
        scores = number_scores([example.target for example in examples], _cosines(first, second).tolist())
        return {name: scores[name] for name in ("spearman", "pearson")}


class MaskedLMAdapter(ModelAdapter):
    kind, item_name = "fill-mask", "passages"
    gives_distributions = True
    loaded: MaskedLM

    def __init__(self, name: str, device: str, precision: Precision) -> None:
        self.loaded = MaskedLM(name, device=device, precision=precision)
        self.reader = WholeTexts(self.loaded.encoder)

    def items(self, rows: list[Any]) -> list[Any]:
        """Lines are joined into passages, from a sentence to a full window long, so that all lengths are learned."""
        passages, chance, room = list[list[str]](), random.Random(0), 0.0
        shortest, longest = map(math.log, PASSAGE_CHARACTERS)
        for (line,) in rows:
            if room <= 0:
                passages.append([])
                room = math.exp(chance.uniform(shortest, longest))
            passages[-1].append(line)
            room -= len(line)
        return list(map(" ".join, passages))

    def encode(self, item: str) -> Encoded:
        return Encoded(*self.loaded.encoder.encode_windows(item))

    def masker(self) -> Masker:
        return Masker(load_tokenizer(self.loaded.name))

    def head_outputs(self, model: PreTrainedModel, states: Tensor, batch: Batch) -> Tensor:
        return model.logits_of(states[batch.asked()])

    def answers(self, items: list[Any]) -> list[Any]:
        """For each passage, the likeliest token at each mask. They are strings, since trimming changes their ids."""
        encoded = [self._masked(self.encode(item)) for item in items]
        passages = by_example(encoded, lambda sequences: self.loaded.likeliest(sequences, top=1))
        ids = ([best for window in windows for [(best, _)] in window] for windows in passages)
        return [list(map(self.loaded.backend.id_to_token, passage)) for passage in ids]

    def agreement(self, wanted: list[Any], got: list[Any]) -> float:
        passages = (zip(*sides, strict=True) for sides in zip(wanted, got, strict=True))
        return fmean(true == given for passage in passages for true, given in passage)

    def least_agreement(self, wanted: list[Any]) -> float:
        return 0.5  # At most masks, several tokens are nearly equally likely.

    def _masked(self, encoded: Encoded) -> Encoded:
        sequences = [list(ids) for ids in encoded.sequences]
        for ids in sequences:
            for place in range(min(MASKED_EVERY, len(ids)) // 2, len(ids) - 1, MASKED_EVERY):
                ids[place] = self.loaded.encoder.mask
        return replace(encoded, sequences=sequences)


def adapter_for(name: str, device: str, precision: Precision) -> ModelAdapter:
    """The adapter that suits a model."""
    adapters: dict[str, Any] = {"fine-tuned": TaskAdapter, "embedder": EmbedderAdapter, "masked-LM": MaskedLMAdapter}
    adapter: ModelAdapter = adapters[describe(name).kind](name, device, precision)
    return adapter


def _claims(prediction: Prediction) -> list[Hashable]:
    """What a prediction asserts, without its probabilities: the value or the values of its first field."""
    if isinstance(prediction, Entities):
        return [(entity.label, entity.start, entity.end) for entity in prediction.entities]
    first = next(iter(prediction.as_json().values()))
    return first if isinstance(first, list) else [first]


def _cosines(first: Floats, second: Floats) -> Floats:
    cosines: Floats = (normalized(first) * normalized(second)).sum(1)
    return cosines
