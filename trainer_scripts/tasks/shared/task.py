"""What a task is: reading, encoding, decoding and metrics, around one head."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar, Self

import regex
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from tokenization.errors import InputError

from ...checkpoints.card import usage_example
from ...checkpoints.provenance import FINETUNING
from ...files.columns import Columns, is_blank, listed
from ...files.table import Row, Table
from ...results import Result
from .encoding import TextEncoder
from .labels import label_key, merged_labels, unnamed_numbers
from .metrics import Scores
from .reader import FromTable, Reader, Remembered, log_how_read

NOT_IN_KEYS = regex.compile(r"[\p{P}\p{Z}\p{Cc}\p{Cf}]+")


def folded(text: str) -> str:
    """Without letter case, spaces and punctuation."""
    return NOT_IN_KEYS.sub("", unicodedata.normalize("NFKC", text).casefold())


@dataclass
class Example:
    place: str
    inputs: Any  # None for a row without text.
    target: Any = None


@dataclass
class Encoded:
    sequences: list[Any]  # Of ids: one, or a long text's windows, or one for each choice.
    truncated: bool = False
    layout: Any = None  # What the task needs to get from tokens back to the text.


@dataclass(frozen=True)
class Prediction(Result):
    truncated: bool = field(kw_only=True, repr=False)

    def as_json(self) -> dict[str, Any]:
        """The answer comes first."""
        printed = super().as_json()
        return printed | {"truncated": printed.pop("truncated")}


@dataclass(frozen=True)
class Task(Reader, ABC):
    """One without labels has yet to read its training file, which gives another that has them."""

    name: ClassVar[str]
    head: ClassVar[str]
    roles: ClassVar[tuple[str, ...]] = ("text_pair",)  # The column settings that it takes, beyond one text and label.
    pipeline_tag: ClassVar[str]
    usage: ClassVar[tuple[str, str]]  # What to import from Transformers, and code that uses the model called `name`.
    # Whether a long text is always "covered" by windows, can be and is then "pooled", or is "cut".
    long_texts: ClassVar[str] = "pooled"
    gives_probabilities: ClassVar[bool] = False  # One for each label.
    has_named_labels: ClassVar[bool] = False  # Then its head has a row for each.
    rate_factor: ClassVar[float] = 1.0
    weight_decay: ClassVar[float] = 0.1

    labels: Sequence[str] = ()
    is_foreign: bool = False
    number_names: Sequence[str] = ()  # What a file's labels 0, 1 and so on stand for, if the user has said.
    takes_single_rows: bool = False  # Whether one row for each class is to be expected.
    trained_on: Sequence[Example] = field(default=(), repr=False)  # While training, for a baseline to learn from.
    keeps_head: bool = False  # Whether training goes on from a head that was trained before.

    @classmethod
    def of_model(cls, encoder: TextEncoder, config: PreTrainedConfig, name: str) -> Self:
        stored = dict(getattr(config, FINETUNING, None) or {})
        stored.pop("format_version", None)
        labels = tuple(str(config.id2label[number]) for number in range(config.num_labels))
        return cls(encoder, labels, is_foreign=not stored, remembered=Remembered(**stored))

    @property
    @abstractmethod
    def chosen_by(self) -> str:
        """The score that picks the best epoch."""

    @property
    @abstractmethod
    def predicts(self) -> type[Prediction]: ...

    @property
    def has_one_class(self) -> bool:
        """For each example, so that the held-out part can keep their shares."""
        return False

    def check_roles(self, flags: Columns) -> None:
        for role in ("text_pair", "choices"):
            if getattr(flags, role) and role not in self.roles:
                raise InputError(f"`{role}` has no meaning for the task {self.name}. Leave it out.")
        if flags.text_pair and self.refuses_pairs():
            raise InputError("This model was trained on single texts. Leave out `text_pair`.")
        if len(flags.label or []) > 1 and "labels" not in self.roles:
            raise InputError(f"Several `label` columns are for the task classify, and this is {self.name}. Give one.")

    def told(self, labels: Sequence[str] | None, multi_label: bool | None = None) -> Self:
        """With what the user has said of the labels in the files to come."""
        if multi_label is not None or (labels and not self.has_named_labels):
            setting = "labels" if multi_label is None else "multi_label"
            raise InputError(f"`{setting}` has no meaning for the task {self.name}. Leave it out.")
        return replace(self, number_names=labels or ())

    def read(
        self, source: str | Table, flags: Columns, encoding: str | None, earlier: "Task | None" = None
    ) -> tuple[Self, FromTable[Example]]:
        """The examples, and the task that knows their labels. It goes on from an `earlier` head where it can."""
        self.check_roles(flags)
        table, columns = self.open(source, flags, encoding, "evaluate" if self.labels else "train")
        rows = list(table.rows())
        inputs = [self.inputs(row, columns) for row in rows]
        if None in inputs:
            raise InputError(
                f"{rows[inputs.index(None)].place}: lacks its text ({replace(columns, label=None).described()}), "
                f"as {inputs.count(None):,} row(s) do in all. Fill it in, or remove the row."
            )
        examples = [Example(row.place, texts) for row, texts in zip(rows, inputs, strict=True)]
        if self.number_names:
            table.class_names |= dict.fromkeys(columns.label or [], list(self.number_names))
        task = self.read_targets(examples, rows, table, columns)
        if self.number_names and set(map(label_key, self.number_names)).isdisjoint(map(label_key, task.labels)):
            raise InputError(f"{table.source}: `labels` names none of its labels, {listed(task.labels)}. Leave it out.")
        if type(earlier) is type(self) and (continued := task.continuing(earlier, table.source)):
            task = continued.read_targets(examples, rows, table, columns)
        found = FromTable(examples, log_how_read(table, columns, len(examples)))
        width = len(table.columns) if table.header == "none" else None
        return self if self.labels else task.remembering(columns=asdict(columns), numbered_columns=width), found

    def continuing(self, earlier: "Task", place: str) -> Self | None:
        """This task with the labels of an `earlier` one's head first. None if that head has nothing to give."""
        if not self.has_named_labels:
            return replace(self, keeps_head=True).with_windows(earlier.remembered.windows)
        labels = merged_labels(earlier.labels, self.labels)
        # Any two taggers share the tag O.
        if set(labels[: len(earlier.labels)]).intersection(self.labels) - {"O"}:
            return replace(self, labels=tuple(labels), keeps_head=True).with_windows(earlier.remembered.windows)
        if list(self.labels) == list(map(str, range(len(earlier.labels)))):
            raise unnamed_numbers(place, earlier.labels)
        return None

    def remembering(self, **facts: Any) -> Self:
        return replace(self, remembered=replace(self.remembered, **facts))

    @abstractmethod
    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> Self:
        """Set each example's target, and return the task that knows their labels."""

    def encode(self, inputs: Any) -> Encoded:
        return Encoded(*self.encoder.sequences(*inputs, whole=self.remembered.windows))

    def with_windows(self, wanted: bool = True) -> Self:
        if wanted and self.long_texts == "cut":
            raise InputError(f"`windows` has no meaning for the task {self.name}. Leave it out.")
        return self.remembering(windows=True) if wanted and self.long_texts == "pooled" else self

    @property
    def could_take_windows(self) -> bool:
        return self.long_texts == "pooled" and not self.remembered.windows

    @property
    def can_smooth_labels(self) -> bool:
        """Whether `Trainer`'s label smoothing fits the loss: one class for each row of logits."""
        return self.has_one_class and not self.remembered.windows

    def pooled(self, logits: Tensor) -> Tensor:
        """From a text's windows, [W, labels], to [labels]."""
        return logits.mean(0)

    def logits(self, outputs: list[Tensor]) -> Tensor:
        return self.pooled(torch.stack(outputs)) if outputs[1:] else outputs[0]

    def as_first_released(self, inputs: Any) -> Any:
        """Inputs that `encode` cuts as the first release did."""
        return inputs

    def training_rows(self, example: Example, encoded: Encoded) -> list[dict[str, Any]]:
        if self.remembered.windows:
            return [{"input_ids": encoded.sequences, "labels": example.target, "windows": len(encoded.sequences)}]
        return [{"input_ids": encoded.sequences[0], "labels": example.target}]

    def outputs(self, model: PreTrainedModel, batch: dict[str, Tensor]) -> Tensor:
        """The logits, with a row for each sequence."""
        logits: Tensor = model(**self.encoder.with_token_types(batch)).logits
        return logits

    @abstractmethod
    def decode(self, inputs: Any, encoded: Encoded, outputs: list[Tensor]) -> Prediction: ...

    @abstractmethod
    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Tensor]]) -> Scores: ...

    def classes_of(self, example: Example) -> Iterable[Hashable]:
        """The labels that must not all be held out."""
        return ()

    def spell_inputs(self, inputs: Any) -> str:
        """Stored digests are of these spellings. They must never change."""
        return ascii(list(inputs))

    def spell_target(self, target: Any) -> str:
        return ascii(target)  # A number, or a list of them.

    def texts_of(self, inputs: Any) -> list[str]:
        return list(inputs)

    def copy_key(self, example: Example) -> str:
        """Equal for examples whose texts differ only in order, letter case, spaces or punctuation."""
        return "\n".join(sorted(map(folded, self.texts_of(example.inputs))))

    def first_copies(self, examples: Sequence[Example]) -> list[int]:
        """The positions of the examples that copy no earlier one. Only those add to the evidence for a score."""
        firsts: dict[str, int] = {}
        for position, example in enumerate(examples):
            firsts.setdefault(self.copy_key(example), position)
        return list(firsts.values())

    def group_of(self, example: Example) -> str:
        """Examples of one group are held out together."""
        return self.copy_key(example)

    def exact_group_of(self, example: Example) -> str:
        """The group in a run that began before format version 3."""
        return self.spell_inputs(example.inputs)

    def could_be_label(self, text: str) -> bool:
        """Blank, a number, a list, or known labels."""
        known = set(map(label_key, [*self.labels, *(self.remembered.choice_labels or [])]))
        return bool(re.fullmatch(r"[-+\d.,]*|\[.*", text)) or any(
            label_key(x) in known for x in [text, *re.split("[|;,]", text)]
        )

    def holds_labels(self, table: Table, column: str) -> bool:
        values = {label_key(str(row.values[column])) for row in table.sample if not is_blank(row.values.get(column))}
        return self.has_named_labels and values <= set(map(label_key, self.labels))

    def refuses_pairs(self) -> bool:
        """Nothing says what a model from elsewhere was trained on."""
        learned_single_texts = self.long_texts == "pooled" and bool(self.remembered.columns) and not self.needs_pairs()
        return learned_single_texts or super().refuses_pairs()

    def adapt_head(self, model: PreTrainedModel, sample_logits: Callable[[], Tensor]) -> None:
        """First changes to a head that is trained further. `sample_logits` runs it on some training rows."""

    def config_fields(self) -> dict[str, Any]:
        stored = {"format_version": self.encoder.version, **asdict(self.remembered)}
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: number for number, name in enumerate(self.labels)},
            "problem_type": None,
            FINETUNING: stored,
        }

    def example_code(self, name: str, model_type: str) -> str:
        text = '{"text": "The first text.", "text_pair": "The second."}' if self.needs_pairs() else '"Your text."'
        return usage_example(name, model_type, self.usage[0], self.usage[1].replace("TEXT", text))

    def finish(self, model: PreTrainedModel) -> None:
        """Last changes to the trained model."""
