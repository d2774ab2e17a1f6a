"""Opening tagged text as a table with a row for each sentence or text, whichever tool wrote it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tokenization.tables.columns import as_structure, cell, is_blank, named, obvious, plain
from tokenization.tables.conll import open_conll
from tokenization.tables.lines import read_lines
from tokenization.tables.opening import TableReading, open_table, table_format
from tokenization.tables.rows import Row, Table

from .annotations import unnest_label_studio

CONLL_SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes"}
WORD_NAMES = ["tokens", "words", "form", "token", "word"]
SENTENCE_NAMES = {x + y for x in ("sentence", "sent") for y in ("", "id", "idx", "index", "no", "num", "number")}
GROUP_NAMES = SENTENCE_NAMES | {"id", "doc", "docid", "document", "documentid"}


def open_tagged(
    argument: str | Table, reading: TableReading, words: str | None, known_tags: Sequence[str] | None
) -> Table:
    """With `known_tags` the file need not be tagged, and they tell whether it is."""
    form, path = (
        table_format(argument, reading.encoding),
        Path(argument if isinstance(argument, str) else "").expanduser(),
    )
    if form in ("text", "TSV"):
        lines = [line for line in itertools.islice(read_lines(path, reading.encoding), 50) if line.strip()]
        is_tagged = known_tags is None or 2 * sum(_has_tag(line, known_tags) for line in lines) > len(lines)
        if CONLL_SUFFIXES & {x.lower() for x in path.suffixes} or (is_tagged and not _is_table(lines)):
            return open_conll(path, reading)
    table = open_table(argument, replace(reading, unnest=unnest_label_studio), form, labelled=known_tags is None)
    return _by_sentence(table if known_tags is not None else _accepted(table), words)


def _has_tag(line: str, tags: Sequence[str]) -> bool:
    fields = line.split()
    return len(fields) > 1 and (fields[-1] in tags or (fields[0].isdecimal() and "".join(fields[2:3]) in tags))


def _is_table(lines: list[str]) -> bool:
    """Whether it has a header with a sentence id, or lists in its cells."""
    header, *rows = [line.split("\t") for line in lines] or [[]]
    has_lists = any(
        x.lstrip('"').startswith(("['", '["', "[[", "[{")) and "]" in x for row in rows[:5] for x in row[1:]
    )
    return has_lists or (len(header) > 2 and not SENTENCE_NAMES.isdisjoint(map(plain, header)))


def _accepted(table: Table) -> Table:
    """Prodigy exports the rows that its annotator turned down, too."""
    if not all(row.values.get("answer") in ("accept", "reject", "ignore") for row in table.sample):
        return table
    if refused := [row.line for row in table.rows() if row.values.get("answer") != "accept"]:
        table.warnings.append(f"{len(refused):,} row(s) are not accepted and are left out, the first at {refused[0]}.")
    return replace(table, rows=lambda: (row for row in table.rows() if row.values.get("answer") == "accept"), sample=[])


def _by_sentence(table: Table, words: str | None) -> Table:
    """Join the rows of a table that has one for each word. A blank id is the one above it."""
    column = named(table, words) if words else obvious(table, [WORD_NAMES])
    cells = [as_structure(row.values.get(column or "")) for row in table.sample]
    if not column or table.is_stream or 2 * sum(isinstance(x, list) or " " in str(x) for x in cells) > len(cells):
        return table
    keys = [name for name in table.columns if plain(name) in GROUP_NAMES and name != column]
    # An id that changes with every row counts the words.
    keys = [key for key in keys if len({str(row.values.get(key)) for row in table.sample}) < len(table.sample)]
    keys = [key for key in keys if plain(key) != "id"] if SENTENCE_NAMES & set(map(plain, keys)) else keys
    if not keys:
        return table

    def sentences() -> Iterator[Row]:
        latest: dict[str, object] = {}

        def ids_of(row: Row) -> dict[str, object]:
            latest.update({key: row.values[key] for key in keys if not is_blank(row.values.get(key))})
            return dict(latest)

        filled = (row for row in table.rows() if not all(map(is_blank, row.values.values())))
        for ids, run in itertools.groupby(filled, ids_of):
            rows = list(run)
            values = {name: ids.get(name) if name in keys else [cell(x, name) for x in rows] for name in table.columns}
            yield Row(f"{table.source}, sentence at {rows[0].line}", values)

    table.note(f"a row is a word, and {keys[-1]!r} tells the sentences apart")
    return replace(table, rows=sentences, sample=[], schema=None, column_rows=None)
