"""What depends on the kind of model: how it reads texts, what it answers, and how two sets of answers compare."""

import math
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.card import fill_mask_example, usage_example
from ..checkpoints.loading import load_config, saved_head
from ..checkpoints.sentence_modules import has_modules
from ..files.columns import Columns
from ..files.in_memory import Rows, located
from ..inference.batching import run_encoded
from ..inference.embedder import Embedder
from ..inference.evaluation import score_examples
from ..inference.loaded import Loaded
from ..inference.masked_lm import MaskedLM
from ..inference.predictor import Predictor
from ..tasks.regress import Regress
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.metrics import TASK_SCORES, number_scores, overlap_scores
from ..tasks.shared.reader import Reader, WholeTexts
from ..tasks.shared.registry import load_task
from ..tasks.shared.task import Encoded, Example, Prediction
from ..tasks.tag import Words

PASSAGE_CHARACTERS = (64, 2000)
MASKED_EVERY = 7  # Near RoBERTa's 15%.


class Subject(ABC):
    """A teacher or a student. Its weights are loaded, and frozen, when they are first needed."""

    kind: str
    pipeline_tag: str
    item_name: ClassVar[str] = "texts"
    loaded: Loaded
    reader: Reader

    def check_columns(self, columns: Columns) -> None:
        for role in ("choices", *([] if self.reader.pair_names else ["text_pair"])):
            if getattr(columns, role):
                raise InputError(f"`{role}` has no meaning for {self.loaded.name}. Leave it out.")

    def items(self, rows: list[Any]) -> list[Any]:
        return rows

    @abstractmethod
    def encode(self, item: Any) -> Encoded: ...

    @abstractmethod
    def answers(self, items: list[Any]) -> list[Any]: ...

    @abstractmethod
    def agreement(self, wanted: list[Any], got: list[Any]) -> float:
        """1 for the same answers."""

    def least_agreement(self, wanted: list[Any]) -> float:
        """Below this, a student is much worse than its teacher."""
        return 0.85

    @abstractmethod
    def labelled(
        self, rows: Rows, columns: Columns, encoding: str | None, labels: list[str] | None
    ) -> list[Example]: ...

    @abstractmethod
    def scores(self, examples: list[Example]) -> dict[str, float]:
        """The main one comes first."""

    @abstractmethod
    def example_code(self, name: str, model_type: str) -> str: ...


class TaskModel(Subject):
    loaded: Predictor

    def __init__(self, name: str, device: str, precision: str, as_of: int | None) -> None:
        self.loaded = Predictor(name, device, precision)
        self.reader = self.task = load_task(name, as_of) if as_of else self.loaded.task
        self.kind, self.pipeline_tag = self.task.name, self.task.pipeline_tag

    def check_columns(self, columns: Columns) -> None:
        self.task.check_roles(columns)

    def encode(self, item: Any) -> Encoded:
        return self.task.encode(item)

    def answers(self, items: list[Any]) -> list[Any]:
        return self.loaded.predict_inputs(self.task, items, probabilities=False)

    def agreement(self, wanted: list[Any], got: list[Any]) -> float:
        if self.kind == "regress":
            numbers = [[prediction.label for prediction in side] for side in (wanted, got)]
            return 1.0 if numbers[0] == numbers[1] else float(number_scores(*numbers)["pearson"])
        true, given = ({(n, x) for n, found in enumerate(side) for x in _claims(found)} for side in (wanted, got))
        return float(overlap_scores(len(true & given), len(given), len(true))["f1"]) if true | given else 1.0

    def least_agreement(self, wanted: list[Any]) -> float:
        if self.kind != "classify":
            return 0.85 if self.kind == "regress" else 0.75
        # Where nearly every text has one label, a student that knows no other would agree well.
        commonest = max(Counter(map(frozenset, map(_claims, wanted))).values()) / len(wanted)
        return max(0.85, (1 + commonest) / 2)

    def labelled(self, rows: Rows, columns: Columns, encoding: str | None, labels: list[str] | None) -> list[Example]:
        return self.task.told(labels).read(located(rows, "eval"), columns, encoding)[1]

    def scores(self, examples: list[Example]) -> dict[str, float]:
        scores = score_examples(self.loaded.model, self.task, examples)
        return {name: scores[name] for name in (self.task.chosen_by, *TASK_SCORES) if name in scores}

    def example_code(self, name: str, model_type: str) -> str:
        return self.task.example_code(name, model_type)


class VectorModel(Subject):
    kind, pipeline_tag = "embed", "feature-extraction"
    loaded: Embedder

    def __init__(self, name: str, device: str, precision: str, as_of: int | None) -> None:
        self.loaded = Embedder(name, device, precision)
        if as_of:
            self.loaded.encoder = TextEncoder(load_tokenizer(name), load_config(name), self.loaded.modules.text, as_of)
        self.reader = Reader(self.loaded.encoder)

    def items(self, rows: list[Any]) -> list[Any]:
        return [text for row in rows for text in row]

    def encode(self, item: str) -> Encoded:
        return self.loaded.encode([item])

    def answers(self, items: list[Any]) -> list[Any]:
        return list(self.loaded.vectors(list(map(self.encode, items))))

    def agreement(self, wanted: list[Any], got: list[Any]) -> float:
        """The mean cosine, around the teacher's mean: the vectors of some encoders all point one way."""
        centre = np.mean(wanted, axis=0) if wanted[1:] else 0
        return float(_cosines(np.array(wanted) - centre, np.array(got) - centre).mean())

    def least_agreement(self, wanted: list[Any]) -> float:
        return 0.8

    def labelled(self, rows: Rows, columns: Columns, encoding: str | None, labels: list[str] | None) -> list[Example]:
        task, examples = Regress(self.loaded.encoder).told(labels).read(located(rows, "eval"), columns, encoding)
        if not task.needs_pairs():
            raise InputError(
                f"{examples[0].place}: has one text, and an embedder is scored on pairs with their similarity. Name "
                "the second with `text_pair`."
            )
        return examples

    def scores(self, examples: list[Example]) -> dict[str, float]:
        first, second = (np.array(self.answers([x.inputs[side] for x in examples])) for side in (0, 1))
        scores = number_scores([example.target for example in examples], _cosines(first, second).tolist())
        return {name: scores[name] for name in ("spearman", "pearson")}

    def example_code(self, name: str, model_type: str) -> str:
        code = 'print(Embedder.from_pretrained(name).embed(["Your text."]))'
        return usage_example(name, "roberta", "Embedder", code, library="trainer_scripts")


class LanguageModel(Subject):
    kind, pipeline_tag, item_name = "fill-mask", "fill-mask", "passages"
    loaded: MaskedLM

    def __init__(self, name: str, device: str, precision: str, as_of: int | None) -> None:
        self.loaded = MaskedLM(name, device, precision)
        if as_of:
            self.loaded.encoder = TextEncoder(self.loaded.tokenizer, load_config(name), version=as_of)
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
        return Encoded(*self.loaded.encoder.covered(item))

    def answers(self, items: list[Any]) -> list[Any]:
        """For each passage, the likeliest piece at each mask. They are spelt out, since trimming changes their ids."""
        encoded, mask = [self._masked(self.encode(item)) for item in items], self.loaded.encoder.mask

        def likeliest(model: Any, batch: dict[str, Tensor]) -> Tensor:
            ids, asked = batch["input_ids"], batch["input_ids"] == mask
            states = model.roberta(**batch, _read=asked).last_hidden_state[asked]
            return torch.full_like(ids, -1).masked_scatter(asked, model.lm_head(states).argmax(-1))

        found = (torch.cat(parts).long() for parts in run_encoded(self.loaded.model, encoded, likeliest))
        return [self.loaded.tokenizer.convert_ids_to_tokens(ids[ids >= 0].tolist()) for ids in found]

    def agreement(self, wanted: list[Any], got: list[Any]) -> float:
        passages = (zip(*sides, strict=True) for sides in zip(wanted, got, strict=True))
        return fmean(true == given for passage in passages for true, given in passage)

    def least_agreement(self, wanted: list[Any]) -> float:
        return 0.5  # At most masks, several pieces are nearly equally likely.

    def labelled(self, rows: Rows, columns: Columns, encoding: str | None, labels: list[str] | None) -> list[Example]:
        raise InputError(f"{self.loaded.name} is not fine-tuned, so it has no task to score. Leave out `eval`.")

    def scores(self, examples: list[Example]) -> dict[str, float]:
        return {}

    def example_code(self, name: str, model_type: str) -> str:
        return fill_mask_example(name, model_type)

    def _masked(self, encoded: Encoded) -> Encoded:
        sequences = [list(ids) for ids in encoded.sequences]
        for ids in sequences:
            for place in range(min(MASKED_EVERY, len(ids)) // 2, len(ids) - 1, MASKED_EVERY):
                ids[place] = self.loaded.encoder.mask
        return replace(encoded, sequences=sequences)


def subject_of(name: str, device: str, precision: str, as_of: int | None) -> Subject:
    """`as_of` is an earlier format version, for a stored run that has to read its texts as it did then."""
    head = saved_head(name)
    if head not in ("Model", "ForMaskedLM"):
        return TaskModel(name, device, precision, as_of)
    return (VectorModel if head == "Model" or has_modules(name) else LanguageModel)(name, device, precision, as_of)


def strings_in(inputs: Any) -> Iterator[str]:
    if isinstance(inputs, str | Words):
        yield inputs if isinstance(inputs, str) else inputs.text
    else:
        for part in inputs:
            yield from strings_in(part)


def _claims(prediction: Prediction) -> list[Hashable]:
    """Its labels, its entities or its answer."""
    found = prediction.as_json()
    if "entities" in found:
        return [(entity["label"], entity["start"], entity["end"]) for entity in found["entities"]]
    claim = found["answer" if "answer" in found else "label"]
    return claim if isinstance(claim, list) else [claim]


def _cosines(first: Any, second: Any) -> Tensor:
    return functional.cosine_similarity(torch.as_tensor(first), torch.as_tensor(second))
