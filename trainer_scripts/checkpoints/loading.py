"""Loading a model in torch, with a short error for whatever it lacks."""

import math
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

from modeling_roberta_repro import RobertaReproConfig, modeling
from roberta_kernels.int8 import dequantized
from tokenization.errors import NO_MEMORY, NO_ROOM, InputError, cause_like, first_line
from tokenization.model_files import commit_of

from .config import Config, check_is_not_int8, read_config
from .heads import head_of
from .shapes import check_none_missing, checked_weights
from .weights import read_weights, unreadable_weights, weight_files

# The most weights that the layers of a model of each size have. MiniLM-L6 is small, a 12-layer MiniLM is medium, and
# distilroberta is base.
MOST_LAYER_WEIGHTS = {"tiny": 1e6, "small": 12e6, "medium": 32e6, "base": 160e6, "large": math.inf}


def load_config(name: str) -> RobertaReproConfig:
    check_is_not_int8(name, read_config(name))
    try:
        return RobertaReproConfig.from_pretrained(name, revision=commit_of(name))
    except Exception as error:  # The Hub's client checks the fields' types, and has its own errors.
        raise InputError(f"Cannot load {name}: {first_line(error)}. Correct its config.json.") from None


def layer_weights(config: Config) -> int:
    """How many weights the layers' products have, which is what a token costs."""
    return int(2 * config.num_hidden_layers * config.hidden_size * (2 * config.hidden_size + config.intermediate_size))


def nearest_size(config: Config) -> str:
    """The named size whose recipes suit a pretrained model."""
    return next(size for size, most in MOST_LAYER_WEIGHTS.items() if layer_weights(config) <= most)


def load_model(name: str, head: str | None = None, **options: Any) -> PreTrainedModel:
    """Load `name` with the given head, or the one it was saved with. No weight is ever left random."""
    load_config(name)  # For its short errors.
    model, missing = load_weights(name, head or head_of(name, read_config(name)), **options)
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None
    else:
        check_none_missing(name, missing)
    return model


def load_weights(name: str, head: str, **options: Any) -> tuple[PreTrainedModel, list[str]]:
    """The model, and the names of the weights that the checkpoint did not supply."""
    model_class = getattr(modeling, f"RobertaRepro{head}")
    try:
        model, info = model_class.from_pretrained(name, revision=commit_of(name), output_loading_info=True, **options)
    except Exception as error:  # safetensors, pickle and the Hub's client each have their own types.
        if cause_like(f"{NO_MEMORY}|{NO_ROOM}", error):
            raise
        raise unreadable_weights(name, first_line(error)) from None
    # Loaded weights are mapped from their file, and would change with it. They also lie at any alignment there, and
    # kernels round differently by alignment.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    if not model.config.tie_word_embeddings:  # Nothing reads this second bias then, and some families lack it.
        info["missing_keys"] = set(info["missing_keys"]) - {"lm_head.bias"}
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


def set_dropout(model: nn.Module, share: float) -> None:
    """Set dropout on the modules and not in the config, so that the saved model keeps its own for fine-tuning."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = share


def weights_digest(weights: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for _, weight in sorted(weights.items()):
        digest.update(weight.float().contiguous().numpy().data)
    return digest.hexdigest()
