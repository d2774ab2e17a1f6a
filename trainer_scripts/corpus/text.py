"""A corpus read once into an Arrow table of passages, which later stages can slice at will."""

import gc
import itertools
import json
import logging
import re
import string
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenization.errors import InputError
from tokenization.nfc import composed
from tokenization.paragraphs import DOCUMENT_END, DocumentRule, Paragraphs, sentence_ends

from ..files.columns import TEXT_NAMES, cell, is_blank, is_paragraphs, normalized_name, text_column
from ..files.conll import ENTITY_TAG, open_conll
from ..files.json_rows import without_half_pairs
from ..files.layouts import format_of
from ..files.lines import LONGEST_RECORD, BinaryFileError, encoding_named, read_lines, too_long
from ..files.opening import TableOptions, of_hub, open_table
from ..files.progress import dataset_bars
from ..files.sources import TASK_SUFFIXES, FileSource, HubSource
from ..files.table import NoRowsError, Table
from ..machine import available_cores
from .sources import Corpus, Source

if TYPE_CHECKING:
    import datasets

log = logging.getLogger(__name__)

PASSAGE_CHARACTERS = 1 << 16
# Starting worker processes pays off from about this many bytes or characters.
PARALLEL_FROM = 4_000_000
NOT_IN_KEYS = (string.whitespace + string.punctuation).encode()
TEXT_COLUMN = "the text is column"
CONLL, CONLL_SAMPLE_LINES = "CoNLL, without its tags", 200
CONLL_HEADER = {"word", "words", "token", "tokens", "tag", "tags", "label", "labels"}
HALF_PAIRS = "half a surrogate pair stands for U+FFFD"


@dataclass(frozen=True)
class CorpusOptions:
    """How to read a corpus."""

    text: str | None = None
    encoding: str | None = None
    document: DocumentRule | None = None
    nfc: bool = False  # Whether to compose it first, so that its Unicode form moves no cut and no held-out text.


@dataclass
class _SourceNotes:
    assumed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    error: str | None = None


class CorpusText:
    """The whole corpus as one long string on disk, laid out as `paragraphs.py` describes."""

    def __init__(self, passages: "datasets.Dataset", report: dict[str, Any]) -> None:
        self.passages, self.report = passages, report
        self.bounds = np.concatenate([[0], passages.data["size"].to_numpy().cumsum()])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def __getitem__(self, span: slice) -> str:
        first = int(np.searchsorted(self.bounds, span.start, side="right")) - 1
        count = int(np.searchsorted(self.bounds, span.stop)) - first
        text = "".join(self.passages.data.fast_slice(first, count)["text"].to_pylist())
        return text[span.start - self.bounds[first] : span.stop - self.bounds[first]]

    def close(self) -> None:
        """Unmap the file, which Windows could not delete otherwise."""
        del self.passages
        gc.collect()

    def shuffled_passages(self) -> Iterator[str]:
        """The passages in a fixed random order, so that the first few are a fair sample."""
        for number in np.random.default_rng(0).permutation(len(self.passages)):
            yield self[self.bounds[number] : self.bounds[number + 1]]


def _passage_columns() -> "datasets.Features":
    from datasets import Features, List, Value

    return Features(
        text=Value("string"),
        size=Value("int64"),
        # For each document that ends in the passage: a hash of its text, and the offset of its end.
        document_keys=List(Value("uint32")),
        document_ends=List(Value("int32")),
        notes=Value("string"),
    )


def read_corpus(corpus: Corpus, options: CorpusOptions, scratch: Path, workers: int | None = None) -> CorpusText:
    """Read every source. This is the quick stage, and it finds every fault in the input."""
    import datasets

    encoding_named(options.encoding)
    if workers is None:
        size = sum(s.path.stat().st_size if isinstance(s, FileSource) else 0 for s in corpus.sources)
        workers = available_cores() if size >= PARALLEL_FROM else 1
    workers = min(workers, len(corpus.sources))
    log.info(f"Reading {len(corpus.sources):,} source(s).")
    # The library's bar would count passages and call them examples.
    with dataset_bars(shown=False):
        passages = datasets.Dataset.from_generator(
            _rows,
            features=_passage_columns(),
            gen_kwargs={"sources": corpus.sources, "options": options},
            cache_dir=str(scratch),
            fingerprint="passages",
            num_proc=workers if workers > 1 else None,
            writer_batch_size=64,
        )

    assumed, skipped = defaultdict[str, list[Source]](list), list(corpus.skipped)
    # Each source leaves one row of notes, and the first error comes before any that are missing.
    for source, encoded in zip(corpus.sources, passages.data["notes"].drop_null().to_pylist(), strict=False):
        notes = _SourceNotes(**json.loads(encoded))
        if notes.error:
            raise InputError(notes.error)
        for what in notes.assumed:
            assumed[what].append(source)
        skipped.extend(notes.skipped)
    documents = sum(len(keys.flatten()) for keys in passages.data["document_keys"].chunks)
    if not documents:
        raise InputError(f"No text found: {'; '.join(skipped[:5])}. Name files that hold text, and check `text`.")
    if options.text and not any(what.startswith(TEXT_COLUMN) for what in assumed):
        raise InputError(
            f"{', '.join(corpus.names)} is plain text, and has no column {options.text!r}. Leave out `text`."
        )
    report = {
        "corpus": corpus.names,
        "hub_datasets": [
            re.split("[:@]", source.name)[0]
            for source in corpus.sources
            if isinstance(source, HubSource) and source.split
        ],
        "assumed": [f"{what} ({_which(sources, len(corpus.sources))})" for what, sources in assumed.items()],
        "skipped": skipped,
        "documents": documents,
    }
    return CorpusText(passages, report)


def _which(sources: list[Source], total: int) -> str:
    names = f": {', '.join(Path(str(source)).name for source in sources)}" if len(sources) < min(4, total) else ""
    return f"{len(sources)} of {total}{names}"


def _rows(sources: Sequence[Source], options: CorpusOptions) -> Iterator[dict[str, Any]]:
    for source in sources:
        notes, key, empty = _SourceNotes(), 0, True
        try:
            for passage in _passages(_source_text(source, options, notes)):
                *finished, rest = passage.split(DOCUMENT_END)
                keys, ends, end = [], [], 0
                for document in finished:
                    keys.append(zlib.crc32(folded(document), key))
                    ends.append(end := end + len(document) + len(DOCUMENT_END))
                    key = 0
                key, empty = zlib.crc32(folded(rest), key), False
                yield {
                    "text": passage,
                    "size": len(passage),
                    "document_keys": keys,
                    "document_ends": ends,
                    "notes": None,
                }
            if empty:
                notes = _SourceNotes(skipped=notes.skipped or [f"{source}: empty"])
        except InputError as error:
            if isinstance(error, BinaryFileError) and isinstance(source, FileSource) and source.found_in_folder:
                notes = _SourceNotes(skipped=[f"{source}: binary (for UTF-16 with no mark, name the encoding)"])
            else:
                # Sent back as data: `datasets` would bury an exception from a worker process.
                notes.error = str(error)
        yield {"text": "", "size": 0, "document_keys": [], "document_ends": [], "notes": json.dumps(asdict(notes))}
        if notes.error:
            return


def folded(text: str) -> bytes:
    """A text without letter case and without ASCII's spaces and punctuation, by which copies are recognised."""
    return text.casefold().encode().translate(None, NOT_IN_KEYS)


def _source_text(source: Source, options: CorpusOptions, notes: _SourceNotes) -> Iterator[str]:
    paragraphs, form, encoding = Paragraphs(options.document or "file"), source.format, options.encoding
    said_encoding = ""
    in_form = composed if options.nfc else str
    if isinstance(source, FileSource) and form not in ("Parquet", "Excel"):
        said_encoding = f" in {encoding}" if encoding else ""
        form = format_of(source.path, encoding)
    if isinstance(source, FileSource) and form in ("text", "TSV") and not options.text and _is_conll(source, encoding):
        form = CONLL
        yield from paragraphs.of_lines(map(in_form, _conll_lines(source, encoding)))
    elif isinstance(source, FileSource) and form == "text":
        yield from paragraphs.of_lines(map(in_form, read_lines(source.path, encoding)))
    else:
        with suppress(NoRowsError):
            for text in _row_texts(_open_table(source, form, options.text, encoding), options.text, notes):
                yield from paragraphs.of_text(in_form(text))
    units = {"file": "file" if form in ("text", CONLL) else "row", "line": "line"}
    unit = units.get(options.document or "file", "run of lines between blank ones")
    notes.assumed[:0] = [f"read as {form}{said_encoding}", f"a document is a {unit}"]
    if paragraphs.rejoined:
        notes.assumed.append("hard-wrapped lines are rejoined")


def _is_conll(source: FileSource, encoding: str | None) -> bool:
    """Whether its name says so, or its first lines are each a word and an entity's tag, with or without others."""
    if not set(TASK_SUFFIXES).isdisjoint(map(str.lower, source.path.suffixes)):
        return True
    lines = itertools.islice(read_lines(source.path, encoding), CONLL_SAMPLE_LINES)
    rows = [line.split() for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
    is_tagged = all(len(row) == len(rows[0]) > 1 and ENTITY_TAG.fullmatch(row[-1]) for row in rows)
    return is_tagged and any(row[-1] == "O" for row in rows)


def _conll_lines(source: FileSource, encoding: str | None) -> Iterator[str]:
    """Each sentence's words as a line, and a blank line after it."""
    options = TableOptions(encoding, lambda cells: normalized_name(cells[0]) in CONLL_HEADER, lambda _: False)
    with suppress(NoRowsError):
        table = open_conll(source.path, options)
        for row in table.rows():
            yield " ".join(row.values["form" if "form" in table.columns else "tokens"])
            yield ""


def _open_table(source: Source, form: str, wanted: str | None, encoding: str | None) -> Table:
    if isinstance(source, HubSource):
        return of_hub(source)
    by_number = (wanted or "").isdecimal()
    known = {normalized_name(wanted)} if wanted else {name for group in TEXT_NAMES for name in group}
    options = TableOptions(
        encoding, lambda cells: not known.isdisjoint(map(normalized_name, cells)), lambda _: by_number
    )
    return open_table(str(source), replace(options, lists_are_rows=by_number), form)


def _row_texts(table: Table, wanted: str | None, notes: _SourceNotes) -> Iterator[str]:
    column, blank_rows, first_blank = text_column(table, wanted), 0, ""
    notes.assumed.append(f"{TEXT_COLUMN} {column!r}")
    for row in table.column_rows(column) if table.column_rows else table.rows():
        if is_paragraphs(text := cell(row, column)):
            text = "\n".join(text)
        if text is None and table.delimiter:
            raise InputError(f"{row.place}: ends before its text. Complete it, or quote text that has line breaks.")
        if is_blank(text):
            blank_rows, first_blank = blank_rows + 1, first_blank or row.line
            continue
        if not isinstance(text, str) and not row.is_typed:
            raise InputError(f"{row.place}: holds {type(text).__name__}, not text. Name another column with `text`.")
        if len(text := str(text)) > LONGEST_RECORD:
            raise too_long(row.place, "Split it into several rows.")
        mended = without_half_pairs(text)
        if mended is not text and HALF_PAIRS not in notes.assumed:
            notes.assumed.append(HALF_PAIRS)
        yield mended
    notes.skipped += [f"{table.source}: {note}" for note in table.notes]
    if blank_rows:
        notes.skipped.append(f"{table.source}: {blank_rows} row(s) without text, the first at {first_blank}")


def _passages(pieces: Iterable[str]) -> Iterator[str]:
    """Regroup a stream of text into passages of bounded size, cut where a block could end too."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size > 2 * PASSAGE_CHARACTERS:
            text, start = "".join(held), 0
            while len(text) - start > 2 * PASSAGE_CHARACTERS:
                end = start + _last_break(text[start : start + PASSAGE_CHARACTERS])
                while text[end] == "\n":
                    end += 1
                yield text[start:end]
                start = end
            held, size = [text[start:]], len(text) - start
    if size:
        yield "".join(held)


def _last_break(text: str) -> int:
    if (newline := text.rfind("\n")) > 0:
        return newline
    return max(sentence_ends(text), default=0) or max(text.rfind(" "), 0) or len(text)
