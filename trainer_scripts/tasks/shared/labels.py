"""Labels as people type them: words in any letter case, several in one row, and numbers with a decimal comma."""

import difflib
import itertools
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenization.errors import InputError, quote

from ...files.columns import as_structure, cell, is_blank, listed
from ...files.json_rows import without_half_pairs
from ...files.table import Row, Table

SLIP_LIKENESS, MOST_SPELLINGS_CHECKED = 0.92, 100
LIKE_A_NAME = 0.75  # Less will do where a name has no rows, and a label of the rows is not among the names.
TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean|summe|gesamt|итого|合计)[:.]?", re.IGNORECASE)

MARKS = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False}
DIGIT_MARKS = {"0", "1", "false", "true"}


def says_total(row: Row) -> bool:
    return any(TOTAL.fullmatch(value.strip()) for value in row.values.values() if isinstance(value, str))


def total_row(row: Row) -> InputError:
    return InputError(f"{row.place} looks like a total. Remove it or, if it is an example, move it up from the end.")


def missing_label(row: Row, column: str) -> InputError:
    return InputError(f"{row.place}: has no label in column {column!r}. Fill it in, or remove the row.")


def label_text(value: object, row: Row, column: str, table: Table) -> str:
    if (names := table.class_names.get(column)) and re.fullmatch(r"-?\d{1,9}", number := label_key(str(value))):
        if int(number) >= len(names):
            raise InputError(
                f"{row.place}: has the label {number}, and `labels` names 0 to {len(names) - 1}. Add names."
            )
        value = names[int(number)] if int(number) >= 0 else None  # Test splits hide their labels as -1.
    if is_blank(value):
        raise missing_label(row, column)
    if isinstance(value, list | dict):
        raise InputError(f"{row.place}: column {column!r} holds a {type(value).__name__}, not a label. Check `label`.")
    return str(value).lower() if isinstance(value, bool) else without_half_pairs(str(value)).strip()


def name_the_numbers(
    names: Sequence[str], first: int | None, rows: list[Row], table: Table, columns: Sequence[str]
) -> int | None:
    """Let the table's labels that are numbers stand for the user's `names`, where only one reading is possible.

    Returns the number that stands for the first name. `first` is that of an earlier file, if one has shown it.
    """
    keys = list(map(label_key, names))
    numbers = _numbers_in(rows, columns[0]) if len(columns) == 1 else {}
    if columns[0] in table.class_names:  # The table says itself that its classes count from 0.
        first = 0
    elif all(str(number) in keys for number in numbers):
        return first
    if first is None:
        firsts = [x for x in (0, 1) if min(numbers) >= x and max(numbers) < len(names) + x] or [0]
        if len(firsts) > 1:
            raise InputError(
                f"{table.source}: no row has the label 0, so 1 may stand for {names[0]!r} or for {names[1]!r}. "
                "Write the names in the file, or add a row with the label 0."
            )
        first = firsts[0]
    for number, row in numbers.items():
        if number < first:
            raise InputError(f"{row.place}: has the label 0, and the labels of `train` count from 1. Correct it.")
        if str(number) in keys and keys.index(str(number)) != number - first and columns[0] not in table.class_names:
            raise InputError(
                f"{row.place}: the label {number} is one of `labels`, and other numbers in the file are not. Name all "
                "of its labels as they are written, or use names that are no numbers."
            )
    table.class_names[columns[0]] = [*[""] * first, *names]
    if first:
        table.note(f"the label 1 stands for {names[0]!r}")
    return first


def _numbers_in(rows: list[Row], column: str) -> dict[int, Row]:
    """The labels that are whole numbers, each with the first row that has it."""
    found: dict[int, Row] = {}
    for row in rows:
        value = as_structure(cell(row, column))
        parts = value if isinstance(value, list) else [value]
        if isinstance(value, str) and re.fullmatch(r"[\d|;,\s]+", label_key(value)):  # Several, or a sentence's tags.
            parts = re.split(r"[|;,\s]+", label_key(value))
        for key in (label_key(str(part)) for part in parts):
            if re.fullmatch(r"\d{1,9}", key):
                found.setdefault(int(key), row)
    return found


def label_key(label: str) -> str:
    """A key that is equal for spellings of one label. pandas writes 1 as 1.0, but 007 is not 7, and 1,000 is not 1."""
    folded = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"^(-?\d+)[.,](0|00|0000+)$|(?<=\w)\.$", r"\1", folded)


def collect_labels(labels: Iterable[str], notes: list[str]) -> list[str]:
    """The distinct labels in order, each in its commonest spelling."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for label in labels:
        spellings[label_key(label)][label] += 1
    if merged := [" = ".join(map(repr, forms)) for forms in spellings.values() if len(forms) > 1]:
        notes.append(f"taken as one label: {'; '.join(merged[:5])}{' and more' if len(merged) > 5 else ''}")
    numeric = all(re.fullmatch(r"-?\d+(\.\d+)?", key) for key in spellings)
    keys = sorted(spellings, key=lambda key: (float(key) if numeric else 0, key))
    return [
        min(spellings[key], key=lambda form: (-spellings[key][form], len(form), form.isupper(), form)) for key in keys
    ]


def head_keys(names: Sequence[str]) -> list[str]:
    """What a head's labels are matched by. Transformers calls those without a name LABEL_0, LABEL_1 and so on."""
    numbers = list(map(str, range(len(names))))
    return numbers if list(names) == [f"LABEL_{number}" for number in numbers] else list(map(label_key, names))


def merged_labels(of_head: Sequence[str], of_file: Sequence[str]) -> list[str]:
    """A head's labels in their order, in the file's spelling where it has them, and then the file's new ones."""
    left = {label_key(name): name for name in of_file}
    kept = [
        left.pop(label_key(name) if label_key(name) in left else key, name)
        for name, key in zip(of_head, head_keys(of_head), strict=True)
    ]
    return [*kept, *left.values()]


def unnamed_numbers(place: str, names: Sequence[str]) -> InputError:
    return InputError(
        f"{place}: the labels are numbers, and the model's are {listed(names)}. Say what 0, 1 and so on stand for: if "
        f"they follow that order, give `labels` {' '.join(map(quote, names[:12]))}{' ...' if len(names) > 12 else ''}"
    )


class LabelIds:
    """Looks up a label's number, in any spelling."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.ids = {
            key: number for keys in (head_keys(names), map(label_key, names)) for number, key in enumerate(keys)
        }
        self.exact = {name: number for number, name in enumerate(names)}

    def get(self, label: str, place: str) -> int | None:
        """None for a label that is not among the names. A number that should stand for one of them is refused."""
        number = self.exact.get(label, self.ids.get(label_key(label)))
        if number is None and label_key(label).isdecimal() and not any(map(str.isdecimal, self.ids)):
            raise unnamed_numbers(place, self.names)
        return number

    def __call__(self, label: str, place: str) -> int:
        if (number := self.get(label, place)) is not None:
            return number
        raise self.refusal(label, place, "Correct it, or train on rows that have it.")

    def refusal(self, label: str, place: str, remedy: str) -> InputError:
        known = listed(self.names)
        return InputError(
            f"{place}: the label {label[:60]!r} is not among those that the model learns: {known}. {remedy}"
        )


def first_misspelling(
    strangers: Iterable[str], labels: Iterable[str], likeness: float = SLIP_LIKENESS
) -> tuple[str, str] | None:
    """A name that is one of the labels but for a slip, and that label. Names that differ in a number are no slips."""
    by_key = {label_key(label): label for label in labels}
    for name in itertools.islice(strangers, MOST_SPELLINGS_CHECKED):
        for key in difflib.get_close_matches(label_key(name), by_key, n=1, cutoff=likeness):
            is_negation = key.endswith(label_key(name)) or label_key(name).endswith(key)  # As "uninteresting" is.
            if re.findall(r"\d+", key) == re.findall(r"\d+", name) and not is_negation:
                return name, by_key[key]
    return None


def read_numbers(cells: Sequence[tuple[Row, str]], has_decimal_points: bool) -> list[float]:
    """A column's numbers. Whether a comma is the decimal mark is decided once, for all of them.

    A file `has_decimal_points` if it stores numbers as numbers, or parts its cells with commas.
    """
    texts = [re.sub(r"[\s']", "", text).replace("\u2212", "-") for _, text in cells]
    with_comma = [text for text in texts if "," in text]
    decimal_comma = not all(re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text) for text in with_comma)
    marked = [text for text in texts if not text.lstrip("-+").isdecimal()]
    for mark, name in [(",", "comma"), (".", "point")]:
        is_ambiguous = marked and all(re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}", text) for text in marked)
        if is_ambiguous and (mark == "," or not has_decimal_points):
            row, text = cells[texts.index(marked[0])]
            raise InputError(
                f"{row.place}: the {name} in {text!r} may mark decimals or thousands. For decimals, write this one as "
                f"{marked[0]}0. For thousands, remove the {name} from every number."
            )
    numbers = []
    for (row, typed), text in zip(cells, texts, strict=True):
        if not decimal_comma:
            text = text.replace(",", "")
        elif with_comma and re.fullmatch(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?", text):
            if "," not in text and not any("." in other for other in with_comma):
                raise InputError(f"{row.place}: the point in {typed!r} may mark decimals or thousands. Use one style.")
            text = text.replace(".", "")
        try:
            number = float(text.replace(",", ".").replace("_", "?"))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"{row.place}: the label {typed[:60]!r} is not a number. Correct it, or check `label`.")
        numbers.append(number)
    return numbers


@dataclass(frozen=True)
class LabelSet:
    """Which of `size` labels a row has. It takes room only for those."""

    size: int
    marked: tuple[int, ...]

    def __repr__(self) -> str:
        """As a list of floats. Stored digests are of this spelling."""
        numbers = ["0.0"] * self.size
        for number in self.marked:
            numbers[number] = "1.0"
        return f"[{', '.join(numbers)}]"


def as_matrix(rows: Sequence[LabelSet]) -> NDArray[np.bool_]:
    """[rows, labels]"""
    matrix = np.zeros((len(rows), rows[0].size), dtype=bool)
    for line, row in zip(matrix, rows, strict=True):
        line[list(row.marked)] = True
    return matrix


def read_label_sets(
    rows: list[Row], table: Table, columns: Sequence[str], known: Sequence[str], multi_label: bool | None
) -> list[list[str]]:
    """Each row's labels. `known` are the model's, if it has any yet. `multi_label` is None if nobody has said."""
    if len(columns) > 1:
        return [[name for name in columns if _is_marked(row, name, table)] for row in rows]
    (column,) = columns
    values = [as_structure(cell(row, column)) for row in rows]
    joined = {value.strip() for value in values if isinstance(value, str)}
    if separator := _separator(joined - set(known), table, multi_label):
        table.note(f"labels are separated by {separator!r}")
        values = [
            x.split(separator) if isinstance(x, str) and x.strip() and x.strip() not in known else x for x in values
        ]
    if any(isinstance(value, list) for value in values):
        if blank := [row for row, value in zip(rows, values, strict=True) if is_blank(value)]:
            raise InputError(f"{blank[0].place}: has no label in column {column!r}. Fill it in, or write [] for none.")
        values = _without_marks(values, rows, table, len(known))
    return [
        [label_text(item, row, column, table) for item in value if not is_blank(item)]
        if isinstance(value, list)
        else [label_text(value, row, column, table)]
        for row, value in zip(rows, values, strict=True)
    ]


def _without_marks(values: list[Any], rows: list[Row], table: Table, known_labels: int) -> list[Any]:
    """Turn lists such as [0, 1, 0], which mark labels by position, into lists of those positions."""
    lists = [value if isinstance(value, list) else [value] for value in values]
    keys = {text: label_key(text) for text in {str(item) for items in lists for item in items}}
    for row, items in zip(rows, lists, strict=True):
        if any(isinstance(item, float) and 0 < item < 1 for item in items):
            raise InputError(
                f"{row.place}: has a list of fractions, not of labels. Write the row's labels, or 1 and 0."
            )
    if not set(keys.values()) <= DIGIT_MARKS:
        return values
    width = len(lists[0])
    if uneven := [row for row, items in zip(rows, lists, strict=True) if len(items) != width]:
        if max(map(len, lists)) > 2:  # Too long for a list of the labels 0 and 1.
            raise InputError(
                f"{uneven[0].place}: has another number of marks than the first row's {width}. Correct it."
            )
        return values
    if width < 2 or width == 2 < known_labels:
        return values
    table.note(f"lists of {width} ones and zeros mark the labels 0 to {width - 1}")
    return [[n for n, item in enumerate(items) if MARKS[keys[str(item)]]] for items in lists]


def _separator(cells: set[str], table: Table, multi_label: bool | None) -> str | None:
    """A sign that joins labels. The commas in "Yes, very" and "2,5" do not, nor need the bar in "Sports|Golf"."""
    if multi_label is False:
        return None
    alone = set(map(label_key, cells))
    for separator in "|;,":
        split = {text: list(map(label_key, text.split(separator))) for text in sorted(cells)}
        if not (joined := {text: parts for text, parts in split.items() if len(parts) > 1}):
            continue
        if multi_label:
            return separator
        if separator == ",":
            are_decimals = all(re.fullmatch(r"-?\d+,(0|[27]?5)0*", text) for text in joined)
            if not are_decimals and any(len(alone.intersection(parts)) > 1 for parts in joined.values()):
                return separator
            continue
        places = defaultdict[str, set[int]](set)
        for parts in split.values():
            for place, part in enumerate(parts):
                places[part].add(place)
        # In a hierarchy, each name keeps its level.
        if any(len(found) > 1 for found in places.values()):
            return separator
        if max(Counter(part for parts in split.values() for part in parts).values()) > 1:
            raise InputError(
                f"{table.source}: {next(iter(joined))[:60]!r} may be several labels, or one class of a hierarchy. Give "
                "`multi_label` for several, or `multi_label`=False for one."
            )
    return None


def _is_marked(row: Row, column: str, table: Table) -> bool:
    mark = label_text(cell(row, column), row, column, table)
    if label_key(mark) not in MARKS:
        raise InputError(f"{row.place}: column {column!r} holds {mark[:40]!r}. With several `label`, use 1 and 0.")
    return MARKS[label_key(mark)]
