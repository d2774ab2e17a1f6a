"""The `embed` command."""

from argparse import Namespace
from functools import partial
from typing import IO

import torch
from numpy.lib import format as npy
from torch import Tensor
from transformers import PreTrainedModel

from tokenization.errors import InputError
from tokenization.folders import new_file
from tokenization.tokenizer_files import load_tokenizer

from .inference import Batch, load_for_inference, run_sequences
from .loading import load_config
from .results import Result
from .row_stream import RowStream
from .tasks.columns import Columns
from .tasks.encoding import TextEncoder
from .tasks.reader import SingleTexts


def run(options: Namespace) -> Result:
    if options.out.suffix.lower() != ".npy":
        raise InputError(f"--out {options.out}: the vectors are written as a NumPy array. End the name in .npy.")
    config, reader = load_config(options.model), SingleTexts()
    encoder, truncated = TextEncoder(load_tokenizer(options.model), config), 0
    rows = RowStream(reader, *reader.open(options.file, Columns(options.text), options.encoding, "predict"))
    with new_file(options.out) as staging, staging.open("wb") as stream:
        model = load_for_inference(options, "Model")
        _write_header(stream, 0, config.hidden_size)
        for chunk in rows.chunks():
            sequences, cuts = zip(*(encoder.fitted(*(texts or [""])) for _, texts in chunk), strict=True)
            truncated += sum(cuts)
            vectors = torch.stack(run_sequences(model, sequences, partial(_pooled, pooling=options.pooling)))
            vectors = torch.nn.functional.normalize(vectors) if options.normalize else vectors
            stream.write(vectors.numpy().astype("<f4").tobytes())
        _write_header(stream, rows.done, config.hidden_size)
    rows.warn(truncated, encoder.max_length)
    return Result(
        {"examples": rows.done, "dimensions": config.hidden_size, "truncated": truncated, "out": str(options.out)}
    )


def _pooled(model: PreTrainedModel, batch: Batch, pooling: str) -> Tensor:
    """The mean counts `<s>` and `</s>`, as sentence-transformers' does."""
    read = batch["attention_mask"].bool().clone()
    if pooling == "first":
        read[:, 1:] = False
    hidden: Tensor = model(**batch, _read=read).last_hidden_state.float()
    return (hidden * read[:, :, None]).sum(1) / read.sum(1, keepdim=True)


def _write_header(stream: IO[bytes], rows: int, width: int) -> None:
    """NumPy pads the header so that it can be rewritten in place once the rows are counted."""
    stream.seek(0)
    npy.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
