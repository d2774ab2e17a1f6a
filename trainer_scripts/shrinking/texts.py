"""The unlabelled texts: those that the student learns from, and those that it is compared on."""

import logging
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenization.corpus.sources import find_corpus
from tokenization.errors import InputError
from tokenization.tables.columns import Columns, listed
from tokenization.tables.in_memory import IN_MEMORY, Rows
from tokenization.tables.opening import STANDARD_INPUT, path_and_sheet
from tokenization.tables.sources import FileSource

from ..checkpoints.card import public_name
from ..inference.batching import CHUNK_ROWS, in_chunks
from .subjects import Subject, strings_in

log = logging.getLogger(__name__)

LARGEST = 100_000_000  # Bytes of files, and characters. All is held in memory.
HELD_OUT_SHARE, MOST_HELD_OUT, MOST_HELD_OUT_TOKENS = 0.05, 500, 16_000
FEWEST = 10
Ids = NDArray[np.int32]


@dataclass(frozen=True)
class GivenRows:
    texts: Rows
    eval: Rows
    columns: Columns
    encoding: str | None

    @property
    def name(self) -> str:
        return public_name(os.fspath(self.texts)) if isinstance(self.texts, str | os.PathLike) else IN_MEMORY


@dataclass(frozen=True)
class Texts:
    rows: list[Any]  # As they were read. An item is what the model takes at once: a row, a part of one, or several.
    trained: list[Any]
    held_out: list[Any]
    sequences: list[Ids]  # Of the trained items.
    held_out_sequences: list[Ids]
    digest: str

    @property
    def mean_length(self) -> float:
        return sum(map(len, self.sequences)) / len(self.sequences)


def read_texts(subject: Subject, given: GivenRows) -> Texts:
    """Copies are held out together, and which are depends on the content alone."""
    rows = _read_rows(subject, given)
    items, groups = subject.items(rows), defaultdict[bytes, list[int]](list)
    each = (item for chunk in in_chunks(items, CHUNK_ROWS, "Encoding") for item in chunk)
    encoded = [[np.array(ids, dtype=np.int32) for ids in subject.encode(item).sequences] for item in each]
    keys = [xxhash.xxh3_128_digest(b"".join(x.astype("<i4").tobytes() for x in several)) for several in encoded]
    for number, key in enumerate(keys):
        groups[key].append(number)
    if len(groups) < FEWEST:
        raise InputError(
            f"{given.name} gives {len(groups)} different {subject.item_name}, and at least {FEWEST} are needed. "
            "Add texts: a few thousand make a good student."
        )
    held, room = dict[bytes, int](), MOST_HELD_OUT_TOKENS
    for key in sorted(groups)[: min(max(round(HELD_OUT_SHARE * len(groups)), 1), MOST_HELD_OUT)]:
        if room > 0:
            held[key] = groups[key][0]
            room -= sum(map(len, encoded[held[key]]))
    trained = [number for number, key in enumerate(keys) if key not in held]
    return Texts(
        rows=rows,
        trained=[items[number] for number in trained],
        held_out=[items[number] for number in held.values()],
        sequences=[ids for number in trained for ids in encoded[number]],
        held_out_sequences=[ids for number in held.values() for ids in encoded[number]],
        digest=xxhash.xxh3_128_hexdigest(b"".join(keys)),
    )


def _read_rows(subject: Subject, given: GivenRows) -> list[Any]:
    rows, blank, characters = list[Any](), 0, 0
    for source in _sources(given):
        inputs = subject.reader.all_inputs(source, given.columns, given.encoding, split="train")
        rows += (found := [row for row in inputs if row is not None])
        blank += len(inputs) - len(found)
        if (characters := characters + sum(len(text) for row in found for text in strings_in(row))) > LARGEST:
            raise _too_large(given)
    log.info(f"{given.name}: {len(rows):,} rows with text" + (f", and {blank:,} without." if blank else "."))
    return rows


def _sources(given: GivenRows) -> list[Rows]:
    if not isinstance(given.texts, str | os.PathLike):
        return [given.texts]
    if (name := os.fspath(given.texts)) in STANDARD_INPUT:
        raise InputError("A run cannot be resumed from standard input. Save the texts to a file.")
    sources = [name]
    if (folder := Path(name).expanduser()).is_dir():
        corpus = find_corpus([str(folder)])
        sources = [str(source.path) for source in corpus.sources if isinstance(source, FileSource)]
        if corpus.skipped:
            log.info(f"Passed over: {listed(corpus.skipped, 3)}")
    files = (path_and_sheet(source)[0] for source in sources)
    if sum(file.stat().st_size for file in files if file.is_file()) > LARGEST:
        raise _too_large(given)
    return sources


def _too_large(given: GivenRows) -> InputError:
    return InputError(f"{given.name} has over {LARGEST / 1e6:g} MB of text, the limit here. Give a sample of it.")
