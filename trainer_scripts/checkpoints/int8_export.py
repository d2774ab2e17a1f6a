"""Writing a model in int8, for our own commands. roberta_kernels/int8.py describes its arrays."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import roberta_kernels
from roberta_kernels.int8 import quantized_layers, quantized_table
from roberta_kernels.model import WORDS, Model, Weights, as_fp32, why_unfit
from tokenization.errors import InputError
from tokenization.model_files import MODEL_MARKER, TOKENIZER_MARKER, read_json
from tokenization.saved_tokenizer import TOKENIZER_FILE

from ..machine import threads
from .config import INT8_TYPE, Config, check_is_not_int8, families, read_config
from .heads import head_of
from .provenance import FORMAT_VERSION, PRETRAINING, QUANTIZATION, pretrained_under
from .sentence_modules import copy_modules
from .shapes import DECODER, checked_weights
from .tokenizer import tokenizer_of
from .weights import INT8_FILE, let_others_read_weights, read_weights, unreadable_weights, weight_files


def write_int8(name: str, folder: Path) -> None:
    check_is_not_int8(name, config := read_config(name))
    tokenizer = tokenizer_of(name, config)
    save_file(_int8_weights(name, config), folder / INT8_FILE)
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE))
    (folder / TOKENIZER_MARKER).write_text(json.dumps(tokenizer.settings(), indent=2))
    copy_modules(name, folder)
    # Under a type of its own, Transformers refuses it instead of misreading it.
    fields = {field: value for field, value in read_json(name, MODEL_MARKER).items() if field != "auto_map"}
    fields |= {"model_type": INT8_TYPE, "encoder_family": config.encoder_family}
    fields[QUANTIZATION] = {"format_version": FORMAT_VERSION}
    if version := pretrained_under(name, config):
        fields[PRETRAINING] = {"format_version": version}
    (folder / MODEL_MARKER).write_text(json.dumps(fields, indent=2))
    let_others_read_weights(folder)


def _int8_weights(name: str, config: Config) -> Weights:
    try:
        build = roberta_kernels.load()
    except roberta_kernels.Unavailable as reason:
        raise InputError(f"Exporting to int8 needs the compiled kernels. {reason}") from None
    if unfit := why_unfit(build, config):
        raise InputError(f"{name} cannot be exported to int8, since {unfit}. Run it as it is, with `precision` int8.")
    stored = read_weights(name, weight_files(name, config)).arrays
    weights = checked_weights(name, stored, config, head_of(name, config))
    model = Model(build, weights, config, families.position_origin(config), threads)
    tables = [WORDS]
    if (decoder := model.weights.get(f"{DECODER}.weight")) is not None:
        is_tied = config.tie_word_embeddings and np.array_equal(decoder, model.weights[f"{WORDS}.weight"])
        model.weights.pop(f"{DECODER}.weight") if is_tied else tables.append(DECODER)
    rounded: Weights = {}
    layers = quantized_layers(model, families.end_tokens(config), portable=True)
    for part in [*(quantized_table(model, table) for table in tables), *layers]:
        rounded |= part
    rounded |= {key: as_fp32(array) for key, array in model.weights.items() if key not in rounded}
    if damaged := [key for key, array in rounded.items() if array.dtype != np.int8 and not np.isfinite(array).all()]:
        raise unreadable_weights(name, f"{damaged[0].rpartition('.')[0]} gives NaN or infinity")
    return {key: np.ascontiguousarray(array) for key, array in rounded.items()}
