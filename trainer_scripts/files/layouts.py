"""Layouts that a file's content shows and its name does not: those that we read, and those that we refuse."""

import html
import itertools
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenization.errors import InputError

from .columns import as_structure
from .json_rows import Record
from .lines import LONGEST_RECORD, BinaryFileError, read_lines, too_long
from .sources import TASK_SUFFIXES, FileSource
from .table import Row

WIKI = "WikiExtractor"
WIKI_START = re.compile(r'<doc( \w+="[^\n]*")+>\s*')
WIKI_FIELD = re.compile(r'(\w+)="(.*?)"(?= \w+="|>\s*$)')
LABEL_AFTER_AT = re.compile(r".+@([\w-]+)\s*")  # As in the Financial PhraseBank.
LABEL_FIRST = re.compile(r"([A-Z]+:[a-z]+) .+\s*")  # As in TREC.

CONVERT = 'docs/data.md has a few lines that convert it, under "Other layouts".'
BRAT, BRAT_REMEDY = (
    "BRAT's standoff format",
    f"{CONVERT} To pretrain or shrink on its texts, give the .txt files alone.",
)
STUDIO = "Label Studio's export"
# How a file of a layout that we do not read begins, with its name and what to do.
OPENINGS = {
    r"(?i)@relation\s": ("Weka's ARFF", CONVERT),
    r"T\d+\t\S+ \d+ \d+(;\d+ \d+)*\t": (BRAT, BRAT_REMEDY),
    r"#FORMAT=WebAnno": ("WebAnno's TSV", "Export it again, as CoNLL 2002 or CoNLL-U."),
}
# Formats that hold rows, and that another library reads. A corpus takes the first kind as text, and skips the second.
MARKUP = {".xml": "XML", ".xmi": "XML", ".yml": "YAML", ".yaml": "YAML"}
BINARY = {".spacy": "spaCy's DocBin", ".arrow": "Arrow", ".feather": "Arrow", ".pkl": "a pickle", ".pickle": "a pickle"}
BINARY |= {".sqlite": "SQLite", ".sqlite3": "SQLite", ".dta": "Stata's format", ".sav": "SPSS's format"}
SAVE_AS_TABLE = "Load it with a library that reads it, and save its rows as CSV or JSON Lines."


def not_read(place: object, layout: str, remedy: str = CONVERT) -> InputError:
    return InputError(f"{place} is in a layout that is not read here: {layout}. {remedy}")


def format_of(path: Path, encoding: str | None) -> str:
    """The format that the file's name gives, unless its first lines are records."""
    named = FileSource(path, False).format
    if named in ("Parquet", "Excel", "JSON", "JSON Lines"):
        return named
    lines = first_lines(path, encoding, 2)
    if lines and lines[0].startswith("%"):  # ARFF's comments.
        check_opening(next((x for x in read_lines(path, encoding) if x.strip() and x[0] != "%"), ""), path)
    for line in lines:
        check_opening(line, path)
    if lines and WIKI_START.fullmatch(lines[0]):
        return WIKI
    if lines and all(map(_is_an_object, lines)):
        return "JSON Lines" if len(lines) > 1 else "JSON"
    return "JSON" if re.match(r'\s*\[\s*\{\s*("|$)', "".join(line[:100] for line in lines)) else named


def format_of_rows(path: Path, encoding: str | None) -> str:
    """As `format_of`, where the file must hold rows, and is not just any text."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers", ".xlsb"):
        raise InputError(f"{path} is in a spreadsheet format that cannot be read here. Save it as .xlsx or CSV.")
    if suffix in BINARY:
        raise BinaryFileError(str(not_read(path, BINARY[suffix], SAVE_AS_TABLE)))
    form = format_of(path, encoding)
    if form == "text" and suffix in MARKUP:
        raise not_read(path, MARKUP[suffix], SAVE_AS_TABLE)
    return form


def check_opening(line: str, source: object) -> None:
    """Refuse a layout that shows in one of a file's first lines."""
    for pattern, (layout, remedy) in OPENINGS.items():
        if re.match(pattern, line):
            raise not_read(source, layout, remedy)


def folder_for_a_file(folder: Path) -> InputError:
    """The error for a folder where a file of rows is needed. It says what the folder holds."""
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        remedy = "Open it with datasets.load_from_disk, and save one split with to_parquet."
        return not_read(folder, "a data set that was saved to disk", remedy)
    found = (path for pattern in ("[!.]*", "[!.]*/[!.]*", "[!.]*/[!.]*/[!.]*") for path in folder.glob(pattern))
    files = list(itertools.islice(filter(Path.is_file, found), 1000))
    if any(path.suffix == ".ann" for path in files):
        return not_read(folder, BRAT)
    if tables := [x for x in files if FileSource(x, True).format != "text" or x.suffix in TASK_SUFFIXES]:
        return InputError(f"{folder} is a folder. Name the file in it that holds the rows, such as {min(tables)}.")
    if not files:
        return InputError(f"{folder} is a folder without files. Name the file that holds the rows.")
    if sum(path.parent != folder for path in files) > sum(path.parent == folder for path in files):
        return not_read(folder, "a folder for each class")
    return InputError(
        f"{folder} is a folder. Name the file in it that holds the rows. If each file is a text, {CONVERT}"
    )


def check_record(item: object, source: str) -> None:
    """Refuse a JSON file whose first record is a task of Label Studio, which keeps its text one level down."""
    if isinstance(item, dict) and isinstance(item.get("data"), dict) and isinstance(item.get("annotations"), list):
        raise not_read(source, STUDIO)


def check_label(row: Row, column: str) -> None:
    """Refuse a cell in which an annotation tool has nested the labels."""
    if not isinstance(value := as_structure(row.values.get(column)), dict) or not value:
        return
    if "choices" in value:
        raise not_read(f"{row.place}: column {column!r}", f"{STUDIO} of several choices")
    if "cats" in value or all(isinstance(share, int | float) for share in value.values()):
        raise not_read(f"{row.place}: column {column!r}", "spaCy's cats, with a number for each label")


def first_lines(path: Path, encoding: str | None, count: int) -> list[str]:
    """The first lines of a file that are not blank."""
    return list(itertools.islice(filter(str.strip, read_lines(path, encoding)), count))


def wiki_records(lines: Iterable[str], source: str) -> Iterator[Record]:
    """Each article between <doc ...> and </doc>, with the fields of its first line."""
    numbered = enumerate(lines, start=1)
    for number, opening in numbered:
        if not opening.strip():
            continue
        if not WIKI_START.fullmatch(opening):
            raise InputError(f"{source}, line {number}: is outside any <doc> element. Remove it.")
        body, size = list[str](), 0
        for _, line in numbered:
            if line.strip() == "</doc>":
                break
            body.append(line)
            if (size := size + len(line)) > LONGEST_RECORD:
                raise too_long(f"{source}, line {number}", "Look for a missing </doc>.")
        else:
            raise InputError(f"{source}, line {number}: this <doc> is never closed. Copy the file again.")
        fields = {name: html.unescape(value) for name, value in WIKI_FIELD.findall(opening)}
        yield f"line {number}", fields | {"text": "".join(body).strip()}


def check_labels_are_in_a_column(path: Path, lines: list[str]) -> None:
    """Refuse the layouts that join a label to its text, with the command that parts them."""
    file = shlex.quote(str(path))
    for pattern, layout, program, flags in [
        (LABEL_AFTER_AT, "each label after an @", r"s/@([^@]*)$/\t\1/", "`text` 1 `label` 2"),
        (LABEL_FIRST, "each label before the first space, as TREC does", r"s/ /\t/", "`text` 2 `label` 1"),
    ]:
        labels = [match[1] for match in map(pattern.fullmatch, lines) if match]
        if len(labels) == len(lines) > len(set(labels)) and not all("\t" in line for line in lines):
            raise InputError(
                f"{path} has {layout}, a layout that is not read here. Run: LC_ALL=C sed -E '{program}' {file} > "
                f"rows.tsv\nThen give rows.tsv, with {flags}."
            )


def no_labels(path: Path) -> InputError:
    """The error for plain lines where labelled rows are needed. The labels may be in a second file."""
    twin = path.with_name(re.sub("text", "labels", path.name))
    labels = shlex.quote(str(twin)) if twin != path and twin.is_file() else "LABELS"
    return InputError(
        f"{path} has plain lines, and no column of labels. If a second file has a label for each line, run: paste "
        f"{shlex.quote(str(path))} {labels} > rows.tsv\nThen give rows.tsv, with `text` 1 `label` 2."
    )


def _is_an_object(line: str) -> bool:
    try:
        return bool(re.match(r'\s*\{\s*"', line) and json.loads(line, strict=False))
    except (ValueError, RecursionError):
        return False
