"""Reading the unlabelled texts, and the labelled rows that both models are scored on."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenization.errors import InputError

from ..checkpoints.card import public_name
from ..corpus.sources import find_corpus, paths_in
from ..files.columns import Columns, NoSuchColumnError
from ..files.in_memory import IN_MEMORY, Rows, located
from ..files.lines import BinaryFileError, unpacked_size
from ..files.opening import STANDARD_INPUT
from ..files.sources import FileSource, path_and_part
from ..files.table import NoRowsError
from ..settings import ShrinkSettings
from ..tasks.shared.examples import Example, texts_of
from ..tasks.shared.reader import InputRows
from .adapters import ModelAdapter

log = logging.getLogger(__name__)

LARGEST = 100_000_000  # Bytes of files, and characters. All is held in memory.
MOST_NAMED = 5
USUAL_COLUMN = "%s lacks the text column that was named, so its usual one is read."


def read_rows(settings: ShrinkSettings, adapter: ModelAdapter) -> tuple[list[Any], list[Example]]:
    """The texts' inputs, and the labelled examples. The column settings are for both, and need fit only one."""
    columns = Columns.of(settings)
    adapter.reader.check_roles(columns)
    if settings.eval is None:
        if columns.label or settings.labels:
            raise InputError("`label` and `labels` are for the rows of `eval`. Give that, or leave them out.")
        return _read_texts(settings, adapter, needs_columns=True), []
    try:
        scored, eval_has_them = adapter.labelled(located(settings.eval, "eval"), columns, settings), True
    except NoSuchColumnError:
        scored, eval_has_them = adapter.labelled(located(settings.eval, "eval"), _unnamed(columns), settings), False
        log.info(USUAL_COLUMN, name_of(settings.eval))
    return _read_texts(settings, adapter, needs_columns=not eval_has_them), scored


def _read_texts(settings: ShrinkSettings, adapter: ModelAdapter, needs_columns: bool) -> list[Any]:
    sources, skipped = _sources(settings.texts)
    rows, blank, characters = list[Any](), 0, 0
    for source in sources:
        is_file = isinstance(source, FileSource)
        try:
            found = _opened(settings, adapter, str(source) if is_file else source, needs_columns)
        except (NoRowsError, BinaryFileError) as error:
            if not (is_file and source.found_in_folder):
                raise
            skipped.append(f"{source}: {'empty' if isinstance(error, NoRowsError) else 'binary'}")
            continue
        for _, inputs in found.each():
            if inputs is None:
                blank += 1
                continue
            rows.append(inputs)
            characters += sum(map(len, texts_of(inputs)))
            if characters > LARGEST:
                raise _too_large(settings.texts)
    if skipped:
        more = f"; and {len(skipped) - MOST_NAMED:,} more" if len(skipped) > MOST_NAMED else ""
        log.warning(f"passed over {'; '.join(skipped[:MOST_NAMED])}{more}.")
    log.info(
        f"{name_of(settings.texts)}: {len(rows):,} rows with text" + (f", and {blank:,} without." if blank else ".")
    )
    return rows


def _opened(settings: ShrinkSettings, adapter: ModelAdapter, source: Rows, needs_columns: bool) -> InputRows:
    columns = Columns.of(settings)
    try:
        return adapter.reader.input_rows(source, columns, settings.encoding, split="train")
    except NoSuchColumnError:
        if needs_columns:
            raise
    rows = adapter.reader.input_rows(source, _unnamed(columns), settings.encoding, split="train")
    log.info(USUAL_COLUMN, name_of(source))
    return rows


def _unnamed(columns: Columns) -> Columns:
    return replace(columns, text=None, text_pair=None, choices=None)


def _sources(texts: Rows) -> tuple[list[Rows], list[str]]:
    """The files or rows that `texts` stands for, and what was passed over in a folder."""
    names = [os.fspath(texts)] if isinstance(texts, str | os.PathLike) else paths_in(texts)
    sources, skipped, size = list[Rows](), list[str](), 0
    for name in names:
        if name in STANDARD_INPUT:
            raise InputError("A run cannot be resumed from standard input. Save the texts to a file.")
        path = path_and_part(name)[0]
        if path.is_dir() or ("*" in name and not path.exists()):
            corpus = find_corpus([name])
            sources, skipped = sources + corpus.sources, skipped + corpus.skipped
            size += sum(unpacked_size(x.path, LARGEST) for x in corpus.sources if isinstance(x, FileSource))
        else:
            sources.append(name)
            size += unpacked_size(path, LARGEST) if path.is_file() else 0
        if size > LARGEST:
            raise _too_large(texts)
    return sources or [texts], skipped


def _too_large(texts: Rows) -> InputError:
    return InputError(f"{name_of(texts)} has over {LARGEST / 1e6:g} MB of text, the limit here. Give a sample of it.")


def name_of(rows: Rows) -> str:
    """A name for the rows that is safe to publish."""
    if isinstance(rows, str | os.PathLike):
        return Path(rows).name if "*" in os.fspath(rows) else public_name(os.fspath(rows))
    return ", ".join(map(name_of, paths_in(rows)[:MOST_NAMED])) or IN_MEMORY
