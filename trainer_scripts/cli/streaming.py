"""The commands that write an answer for each row, as the models stream them. Each imports only its own model."""

import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import IO, Any

from numpy.lib import format as npy

from tokenization.errors import InputError, printable

from ..files.cells import json_line
from ..files.folders import new_file
from ..files.table import Row
from ..files.writers import RowWriter
from ..inference.loaded import LoadedModel
from ..results import Result
from ..settings import (
    EmbedderSettings,
    EmbedSettings,
    LoadSettings,
    PredictionsFile,
    PredictorSettings,
    PredictSettings,
    RowSettings,
    VectorsFile,
)
from .console import Console
from .process import keep_freed_memory


@dataclass(frozen=True, kw_only=True)
class Written(Result):
    task: str | None = None
    examples: int
    dimensions: int | None = None
    truncated: int
    truncated_rows: list[int] | None = None  # From 0, for an output that has no column to mark them in.
    out: str


class ColumnAdder:
    """Adds our columns to the input's rows. A name that the input has taken gets a prefix, the same in every row."""

    def __init__(self, input_names: Iterable[str]) -> None:
        self.input_names, self.added_as = input_names, dict[str, str]()

    def __call__(self, row: Row, added: dict[str, Any]) -> dict[str, Any]:
        for name in [name for name in added if name not in self.added_as]:
            self.added_as[name] = _unused(name, "predicted_", self.input_names)
        taken = [*row.values, *self.added_as.values()]
        # A stream may bring one of our names after we have used it. Then the input's column gives way.
        kept = {_unused(x, "input_", taken) if x in self.added_as.values() else x: row.values[x] for x in row.values}
        return kept | {self.added_as[name]: value for name, value in added.items()}


def predict_rows(console: Console, model: PredictorSettings, file: PredictionsFile, settings: PredictSettings) -> None:
    from ..inference.predictor import Predictor

    writer = RowWriter(Path(file.out)) if file.out else None
    predictor = Predictor(model)
    task = predictor.task
    if writer:  # With a writer of its own, since one counts the rows that it checks.
        RowWriter(writer.out).check(Row(f"A label of {model.model}", dict.fromkeys(task.labels)))
    answers = predictor.stream(settings, writer.check if writer else None)
    add_columns = ColumnAdder(answers.column_names)
    blank = dict.fromkeys(x.name for x in fields(task.predicts) if x.name not in ("truncated", "probabilities"))
    blank |= dict.fromkeys(["probabilities", "truncated"] if settings.probabilities else ["truncated"])

    def columns_of(prediction: Result | None) -> dict[str, Any]:
        added = prediction.as_json() if prediction else dict(blank)
        if writer and writer.is_spreadsheet:
            added |= {f"probability_{label}": x for label, x in (added.pop("probabilities", None) or {}).items()}
        return added

    def chunks() -> Iterator[list[dict[str, Any]]]:
        _load(predictor)
        for rows, predictions in answers:
            yield [add_columns(row, columns_of(x)) for row, x in zip(rows, predictions, strict=True)]

    if writer is None:
        for chunk in chunks():
            console.write("\n".join(map(json_line, chunk)))
        return
    with _new_output(writer.out) as staging:
        writer.write(chunks(), staging, answers.source.table.schema if answers.source.table else None)
    console.show(Written(task=task.name, examples=answers.count, truncated=len(answers.truncated), out=str(writer.out)))


def embed_rows(console: Console, model: EmbedderSettings, file: VectorsFile, rows: RowSettings) -> None:
    from ..inference.embedder import Embedder

    if (out := Path(file.out)).suffix.lower() != ".npy":
        raise InputError(f"--out {out}: the vectors are written as a NumPy array. End the name in .npy.")
    embedder, width = Embedder(model), 0
    answers = embedder.stream(EmbedSettings.of(rows))
    with _new_output(out) as staging, staging.open("wb") as stream:
        _write_header(stream, 0, width)
        _load(embedder)
        for _, vectors in answers:
            width = vectors.shape[1]
            stream.write(vectors.astype("<f4").tobytes())
        _write_header(stream, answers.count, width)
    cut = answers.truncated
    console.show(
        Written(examples=answers.count, dimensions=width, truncated=len(cut), truncated_rows=cut or None, out=str(out))
    )


def score_rows(console: Console, model: LoadSettings, settings: RowSettings) -> None:
    from ..inference.masked_lm import MaskedLM

    scorer = MaskedLM(model)
    answers = scorer.stream(settings)
    add_columns = ColumnAdder(answers.column_names)
    _load(scorer)
    for rows, scores in answers:
        for row, score in zip(rows, scores, strict=True):
            shown = f"{score.pseudo_log_likelihood:.4f}\t{' '.join(score.text.splitlines())}" if score.tokens else ""
            console.write(json_line(add_columns(row, score.as_json())) if console.as_json else printable(shown, "\t"))


def _unused(name: str, prefix: str, taken: Iterable[str]) -> str:
    spellings = {other.strip().casefold() for other in taken}
    while name.casefold() in spellings:
        name = prefix + name
    return name


def _load(model: LoadedModel) -> None:
    """Load the weights, now that the input has been checked."""
    model.load()
    keep_freed_memory()


@contextmanager
def _new_output(out: Path) -> Iterator[Path]:
    """A file that appears only when whole. SIGTERM unwinds the stack, which removes an unfinished one."""
    earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        with new_file(out) as staging:
            yield staging
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _write_header(stream: IO[bytes], rows: int, width: int) -> None:
    """Write the header at the start. NumPy pads it, so it can be rewritten in place once the rows are counted."""
    stream.seek(0)
    npy.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
