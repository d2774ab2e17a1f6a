"""The base class of the tasks. A task takes rows to token ids, and the model's logits to predictions and scores.

row -> inputs -> encode -> (the model) -> decode -> prediction
"""

import math
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import xxhash

from tokenization.errors import InputError
from tokenization.model_files import MODEL_MARKER, damaged

from ...arrays import Floats, log_sum_exp, sigmoid, softmax
from ...checkpoints.card import usage_example
from ...checkpoints.config import FINETUNING, Config
from ...checkpoints.description import Description
from ...checkpoints.provenance import FORMAT_VERSION
from ...files.columns import Columns, is_blank, listed
from ...files.joining import joined
from ...files.table import Row, Table
from ...results import Result
from .confidence import Confidences
from .encoding import TextEncoder
from .labels import label_key, merged_labels, name_the_numbers, unnamed_numbers
from .metrics import Scores, overlap_scores
from .reader import Reader, RowList, TaskConfig, log_how_read

QUESTION, SENTENCE = "Where does Ada live?", "Ada lives in London."


def folded(text: str) -> str:
    """A text without its letter case, spaces and punctuation, by which copies are recognised."""
    import regex  # It is slow to import, and predicting does not need it.

    return regex.sub(r"[\p{P}\p{Z}\p{Cc}\p{Cf}]+", "", unicodedata.normalize("NFKC", text).casefold())


@dataclass
class Example:
    """A labelled row."""

    place: str
    inputs: Any  # None for a row without text.
    target: Any = None


@dataclass
class Encoded:
    """An example's inputs as token ids."""

    sequences: list[Any]  # Of ids: one, or a long text's windows, or one for each choice.
    truncated: bool = False
    layout: Any = None  # What the task needs to get from tokens back to the text.

    def truncation_mark(self) -> dict[str, bool]:
        """For the server's answer to this input."""
        return {"truncated": True} if self.truncated else {}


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
class Task(Reader, ABC):
    """A new task sets the class variables, and implements the abstract methods. The rest have defaults.

    A task is immutable. It starts without labels, and `read` on a training file returns a copy that has them.
    `outputs` are always one example's logits, an array for each of its sequences: [labels], or [tokens, labels] if
    the task `reads_every_token`.
    """

    name: ClassVar[str]  # That of its file.
    head: ClassVar[str]  # The end of its model's class name, such as "ForSequenceClassification".
    pipeline_tag: ClassVar[str]  # The Hub's name for the task.
    usage: ClassVar[tuple[str, str]]  # For the card: what to import from Transformers, and code that uses `name`.
    reads_every_token: ClassVar[bool] = False  # Otherwise its head reads the first token alone.
    points_at_tokens: ClassVar[bool] = False  # Whether its softmax is over the tokens, and not over the labels.
    roles: ClassVar[tuple[str, ...]] = ("text_pair",)  # The column settings that it takes, beyond one text and label.
    # Whether a long text is always "covered" by windows, is "pooled" over windows on request, or is always "cut".
    long_texts: ClassVar[Literal["covered", "pooled", "cut"]] = "cut"
    pools_by_log_mean_exp: ClassVar[bool] = False  # Otherwise, windows are pooled by their mean.
    gives_probabilities: ClassVar[bool] = False  # Whether a prediction can list one for each label.
    calibrates: ClassVar[bool] = False  # Whether its answers have probabilities, which a temperature can make truer.
    has_named_labels: ClassVar[bool] = False  # Whether its head has a row for each label in the files.
    can_few_shot: ClassVar[bool] = False
    can_weigh_classes: ClassVar[bool] = False
    mistake_size: ClassVar[str] = "probability"  # What the `size` of a `Mistake` is.
    hub_parameters: ClassVar[tuple[str, ...]] = ()  # Those of the Hub's `InferenceClient` that `hub_answer` applies.
    rate_factor: ClassVar[float] = 1.0  # Multiplies the recipe's learning rate.
    weight_decay: ClassVar[float] = 0.1

    labels: Sequence[str] = ()
    is_foreign: bool = False  # Whether the model was fine-tuned elsewhere.
    number_names: Sequence[str] = ()  # What a file's labels 0, 1 and so on stand for, if the user has said.
    first_number: int | None = None  # The label that stands for the first of them, once a file has shown that.
    # Otherwise, mostly unique labels are refused as a wrong column. None allows them if they look like names.
    allows_single_row_classes: bool | None = False
    trained_on: Sequence[Example] = field(default=(), repr=False)  # While training, for a baseline to learn from.
    keeps_head: bool = False  # Whether training goes on from a head that was trained before.

    # What every task implements.

    @property
    @abstractmethod
    def main_score(self) -> str:
        """The name of the score that stands for the model's quality."""

    @property
    @abstractmethod
    def predicts(self) -> type[Prediction]:
        """The class of what `decode` returns."""

    @abstractmethod
    def read_targets(self, examples: list[Example], rows: list[Row], table: Table, columns: Columns) -> Self:
        """Set each example's target, and return the task that knows their labels."""

    @abstractmethod
    def decode(self, inputs: Any, encoded: Encoded, outputs: list[Floats]) -> Prediction:
        """The prediction for one example."""

    @abstractmethod
    def score(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Floats]]) -> Scores:
        """The scores of labelled examples, by name. They include `main_score`.

        The name says which way a score is better: see `metrics.lower_is_better`. To have a poor model warned of, add
        `majority_baseline` beside `accuracy` or `f1`, or `baseline_NAME` beside the error NAME.
        """

    # For loading, reading, encoding and training.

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
        return cls(encoder, labels, is_foreign=not stored, config=TaskConfig(**stored))

    @property
    def has_one_class(self) -> bool:
        """Whether each example has exactly one class, so that a held-out part can keep the classes' shares."""
        return False

    def check_roles(self, flags: Columns) -> None:
        """Refuse column settings that this task has no use for."""
        for role in ("text_pair", "choices"):
            if getattr(flags, role) and role not in self.roles:
                raise InputError(f"`{role}` has no meaning for the task {self.name}. Leave it out.")
        if flags.text_pair and self.refuses_pairs():
            raise InputError("This model was trained on single texts. Leave out `text_pair`.")
        if len(flags.label or []) > 1 and "labels" not in self.roles:
            raise InputError(f"Several `label` columns are for the task classify, and this is {self.name}. Give one.")

    def with_label_settings(self, labels: Sequence[str] | None, multi_label: bool | None = None) -> Self:
        """This task, with what the user has said of the labels in the files to come."""
        if multi_label is not None or (labels and not self.has_named_labels):
            setting = "labels" if multi_label is None else "multi_label"
            raise InputError(f"`{setting}` has no meaning for the task {self.name}. Leave it out.")
        return replace(self, number_names=labels or ())

    def of_names_alone(self) -> Self:
        """This task, with the user's names for its labels and no rows. A task that `can_few_shot` implements this."""
        raise NotImplementedError

    def with_threshold(self, threshold: float | None) -> Self:
        """This task, giving no label that is less likely than `threshold`."""
        if threshold is not None:
            raise InputError(f"`threshold` has no meaning for the task {self.name}. Leave it out.")
        return self

    def taking_unknown_labels(self) -> Self:
        """This task, scoring a label that the model lacks as one that it missed, if it can."""
        return self

    def read(
        self, sources: Sequence[str | Table], flags: Columns, encoding: str | None, earlier: "Task | None" = None
    ) -> tuple[Self, RowList[Example]]:
        """Read labelled rows, from one table or several. Returns the task that knows their labels, and the examples.

        `earlier` is the task of a head that is to be trained further, and whose labels keep their places.
        """
        self.check_roles(flags)
        purpose = "evaluate" if self.labels else "train"
        table, columns = joined([self.open(source, flags, encoding, purpose) for source in sources])
        rows = list(table.rows())
        inputs = [self.inputs(row, columns) for row in rows]
        if None in inputs:
            raise InputError(
                f"{rows[inputs.index(None)].place}: lacks its text ({replace(columns, label=None).described()}), "
                f"as {inputs.count(None):,} row(s) do in all. Fill it in, or remove the row."
            )
        examples = [Example(row.place, texts) for row, texts in zip(rows, inputs, strict=True)]
        task = self
        if self.number_names and columns.label:
            first = name_the_numbers(self.number_names, self.first_number, rows, table, columns.label)
            task = replace(task, first_number=first)
        task = task.read_targets(examples, rows, table, columns)
        if self.number_names and set(map(label_key, self.number_names)).isdisjoint(map(label_key, task.labels)):
            raise InputError(f"{table.source}: `labels` names none of its labels, {listed(task.labels)}. Leave it out.")
        if type(earlier) is type(self) and (continued := task.continuing(earlier, table.source)):
            task = continued.read_targets(examples, rows, table, columns)
        found = RowList(examples, log_how_read(table, columns, len(examples)))
        width = len(table.columns) if table.header == "none" else None
        return task if self.labels else task.with_config(columns=asdict(columns), numbered_columns=width), found

    def with_related_labels(self) -> Self:
        """This task, with any labels at the end that new rows may need although the training file has none."""
        return self

    def continuing(self, earlier: "Task", place: str) -> Self | None:
        """This task with the labels of an `earlier` one's head first. None if that head has nothing to give."""
        if not self.has_named_labels:
            return replace(self, keeps_head=True).with_windows(earlier.config.windows)
        labels = merged_labels(earlier.labels, self.labels)
        # Any two taggers share the tag O.
        if set(labels[: len(earlier.labels)]).intersection(self.labels) - {"O"}:
            task = replace(self, labels=tuple(labels), keeps_head=True).with_windows(earlier.config.windows)
            return task.at_temperature(earlier.config.temperature)
        if list(self.labels) == list(map(str, range(len(earlier.labels)))):
            raise unnamed_numbers(place, earlier.labels)
        return None

    def with_config(self, **facts: Any) -> Self:
        return replace(self, config=replace(self.config, **facts))

    def encode(self, inputs: Any) -> Encoded:
        """The token ids for an example's inputs."""
        return Encoded(*self.encoder.sequences(*inputs, whole=self.config.windows))

    def encode_all(self, inputs: Sequence[Any]) -> list[Encoded]:
        """As `encode`, for many examples at once."""
        if self.long_texts == "covered" or self.config.windows:
            return list(map(self.encode, inputs))
        encoder = self.encoder.knowing(text for each in inputs for text in self.texts_of(each))
        return list(map(replace(self, encoder=encoder).encode, inputs))

    def with_windows(self, wanted: bool = True) -> Self:
        if wanted and self.long_texts == "cut":
            raise InputError(f"`windows` has no meaning for the task {self.name}. Leave it out.")
        return self.with_config(windows=True) if wanted and self.long_texts == "pooled" else self

    @property
    def could_take_windows(self) -> bool:
        return self.long_texts == "pooled" and not self.config.windows

    @property
    def can_smooth_labels(self) -> bool:
        """Whether `Trainer`'s label smoothing fits the loss: one class for each row of logits."""
        return self.has_one_class and not self.config.windows

    def logits(self, outputs: list[Floats]) -> Floats:
        """An example's logits [labels], pooled over its windows.

        Log-mean-exp is near the mean while no window is sure, so that all are trained, and near the largest after.
        """
        if len(outputs) == 1:
            return outputs[0]
        windows = np.stack(outputs, axis=-1)
        if not self.pools_by_log_mean_exp:
            return windows.mean(-1)
        temperature = self.config.temperature
        return (log_sum_exp(temperature * windows) - math.log(len(outputs))) / temperature

    def at_temperature(self, temperature: float) -> Self:
        """The task for a model whose logits are divided by this, and whose answers must stay."""
        return self.with_config(temperature=self.config.temperature * temperature)

    def as_first_released(self, inputs: Any) -> Any:
        """The inputs as format version 1 truncated them, so that its runs resume. A new task can ignore this."""
        return inputs

    def training_rows(self, example: Example, encoded: Encoded) -> list[dict[str, Any]]:
        """The rows to train on for one example, as keywords of the model's `forward`."""
        if self.config.windows:
            return [{"input_ids": encoded.sequences, "labels": example.target, "windows": len(encoded.sequences)}]
        return [{"input_ids": encoded.sequences[0], "labels": example.target}]

    def classes_of(self, example: Example) -> Iterable[Hashable]:
        """An example's labels. Of each label, at least one example is trained on."""
        return ()

    def inputs_for_digest(self, inputs: Any) -> str:
        """The inputs as text. Stored runs hold digests of this and of `target_for_digest`, so neither may change."""
        return ascii(list(inputs))

    def target_for_digest(self, target: Any) -> str:
        return ascii(target)  # A number, or a list of them.

    def texts_of(self, inputs: Any) -> list[str]:
        """The strings in an example's inputs."""
        return list(inputs)

    def copy_key(self, example: Example) -> str:
        """Equal for examples whose texts differ only in order, letter case, spaces or punctuation."""
        return "\n".join(sorted(map(folded, self.texts_of(example.inputs))))

    def fingerprint(self, inputs: Any) -> int:
        """By which a model knows a row that it was trained on, or a copy. It is stored, so it cannot change."""
        return xxhash.xxh3_64_intdigest(self.copy_key(Example("", inputs)).encode(errors="replace"))

    def first_copies(self, examples: Sequence[Example]) -> list[int]:
        """The positions of the examples that copy no earlier one. Only those add to the evidence for a score."""
        firsts: dict[str, int] = {}
        for position, example in enumerate(examples):
            firsts.setdefault(self.copy_key(example), position)
        return list(firsts.values())

    def group_of(self, example: Example) -> str:
        """A key that is equal for examples that must be held out together."""
        return self.copy_key(example)

    def exact_group_of(self, example: Example) -> str:
        """The group in a run that began before format version 3. A new task can ignore this."""
        return self.inputs_for_digest(example.inputs)

    def could_be_label(self, text: str) -> bool:
        """Whether a cell is blank, a number, a list or known labels."""
        known = set(map(label_key, [*self.labels, *(self.config.choice_labels or [])]))
        return bool(re.fullmatch(r"[-+\d.,]*|\[.*", text)) or any(
            label_key(x) in known for x in [text, *re.split("[|;,]", text)]
        )

    def holds_labels(self, table: Table, column: str) -> bool:
        values = {label_key(str(row.values[column])) for row in table.sample if not is_blank(row.values.get(column))}
        return self.has_named_labels and values <= set(map(label_key, self.labels))

    def refuses_pairs(self) -> bool:
        """Whether the model is known to take single texts. Of one from elsewhere, nothing is known."""
        learned_single_texts = self.long_texts == "pooled" and bool(self.config.columns) and not self.needs_pairs()
        return learned_single_texts or super().refuses_pairs()

    def config_fields(self) -> dict[str, Any]:
        """What the model's config.json has to hold for this task. `problem_type` chooses a sequence head's loss."""
        stored = {"format_version": FORMAT_VERSION, **asdict(self.config), "task": self.name}
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {name: number for number, name in enumerate(self.labels)},
            "problem_type": None,
            FINETUNING: stored,
        }

    def example_code(self, name: str, model_type: str) -> str:
        """Python that uses the model, for its card."""
        text = '{"text": "The first text.", "text_pair": "The second."}' if self.needs_pairs() else '"Your text."'
        return usage_example(name, model_type, self.usage[0], self.usage[1].replace("TEXT", text))

    def mistake(self, example: Example, encoded: Encoded, outputs: list[Floats]) -> Mistake | None:
        """What the model got wrong in this example, if anything. Without this, a task lists no mistakes."""
        return None

    def confidences(self, examples: list[Example], encoded: list[Encoded], outputs: list[list[Floats]]) -> Confidences:
        """The probability of each answer that the model gave, and whether it is right. For a task that `calibrates`."""
        raise NotImplementedError

    def target_scale(self) -> tuple[float, float] | None:
        """The mean and the spread by which `training_rows` standardises the targets, if it does."""
        return None

    # For `serve`.

    def example_input(self) -> Any:
        """An input as a client sends it, for the server's documentation."""
        return {"text": QUESTION, "text_pair": SENTENCE} if self.needs_pairs() else SENTENCE

    def choice_count(self, inputs: Any) -> int:
        """How many sequences an input asks for, if it lists them itself."""
        return 0

    def for_hub_parameters(self, parameters: Mapping[str, Any]) -> Self:
        """The task that answers a request with these `hub_parameters`. Values that cannot be applied are refused."""
        return self

    def hub_answer(self, inputs: Any, encoded: Encoded, outputs: list[Floats], parameters: Mapping[str, Any]) -> Any:
        """A prediction in the shape that the Hub's `InferenceClient` expects."""
        found = self.decode(inputs, encoded, outputs).as_json()
        renamed = {key.replace("probability", "score"): 0 if value is None else value for key, value in found.items()}
        return {key: value for key, value in renamed.items() if key != "truncated" or value}

    # For `shrink`.

    def claims(self, prediction: Any) -> list[Hashable]:
        """What a prediction asserts, without its probabilities: by default, the value or values of its first field."""
        first = next(iter(prediction.as_json().values()))
        return first if isinstance(first, list) else [first]

    def agreement(self, wanted: list[Any], got: list[Any]) -> float:
        """How alike two models' predictions for the same inputs are: the F1 of their claims."""
        true, given = ({(n, x) for n, found in enumerate(side) for x in self.claims(found)} for side in (wanted, got))
        return float(overlap_scores(len(true & given), len(given), len(true))["f1"]) if true | given else 1.0

    def least_agreement(self, wanted: list[Any]) -> float:
        """Below this, a student is much worse than the teacher that predicted `wanted`."""
        return 0.75


@dataclass(frozen=True)
class SequenceTask(Task):
    """A task that gives a text or a pair a score for each label, as Text Embeddings Inference's `/predict` does."""

    head, pipeline_tag, long_texts = "ForSequenceClassification", "text-classification", "pooled"
    hub_parameters = ("top_k", "function_to_apply")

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

    @property
    def is_reranker(self) -> bool:
        """Whether it gives a pair one score, by which passages can be ranked."""
        return False

    def label_scores(self, encoded: Encoded, outputs: list[Floats], function: str | None) -> list[dict[str, Any]]:
        """Each label with its score, the best first. `function` replaces the model's own."""
        functions = {"softmax": softmax, "sigmoid": sigmoid, "none": np.asarray, None: self.activated}
        scores = functions[function](Task.logits(self, outputs))  # type: ignore[operator]
        ranked = sorted(zip(scores.tolist(), self.labels, strict=True), key=lambda pair: -pair[0])
        return [{"score": score, "label": label, **encoded.truncation_mark()} for score, label in ranked]

    def hub_answer(self, inputs: Any, encoded: Encoded, outputs: list[Floats], parameters: Mapping[str, Any]) -> Any:
        return self.label_scores(encoded, outputs, parameters.get("function_to_apply"))[: parameters.get("top_k")]
