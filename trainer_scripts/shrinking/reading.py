"""Reading the unlabelled texts, and the labelled rows that both models are scored on."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenization.errors import InputError

from ..checkpoints.card import public_name
from ..corpus.sources import find_corpus, paths_in
from ..files.columns import Columns, NoSuchColumnError
from ..files.in_memory import IN_MEMORY, Rows
from ..files.lines import BinaryFileError, unpacked_size
from ..files.opening import STANDARD_INPUT
from ..files.sources import FileSource, path_and_part
from ..files.table import NoRowsError
from ..tasks.shared.examples import Example, texts_of
from .adapters import ModelAdapter

log = logging.getLogger(__name__)

LARGEST = 100_000_000  # Bytes of files, and characters. All is held in memory.
MOST_NAMED = 5
USUAL_COLUMN = "%s lacks the text column that was named, so its usual one is read."


@dataclass(frozen=True)
class GivenRows:
    """The texts and the labelled rows, as the user gave them."""

    texts: Rows
    eval: Rows
    columns: Columns
    encoding: str | None
    labels: Sequence[str] | None

    def read(self, adapter: ModelAdapter) -> tuple[list[Any], list[Example]]:
        """The texts' inputs, and the labelled examples. The column settings are for both, and need fit only one."""
        adapter.reader.check_roles(self.columns)
        if self.eval is None and (self.columns.label or self.labels):
            raise InputError("`label` and `labels` are for the rows of `eval`. Give that, or leave them out.")
        scored, eval_has_them = list[Example](), self.eval is not None
        try:
            scored = adapter.labelled(self.eval, self.columns, self.encoding, self.labels) if eval_has_them else []
        except NoSuchColumnError:
            scored, eval_has_them = adapter.labelled(self.eval, self._unnamed, self.encoding, self.labels), False
            log.info(USUAL_COLUMN, name_of(self.eval))
        return self._read_texts(adapter, needs_columns=not eval_has_them), scored

    @property
    def _unnamed(self) -> Columns:
        return replace(self.columns, text=None, text_pair=None, choices=None)

    def _read_texts(self, adapter: ModelAdapter, needs_columns: bool) -> list[Any]:
        (sources, skipped), name = self._sources(), name_of(self.texts)
        rows, blank, characters = list[Any](), 0, 0
        for source in sources:
            is_file = isinstance(source, FileSource)
            try:
                inputs = self._inputs(adapter, str(source) if is_file else source, needs_columns)
            except (NoRowsError, BinaryFileError) as error:
                if not (is_file and source.found_in_folder):
                    raise
                skipped.append(f"{source}: {'empty' if isinstance(error, NoRowsError) else 'binary'}")
                continue
            for row in inputs:
                if row is None:
                    blank += 1
                    continue
                rows.append(row)
                if (characters := characters + sum(map(len, texts_of(row)))) > LARGEST:
                    raise self._too_large()
        if skipped:
            more = f"; and {len(skipped) - MOST_NAMED:,} more" if len(skipped) > MOST_NAMED else ""
            log.warning(f"passed over {'; '.join(skipped[:MOST_NAMED])}{more}.")
        log.info(f"{name}: {len(rows):,} rows with text" + (f", and {blank:,} without." if blank else "."))
        return rows

    def _inputs(self, adapter: ModelAdapter, source: Rows, needs_columns: bool) -> Iterator[Any]:
        try:
            rows = adapter.reader.input_rows(source, self.columns, self.encoding, split="train")
        except NoSuchColumnError:
            if needs_columns:
                raise
            rows = adapter.reader.input_rows(source, self._unnamed, self.encoding, split="train")
            log.info(USUAL_COLUMN, name_of(source))
        return (inputs for _, inputs in rows.each())

    def _sources(self) -> tuple[list[Rows], list[str]]:
        """The files or rows that `texts` stands for, and what was passed over in a folder."""
        names = [os.fspath(self.texts)] if isinstance(self.texts, str | os.PathLike) else paths_in(self.texts)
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
                raise self._too_large()
        return sources or [self.texts], skipped

    def _too_large(self) -> InputError:
        name = name_of(self.texts)
        return InputError(f"{name} has over {LARGEST / 1e6:g} MB of text, the limit here. Give a sample of it.")


def name_of(rows: Rows) -> str:
    """A name for the rows that is safe to publish."""
    if isinstance(rows, str | os.PathLike):
        return Path(rows).name if "*" in os.fspath(rows) else public_name(os.fspath(rows))
    return ", ".join(map(name_of, paths_in(rows)[:MOST_NAMED])) or IN_MEMORY
