"""A corpus read once into an Arrow table of passages, which later stages can slice at will."""

import json
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import InputError
from .files import LONGEST_RECORD, BinaryFileError, check_encoding, find_encoding, read_lines, too_long
from .json_files import Record, without_half_pairs
from .paragraphs import DOCUMENT_END, DocumentRule, Paragraphs
from .records import TextColumn
from .sentences import sentence_ends
from .sources import Corpus, FileSource, HubSource, Source

if TYPE_CHECKING:
    import datasets

PASSAGE_CHARACTERS = 1 << 16
# Starting worker processes pays off from about this many bytes or characters.
PARALLEL_FROM = 4_000_000
HALF_PAIRS = "half a surrogate pair stands for U+FFFD"


@dataclass(frozen=True)
class Reading:
    """The command line's flags for reading a corpus."""

    text: str | None = None
    encoding: str | None = None
    document: DocumentRule = "file"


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

    def shuffled_passages(self) -> Iterator[str]:
        """In a fixed order, any beginning of which is a fair sample."""
        for number in np.random.default_rng(0).permutation(len(self.passages)):
            yield self[self.bounds[number] : self.bounds[number + 1]]


def available_cores() -> int:
    """Within a container's quota."""
    import joblib

    return int(joblib.cpu_count())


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


def read_corpus(corpus: Corpus, reading: Reading, scratch: Path, workers: int | None = None) -> CorpusText:
    """Read every source. This is the quick stage, and it finds every fault in the input."""
    import datasets

    if reading.encoding:
        check_encoding(reading.encoding)
    if workers is None:
        size = sum(s.path.stat().st_size if isinstance(s, FileSource) else 0 for s in corpus.sources)
        workers = available_cores() if size >= PARALLEL_FROM else 1
    workers = min(workers, len(corpus.sources))
    print(f"Reading {len(corpus.sources):,} source(s).", file=sys.stderr)
    # The library's bar would count passages and call them examples.
    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    passages = datasets.Dataset.from_generator(
        _rows,
        features=_passage_columns(),
        gen_kwargs={"sources": corpus.sources, "reading": reading},
        cache_dir=str(scratch),
        fingerprint="passages",
        num_proc=workers if workers > 1 else None,
        writer_batch_size=64,
    )
    if had_bars:
        datasets.enable_progress_bars()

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
        raise InputError(f"No text found: {'; '.join(skipped[:5])}. Name files that hold text, and check --text.")
    report = {
        "corpus": corpus.names,
        "hub_datasets": [source.name.partition(":")[0] for source in corpus.sources if isinstance(source, HubSource)],
        "assumed": [f"{what} ({_which(sources, len(corpus.sources))})" for what, sources in assumed.items()],
        "skipped": skipped,
        "documents": documents,
    }
    return CorpusText(passages, report)


def _which(sources: list[Source], total: int) -> str:
    names = f": {', '.join(Path(str(source)).name for source in sources)}" if len(sources) < min(4, total) else ""
    return f"{len(sources)} of {total}{names}"


def _rows(sources: Sequence[Source], reading: Reading) -> Iterator[dict[str, Any]]:
    for source in sources:
        notes, key, empty = _SourceNotes(), 0, True
        try:
            for passage in _passages(_source_text(source, reading, notes)):
                *finished, rest = passage.split(DOCUMENT_END)
                keys, ends, end = [], [], 0
                for document in finished:
                    keys.append(zlib.crc32(document.encode(), key))
                    ends.append(end := end + len(document) + len(DOCUMENT_END))
                    key = 0
                key, empty = zlib.crc32(rest.encode(), key), False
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
                notes = _SourceNotes(skipped=[f"{source}: binary (for UTF-16 with no mark, pass --encoding)"])
            else:
                # Sent back as data: `datasets` would bury an exception from a worker process.
                notes.error = str(error)
        yield {"text": "", "size": 0, "document_keys": [], "document_ends": [], "notes": json.dumps(asdict(notes))}
        if notes.error:
            return


def _source_text(source: Source, reading: Reading, notes: _SourceNotes) -> Iterator[str]:
    paragraphs = Paragraphs(reading.document)
    unit = "file"
    if isinstance(source, FileSource) and source.format == "text":
        yield from paragraphs.of_lines(read_lines(source.path, reading.encoding))
    else:
        unit, column = "row", TextColumn(str(source), reading.text, reading.encoding)
        for text in _record_texts(source, _records(source, column), notes):
            yield from paragraphs.of_text(text)
        if column.name is not None:
            notes.assumed.append(f"the text is column {column.name!r}")
        if column.title_lines:
            notes.skipped.append(f"{source}: {column.title_lines} line(s) above the table")

    form = source.format
    if isinstance(source, FileSource) and form != "Parquet":
        form += f" in {find_encoding(source.path, reading.encoding).removesuffix('-sig')}"
    units = {"file": unit, "line": "line", "blank-line": "run of lines between blank ones"}
    notes.assumed[:0] = [f"read as {form}", f"a document is a {units[reading.document]}"]
    if paragraphs.rejoined:
        notes.assumed.append("hard-wrapped lines are rejoined")


def _records(source: Source, column: TextColumn) -> Iterator[Record]:
    if isinstance(source, HubSource):
        return column.of_dataset(source.dataset)
    if source.format in ("CSV", "TSV"):
        return column.of_delimited(source.path, "," if source.format == "CSV" else "\t")
    if source.format == "Parquet":
        return column.of_parquet(source.path)
    return column.of_json(source.path, named_lines=source.format == "JSON Lines")


def _record_texts(source: Source, records: Iterable[Record], notes: _SourceNotes) -> Iterator[str]:
    blank_rows, first_blank = 0, ""
    for place, text in records:
        if isinstance(text, list) and all(isinstance(paragraph, str) for paragraph in text):
            text = "\n".join(text)
        if text is not None and not isinstance(text, str):
            raise InputError(
                f"{source}, {place}: holds {type(text).__name__}, not text. Name another column with --text."
            )
        if not text or text.isspace():
            blank_rows, first_blank = blank_rows + 1, first_blank or place
            continue
        if len(text) > LONGEST_RECORD:
            raise too_long(f"{source}, {place}", "Split it into several rows.")
        mended = without_half_pairs(text)
        if mended is not text and HALF_PAIRS not in notes.assumed:
            notes.assumed.append(HALF_PAIRS)
        yield mended
    if blank_rows:
        notes.skipped.append(f"{source}: {blank_rows} row(s) without text, the first at {first_blank}")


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
