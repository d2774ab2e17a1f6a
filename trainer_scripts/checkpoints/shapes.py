"""The weights that a config and a head call for. Each is checked here before compiled code reads it."""

import re
from collections.abc import Iterator

import numpy as np

from roberta_kernels.int8 import SMOOTHED
from roberta_kernels.model import LINEARS, PROJECTION, WORDS, Weights
from tokenization.errors import InputError

from .config import INT8_TYPE, Config, families
from .weights import unreadable_weights

DECODER = "lm_head.decoder"
Needed = Iterator[tuple[str, tuple[int, ...]]]  # Names, with their shapes.


def checked_weights(name: str, stored: Weights, config: Config, head: str) -> Weights:
    """The weights of the encoder and this head, by the names that `roberta_kernels` reads. Others are left out."""
    stored, is_int8 = _with_usual_names(stored, config, head), config.model_type == INT8_TYPE
    if config.num_hidden_layers > len(stored):
        raise unreadable_weights(name, f"its config asks for {config.num_hidden_layers:,} layers, and it has fewer")
    needed = dict([*_encoder(config, is_int8), *_head(config, head, is_int8)])
    check_none_missing(name, [key for key in needed if key not in stored])
    for key, shape in needed.items():
        if stored[key].shape != shape:
            raise unreadable_weights(name, f"{key} has the shape {stored[key].shape}, and its config asks for {shape}")
        has_levels = key.endswith(".weight") and key.replace(".weight", ".steps") in needed
        if stored[key].dtype.kind == "V" or (stored[key].dtype == np.int8) != has_levels:
            raise unreadable_weights(name, f"{key} is not stored as {'int8' if has_levels else 'floats'}")
    return {key: stored[key] for key in needed}


def check_none_missing(name: str, missing: list[str]) -> None:
    if missing and all(key.startswith("lm_head.") for key in missing):
        raise InputError(
            f"{name} has no language-model head among its weights, so it cannot predict masked tokens. Use the "
            "pretrained model that it was made from."
        )
    if missing:
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. Save the whole model again.")


def _with_usual_names(stored: Weights, config: Config, head: str) -> Weights:
    """Without the encoder's prefix or TensorFlow's names, and with both names of a weight that is tied."""
    stored = {families.family_of(config).our_name(key, head): array for key, array in stored.items()}
    renamed = {
        re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key)).removeprefix("roberta."): array
        for key, array in stored.items()
    }
    tied = [(f"{WORDS}.{part}", f"{DECODER}.{part}") for part in ("weight", "steps") if config.tie_word_embeddings]
    for pair in [*tied, ("lm_head.bias", f"{DECODER}.bias")]:
        if present := [renamed[key] for key in pair if key in renamed]:
            renamed = dict.fromkeys(pair, present[0]) | renamed
    return renamed


def _encoder(config: Config, is_int8: bool) -> Needed:
    width, inner, narrow = config.hidden_size, config.intermediate_size, families.embedding_size(config)
    yield from _vocabulary(WORDS, config, is_int8)
    yield "embeddings.position_embeddings.weight", (config.max_position_embeddings, narrow)
    if config.type_vocab_size:
        yield "embeddings.token_type_embeddings.weight", (config.type_vocab_size, narrow)
    yield from _norm("embeddings.LayerNorm", narrow)
    if narrow != width:
        yield from _linear(PROJECTION, width, narrow)
    shapes = dict.fromkeys(LINEARS, (width, width)) | {
        "intermediate.dense": (inner, width),
        "output.dense": (width, inner),
    }
    for prefix in (f"encoder.layer.{number}" for number in range(config.num_hidden_layers)):
        for name, (outputs, inputs) in shapes.items():
            yield from _linear(f"{prefix}.{name}", outputs, inputs)
            if is_int8:
                yield f"{prefix}.{name}.steps", (2, outputs)
            if is_int8 and name in SMOOTHED:
                yield f"{prefix}.{name}.smoothing", (2, inputs)
        yield from _norm(f"{prefix}.attention.output.LayerNorm", width)
        yield from _norm(f"{prefix}.output.LayerNorm", width)


def _head(config: Config, head: str, is_int8: bool) -> Needed:
    width = config.hidden_size
    for step in families.family_of(config).heads[head]:
        if step.name == DECODER:
            yield from _vocabulary(DECODER, config, is_int8)
            yield f"{DECODER}.bias", (config.vocab_size,)
        elif step.kind == "linear":
            outputs = getattr(config, step.outputs) if isinstance(step.outputs, str) else step.outputs
            yield from _linear(step.name, outputs, width)
            width = outputs
        elif step.kind == "norm":
            yield from _norm(step.name, width)


def _vocabulary(name: str, config: Config, is_int8: bool) -> Needed:
    yield f"{name}.weight", (config.vocab_size, families.embedding_size(config))
    if is_int8:
        yield f"{name}.steps", (1, config.vocab_size)


def _linear(name: str, outputs: int, inputs: int) -> Needed:
    yield from {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}.items()


def _norm(name: str, width: int) -> Needed:
    yield from {f"{name}.weight": (width,), f"{name}.bias": (width,)}.items()
