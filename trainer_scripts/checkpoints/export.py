"""The `export` command."""

import importlib.util
from argparse import Namespace

import torch

from tokenization.errors import InputError
from tokenization.folders import new_folder
from tokenization.tokenizer_files import load_tokenizer, save_tokenizer

from ..results import Result
from .loading import load_model, saved_head
from .saving import MODEL_MARKER, plain_config, save_model
from .sentence_modules import copy_modules


def run(options: Namespace) -> Result:
    return _to_roberta(options) if options.to == "roberta" else _to_onnx(options)


def _to_roberta(options: Namespace) -> Result:
    with new_folder(options.out, MODEL_MARKER) as staging:
        model = load_model(options.model)
        save_model(model, load_tokenizer(options.model), staging, "roberta")
        copy_modules(options.model, staging)
    auto_class = f"AutoModel{saved_head(model.config)}".replace("ModelModel", "Model")
    return Result(
        {"format": "roberta", "out": str(options.out)},
        advice=f"Stock Transformers loads it with {auto_class}.from_pretrained({str(options.out)!r}).",
    )


def _to_onnx(options: Namespace) -> Result:
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not importlib.util.find_spec(name)]:
        raise InputError(f'--to onnx needs {", ".join(missing)}. In the project\'s folder, run: pip install ".[onnx]"')
    from .onnx_graph import GRAPH_FILE, export_and_check

    with new_folder(options.out, GRAPH_FILE) as staging:
        model = load_model(options.model, dtype=torch.float32)
        tokenizer = load_tokenizer(options.model)
        checked = export_and_check(model, staging / GRAPH_FILE)
        config = plain_config(model.config)
        config.architectures = [type(model).__name__.replace("Repro", "")]
        config.save_pretrained(staging)
        copy_modules(options.model, staging)
        save_tokenizer(tokenizer, staging)
    return Result({"format": "onnx", "out": str(options.out / GRAPH_FILE), **checked})
