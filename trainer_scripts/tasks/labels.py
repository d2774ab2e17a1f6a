"""Labels as people type them: words in any letter case, and numbers with a decimal comma."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tokenization.errors import InputError
from tokenization.tables.columns import is_blank, listed
from tokenization.tables.json_rows import without_half_pairs
from tokenization.tables.rows import Row, Table


def missing_label(row: Row, column: str) -> InputError:
    return InputError(f"{row.place}: has no label in column {column!r}. Fill it in, or remove the row.")


def label_text(value: object, row: Row, column: str, table: Table) -> str:
    if (names := table.class_names.get(column)) and type(value) is int:
        value = names[value] if 0 <= value < len(names) else None  # Test splits hide their labels as -1.
    if is_blank(value):
        raise missing_label(row, column)
    if isinstance(value, list | dict):
        raise InputError(f"{row.place}: column {column!r} holds a {type(value).__name__}, not a label. Check `label`.")
    return str(value).lower() if isinstance(value, bool) else without_half_pairs(str(value)).strip()


def label_key(label: str) -> str:
    """Equal for spellings of one label. pandas writes 1 as 1.0, but 007 is not 7, and 1,000 is not 1."""
    folded = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"^(-?\d+)[.,](0|00|0000+)$|(?<=\w)\.$", r"\1", folded)


def collect_labels(labels: Iterable[str], notes: list[str]) -> list[str]:
    """The distinct labels in order, each in its commonest spelling."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for label in labels:
        spellings[label_key(label)][label] += 1
    if merged := [" = ".join(map(repr, forms)) for forms in spellings.values() if len(forms) > 1]:
        notes.append(f"taken as one label: {'; '.join(merged[:5])}{' and more' if merged[5:] else ''}")
    numeric = all(re.fullmatch(r"-?\d+(\.\d+)?", key) for key in spellings)
    keys = sorted(spellings, key=lambda key: (float(key) if numeric else 0, key))
    return [
        min(spellings[key], key=lambda form: (-spellings[key][form], len(form), form.isupper(), form)) for key in keys
    ]


class LabelIds:
    def __init__(self, names: Sequence[str], by_index: bool = False) -> None:
        """With `by_index`, 0 and 1 also stand for the first and the second label, as in GLUE's files."""
        self.names = names
        by_index = by_index and not any(name.isdecimal() for name in names)  # Of "1" to "5", 1 is the first.
        self.ids = {str(number): number for number in range(len(names))} if by_index else {}
        self.ids |= {label_key(name): number for number, name in enumerate(names)}
        self.exact = {name: number for number, name in enumerate(names)}

    def __call__(self, label: str, place: str) -> int:
        number = self.exact.get(label, self.ids.get(label_key(label)))
        if number is None:
            raise InputError(
                f"{place}: the label {label[:60]!r} is not among those that the model learns: {listed(self.names)}. "
                "Correct it, or train on rows that have it."
            )
        return number


def read_numbers(cells: Sequence[tuple[Row, str]], delimiter: str | None) -> list[float]:
    """A column's numbers. Whether a comma is the decimal mark is decided once, for all of them."""
    texts = [re.sub(r"[\s']", "", text).replace("\u2212", "-") for _, text in cells]
    with_comma = [text for text in texts if "," in text]
    decimal_comma = not all(re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text) for text in with_comma)
    marked = [text for text in texts if not text.lstrip("-+").isdecimal()]
    for mark, name in [(",", "comma"), (".", "point")]:
        if marked and all(re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}", text) for text in marked):
            if delimiter == ";" and len(marked) == len(texts):  # A spreadsheet's three fixed decimals.
                decimal_comma = mark == ","
            elif mark == "," or delimiter == ";":
                row, text = cells[texts.index(marked[0])]
                raise InputError(
                    f"{row.place}: the {name} in {text!r} may mark decimals or thousands. Write it like 1234.5."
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
