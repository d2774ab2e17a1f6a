"""Writing a model in a form that needs nothing of ours."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import torch

from modeling_roberta_repro.configuration import longest_sequence
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer, save_tokenizer

from ..declarations import takes
from ..files.folders import new_folder
from ..isolation import quiet
from ..results import Result
from ..settings import ExportSettings
from .loading import load_model, saved_head
from .provenance import keep_provenance
from .saving import MODEL_MARKER, plain_config, save_model
from .sentence_modules import copy_modules, text_settings


@dataclass(frozen=True)
class Exported(Result):
    format: str
    out: str
    inputs: list[str] | None = None
    outputs: list[str] | None = None
    checked_shape: str | None = None
    largest_difference: float | None = None


@quiet()
@takes(ExportSettings)
def export(settings: ExportSettings) -> Exported:
    """Write a model in a form that runs without this package."""
    name, folder = settings.model, Path(settings.out)
    if settings.to != "roberta":
        return _to_onnx(name, folder, "Model" if settings.to == "onnx-encoder" else saved_head(name))
    with new_folder(folder, MODEL_MARKER) as staging:
        keep_provenance(name, (loaded := load_model(name)).config)
        save_model(loaded, load_tokenizer(name), staging, "roberta")
        copy_modules(name, staging)
    return Exported("roberta", str(folder))


def _to_onnx(name: str, out: Path, head: str) -> Exported:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not importlib.util.find_spec(name)]:
        raise InputError(f'ONNX needs {", ".join(missing)}. In the project\'s folder, run: pip install ".[onnx]"')
    from .onnx_graph import GRAPH_FILE, export_and_check

    with new_folder(out, GRAPH_FILE) as staging:
        model, tokenizer = load_model(name, head, dtype=torch.float32), load_tokenizer(name)
        takes_types = model.config.type_vocab_size > 1 and "token_type_ids" in tokenizer.model_input_names
        checked = export_and_check(model, staging / GRAPH_FILE, takes_types)
        keep_provenance(name, config := plain_config(model.config))
        config.architectures = [type(model).__name__.replace("Repro", "")]
        config.save_pretrained(staging)
        copy_modules(name, staging)
        # For programs that open tokenizer.json without Transformers.
        longest = min(text_settings(name).max_length or tokenizer.model_max_length, longest_sequence(config))
        tokenizer.backend_tokenizer.enable_truncation(longest, direction=tokenizer.truncation_side)
        save_tokenizer(tokenizer, staging)
    return Exported("onnx", str(out / GRAPH_FILE), **checked)
