"""Opening a file of rows, whatever its format, for a corpus or a task."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenization.errors import InputError, needs_full_install

from .columns import TEXT_NAMES, is_paragraphs, normalized_name
from .delimited import SAMPLE_ROWS, DelimitedFile, find_start
from .json_rows import Record, is_json_lines, items_of, numbered_items, parse_lines, read_document, split_of
from .layouts import (
    WIKI,
    WIKI_START,
    check_labels_are_in_a_column,
    check_opening,
    check_record,
    first_lines,
    folder_for_a_file,
    format_of_rows,
    no_labels,
    wiki_records,
)
from .lines import STREAM, encoding_named, read_lines
from .sources import HubSource, check_readable, load_from_hub, path_and_part
from .table import ROWS_AT_ONCE, Row, Table

if TYPE_CHECKING:
    import datasets

STANDARD_INPUT = ("-", "/dev/stdin")
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")
Cells = tuple[int, list[Any]]


@dataclass(frozen=True)
class TableOptions:
    """How to read a table, and what its reader knows of the columns."""

    encoding: str | None
    is_header: Callable[[list[str]], bool]  # Whether the caller recognises a row as naming the columns.
    by_number: Callable[[list[str]], bool]  # Given a first row that it does not recognise, whether that is data.
    splits: Sequence[str] = ("train",)  # Which split of a Hub data set, in order of preference.
    unnest: Callable[[object], Iterable[Record] | None] = lambda document: None  # For JSON of a known layout.
    keeps_blank_rows: bool = False  # So that each result stays beside its row.
    lists_are_rows: bool = False  # Whether a JSON list holds a row's cells, and not one text's words or paragraphs.

    def __post_init__(self) -> None:
        encoding_named(self.encoding)


def table_format(argument: str | Table, encoding: str | None) -> str:
    if isinstance(argument, Table):
        return argument.form
    path, _ = path_and_part(argument)
    if argument in STANDARD_INPUT:
        return STREAM
    if not path.exists():
        return "Hub data set"
    if path.is_dir():
        raise folder_for_a_file(path)
    check_readable(path)
    return format_of_rows(path, encoding)


def open_table(argument: str | Table, options: TableOptions, form: str | None = None, labelled: bool = False) -> Table:
    """Open a file, standard input or a Hub data set. Plain text gives a row for each line, blank ones too."""
    if isinstance(argument, Table):
        return argument
    form, (path, part) = form or table_format(argument, options.encoding), path_and_part(argument)
    if form == STREAM:
        return _of_stream(options)
    if form == HubSource.format:
        return of_hub(load_from_hub(argument, options.splits))
    if form == "Parquet":
        return _of_parquet(path)
    if form in ("JSON", "JSON Lines"):
        return _of_json(path, part, form, options)
    if form == "Excel":
        return _of_excel(path, part, options)
    lines, source = partial(read_lines, path, options.encoding), str(path)
    if form == WIKI:
        return Table(source, form, [], lambda: _of_records(wiki_records(lines(), source), source))
    start = first_lines(path, options.encoding, SAMPLE_ROWS)
    if form == "text" and start and FASTTEXT_LABEL.match(start[0]):
        return Table(source, "fastText", [], lambda: _of_fasttext(_of_lines(lines(), source), options))
    if labelled:
        check_labels_are_in_a_column(path, start)
    elif form == "text" and not _opens_with_a_header(start, options):
        return Table(source, form, ["text"], lambda: _of_lines(lines(), source))
    # Excel saves tab-separated rows as .txt.
    file = DelimitedFile.open(path, options.encoding, "," if form == "CSV" else "\t", options.is_header)
    if form == "text" and start and not file.is_a_table():
        raise no_labels(path)
    from_the_top = replace(file, headerless=True)
    file = from_the_top if options.by_number(from_the_top.start()[1]) else file
    table = _of_cells(path, "TSV" if form == "text" else form, file.rows, file.start(), options, [])
    table.delimiter = file.delimiter
    return table


def _of_lines(lines: Iterable[str], source: str) -> Iterator[Row]:
    return (Row(f"{source}, line {n}", {"text": line.removesuffix("\n")}) for n, line in enumerate(lines, start=1))


def _of_fasttext(lines: Iterable[Row], options: TableOptions) -> Iterator[Row]:
    for row in lines:
        if (line := row.values["text"]).strip() or options.keeps_blank_rows:
            labels = FASTTEXT_LABEL.findall(line) or None
            yield Row(row.place, {"text": FASTTEXT_LABEL.sub("", line), "label": labels})


def _of_stream(options: TableOptions) -> Table:
    """Plain lines, or records if the first line opens one. Nothing is read ahead of the first row."""
    lines = read_lines(None, options.encoding)
    first = next(lines, "")
    check_opening(first, STREAM)
    lines = itertools.chain([first] if first else [], lines)
    if re.match(r'\s*\{\s*"', first):
        form, rows = "JSON Lines", _of_records(parse_lines(lines, STREAM), STREAM)
    elif WIKI_START.fullmatch(first):
        form, rows = WIKI, _of_records(wiki_records(lines, STREAM), STREAM)
    else:
        form, rows = "text", _of_lines(lines, STREAM)
    sample = list(itertools.islice(rows, 1))
    table = Table(STREAM, form, [], lambda: itertools.chain(sample, rows), sample, is_stream=True)
    cells = re.split("[,;\t]", first.rstrip(), maxsplit=SAMPLE_ROWS)
    is_header = len(cells) > 1 and options.is_header(cells) and all(len(cell.split()) <= 1 for cell in cells)
    if form == "text" and (is_header or re.match(r'\s*\[\s*(\{\s*"|$)', first)):
        raise InputError(
            f"{STREAM} opens as a table does, and only lines are read there. Send JSON Lines, or name a file."
        )
    return table


def _opens_with_a_header(lines: list[str], options: TableOptions) -> bool:
    """Whether plain text is really a table. One usual name before a tab may be a first word, so more must agree."""
    cells = lines[0].split("\t") if lines else []
    if len(cells) < 2 or not options.is_header(cells):
        return False
    return all(options.is_header([cell]) for cell in cells) or 2 * sum("\t" in x for x in lines[1:]) > len(lines) - 1


def _of_excel(path: Path, sheet: str | None, options: TableOptions) -> Table:
    from .excel import as_sample, check_expansion, read_sheet  # openpyxl is slow to import.

    check_expansion(path)
    notes: list[str] = []
    read = partial(read_sheet, path, sheet, options.is_header, notes)
    sample = as_sample(read())
    first_line, first = find_start(sample, options.is_header, bool(sample) and options.by_number(sample[0][1]))
    width = max((len(cells) for number, cells in sample if number >= first_line), default=0)
    return _of_cells(path, "Excel", read, (first_line, first + [""] * (width - len(first))), options, notes)


def _of_cells(
    path: Path, form: str, read: Callable[[], Iterator[Cells]], start: Cells, options: TableOptions, notes: list[str]
) -> Table:
    first_line, first = start
    header = "certain" if options.is_header(first) else "none" if options.by_number(first) else "assumed"
    names = _distinct([""] * len(first) if header == "none" else first)
    unit = "row" if form == "Excel" else "line"
    if first_line > 1 and header != "none":
        notes.append(f"the table starts on {unit} {first_line}")

    def rows() -> Iterator[Row]:
        passed, blank_lines = 0, list[int]()
        for number, cells in read():
            is_blank = not any(str(cell).strip() for cell in cells)
            if number < first_line + (header != "none") and not (header == "none" and is_blank):
                continue
            # Files joined with `cat` repeat their header.
            if is_blank := is_blank or (header != "none" and len(first) > 1 and cells == first):
                blank_lines.append(number)
            if not options.keeps_blank_rows and not is_blank:
                passed, blank_lines = passed + len(blank_lines), []
            elif options.keeps_blank_rows and cells:  # Empty lines at the end of a file are no rows.
                yield from (Row(f"{path}, {unit} {n}", dict.fromkeys(names, ""), is_typed=True) for n in blank_lines)
                blank_lines = []
            if not is_blank:
                beyond = {str(n): cell for n, cell in enumerate(cells, start=1) if n > len(names) and str(cell).strip()}
                named = dict(itertools.zip_longest(names, cells[: len(names)]))
                yield Row(f"{path}, {unit} {number}", named | beyond, is_typed=True)
        note = f"{passed:,} blank row(s) or repeated header(s) are passed over"
        if passed and note not in notes:
            notes.append(note)

    return Table(str(path), form, names, rows, header=header, notes=notes)


def _distinct(header: list[str]) -> list[str]:
    """A column without a name goes by its number, which is also added to a name that is taken."""
    names: list[str] = []
    for number, cell in enumerate(header, start=1):
        name = cell.strip() or str(number)
        while name in names:
            name = f"{name} ({number})"
        names.append(name)
    return names


def _of_json(path: Path, split: str | None, form: str, options: TableOptions) -> Table:
    source = f"{path}@{split}" if split else str(path)
    items = None
    if split or not is_json_lines(path, options.encoding, named_so=form == "JSON Lines"):
        document = split_of(read_document(path, options.encoding), split, path)
        items = list(options.unnest(document) or numbered_items(_objects_of(document, options.is_header)))

    def records() -> Iterable[Record]:
        return parse_lines(read_lines(path, options.encoding), source) if items is None else items

    first = next(iter(records()), ("", None))[1]
    check_record(first, source)
    if options.lists_are_rows and isinstance(first, list):
        return Table(source, form, [], lambda: _of_lists(records(), len(first), source), header="none")
    return Table(source, form, [], lambda: _of_records(records(), source))


def _of_lists(records: Iterable[Record], width: int, source: str) -> Iterator[Row]:
    for place, cells in records:
        if not isinstance(cells, list) or len(cells) != width:
            raise InputError(f"{source}, {place}: is not a list of {width} value(s), as the first row is. Correct it.")
        yield Row(f"{source}, {place}", {str(number): cell for number, cell in enumerate(cells, start=1)})


def _objects_of(document: object, is_header: Callable[[list[str]], bool]) -> list[Any]:
    if not isinstance(document, dict) or not document:
        return items_of(document)
    values = list(document.values())
    if not is_header(list(document)) or _is_an_envelope(document, is_header):
        return values if all(isinstance(value, dict) for value in values) else items_of(document)
    # A column under each key, as pandas writes by default, or else a single row.
    if all(isinstance(value, dict) for value in values):
        keys = dict.fromkeys(key for column in values for key in column)
        return [{name: column.get(key) for name, column in document.items()} for key in keys]
    if all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]


def _is_an_envelope(document: dict[str, Any], is_header: Callable[[list[str]], bool]) -> bool:
    """Whether a JSON object only wraps its rows, as a web service does: one list, beside a `message` or the like."""
    lists = [value for value in document.values() if isinstance(value, list) and value]
    usual = [normalized_name(name) for name in document if is_header([name]) and normalized_name(name) != "message"]
    if len(lists) != 1 or len(usual) > 1 or any(name in group for name in usual for group in TEXT_NAMES):
        return False
    return not usual or (isinstance(lists[0][0], dict) and is_header(list(lists[0][0])))


def _of_records(records: Iterable[Record], source: str) -> Iterator[Row]:
    for place, item in records:
        if not isinstance(item, dict | str | None) and not is_paragraphs(item):
            raise InputError(f'{source}, {place}: is not an object. Write each row like {{"text": "..."}}.')
        yield Row(f"{source}, {place}", item if isinstance(item, dict) else {"text": item})


def _of_parquet(path: Path) -> Table:
    with needs_full_install(f"{path} is Parquet, which"):
        from .parquet import open_parquet, read_batches

    def rows(*names: str) -> Iterator[Row]:
        with open_parquet(path) as file:
            if file is not None:
                yield from _of_batches(read_batches(file, names or file.schema_arrow.names, path), str(path))

    table = Table(str(path), "Parquet", [], rows, column_rows=rows)
    with open_parquet(path) as file:
        assert file is not None  # It has rows.
        table.schema = file.schema_arrow
    if len(table.schema) > len(table.columns):
        raise InputError(f"{path} has two columns of one name. Rename one.")
    if b"huggingface" in (table.schema.metadata or {}):
        with needs_full_install(str(path)):
            import datasets  # It wrote this file, and knows the classes' names.

        table.class_names = _class_names(datasets.Features.from_arrow_schema(table.schema))
    return table


def of_hub(source: HubSource) -> Table:
    name = "@".join(filter(None, [source.name.partition("@")[0], source.split]))
    return of_dataset(source.dataset, name, source.format)


def of_dataset(dataset: "datasets.Dataset", name: str, form: str) -> Table:
    """A `Dataset` as a table of its stored rows, whatever format it is set to show them in."""
    dataset = dataset.with_format("arrow")

    def rows(*names: str) -> Iterator[Row]:
        return _of_batches((dataset.select_columns(list(names)) if names else dataset).iter(ROWS_AT_ONCE), name)

    known = {"class_names": _class_names(dataset.features), "schema": dataset.data.schema}
    return Table(name, form, [], rows, column_rows=rows, **known)


def _of_batches(batches: Iterable[Any], source: str) -> Iterator[Row]:
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    return (Row(f"{source}, row {n}", values) for n, values in enumerate(rows, start=1))


def _class_names(features: "datasets.Features") -> dict[str, list[str]]:
    import datasets

    elements = {name: getattr(feature, "feature", feature) for name, feature in features.items()}
    return {name: list(kind.names) for name, kind in elements.items() if isinstance(kind, datasets.ClassLabel)}
