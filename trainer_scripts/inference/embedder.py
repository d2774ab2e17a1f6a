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
from tokenization.tables.columns import Columns
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_config
from ..checkpoints.sentence_modules import SentenceModules, load_modules
from ..cli.rows import RowStream
from ..results import Result
from ..tasks.encoding import TextEncoder
from ..tasks.reader import SingleTexts
from .batching import Batch, load_for_inference, run_sequences


def run(options: Namespace) -> Result:
    if options.out.suffix.lower() != ".npy":
        raise InputError(f"--out {options.out}: the vectors are written as a NumPy array. End the name in .npy.")
    config, reader = load_config(options.model), SingleTexts()
    chosen = {"mean": ["mean"], "first": ["cls"]}.get(options.pooling)
    modules = SentenceModules(chosen) if chosen else load_modules(options.model)
    encoder, truncated, width = TextEncoder(load_tokenizer(options.model), config, modules.max_length), 0, 0
    rows = RowStream(reader, *reader.open(options.file, Columns(options.text), options.encoding, "predict"))
    with new_file(options.out) as staging, staging.open("wb") as stream:
        model = load_for_inference(options, "Model")
        _write_header(stream, 0, width)
        for chunk in rows.chunks():
            texts = [modules.prompt + (inputs[0] if inputs else "") for _, inputs in chunk]
            sequences, cuts = zip(*(encoder.fitted(x.lower() if modules.lower_case else x) for x in texts), strict=True)
            vectors = torch.stack(run_sequences(model, sequences, partial(_pooled, modules=modules)))
            vectors = torch.nn.functional.normalize(vectors) if options.normalize else vectors
            truncated, width = truncated + sum(cuts), vectors.shape[1]
            stream.write(vectors.numpy().astype("<f4").tobytes())
        _write_header(stream, rows.done, width)
    rows.warn(truncated, encoder.max_length)
    return Result({"examples": rows.done, "dimensions": width, "truncated": truncated, "out": str(options.out)})


def _pooled(model: PreTrainedModel, batch: Batch, modules: SentenceModules) -> Tensor:
    states = model(**batch, _read="first" if modules.poolings == ["cls"] else None).last_hidden_state
    return modules.vectors(states.float(), batch["attention_mask"])


def _write_header(stream: IO[bytes], rows: int, width: int) -> None:
    """NumPy pads the header so that it can be rewritten in place once the rows are counted."""
    stream.seek(0)
    npy.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
