"""Finding a table's columns, by one rule for corpora and tasks, and reading their cells."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, TypeGuard

from tokenization.errors import InputError

from .json_rows import without_half_pairs
from .table import CellError, Row, Table

# Usual names, as `plain` spells them. A name in an earlier group wins over those in later ones.
Names = Sequence[Sequence[str]]
TEXT_NAMES: Names = [
    ["text"],
    ["sentence", "content", "body", "document"],
    ["review", "reviewtext", "tweet", "comment", "commenttext", "message", "paragraph", "article", "rawcontent"],
]
PAIR_NAMES = [
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    *[("text", "textpair"), ("premise", "hypothesis"), ("1string", "2string")],
    *[("question", "sentence"), ("question", "passage"), ("query", "passage")],
]
LABEL_NAMES: Names = [
    ["label", "labels"],
    ["goldlabel", "target", "class", "category", "sentiment", "intent", "quality", "isduplicate", "score", "rating"],
]
STRUCTURE = re.compile(r"""\s*(\[.*\]|\{.*\}|\(['"].*\)|set\(\))\s*""", re.DOTALL)
LONGEST_STRUCTURE = 1_000_000  # Python's parser takes hundreds of bytes for each character.
LIST_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+\.?\d*|True|False)(\s+(?=['"\dTF]))?""")


class NoSuchColumnError(InputError):
    """A setting names a column that the table lacks."""


@dataclass(frozen=True)
class Columns:
    """The column for each role: as the user named it, or as it was found."""

    text: str | None = None
    text_pair: str | None = None
    label: Sequence[str] | None = None
    choices: Sequence[str] | None = None

    @classmethod
    def of(cls, settings: object) -> Self:
        """From the settings of a command, which may lack some."""
        return cls(**{field.name: getattr(settings, field.name, None) for field in fields(cls)})

    def names(self) -> list[str]:
        return [*filter(None, [self.text, self.text_pair]), *(self.label or []), *(self.choices or [])]

    def described(self) -> str:
        chosen = ((field.name.replace("_", " "), getattr(self, field.name)) for field in fields(self))
        return "; ".join(
            f"{role} from column {listed([name] if isinstance(name, str) else name)}" for role, name in chosen if name
        )


def normalized_name(name: str) -> str:
    """A column's name without letter case, spaces and punctuation, for comparing."""
    return re.sub(r"[\W_]", "", name.casefold()) or name


def listed(names: Iterable[str], most: int = 12) -> str:
    """Names in quotes, for a message."""
    names = list(names)
    return ", ".join(repr(shortened(name, 40)) for name in names[:most]) + (" and more" if len(names) > most else "")


def shortened(name: str, longest: int) -> str:
    return name if len(name) <= longest else f"{name[: longest - 3]}..."


def find_column(table: Table, wanted: str) -> str | None:
    """The column that a flag means: by its name, in any letter case, or by its number from 1."""
    if wanted in table.columns:
        return wanted
    if len(matches := [name for name in table.columns if normalized_name(name) == normalized_name(wanted)]) == 1:
        return matches[0]
    if wanted.isdecimal() and 1 <= int(wanted) <= len(table.columns):
        return table.columns[int(wanted) - 1]
    return None


def require_column(table: Table, flag: str, wanted: str) -> str:
    """The column that the user named with `flag`. It is an error if the table has none."""
    name = find_column(table, wanted)
    if (
        name is None and table.form.startswith(("JSON", "rows")) and not table.is_stream
    ):  # A key may first occur in any row.
        name = next((wanted for row in table.rows() if wanted in row.values), None)
    if name is None:
        raise NoSuchColumnError(str(not_found(table, flag, f"has no single column {wanted!r}")))
    return name


def guess_column(table: Table, usual: Names, taken: Sequence[str | None] = ()) -> str | None:
    """The one column that has a usual name and is not `taken`, if there is exactly one."""
    for group in usual:
        if matches := [name for name in table.columns if normalized_name(name) in group and name not in taken]:
            return matches[0] if len(matches) == 1 else None
    return None


def only_other(table: Table, taken: Sequence[str | None], holding_text: bool) -> str | None:
    """The one column left beside the `taken` ones, not counting ids. None if the header may be a row of data."""
    left = []
    for name in table.columns if table.header == "certain" else []:
        cells = [row.values[name] for row in table.sample if not is_blank(row.values.get(name))]
        is_text = any(isinstance(cell, str) and re.search(r"[^\W\d]", cell) for cell in cells)
        counts_rows = re.search(r"(^|[\W_])(id|idx|index|unnamed.*)$|^\d+$", name.casefold())
        if (
            name not in taken
            and cells
            and (not counts_rows or len(table.columns) == 1)
            and (is_text or not holding_text)
        ):
            left.append(name)
    return left[0] if len(left) == 1 else None


def text_column(table: Table, wanted: str | None, taken: Sequence[str | None] = (), usual: Names = TEXT_NAMES) -> str:
    if wanted:
        return require_column(table, "`text`", wanted)
    labels = [
        name for name in table.columns if any(normalized_name(name).removeprefix("predicted") in x for x in LABEL_NAMES)
    ]
    name = guess_column(table, usual, taken) or only_other(table, [*taken, *labels], holding_text=True)
    if name is None:
        raise not_found(table, "`text`", "has no obvious text column")
    return name


def not_found(table: Table, flag: str, cause: str) -> InputError:
    if table.form == "text":
        return InputError(f"{table.source} {cause}. It has plain lines: give a table or JSON Lines instead.")
    numbers = "" if table.header == "certain" else ", or its number from 1 if the file has no header"
    what = "their names" if flag == "`choices`" else "one of these names"
    return InputError(
        f"{table.source} {cause}.", f"Its columns are {listed(table.columns)}. Give {flag} {what}{numbers}."
    )


def is_blank(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and (not value or value.isspace()))  # NaN too.


def is_paragraphs(value: object) -> TypeGuard[list[str]]:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def cell(row: Row, column: str) -> Any:
    """A row's value in a column. The keys of JSON objects may change their spelling from row to row."""
    if column not in row.values:
        return next(
            (value for name, value in row.values.items() if normalized_name(name) == normalized_name(column)), None
        )
    if isinstance(value := row.values[column], CellError):
        raise InputError(f"{row.place}: column {column!r} {value.reason}")
    return value


def as_text(value: object, row: Row, column: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(
            f"{row.place}: column {column!r} holds a {type(value).__name__}, not text.", "Name another with `text`."
        )
    return "" if is_blank(value) else without_half_pairs(str(value))


def text_in(row: Row, column: str) -> str:
    text = as_text(cell(row, column), row, column)
    return re.sub(r"\r\n?", "\n", text) if row.is_typed else text


def as_structure(value: Any) -> Any:
    """The list or mapping that a text cell spells out in JSON or in Python's notation. Any other value is kept."""
    if isinstance(value, str) and len(value) <= LONGEST_STRUCTURE and STRUCTURE.fullmatch(value):
        # NumPy leaves the commas out, and Python would read ['a' 'b'] as one string.
        with_commas = re.sub(LIST_ITEM, lambda item: item[1] + (", " if item[2] else ""), value)
        attempts: list[tuple[Callable[[str], Any], str]] = [(json.loads, value), (ast.literal_eval, with_commas)]
        for parse, text in attempts:
            try:
                with warnings.catch_warnings(action="ignore"):
                    parsed = parse(text.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(parsed, set | tuple):
                return sorted(parsed, key=str) if isinstance(parsed, set) else list(parsed)
            if isinstance(parsed, list | dict):
                return parsed
    return value
