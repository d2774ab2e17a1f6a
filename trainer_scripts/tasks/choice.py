"""Multiple choice. Each choice is scored as a pair with the text, and the scores compete."""

import re
import string
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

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
from .shared.labels import label_key, label_text
from .shared.metrics import Scores, majority_share
from .shared.task import Encoded, Example, Mistake, Prediction, Task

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


class Choice(Task):
    name, head, main_score, pipeline_tag, predicts = (
        "choice",
        "ForMultipleChoice",
        "accuracy",
        "multiple-choice",
        Chosen,
    )
    roles = ("text_pair", "choices")
    gives_probabilities = calibrates = can_smooth_labels = True
    usage = (
        "AutoModelForMultipleChoice, AutoTokenizer",
        """tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForMultipleChoice.from_pretrained(name)
inputs = tokenizer(["It rained, so"] * 2, ["we got wet.", "we got a tan."], padding=True, return_tensors="pt")
print(model(**{key: rows[None] for key, rows in inputs.items()}).logits.softmax(-1))""",
    )
    text_names = [["text", "premise", "question", "context"], *TEXT_NAMES]
    pair_names = [(name, "question") for name in ("premise", "context", "article", "passage")]
    label_names = [["label", "answer", "answerkey", "correct", "target"]]

    @classmethod
    def fits(cls, config: Config) -> bool:
        return True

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

    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> Self:
        assert columns.label and columns.choices
        count, column = len(examples[0].inputs[1]), columns.label[0]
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
        if not self.labels and len({example.target for example in examples}) == 1:
            table.note("the right choice is always in the same place, which the model cannot see")
        return replace(self, labels=("choice",)).with_config(choice_labels=naming)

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

    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Floats]]) -> Scores:
        true, logits = [example.target for example in examples], np.stack(list(map(self.logits, outputs)))
        accuracy = fmean(best == right for best, right in zip(logits.argmax(1).tolist(), true, strict=True))
        confidence = confidence_scores(logits, true, self.first_copies(examples))
        return {"accuracy": accuracy, "majority_baseline": majority_share(true), **confidence}

    def confidences(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Floats]]) -> Confidences:
        return class_confidences(np.stack(list(map(self.logits, outputs))), [example.target for example in examples])

    def mistake(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> Mistake | None:
        probabilities, choices = softmax(self.logits(outputs)), example.inputs[1]
        best = int(probabilities.argmax())
        wrong = Mistake(choices[example.target], choices[best], float(probabilities[best]))
        return None if best == example.target else wrong

    def example_input(self) -> Any:
        return {"text": "It rained, so", "choices": ["we got wet.", "we got a tan."]}

    def choice_count(self, inputs: tuple[str, list[str]]) -> int:
        return len(inputs[1])

    def texts_of(self, inputs: tuple[str, list[str]]) -> list[str]:
        return [inputs[0], *inputs[1]]

    def inputs_for_digest(self, inputs: tuple[str, list[str]]) -> str:
        return f"({inputs[0]!a}, {list(inputs[1])!a})"
