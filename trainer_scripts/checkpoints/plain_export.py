"""Writing a model in a form that needs nothing of ours: a plain checkpoint, or an ONNX graph."""

import shutil
from pathlib import Path
from typing import Any

import torch

from modeling_roberta_repro.pretrained import stock_config
from tokenization.model_files import TRAINING_TEXT_FILE, find_file
from tokenization.tokenizer_files import load_tokenizer, save_tokenizer

from ..isolation import quiet
from .config import longest_sequence
from .description import Description
from .loading import load_model
from .provenance import store_provenance
from .saving import save_model
from .sentence_modules import copy_modules


@quiet()
def write_plain(original: Description, folder: Path) -> None:
    name = original.name
    save_model(load_model(name), load_tokenizer(name), folder, "roberta", original.provenance, original.training_rows)
    copy_modules(name, folder)
    if fingerprints := find_file(name, TRAINING_TEXT_FILE):
        shutil.copyfile(fingerprints, folder / TRAINING_TEXT_FILE)


@quiet()
def write_onnx(original: Description, head: str | None, graph: Path) -> dict[str, Any]:
    """Write the graph, and the other files beside it. Returns how the graph was checked."""
    from .onnx_graph import export_and_check

    name = original.name
    model, tokenizer = load_model(name, head, dtype=torch.float32), load_tokenizer(name)
    takes_types = model.config.type_vocab_size > 1 and "token_type_ids" in tokenizer.model_input_names
    checked = export_and_check(model, graph, takes_types)
    config = stock_config(model.config)
    store_provenance(config, original.provenance)
    config.architectures = [type(model).__name__.replace("RobertaRepro", type(config).__name__.removesuffix("Config"))]
    config.save_pretrained(graph.parent)
    copy_modules(name, graph.parent)
    # For programs that open tokenizer.json without Transformers.
    longest = min(original.reading.text.max_length or tokenizer.model_max_length, longest_sequence(model.config))
    tokenizer.backend_tokenizer.enable_truncation(longest, direction=tokenizer.truncation_side)
    save_tokenizer(tokenizer, graph.parent)
    return checked
