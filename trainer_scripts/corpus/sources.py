"""What a corpus is made of: files, folders, globs, a Hub data set or rows in memory."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from tokenization.errors import InputError

from ..files.columns import as_text, cell, is_paragraphs, text_column
from ..files.folders import MARK, PARTIAL
from ..files.in_memory import IN_MEMORY, Rows, located
from ..files.sources import FileSource, HubSource, check_readable, load_from_hub, path_and_part
from ..files.table import Table

PREPARED_RECORD = "prepared.json"
# A folder that holds one of these is a model, a tokenizer or prepared data.
OUTPUT_MARKS: tuple[str, ...] = (PREPARED_RECORD, "tokenizer_config.json", "_work/run.json", "_work/finetune.json")
OUTPUT_MARKS += ("_work/shrink.json", f"_work/scratch/{MARK}", f"{PARTIAL}/{MARK}")
IS_AN_OUTPUT = "a model, a tokenizer or prepared data"

Source = FileSource | HubSource


@dataclass
class Corpus:
    names: list[str] = field(default_factory=list)  # Safe to publish: no folders, only last components.
    sources: list[Source] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def size(self) -> int:
        """In bytes, as it is stored."""
        return sum(x.dataset.data.nbytes if isinstance(x, HubSource) else x.path.stat().st_size for x in self.sources)

    def digest(self) -> str:
        """A hash of the content, wherever it lies and whatever it is called."""
        digest = xxhash.xxh3_128()
        for source in self.sources:
            if isinstance(source, HubSource):
                for rows in source.dataset.with_format("arrow").iter(256):
                    digest.update(ascii(rows.to_pydict()).encode())
            else:
                with source.path.open("rb") as stream:
                    while chunk := stream.read(1 << 22):
                        digest.update(chunk)
                digest.update((source.part or "").encode())
            digest.update(b"\0")
        return digest.hexdigest()


def find_corpus(arguments: Sequence[str | Table], text: str | None = None) -> Corpus:
    """Sources in the order given, and within a folder or a glob in the order of their names."""
    corpus, seen = Corpus(), set[Path]()
    for argument in arguments:
        if isinstance(argument, Table):
            corpus.names.append(IN_MEMORY)
            corpus.sources.append(_in_memory(argument, text))
            continue
        path, part = path_and_part(argument)
        if part and path.exists():
            check_readable(path)
            corpus.names.append(f"{path.name}@{part}")
            corpus.sources.append(FileSource(path, found_in_folder=False, part=part))
            continue
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        corpus.names.append(path.resolve().name if matches else argument)
        if not matches:
            corpus.sources.append(source := load_from_hub(argument, ["train"]))
            corpus.skipped += [f"{argument}: the {name} split" for name in source.other_splits if "@" not in argument]
        elif (path / PREPARED_RECORD).exists():
            raise InputError(
                f"{path} is prepared data, which only pretraining takes, and alone. Name the text instead."
            )
        for match in matches:
            if match != path and (output := _output_around(match, path)):
                if (note := f"{output}: {IS_AN_OUTPUT}") not in corpus.skipped:
                    corpus.skipped.append(note)
                continue
            for file in _files_under(match, corpus.skipped, seen):
                corpus.sources.append(FileSource(file, found_in_folder=file != path))
    if not corpus.sources:
        reason = f" ({corpus.skipped[0]})" if corpus.skipped else ""
        raise InputError(
            f"{', '.join(map(str, arguments))}: no files to read{reason}. Name the files that hold your text."
        )
    return corpus


def corpus_arguments(given: Sequence[Rows]) -> list[str | Table]:
    arguments: list[str | Table] = []
    for rows in given:
        arguments += paths_in(rows) or [located(rows, "corpus")]
    if not arguments:
        raise InputError("There is no corpus. Give a file, a folder, a Hub name or a list of texts.")
    return arguments


def paths_in(rows: Rows) -> list[str]:
    """The paths in a list of strings, if most look like paths. Otherwise they are texts, and this gives none."""
    is_list = isinstance(rows, list | tuple) and all(isinstance(x, str | os.PathLike) for x in rows)
    return list(map(os.fspath, rows)) if is_list and 2 * sum(map(_looks_like_a_path, rows)) >= len(rows) else []


def _looks_like_a_path(name: Any) -> bool:
    return not isinstance(name, str) or os.path.lexists(name) or bool(re.fullmatch(r"[!-~]+[./][\w*]+", name))


def _in_memory(table: Table, text: str | None) -> HubSource:
    """A table's texts as a `Dataset`, which worker processes can read."""
    import datasets

    column = text_column(table, text)
    rows = table.column_rows(column) if table.column_rows else table.rows()
    texts = ["\n".join(x) if is_paragraphs(x := cell(row, column)) else as_text(x, row, column) for row in rows]
    return HubSource(IN_MEMORY, datasets.Dataset.from_dict({column: texts}), "", [], IN_MEMORY)


def _is_an_output(folder: Path) -> bool:
    return folder.is_dir() and any((folder / mark).exists() for mark in OUTPUT_MARKS)


def _output_around(match: Path, pattern: Path) -> Path | None:
    """The outermost of our output folders that a glob has led into."""
    found = (folder for folder in [*reversed(match.parents), match] if folder not in pattern.parents)
    return next(filter(_is_an_output, found), None)


def _files_under(path: Path, skipped: list[str], seen: set[Path]) -> Iterator[Path]:
    if (resolved := path.resolve()) in seen:
        return
    seen.add(resolved)
    if not path.is_dir():
        check_readable(path)
        yield path
        return
    for entry in sorted(path.iterdir()):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            skipped.append(f"{entry}: hidden")
        elif entry.match("~$*.xls[xm]"):
            skipped.append(f"{entry}: Excel's lock on an open workbook")
        elif _is_an_output(entry):
            skipped.append(f"{entry}: {IS_AN_OUTPUT}")
        else:
            yield from _files_under(entry, skipped, seen)
