"""Writing a model in a form that needs nothing of ours."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import torch

from tokenization.errors import InputError
from tokenization.folders import new_folder
from tokenization.tokenizer_files import load_tokenizer, save_tokenizer

from ..isolation import quiet
from ..results import Result
from ..settings import Place, place, setting
from .loading import load_model
from .saving import MODEL_MARKER, plain_config, save_model
from .sentence_modules import copy_modules, keep_score_activation


@dataclass(frozen=True)
class Exported(Result):
    format: str
    out: str
    inputs: list[str] | None = None
    outputs: list[str] | None = None
    checked_shape: str | None = None
    largest_difference: float | None = None


@quiet()
def export(model: Place, *, to: str, out: Place) -> Exported:
    """Write a model into a new folder, as a plain "roberta" checkpoint or as "onnx"."""
    name, folder = place("model", model), Path(place("out", out))
    if setting("to", to) == "onnx":
        return _to_onnx(name, folder)
    with new_folder(folder, MODEL_MARKER) as staging:
        keep_score_activation(name, (loaded := load_model(name)).config)
        save_model(loaded, load_tokenizer(name), staging, "roberta")
        copy_modules(name, staging)
    return Exported("roberta", str(folder))


def _to_onnx(name: str, out: Path) -> Exported:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not importlib.util.find_spec(name)]:
        raise InputError(f'ONNX needs {", ".join(missing)}. In the project\'s folder, run: pip install ".[onnx]"')
    from .onnx_graph import GRAPH_FILE, export_and_check

    with new_folder(out, GRAPH_FILE) as staging:
        model, tokenizer = load_model(name, dtype=torch.float32), load_tokenizer(name)
        checked = export_and_check(model, staging / GRAPH_FILE)
        keep_score_activation(name, config := plain_config(model.config))
        config.architectures = [type(model).__name__.replace("Repro", "")]
        config.save_pretrained(staging)
        copy_modules(name, staging)
        save_tokenizer(tokenizer, staging)
    return Exported("onnx", str(out / GRAPH_FILE), **checked)
