"""Opening a file of rows, and settling which columns hold its texts and labels."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from tokenization.errors import InputError

from ...files.columns import (
    LABEL_NAMES,
    PAIR_NAMES,
    TEXT_NAMES,
    Columns,
    Names,
    find_column,
    guess_column,
    normalized_name,
    not_found,
    only_other,
    require_column,
    text_column,
    text_in,
)
from ...files.in_memory import Rows, as_row, is_stored_dataset, items_in, located
from ...files.layouts import check_label
from ...files.opening import STANDARD_INPUT, TableOptions, open_table
from ...files.review_columns import past_review_columns
from ...files.sources import path_and_part
from ...files.table import Row, Table
from ...files.verdicts import accepted
from .encoding import TextEncoder

log = logging.getLogger(__name__)

SPLITS = {"train": ["train"], "evaluate": ["validation", "dev", "test"], "predict": ["test", "validation", "dev"]}
# In characters, for a task that reads a text to its end. "War and Peace" has 3.2 million.
LONGEST_WHOLE_TEXT = 5_000_000

Item = TypeVar("Item")


class RowList(list[Item]):
    """A list with an item for each row. `assumed` says which columns were read, and all else that was guessed."""

    def __init__(self, items: Iterable[Item] = (), assumed: Sequence[str] = (), source: str = "") -> None:
        super().__init__(items)
        self.assumed, self.source = list(assumed), source


class InputRows(NamedTuple):
    """Rows to answer, whatever they came from."""

    each: Callable[[], Iterator[tuple[Row, Any]]]  # Each row with its inputs, which are None if it has no text.
    table: Table | None = None  # This and `columns` are None for a list of bare texts or pairs.
    columns: Columns | None = None


@dataclass(frozen=True)
class TaskConfig:
    """What a task learned from its training file, beyond the labels. It is stored in the model's config.json."""

    task: str | None = None  # None in an older model, whose task follows from its head's class.
    columns: dict[str, Any] = field(default_factory=dict)
    numbered_columns: int | None = None  # How many columns the file had, if it had no header.
    choice_labels: list[str] | None = None
    always_answers: bool = False
    windows: bool = False
    temperature: float = 1.0  # What calibrating has divided the logits by. Windows are pooled as before that.
    tags_characters: bool = False  # Whether its words are characters of a script without spaces.


@dataclass(frozen=True)
class TextReader:
    """Finds a table's columns, and reads each row's texts. A subclass says which names and layouts it expects."""

    text_names: ClassVar[Names] = TEXT_NAMES
    pair_names: ClassVar[Sequence[tuple[str, str]]] = PAIR_NAMES
    label_names: ClassVar[Names] = LABEL_NAMES
    takes_words: ClassVar[bool] = False  # Whether a list holds the words of one text, and not a pair.

    encoder: TextEncoder
    answers_blanks: bool = field(default=False, kw_only=True)  # Whether a blank text is answered like any other.

    @property
    def config(self) -> TaskConfig:
        return TaskConfig()

    def check_roles(self, flags: Columns) -> None:
        """Refuse column settings that this model has no use for."""
        for role in ("choices", *([] if self.pair_names else ["text_pair"])):
            if getattr(flags, role):
                raise InputError(f"`{role}` has no meaning for {self.encoder.name}. Leave it out.")

    def trimmed(self, text: str) -> str:
        return text.strip() if self.encoder.strips else text

    def open(
        self, argument: str | Table, flags: Columns, encoding: str | None, purpose: str, split: str | None = None
    ) -> tuple[Table, Columns]:
        """Open a table and find its columns. `purpose` is "train", "evaluate" or "predict", and picks a Hub split."""
        if purpose != "predict" and argument in STANDARD_INPUT:
            raise InputError("Labelled rows cannot come from standard input. Save them to a file.")
        usual = [*self.text_names, *self.pair_names, *self.label_names]
        typed = [*flags.names(), *Columns(**self.config.columns).names()]
        known = {name for group in usual for name in group} | {
            normalized_name(name) for name in typed if not name.isdecimal()
        }
        by_number = bool(flags.names()) and all(name.isdecimal() for name in flags.names())
        options = TableOptions(
            encoding,
            is_header=lambda cells: self._is_header(cells, known, flags if by_number else None),
            by_number=lambda cells: by_number or (not flags.text and self._is_like_training_rows(cells)),
            splits=SPLITS[split or purpose],
            keeps_blank_rows=purpose == "predict",
            lists_are_rows=not self.takes_words,
        )
        table = past_review_columns(self.open_table(argument, options, flags, purpose))
        flags = self._with_training_columns(flags, table)
        if purpose != "predict" and table.header == "none" and not flags.names():
            flags = _text_and_label(table)
        columns = self.find_columns(table, flags, labelled=purpose != "predict")
        if len(set(columns.names())) < len(columns.names()):
            raise InputError(f"{table.source}: one column has two roles ({columns.described()}). Name two columns.")
        if purpose != "predict":
            table = accepted(table, columns, labels_are_spans=self.takes_words)
            for row, column in itertools.product(table.rows(), columns.label or []):
                check_label(row, column)
        return table, columns

    def input_rows(
        self, rows: Rows, flags: Columns, encoding: str | None = None, split: str | None = None
    ) -> InputRows:
        """Open rows that have no labels. Those of a file are read each time that they are asked for."""
        if isinstance(rows, str | os.PathLike) or (is_stored_dataset(rows) and len(rows)):
            if isinstance(rows, str) and " " in rows and not os.path.lexists(path_and_part(rows)[0]):
                raise InputError(
                    f"{rows[:60]!r} is no file. Check the path. If it is a text, pipe it in and give - as the file, or "
                    "in Python put it in a list."
                )
            table, columns = self.open(located(rows, "rows"), flags, encoding, "predict", split)
            return InputRows(lambda: ((row, self.inputs(row, columns)) for row in table.rows()), table, columns)
        items, found = items_in(rows, "rows"), list[tuple[Row, Any]]()
        mappings = [item for item in items if isinstance(item, Mapping)]
        opened = self.open(located(mappings, "rows"), flags, None, "predict") if mappings else (None, None)
        for position, item in enumerate(items):
            row = as_row(tuple(item) if isinstance(item, list) and not self.takes_words else item, position, "rows")
            used = opened[1] if isinstance(item, Mapping) else None if item is None else self.bare_columns(row)
            found.append((row, None if used is None else self.inputs(row, used)))
        return InputRows(lambda: iter(found), *opened)

    def bare_columns(self, row: Row) -> Columns:
        """The columns of a row that was given as a bare text or pair."""
        is_pair = "text_pair" in row.values
        if self.refuses_pairs() if is_pair else self.needs_pairs():
            raise InputError(
                f"{row.place}: this model takes {'single texts' if is_pair else 'pairs'}.", "Give it those."
            )
        return Columns("text", "text_pair" if is_pair else None)

    def needs_pairs(self) -> bool:
        return False

    def refuses_pairs(self) -> bool:
        return not self.pair_names

    def open_table(self, argument: str | Table, options: TableOptions, flags: Columns, purpose: str) -> Table:
        return open_table(argument, options, labelled=purpose != "predict")

    def find_columns(self, table: Table, flags: Columns, labelled: bool) -> Columns:
        """Settle each column that `flags` leaves open, or say that the table has no obvious one."""
        label = [require_column(table, "`label`", name) for name in flags.label or []] if labelled else []
        taken = [*label, *(flags.choices or [])]
        usual_label = None if label else guess_column(table, self.label_names, [*taken, *flags.names()])
        stored_labels = [find_column(table, name) for name in flags.label or []]
        text, pair = self._find_texts(table, flags, [*taken, *stored_labels, usual_label])
        if labelled and not label:
            found = usual_label or only_other(table, [*taken, text, pair], holding_text=False)
            if found is None and table.form != "text" and set(table.columns) <= {text, pair}:
                raise InputError(f"{table.source} has texts and no labels. Add a column named label.")
            if found is None:
                raise not_found(table, "`label`", "has no obvious label column")
            label = [found]
        return Columns(text, pair, label or None, flags.choices)

    def could_be_label(self, text: str) -> bool:
        return False

    def holds_labels(self, table: Table, column: str) -> bool:
        return False

    def inputs(self, row: Row, columns: Columns) -> Any:
        """What the model reads of a row: by default a list of one or two texts. None if the row lacks a text."""
        texts = [self.trimmed(text_in(row, name)) for name in (columns.text, columns.text_pair) if name]
        if self.config.windows:
            texts = [whole(text, row) for text in texts]
        return texts if all(texts) or self.answers_blanks else None

    def _is_header(self, cells: list[str], known: set[str], numbers: Columns | None) -> bool:
        """Whether a row names the columns. `numbers` are the flags, if they all give columns by number."""
        # As pandas heads unnamed columns.
        if numbers and len(cells) > 1 and cells == list(map(str, range(len(cells)))):
            return True
        recognised = [normalized_name(cell) in known for cell in cells]
        # In a file without a header, the first row's label may well be "quality".
        if numbers:
            return all(1 <= int(n) <= len(cells) and recognised[int(n) - 1] for n in numbers.names())
        return any(recognised) and not self._is_like_training_rows(cells)

    def _is_like_training_rows(self, cells: list[str]) -> bool:
        """Whether a row has the layout of a training file without a header: as wide, and with a label in its place."""
        if len(cells) != self.config.numbered_columns:
            return False
        return self.could_be_label(cells[int(self.config.columns["label"][0]) - 1].strip())

    def _with_training_columns(self, flags: Columns, table: Table) -> Columns:
        """Fill the gaps in the flags with the training file's columns, where this table has them too."""
        stored = Columns(**self.config.columns)
        if self.config.numbered_columns not in (None, len(table.columns) if table.header == "none" else 0):
            return flags
        gaps: dict[str, Any] = {}
        for roles in [("text", "text_pair"), ("label",), ("choices",)]:
            part = {role: getattr(stored, role) for role in roles}
            if not getattr(flags, roles[0]) and all(find_column(table, name) for name in Columns(**part).names()):
                gaps |= {role: getattr(flags, role) or part[role] for role in roles}
        return replace(flags, **gaps)

    def _find_texts(self, table: Table, flags: Columns, taken: list[str | None]) -> tuple[str, str | None]:
        text = require_column(table, "`text`", flags.text) if flags.text else None
        pair = require_column(table, "`text_pair`", flags.text_pair) if flags.text_pair else None
        trained_on = self.config.columns
        if not text and not pair and (not trained_on or trained_on["text_pair"]):
            pairs = ([guess_column(table, [[name]], taken) for name in names] for names in self.pair_names)
            text, pair = next(filter(all, pairs), (None, None))
        if not text:
            text = text_column(table, None, [*taken, pair], self.text_names)
            if not any(normalized_name(text) in names for names in self.text_names) and self.holds_labels(table, text):
                raise not_found(table, "`text`", f"has no obvious text column, since {text!r} holds the model's labels")
        if pair is None and self.needs_pairs():
            raise not_found(table, "`text_pair`", "has no obvious second text, and the model takes pairs")
        return text, pair


class SingleTexts(TextReader):
    """Reads one text a row."""

    pair_names = ()


class WholeTexts(SingleTexts):
    """Reads one text a row, for a model that goes through it to its end."""

    def inputs(self, row: Row, columns: Columns) -> Any:
        texts = super().inputs(row, columns)
        return None if texts is None else [whole(texts[0], row)]


def whole(text: str, row: Row) -> str:
    """Refuse a text that is too long to be read to its end."""
    if len(text) > LONGEST_WHOLE_TEXT:
        raise InputError(f"{row.place}: has over {LONGEST_WHOLE_TEXT:,} characters, the limit here. Split the text.")
    return text


def log_how_read(table: Table, columns: Columns, rows: int | None) -> list[str]:
    """Log which columns were read and what else was assumed, and return those notes."""
    count = "" if rows is None else f"{rows:,} rows of {table.form}; "
    assumed = list(dict.fromkeys([columns.described(), *table.notes]))
    log.info(f"{table.source}: {count}{'; '.join(assumed)}")
    for warning in dict.fromkeys(table.warnings):
        log.warning(warning)
    return assumed


def _text_and_label(table: Table) -> Columns:
    """Of two columns without names, the labels are the one that repeats, if the other does not."""
    rows = [row.values for row in table.rows()]
    repeating = [name for name in table.columns if 2 * len({str(row[name]) for row in rows}) <= len(rows)]
    if len(table.columns) != 2 or len(repeating) != 1:
        return Columns()
    return Columns(text=next(name for name in table.columns if name not in repeating), label=repeating)
