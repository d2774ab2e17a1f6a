"""Labels as people type them: words in any letter case, and numbers with a decimal comma."""

import math
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tokenization.errors import InputError
from tokenization.tables.columns import is_blank, listed
from tokenization.tables.json_rows import without_half_pairs
from tokenization.tables.rows import Row, Table

TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean|summe|gesamt|итого|合计)[:.]?", re.IGNORECASE)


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
        f"they follow that order, give `labels` {shlex.join(names[:12])}{' ...' if len(names) > 12 else ''}"
    )


class LabelIds:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.ids = {
            key: number for keys in (head_keys(names), map(label_key, names)) for number, key in enumerate(keys)
        }
        self.exact = {name: number for number, name in enumerate(names)}

    def __call__(self, label: str, place: str) -> int:
        if (number := self.exact.get(label, self.ids.get(label_key(label)))) is not None:
            return number
        if label_key(label).isdecimal() and not any(map(str.isdecimal, self.ids)):
            raise unnamed_numbers(place, self.names)
        raise InputError(
            f"{place}: the label {label[:60]!r} is not among those that the model learns: {listed(self.names)}. "
            "Correct it, or train on rows that have it."
        )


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
