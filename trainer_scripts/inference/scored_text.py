"""Reading what a masked-LM model is scored on: minimal pairs, or else a corpus."""

import glob
import logging
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from tokenization.errors import InputError

from ..corpus.sources import find_corpus
from ..corpus.text import CorpusOptions, read_corpus
from ..files.columns import normalized_name, text_in
from ..files.opening import STANDARD_INPUT, TableOptions, open_table
from ..files.table import NoRowsError, Table
from ..tasks.shared.reader import SPLITS, RowList, whole
from .language_scores import WordInContext, sample_words

log = logging.getLogger(__name__)

PAIR_COLUMNS = ("sentence_good", "sentence_bad")


def read_pairs(source: str | Table, encoding: str | None) -> RowList[list[str]] | None:
    """Each row's good and bad sentence. None if the source has neither column."""
    if source in STANDARD_INPUT:
        raise InputError("Text to score on cannot come from standard input. Save it to a file.")
    if isinstance(source, str) and (Path(source).is_dir() or (glob.has_magic(source) and not Path(source).exists())):
        return _pairs_in_files(source, encoding)
    pairs = _pairs_in_table(source, encoding)
    if pairs:
        log.info(f"{source.source if isinstance(source, Table) else source}: {len(pairs):,} {pairs.assumed[0]}")
    return pairs


def _pairs_in_files(pattern: str, encoding: str | None) -> RowList[list[str]] | None:
    """The pairs of all the tables in a folder or a glob. Its other files, such as a README, are left out."""
    pairs, others = RowList[list[str]](assumed=[]), []
    for file in find_corpus([pattern]).sources:
        found = None
        if file.format != "text":
            with suppress(NoRowsError):
                found = _pairs_in_table(str(file), encoding)
        if found:
            pairs += found
            pairs.assumed += [note for note in found.assumed if note not in pairs.assumed]
        else:
            others.append(f"skipped {file}: no minimal pairs")
    if not pairs:
        return None
    pairs.assumed += others
    log.info(f"{pattern}: {len(pairs):,} {'; '.join(pairs.assumed[:5])}")
    return pairs


def _pairs_in_table(source: str | Table, encoding: str | None) -> RowList[list[str]] | None:
    wanted = list(map(normalized_name, PAIR_COLUMNS))
    options = TableOptions(
        encoding,
        lambda cells: not set(wanted).isdisjoint(map(normalized_name, cells)),
        lambda _: False,
        SPLITS["evaluate"],
    )
    table = open_table(source, options)
    present = {normalized_name(name): name for name in table.columns}
    if not (columns := [present[name] for name in wanted if name in present]):
        if {"good", "bad"} == set(present):
            raise InputError(
                f"{table.source}: if these are minimal pairs, name the columns {' and '.join(PAIR_COLUMNS)}. "
                "To score one column as running text, name it with `text`."
            )
        return None
    if len(columns) < len(wanted):
        raise InputError(f"{table.source}: has {columns[0]!r} alone. Minimal pairs need {' and '.join(PAIR_COLUMNS)}.")
    pairs = RowList[list[str]](assumed=[f"minimal pairs from the columns {columns[0]!r} and {columns[1]!r}"])
    for row in table.rows():
        pairs.append([whole(text_in(row, name).strip(), row) for name in columns])
        if not all(pairs[-1]):
            raise InputError(f"{row.place}: lacks one of its two sentences. Fill it in, or remove the row.")
    return pairs


def read_words(source: str | Table, text: str | None, encoding: str | None, nfc: bool) -> RowList[WordInContext]:
    """A fixed sample of the words of a corpus, which is read as `pretrain` reads it."""
    corpus = find_corpus([source], text)
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(read_corpus(corpus, CorpusOptions(text, encoding, nfc=nfc), Path(scratch))) as read,
    ):
        notes = [*read.report["assumed"], *(f"skipped {what}" for what in read.report["skipped"])]
        log.info("; ".join(notes))
        return RowList(sample_words(read.shuffled_passages()), notes)
