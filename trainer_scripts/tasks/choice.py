"""Multiple choice. Each choice is scored as a pair with the text, and the scores compete."""

import re
import string
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from tokenization.errors import InputError

from ..arrays import Floats, softmax
from ..checkpoints.config import Config
from ..files.columns import (
    TEXT_NAMES,
    Columns,
    as_structure,
    as_text,
    cell,
    guess_column,
    listed,
    normalized_name,
    not_found,
    require_column,
)
from ..files.table import Row, Table
from .shared.confidence import Confidences, class_confidences, confidence_scores
from .shared.examples import Example, first_copies
from .shared.labels import label_key, label_text
from .shared.metrics import Scores, majority_share
from .shared.task import Answered, Encoded, Mistake, Prediction, Task
from .shared.task_reader import Labelled, TaskReader

CHOICE_NAME = re.compile(r"(choice|option|ending|alternative|answer)(\d+|[a-h])")


class PassageAndQuestion(str):
    """A passage with its question after it."""

    ending = ""  # The question, which is kept when the passage is cut.


@dataclass(frozen=True)
class Chosen(Prediction):
    """The choice for one row."""

    label: str
    choice: str
    probability: float
    probabilities: dict[str, float] | None = None


class ChoiceReader(TaskReader["Choice"]):
    roles = ("text_pair", "choices")
    text_names = [["text", "premise", "question", "context"], *TEXT_NAMES]
    pair_names = [(name, "question") for name in ("premise", "context", "article", "passage")]
    label_names = [["label", "answer", "answerkey", "correct", "target"]]

    def find_columns(self, table: Table, flags: Columns, labelled: bool) -> Columns:
        choices = [require_column(table, "`choices`", name) for name in flags.choices or []]
        numbered = [name for name in table.columns if CHOICE_NAME.fullmatch(normalized_name(name))]
        letters = [name for name in table.columns if re.fullmatch("[a-h]", normalized_name(name))]
        numbered = numbered or (letters if len(letters) > 1 else [])
        # The labels count by these names, in whatever order the columns stand.
        choices = choices or sorted(numbered, key=lambda name: (len(normalized_name(name)), normalized_name(name)))
        choices = choices or list(filter(None, [guess_column(table, [["choices", "options", "endings"]])]))
        if not choices:
            raise not_found(table, "`choices`", "has no obvious columns of choices")
        return super().find_columns(table, replace(flags, choices=choices), labelled)

    def bare_columns(self, row: Row) -> Columns:
        if not isinstance(row.values.get("text_pair"), list):
            raise InputError(f"{row.place}: has no choices.", "Give a pair of a text and a list of them.")
        return Columns("text", choices=["text_pair"])

    def inputs(self, row: Row, columns: Columns) -> tuple[str, list[str]] | None:
        assert columns.choices
        values = [cell(row, name) for name in columns.choices]
        if len(values) == 1:
            values = as_structure(values[0])
            if not isinstance(values, list) or len(values) < 2:
                raise InputError(f"{row.place}: has no list of two or more choices.", "Give `choices` their columns.")
        texts = super().inputs(row, columns)
        choices = [self.trimmed(as_text(value, row, columns.choices[0])) for value in values]
        if not texts or not (all(choices) or self.answers_blanks):
            return None
        asked = PassageAndQuestion(" ".join(texts))
        # Of two texts, the shorter is the question.
        asked.ending = f" {texts[1]}" if len(texts) > 1 and len(texts[1]) < len(texts[0]) else ""
        return asked, choices

    def read_targets(self, found: Labelled) -> "Choice":
        examples, rows, table, columns, _ = found
        count, column = len(examples[0].inputs[1]), found.label_column
        for example in examples:
            if len(example.inputs[1]) != count:
                raise InputError(
                    f"{example.place}: has {len(example.inputs[1])} choices, but the first row has {count}. "
                    "Give every row the same number."
                )
        table.class_names.pop(column, None)
        keys = [label_key(label_text(cell(row, column), row, column, table)) for row in rows]
        own_texts = [list(map(label_key, example.inputs[1])) for example in examples]
        naming = self._naming(keys, own_texts, count, columns, table)
        table.note(f"labels name the choices as {listed(naming) if naming else 'their own texts'}")
        for example, key, texts in zip(examples, keys, own_texts, strict=True):
            names = list(map(label_key, naming)) if naming else texts
            if key not in names:
                raise InputError(f"{example.place}: the label {key[:60]!r} is none of {listed(names)}. Correct it.")
            example.target = names.index(key)
        if not self.task.labels and len({example.target for example in examples}) == 1:
            table.note("the right choice is always in the same place, which the model cannot see")
        return replace(self.task, labels=("choice",)).with_config(choice_labels=naming)

    def _naming(
        self, keys: list[str], own_texts: list[list[str]], count: int, columns: Columns, table: Table
    ) -> list[str] | None:
        """How the labels name the choices: by number, letter or column. None means by the choice's own text."""
        from_zero, from_one = ([str(first + n) for n in range(count)] for first in (0, 1))
        namings = [from_zero, from_one, list(string.ascii_uppercase[:count]), list(columns.choices or [])]
        fits = [sum(key in set(map(label_key, naming)) for key in keys) for naming in namings]
        if sum(key in texts for key, texts in zip(keys, own_texts, strict=True)) > max(fits):
            return None
        best = [naming for naming, fit in zip(namings, fits, strict=True) if fit == max(fits)]
        if self.config.choice_labels in best:
            return self.config.choice_labels
        if from_zero in best and from_one in best and max(fits) == len(keys):
            raise InputError(f"{table.source}: its labels may count the choices from 0 or from 1. Use A, B and so on.")
        return best[0]


class Choice(Task):
    read_by, head, main_score, predicts = ChoiceReader, "ForMultipleChoice", "accuracy", Chosen
    gives_probabilities = calibrates = True

    @classmethod
    def fits(cls, config: Config) -> bool:
        return True

    def encode(self, inputs: tuple[str, list[str]]) -> Encoded:
        ending = getattr(inputs[0], "ending", "")
        sequences, cuts = zip(
            *(self.encoder.encode_truncated(inputs[0], choice, ending) for choice in inputs[1]), strict=True
        )
        return Encoded(list(sequences), any(cuts))

    def training_rows(self, example: Example, encoded: Encoded) -> list[dict[str, Any]]:
        return [{"input_ids": encoded.sequences, "labels": example.target}]

    def logits(self, outputs: list[Floats]) -> Floats:
        return np.concatenate(outputs)

    def decode(self, inputs: tuple[str, list[str]], encoded: Encoded, outputs: list[Floats]) -> Prediction:
        probabilities, naming = softmax(self.logits(outputs)).tolist(), self.config.choice_labels or []
        best, is_named = probabilities.index(max(probabilities)), len(naming) == len(outputs)
        label = (naming if is_named else inputs[1])[best]
        by_label = dict(
            zip(naming if is_named else (str(n + 1) for n in range(len(outputs))), probabilities, strict=True)
        )
        return Chosen(label, inputs[1][best], probabilities[best], by_label, truncated=encoded.truncated)

    def score(self, answered: list[Answered]) -> Scores:
        true = [x.example.target for x in answered]
        logits = np.stack([self.logits(x.outputs) for x in answered])
        accuracy = fmean(best == right for best, right in zip(logits.argmax(1).tolist(), true, strict=True))
        confidence = confidence_scores(logits, true, first_copies([x.example for x in answered]))
        return {"accuracy": accuracy, "majority_baseline": majority_share(true), **confidence}

    def confidences(self, answered: list[Answered]) -> Confidences:
        logits = np.stack([self.logits(x.outputs) for x in answered])
        return class_confidences(logits, [x.example.target for x in answered])

    def mistake(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> Mistake | None:
        probabilities, choices = softmax(self.logits(outputs)), example.inputs[1]
        best = int(probabilities.argmax())
        wrong = Mistake(choices[example.target], choices[best], float(probabilities[best]))
        return None if best == example.target else wrong
