"""The `predict` command."""

from argparse import Namespace
from collections.abc import Iterator

from tokenization.folders import new_file
from tokenization.tables.rows import Row
from tokenization.tables.writers import Chunk, RowWriter, json_line

from ..inference.batching import load_for_inference
from ..inference.predictor import load_task, run_encoded
from ..results import Result
from ..tasks.registry import column_flags
from .rows import RowStream


def run(options: Namespace) -> Result | None:
    writer = RowWriter(options.out) if options.out else None
    task = load_task(options.model)
    if writer:
        RowWriter(options.out).check(Row(f"A label of {options.model}", dict.fromkeys(task.labels)))
    table, columns = task.open(options.file, column_flags(options, task), options.encoding, "predict")
    rows = RowStream(task, table, columns, writer.check) if writer else RowStream(task, table, columns)
    truncated = 0

    def predictions() -> Iterator[Chunk]:
        nonlocal truncated
        model = load_for_inference(options)
        for chunk in rows.chunks():
            texts = [inputs for _, inputs in chunk if inputs is not None]
            encoded = list(map(task.encode, texts))
            truncated += sum(item.truncated for item in encoded)
            decoded = map(task.decode, texts, encoded, run_encoded(model, task, encoded))
            yield [
                rows.with_added(row, dict.fromkeys(task.adds) if inputs is None else next(decoded))
                for row, inputs in chunk
            ]
        rows.warn(truncated, task.encoder.max_length)

    if writer is None:
        for chunk in predictions():
            print("\n".join(map(json_line, chunk)), file=options.stdout, flush=True)
        return None
    with new_file(options.out) as staging:
        writer.write(predictions(), staging, table.schema)
    return Result({"task": task.name, "examples": rows.done, "truncated": truncated, "out": str(options.out)})
