"""What a task is: reading, encoding, decoding and metrics, around one head."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tokenization.errors import InputError
from tokenization.tables.columns import Columns
from tokenization.tables.rows import Row, Table

from .encoding import TextEncoder
from .labels import label_key
from .metrics import Scores
from .reader import Reader, Remembered

# A fine-tuned model's config keeps what `evaluate` and `predict` need under this field.
CONFIG_FIELD = "finetuning"
FORMAT_VERSION = 1


@dataclass
class Example:
    place: str
    inputs: Any  # None for a row without text.
    target: Any = None


@dataclass
class Encoded:
    sequences: list[list[int]]  # One, or a long text's windows, or one for each choice.
    truncated: bool = False
    layout: Any = None  # What the task needs to get from tokens back to the text.


class Task(Reader, ABC):
    name: ClassVar[str]
    head: ClassVar[str]
    adds: ClassVar[tuple[str, ...]]  # The names of the fields that `decode` gives.
    rate_factor: ClassVar[float] = 1.0
    weight_decay: ClassVar[float] = 0.1
    has_one_class = False  # For each example, so that the held-out part can keep their shares.

    def __init__(self, encoder: TextEncoder, config: PreTrainedConfig | None = None) -> None:
        """`config` is a fine-tuned model's. Without one, the task goes on to `learn` from a training file."""
        self.encoder = encoder
        self.labels = [str(config.id2label[n]) for n in range(config.num_labels)] if config else []
        stored = dict(getattr(config, CONFIG_FIELD, None) or {})
        if stored.pop("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError("This model was fine-tuned by a later release. Upgrade roberta-repro.")
        super().__init__(Remembered(**stored))
        self.is_foreign = config is not None and not stored

    @property
    @abstractmethod
    def chosen_by(self) -> str:
        """The score that picks the best epoch."""

    def examples(self, table: Table, columns: Columns) -> list[Example]:
        rows = list(table.rows())
        inputs = [self.inputs(row, columns) for row in rows]
        if None in inputs:
            raise InputError(
                f"{rows[inputs.index(None)].place}: lacks its text ({replace(columns, label=None).described()}), "
                f"as {inputs.count(None):,} row(s) do in all. Fill it in, or remove the row."
            )
        assert columns.label
        examples = [Example(row.place, texts) for row, texts in zip(rows, inputs, strict=True)]
        self.read_targets(examples, rows, table, columns)
        return examples

    @abstractmethod
    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> None:
        """Set each example's target. From the training file, also learn the labels."""

    def encode(self, inputs: Any) -> Encoded:
        ids, truncated = self.encoder.fitted(*inputs)
        return Encoded([ids], truncated)

    def as_first_released(self, inputs: Any) -> Any:
        """Inputs that `encode` cuts as the first release did."""
        return inputs

    def training_rows(self, example: Example, encoded: Encoded) -> list[dict[str, Any]]:
        return [{"input_ids": encoded.sequences[0], "labels": example.target}]

    def outputs(self, model: PreTrainedModel, batch: dict[str, Tensor]) -> Tensor:
        """The logits, with a row for each sequence."""
        logits: Tensor = model(**batch).logits
        return logits

    @abstractmethod
    def decode(self, inputs: Any, encoded: Encoded, outputs: list[Tensor]) -> dict[str, Any]:
        """The fields that `predict` adds to a row."""

    @abstractmethod
    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Tensor]]) -> Scores: ...

    def classes_of(self, example: Example) -> Iterable[Hashable]:
        """The labels that must not all be held out."""
        return ()

    def spell_inputs(self, inputs: Any) -> str:
        """Stored digests are of these spellings, and choose the held-out rows. They must never change."""
        return ascii(list(inputs))

    def spell_target(self, target: Any) -> str:
        return ascii(target)  # A number, or a list of them.

    def group_of(self, example: Example) -> str:
        """Examples of one group are held out together."""
        return self.spell_inputs(example.inputs)

    def could_be_label(self, text: str) -> bool:
        """Blank, a number, a list, or known labels."""
        known = set(map(label_key, [*self.labels, *(self.remembered.choice_labels or [])]))
        return bool(re.fullmatch(r"[-+\d.,]*|\[.*", text)) or any(
            label_key(x) in known for x in [text, *re.split("[|;,]", text)]
        )

    def can_continue(self, config: PreTrainedConfig) -> bool:
        """Whether a head of this kind, trained under `config`, gives what this task's should."""
        return [config.id2label[number] for number in range(config.num_labels)] == self.labels

    def config_fields(self) -> dict[str, Any]:
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: number for number, name in enumerate(self.labels)},
            "problem_type": None,
            CONFIG_FIELD: {"format_version": FORMAT_VERSION, **asdict(self.remembered)},
        }

    def finish(self, model: PreTrainedModel) -> None:
        """Last changes to the trained model."""
