"""Loading a model in torch, with a short error for whatever it lacks."""

from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from modeling_roberta_repro import RobertaReproConfig, modeling
from modeling_roberta_repro.configuration import SIZES
from roberta_kernels.int8 import dequantized
from tokenization.errors import NO_MEMORY, NO_ROOM, InputError, cause_like, first_line

from .config import Config, check_is_not_int8, read_config
from .heads import saved_head
from .shapes import check_none_missing, checked_weights
from .weights import read_weights, unreadable_weights, weight_files


def load_config(name: str) -> RobertaReproConfig:
    check_is_not_int8(name, read_config(name))
    try:
        return RobertaReproConfig.from_pretrained(name)
    except Exception as error:  # The Hub's client checks the fields' types, and has its own errors.
        raise InputError(f"Cannot load {name}: {first_line(error)}. Correct its config.json.") from None


def nearest_size(config: RobertaReproConfig) -> str:
    """Of the sizes that have recipes for a pretrained model."""
    return min(
        ("tiny", "small", "base", "large"), key=lambda size: abs(SIZES[size]["hidden_size"] - config.hidden_size)
    )


def load_model(name: str, head: str | None = None, **options: Any) -> PreTrainedModel:
    """Load `name` with the given head, or the one it was saved with. No weight is ever left random."""
    load_config(name)  # For its short errors.
    model, missing = load_weights(name, head or saved_head(name), **options)
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None
    else:
        check_none_missing(name, missing)
    return model


def load_weights(name: str, head: str, **options: Any) -> tuple[PreTrainedModel, list[str]]:
    """The model, and the names of the weights that the checkpoint did not supply."""
    model_class = getattr(modeling, f"RobertaRepro{head}")
    try:
        model, info = model_class.from_pretrained(name, output_loading_info=True, **options)
    except Exception as error:  # safetensors, pickle and the Hub's client each have their own types.
        if cause_like(f"{NO_MEMORY}|{NO_ROOM}", error):
            raise
        raise unreadable_weights(name, first_line(error)) from None
    return model, sorted([*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])])


def load_widened(name: str, config: Config, head: str) -> PreTrainedModel:
    """An int8 export as an ordinary model in fp32."""
    weights = dequantized(checked_weights(name, read_weights(name, weight_files(name, config)).arrays, config, head))
    fields = {field: value for field, value in vars(config).items() if field not in ("model_type", "dtype")}
    own = RobertaReproConfig(**fields | {"tie_word_embeddings": False, "padding_free": True})
    model = getattr(modeling, f"RobertaRepro{head}")(own, **({"add_pooling_layer": False} if head == "Model" else {}))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.copy_(
                torch.tensor(weights[key.removeprefix("roberta.").replace("head.bias", "head.decoder.bias")])
            )
    model.name_or_path = name
    return model


def weights_digest(weights: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for _, weight in sorted(weights.items()):
        digest.update(weight.float().contiguous().numpy().data)
    return digest.hexdigest()
