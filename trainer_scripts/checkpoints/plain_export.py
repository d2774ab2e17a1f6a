"""Writing a model in a form that needs nothing of ours: a plain checkpoint, or an ONNX graph."""

from pathlib import Path
from typing import Any

import torch

from tokenization.tokenizer_files import load_tokenizer, save_tokenizer

from ..isolation import quiet
from .config import longest_sequence
from .loading import load_model
from .provenance import keep_provenance
from .saving import plain_config, save_model
from .sentence_modules import copy_modules, text_settings


@quiet()
def write_plain(name: str, folder: Path) -> None:
    keep_provenance(name, (loaded := load_model(name)).config)
    save_model(loaded, load_tokenizer(name), folder, "roberta")
    copy_modules(name, folder)


@quiet()
def write_onnx(name: str, head: str | None, graph: Path) -> dict[str, Any]:
    """Write the graph, and the other files beside it. Returns how the graph was checked."""
    from .onnx_graph import export_and_check

    model, tokenizer = load_model(name, head, dtype=torch.float32), load_tokenizer(name)
    takes_types = model.config.type_vocab_size > 1 and "token_type_ids" in tokenizer.model_input_names
    checked = export_and_check(model, graph, takes_types)
    keep_provenance(name, config := plain_config(model.config))
    config.architectures = [type(model).__name__.replace("RobertaRepro", type(config).__name__.removesuffix("Config"))]
    config.save_pretrained(graph.parent)
    copy_modules(name, graph.parent)
    # For programs that open tokenizer.json without Transformers.
    longest = min(text_settings(name).max_length or tokenizer.model_max_length, longest_sequence(config))
    tokenizer.backend_tokenizer.enable_truncation(longest, direction=tokenizer.truncation_side)
    save_tokenizer(tokenizer, graph.parent)
    return checked
