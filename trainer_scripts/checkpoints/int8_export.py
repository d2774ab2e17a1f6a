"""Writing a model in int8, for our own commands. roberta_kernels/int8.py describes its arrays."""

import copy
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import roberta_kernels
from roberta_kernels.int8 import quantized_layers, quantized_table
from roberta_kernels.model import WORDS, Model, Weights, as_fp32, why_unfit
from tokenization.errors import InputError
from tokenization.model_files import MODEL_MARKER, TOKENIZER_MARKER
from tokenization.saved_tokenizer import TOKENIZER_FILE

from ..machine import threads
from .config import INT8_TYPE, QUANTIZATION, check_is_not_int8, families
from .description import Description
from .provenance import FORMAT_VERSION, store_provenance, write_fingerprints
from .sentence_modules import copy_modules
from .shapes import DECODER, checked_weights
from .weights import INT8_FILE, let_others_read_weights, read_weights, unreadable_weights, weight_files


def write_int8(original: Description, folder: Path) -> None:
    name, tokenizer = original.name, original.tokenizer
    check_is_not_int8(name, original.config)
    save_file(_int8_weights(original), folder / INT8_FILE)
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER_FILE))
    (folder / TOKENIZER_MARKER).write_text(json.dumps(tokenizer.settings(), indent=2))
    copy_modules(name, folder)
    write_fingerprints(folder, original.training_rows)
    # Under a type of its own, Transformers refuses it instead of misreading it.
    config = copy.copy(original.config)
    config.model_type = INT8_TYPE
    setattr(config, QUANTIZATION, {"format_version": FORMAT_VERSION})
    store_provenance(config, original.provenance)
    fields = {field: value for field, value in vars(config).items() if field != "auto_map"}
    (folder / MODEL_MARKER).write_text(json.dumps(fields, indent=2))
    let_others_read_weights(folder)


def _int8_weights(original: Description) -> Weights:
    name, config = original.name, original.config
    try:
        build = roberta_kernels.load()
    except roberta_kernels.Unavailable as reason:
        raise InputError(f"Exporting to int8 needs the compiled kernels. {reason}") from None
    if unfit := why_unfit(config, families.embedding_size(config)):
        raise InputError(f"{name} cannot be exported to int8, since {unfit}. Run it as it is, with `precision` int8.")
    stored = read_weights(name, weight_files(name, config)).arrays
    weights = checked_weights(name, stored, config, original.head)
    model = Model(build, weights, config, families.position_origin(config), threads)
    tables = [WORDS]
    if (decoder := model.weights.get(f"{DECODER}.weight")) is not None:
        is_tied = config.tie_word_embeddings and np.array_equal(decoder, model.weights[f"{WORDS}.weight"])
        model.weights.pop(f"{DECODER}.weight") if is_tied else tables.append(DECODER)
    rounded: Weights = {}
    layers = quantized_layers(model, original.end_tokens, portable=True)
    for part in [*(quantized_table(model, table) for table in tables), *layers]:
        rounded |= part
    rounded |= {key: as_fp32(array) for key, array in model.weights.items() if key not in rounded}
    if damaged := [key for key, array in rounded.items() if array.dtype != np.int8 and not np.isfinite(array).all()]:
        raise unreadable_weights(name, f"{damaged[0].rpartition('.')[0]} gives NaN or infinity")
    return {key: np.ascontiguousarray(array) for key, array in rounded.items()}
