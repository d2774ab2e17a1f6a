"""The commands that answer row by row, so that memory stays flat and results flow as they are made."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import IO, Any, TypeVar

from numpy.lib import format as npy

from tokenization.errors import InputError, printable

from ..files.columns import Columns
from ..files.folders import new_file
from ..files.table import Row
from ..files.writers import Chunk, RowWriter, json_line
from ..inference.embedder import Embedder
from ..inference.loaded import Loaded, marked, warn_of_truncation
from ..inference.masked_lm import SCORED_AT_ONCE, MaskedLM
from ..inference.predictor import Predictor, check_request
from ..isolation import quiet
from ..results import Result
from ..tasks.shared.reader import SingleTexts, WholeTexts
from .console import Console
from .process import forget_old_kernels, keep_freed_memory
from .rows import RowStream

L = TypeVar("L")


@dataclass(frozen=True, kw_only=True)
class Written(Result):
    task: str | None = None
    examples: int
    dimensions: int | None = None
    truncated: int
    truncated_rows: list[int] | None = None  # From 0, for an output that has no column to mark them in.
    out: str


def unloaded(kind: Callable[..., L], *arguments: Any, **keywords: Any) -> L:
    """Its weights wait until the input has been checked."""
    forget_old_kernels()
    with quiet():
        return kind(*arguments, **keywords)


def predict_rows(
    console: Console, model: str, file: str, out: Path | None, encoding: str, probabilities: bool, **flags: Any
) -> None:
    writer = RowWriter(out) if out else None
    predictor = unloaded(Predictor, model, *map(flags.pop, ("device", "precision", "windows")))
    task, truncated = predictor.task, list[int]()
    check_request(task, Columns(**flags), probabilities)
    if out:  # With a writer of its own, since one notes the columns that it checks.
        RowWriter(out).check(Row(f"A label of {model}", dict.fromkeys(task.labels)))
    rows = RowStream(task, *task.open(file, Columns(**flags), encoding, "predict"), writer.check if writer else None)
    blank = dict.fromkeys(x.name for x in fields(task.predicts) if x.name not in ("truncated", "probabilities"))
    blank |= dict.fromkeys(["probabilities", "truncated"] if probabilities else ["truncated"])

    def spelt(prediction: Result | None) -> dict[str, Any]:
        added = prediction.as_json() if prediction else dict(blank)
        if writer and writer.is_spreadsheet:
            added |= {f"probability_{label}": x for label, x in (added.pop("probabilities", None) or {}).items()}
        return added

    def chunks() -> Iterator[Chunk]:
        _load(predictor)
        for read, inputs in rows.chunks():
            found = predictor.predict_inputs(task, inputs, probabilities)
            truncated.extend(rows.done - len(read) + n for n in marked(bool(x and x.truncated) for x in found))
            yield [rows.with_added(row, spelt(x)) for row, x in zip(read, found, strict=True)]
        warn_of_truncation(truncated, rows.done, task.encoder, task.could_take_windows)

    if writer is None:
        for chunk in chunks():
            console.write("\n".join(map(json_line, chunk)))
        return
    with _new_output(writer.out) as staging:
        writer.write(chunks(), staging, rows.table.schema)
    console.show(Written(task=task.name, examples=rows.done, truncated=len(truncated), out=str(out)))


def embed_rows(console: Console, model: str, file: str, out: Path, text: str, encoding: str, **options: Any) -> None:
    if out.suffix.lower() != ".npy":
        raise InputError(f"--out {out}: the vectors are written as a NumPy array. End the name in .npy.")
    embedder = unloaded(Embedder, model, **options)
    reader, truncated, width = (WholeTexts if embedder.windows else SingleTexts)(embedder.encoder), list[int](), 0
    rows = RowStream(reader, *reader.open(file, Columns(text), encoding, "predict"))
    with _new_output(out) as staging, staging.open("wb") as stream:
        _write_header(stream, 0, width)
        _load(embedder)
        for _, inputs in rows.chunks():
            vectors = embedder.vectors(encoded := list(map(embedder.encode, inputs)))
            truncated += [rows.done - len(inputs) + n for n in marked(item.truncated for item in encoded)]
            width = vectors.shape[1]
            stream.write(vectors.astype("<f4").tobytes())
        _write_header(stream, rows.done, width)
    warn_of_truncation(truncated, rows.done, embedder.encoder, True)
    console.show(
        Written(
            examples=rows.done,
            dimensions=width,
            truncated=len(truncated),
            truncated_rows=truncated or None,
            out=str(out),
        )
    )


def score_rows(console: Console, model: str, file: str, text: str, encoding: str, device: str, precision: str) -> None:
    scorer = unloaded(MaskedLM, model, device, precision)
    reader = WholeTexts(scorer.encoder)
    rows = RowStream(reader, *reader.open(file, Columns(text), encoding, "predict"))
    _load(scorer)
    for read, inputs in rows.chunks(SCORED_AT_ONCE):
        for row, texts, score in zip(read, inputs, scorer.score_inputs(inputs), strict=True):
            shown = f"{score.pseudo_log_likelihood:.4f}\t{' '.join(texts[0].splitlines())}" if score.tokens else ""
            console.write(
                json_line(rows.with_added(row, score.as_json())) if console.as_json else printable(shown, "\t")
            )


def _load(loaded: Loaded) -> None:
    loaded.model.eval()
    keep_freed_memory()


@contextmanager
def _new_output(out: Path) -> Iterator[Path]:
    """SIGTERM unwinds, which removes the unfinished file."""
    earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        with new_file(out) as staging:
            yield staging
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _write_header(stream: IO[bytes], rows: int, width: int) -> None:
    """NumPy pads the header so that it can be rewritten in place once the rows are counted."""
    stream.seek(0)
    npy.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
