"""Reading a task's labelled rows as examples, and learning the task's labels from a training file."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from tokenization.errors import InputError

from ...files.columns import Columns, cell, is_blank, listed
from ...files.joining import joined
from ...files.table import Row, Table
from .examples import Example
from .labels import label_key, label_text, merged_labels, name_the_numbers, unnamed_numbers
from .reader import RowList, TaskConfig, TextReader, log_how_read

if TYPE_CHECKING:
    from .task import Task

T = TypeVar("T", bound="Task")


class Labelled(NamedTuple):
    """A table's rows, each with the example that is made of it."""

    examples: list[Example]
    rows: list[Row]
    table: Table
    columns: Columns
    unlabelled: Sequence[Example] = ()  # They are not among the `examples`.

    @property
    def label_column(self) -> str:
        assert self.columns.label
        return self.columns.label[0]


@dataclass(frozen=True)
class TaskReader(TextReader, Generic[T]):
    """A new task's reader implements `target` or, to look at all the labels together, `read_targets`.

    It is immutable. A new task has no labels, and `read` on a training file returns a reader whose `task` has them.
    """

    roles: ClassVar[tuple[str, ...]] = ("text_pair",)  # The column settings that it takes, beyond one text and label.
    head_labels: ClassVar[Sequence[str]] = ()  # The head's labels, if they do not depend on the file.

    task: T
    names: Sequence[str] = ()  # What a file's labels 0, 1 and so on stand for, if the user has said.
    multi_label: bool | None = None  # Whether a row may have several labels, if the user has said.
    takes_unknown_labels: bool = False  # Whether a label that the model lacks is one that it misses, and no error.
    first_number: int | None = None  # The label that stands for the first of the `names`, once a file has shown that.
    keeps_head: bool = False  # Whether the task's labels go on from those of a head that was trained before.
    unlabelled: Sequence[Example] = ()  # The training rows with a blank label, for a task that takes such rows.
    rows_were_chosen: bool = False  # Whether `review` chose the training rows that have labels.

    def __post_init__(self) -> None:
        if self.multi_label is not None and "labels" not in self.roles:
            raise self.task.has_no_use_for("multi_label")
        if self.names and not self.task.has_named_labels:
            raise self.task.has_no_use_for("labels")

    def target(self, label: str, place: str) -> Any:
        """What the model is to learn from the label cell of the row at `place`."""
        raise NotImplementedError

    def read_targets(self, found: Labelled) -> T:
        """Set each example's target, and return the task that knows their labels."""
        for example, row in zip(found.examples, found.rows, strict=True):
            label = label_text(cell(row, found.label_column), row, found.label_column, found.table)
            example.target = self.target(label, row.place)
        return replace(self.task, labels=self.head_labels)

    def read(
        self, sources: Sequence[str | Table], flags: Columns, encoding: str | None, earlier: T | None = None
    ) -> tuple[Self, RowList[Example]]:
        """Read labelled rows, from one table or several. Returns the reader that knows their labels, and the examples.

        `earlier` is the task of a head that is to be trained further, and whose labels keep their places.
        """
        self.check_roles(flags)
        is_for_training = not self.task.labels
        found = self._labelled(sources, flags, encoding, "train" if is_for_training else "evaluate")
        examples, rows, table, columns, unlabelled = found
        reader = replace(self, unlabelled=unlabelled, rows_were_chosen=bool(unlabelled and table.review_columns))
        if self.names and columns.label:
            first_number = name_the_numbers(self.names, self.first_number, rows, table, columns.label)
            reader = replace(reader, first_number=first_number)
        task = reader.read_targets(found)
        if self.names and set(map(label_key, self.names)).isdisjoint(map(label_key, task.labels)):
            raise InputError(f"{table.source}: `labels` names none of its labels, {listed(task.labels)}. Leave it out.")
        if earlier and (continued := self.continuing(task, earlier, table.source)):
            reader = replace(reader, task=continued, keeps_head=True)
            task = reader.read_targets(found)
        if is_for_training:
            width = len(table.columns) if table.header == "none" else None
            task = task.with_config(columns=asdict(columns), numbered_columns=width)
        return replace(reader, task=task), RowList(
            examples, log_how_read(table, columns, len(examples) + len(unlabelled)), table.source
        )

    def continuing(self, task: T, earlier: T, place: str) -> T | None:
        """The `task` with the labels of an `earlier` one's head first. None if that head has nothing to give."""
        if not task.has_named_labels:
            return task.with_windows(earlier.config.windows)
        labels = merged_labels(earlier.labels, task.labels)
        # Any two taggers share the tag O.
        if set(labels[: len(earlier.labels)]).intersection(task.labels) - {"O"}:
            task = replace(task, labels=tuple(labels)).with_windows(earlier.config.windows)
            return task.at_temperature(earlier.config.temperature)
        if list(task.labels) == list(map(str, range(len(earlier.labels)))):
            raise unnamed_numbers(place, earlier.labels)
        return None

    def with_related_labels(self) -> T:
        """The task, with any labels at the end that new rows may need although the training file has none."""
        return self.task

    @property
    def config(self) -> TaskConfig:
        return self.task.config

    def check_roles(self, flags: Columns) -> None:
        for role in ("text_pair", "choices"):
            if getattr(flags, role) and role not in self.roles:
                raise self.task.has_no_use_for(role)
        if flags.text_pair and self.refuses_pairs():
            raise InputError("This model was trained on single texts. Leave out `text_pair`.")
        if len(flags.label or []) > 1 and "labels" not in self.roles:
            raise InputError(
                f"Several `label` columns are for the task classify, and this is {self.task.name}. Give one."
            )

    def needs_pairs(self) -> bool:
        return self.task.needs_pairs()

    def refuses_pairs(self) -> bool:
        """Whether the model is known to take single texts. Of one from elsewhere, nothing is known."""
        learned_single_texts = self.task.long_texts == "pooled" and bool(self.config.columns) and not self.needs_pairs()
        return learned_single_texts or super().refuses_pairs()

    def could_be_label(self, text: str) -> bool:
        """Whether a cell is blank, a number, a list or known labels."""
        known = set(map(label_key, [*self.task.labels, *(self.config.choice_labels or [])]))
        parts = [text, *re.split("[|;,]", text)]
        return bool(re.fullmatch(r"[-+\d.,]*|\[.*", text)) or any(label_key(part) in known for part in parts)

    def is_unlabelled(self, row: Row, columns: Columns) -> bool:
        """Whether a training row is one that has yet to be labelled. Otherwise, a blank label is an error."""
        return False

    def holds_labels(self, table: Table, column: str) -> bool:
        values = {label_key(str(row.values[column])) for row in table.sample if not is_blank(row.values.get(column))}
        return self.task.has_named_labels and values <= set(map(label_key, self.task.labels))

    def _labelled(self, sources: Sequence[str | Table], flags: Columns, encoding: str | None, purpose: str) -> Labelled:
        table, columns = joined([self.open(source, flags, encoding, purpose) for source in sources])
        rows, others = list[Row](), list[Row]()
        for row in table.rows():
            (others if purpose == "train" and self.is_unlabelled(row, columns) else rows).append(row)
        examples, unlabelled = ([Example(row.place, self.inputs(row, columns)) for row in x] for x in (rows, others))
        if others:
            table.note(f"{len(others):,} row(s) have no label; the first is {others[0].line}")
        if blank := [example for example in examples if example.inputs is None]:
            raise InputError(
                f"{blank[0].place}: lacks its text ({replace(columns, label=None).described()}), "
                f"as {len(blank):,} row(s) do in all. Fill it in, or remove the row."
            )
        return Labelled(examples, rows, table, columns, [x for x in unlabelled if x.inputs is not None])
