"""The base class of the tasks. A task takes a row's inputs to token ids, and logits to predictions and scores.

inputs -> encode -> (the model) -> decode -> prediction
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from tokenization.errors import InputError
from tokenization.model_files import MODEL_MARKER, damaged

from ...arrays import Floats, log_sum_exp
from ...checkpoints.config import FINETUNING, Config
from ...checkpoints.description import Description
from ...checkpoints.provenance import FORMAT_VERSION
from ...results import Result
from .confidence import Confidences
from .encoding import TextEncoder
from .examples import Example, texts_of
from .metrics import Scores
from .reader import TaskConfig
from .task_reader import TaskReader


@dataclass
class Encoded:
    """An example's inputs as token ids."""

    sequences: list[Any]  # Of ids: one, or a long text's windows, or one for each choice.
    truncated: bool = False
    layout: Any = None  # What the task needs to get from tokens back to the text.


class Answered(NamedTuple):
    """A labelled example, with what the model made of it."""

    example: Example
    encoded: Encoded
    outputs: list[Floats]


@dataclass(frozen=True)
class Prediction(Result):
    """The base of each task's result for one row."""

    truncated: bool = field(kw_only=True, repr=False)

    def as_json(self) -> dict[str, Any]:
        """The fields by name, with `truncated` last."""
        printed = super().as_json()
        return printed | {"truncated": printed.pop("truncated")}


class Mistake(NamedTuple):
    """A wrong prediction, for a person to read."""

    label: Any
    predicted: Any
    size: float  # How sure the model was, or how far off.


@dataclass(frozen=True)
class Task(ABC):
    """A new task sets `read_by`, `main_score` and `predicts`, and implements `decode` and `score`.

    A task is immutable. `outputs` are always one example's logits, an array for each of its sequences: [labels], or
    [tokens, labels] under a head for tokens or for answers.
    """

    name: ClassVar[str]  # That of its file.
    read_by: ClassVar[type[TaskReader[Any]]]
    head: ClassVar[str] = "ForSequenceClassification"  # The end of its model's class name.
    # Whether a long text is always "covered" by windows, is "pooled" over windows on request, or is always "cut".
    long_texts: ClassVar[Literal["covered", "pooled", "cut"]] = "cut"
    has_named_labels: ClassVar[bool] = False  # Whether its head has a row for each label in the files.
    classifies_texts: ClassVar[bool] = False  # Whether those labels are classes of a whole text.
    gives_probabilities: ClassVar[bool] = False  # Whether a prediction can list one for each label.
    calibrates: ClassVar[bool] = False  # Whether it implements `confidences`.
    mistake_size: ClassVar[str] = "probability"  # What the `size` of a `Mistake` is.
    rate_factor: ClassVar[float] = 1.0  # Multiplies the recipe's learning rate.
    weight_decay: ClassVar[float] = 0.1

    encoder: TextEncoder
    labels: Sequence[str] = ()
    config: TaskConfig = field(default_factory=TaskConfig)
    is_foreign: bool = False  # Whether the model was fine-tuned elsewhere.
    trained_on: Sequence[Example] = field(default=(), repr=False)  # While training, for a baseline to learn from.

    def __init_subclass__(cls) -> None:
        cls.name = cls.__module__.rpartition(".")[2]

    # Making a task.

    @classmethod
    def fits(cls, config: Config) -> bool:
        """Whether a model from elsewhere that has this task's head is for this task. Ours name their task."""
        return False

    @classmethod
    def of_model(cls, encoder: TextEncoder, model: Description) -> Self:
        stored, names = model.stored_task, model.config.id2label
        if unknown := stored.keys() - {part.name for part in fields(TaskConfig)}:
            raise damaged(model.name, MODEL_MARKER, f"{FINETUNING} has the unknown field {min(unknown)!r}")
        if nameless := set(range(len(names))) - names.keys():
            raise InputError(
                f"{model.name} has no name for label {min(nameless)}. In its {MODEL_MARKER}, number id2label from 0."
            )
        labels = tuple(str(names[number]) for number in range(len(names)))
        return cls(encoder, labels, TaskConfig(**stored), is_foreign=not stored)

    def config_fields(self) -> dict[str, Any]:
        """What the model's config.json has to hold for this task. `problem_type` chooses a sequence head's loss."""
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: number for number, name in enumerate(self.labels)},
            "problem_type": None,
            FINETUNING: {"format_version": FORMAT_VERSION, **asdict(self.config), "task": self.name},
        }

    def reader(self, **settings: Any) -> TaskReader[Self]:
        """The reader of its rows, with these of the fields of `TaskReader`."""
        return self.read_by(self.encoder, self, **settings)

    def with_config(self, **facts: Any) -> Self:
        return replace(self, config=replace(self.config, **facts))

    def with_windows(self, wanted: bool = True) -> Self:
        if wanted and self.long_texts == "cut":
            raise self.has_no_use_for("windows")
        return self.with_config(windows=True) if wanted and self.long_texts == "pooled" else self

    def at_temperature(self, temperature: float) -> Self:
        """The task for a model whose logits are divided by this, and whose answers must stay."""
        return self.with_config(temperature=self.config.temperature * temperature)

    def with_threshold(self, threshold: float | None) -> Self:
        """This task, giving no label that is less likely than `threshold`."""
        if threshold is not None:
            raise self.has_no_use_for("threshold")
        return self

    def has_no_use_for(self, setting: str) -> InputError:
        return InputError(f"`{setting}` has no meaning for the task {self.name}. Leave it out.")

    # Encoding.

    def needs_pairs(self) -> bool:
        return bool(self.config.columns.get("text_pair"))

    @property
    def could_take_windows(self) -> bool:
        return self.long_texts == "pooled" and not self.config.windows

    def encode(self, inputs: Any) -> Encoded:
        """The token ids for an example's inputs."""
        return Encoded(*self.encoder.sequences(*inputs, whole=self.config.windows))

    def encode_all(self, inputs: Sequence[Any]) -> list[Encoded]:
        """As `encode`, for many examples at once."""
        if self.long_texts == "covered" or self.config.windows:
            return list(map(self.encode, inputs))
        encoder = self.encoder.knowing(texts_of(list(inputs)))
        return list(map(replace(self, encoder=encoder).encode, inputs))

    def training_rows(self, example: Example, encoded: Encoded) -> list[dict[str, Any]]:
        """The rows to train on for one example. Their keys are those of the model's `forward`."""
        ids = encoded.sequences if self.config.windows else encoded.sequences[0]
        return [{"input_ids": ids, "labels": example.target}]

    def target_scale(self) -> tuple[float, float] | None:
        """The mean and the spread by which `training_rows` standardises the targets, if it does."""
        return None

    # Decoding.

    @property
    @abstractmethod
    def predicts(self) -> type[Prediction]:
        """The class of what `decode` returns."""

    @abstractmethod
    def decode(self, inputs: Any, encoded: Encoded, outputs: list[Floats]) -> Prediction:
        """The prediction for one example."""

    def logits(self, outputs: list[Floats]) -> Floats:
        """An example's logits [labels]. Over its windows, classes take the log-mean-exp, and numbers the mean.

        Log-mean-exp is near the mean while no window is sure, so that all are trained, and near the largest after.
        """
        if len(outputs) == 1:
            return outputs[0]
        windows = np.stack(outputs, axis=-1)
        if not self.classifies_texts:
            return windows.mean(-1)
        temperature = self.config.temperature
        return (log_sum_exp(temperature * windows) - math.log(len(outputs))) / temperature

    # Scoring.

    @property
    @abstractmethod
    def main_score(self) -> str:
        """The name of the score that stands for the model's quality."""

    @abstractmethod
    def score(self, answered: list[Answered]) -> Scores:
        """The scores of labelled examples, by name. They include `main_score`.

        The name says which way a score is better: see `metrics.lower_is_better`. To have a poor model warned of, add
        `majority_baseline` beside `accuracy` or `f1`, or `baseline_NAME` beside the error NAME.
        """

    def confidences(self, answered: list[Answered]) -> Confidences:
        """The probability of each answer that the model gave, and whether it is right."""
        raise NotImplementedError

    def mistake(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> Mistake | None:
        """What the model got wrong in this example, if anything. Without this, a task lists no mistakes."""
        return None

    @property
    def has_one_class(self) -> bool:
        """Whether each example has exactly one class, so that a held-out part can keep the classes' shares."""
        return False

    def classes_of(self, example: Example) -> Iterable[Hashable]:
        """An example's labels. Of each label, at least one example is trained on."""
        return ()


@dataclass(frozen=True)
class SequenceTask(Task):
    """A task that gives a text or a pair a score for each label."""

    long_texts = "pooled"

    is_cross_encoder: bool = False  # Whether sentence-transformers saved it as one, which takes pairs alone.

    @classmethod
    def of_model(cls, encoder: TextEncoder, model: Description) -> Self:
        task = super().of_model(encoder, model)
        return replace(task, is_cross_encoder=task.is_foreign and model.cross_encoder.is_saved_by_it)

    def needs_pairs(self) -> bool:
        return self.is_cross_encoder or super().needs_pairs()

    @abstractmethod
    def activated(self, logits: Floats) -> Floats:
        """The scores for these logits, by the model's own function."""
