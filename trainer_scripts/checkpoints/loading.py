"""Loading a model, with a short error for whatever it lacks."""

from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from modeling_roberta_repro import RobertaReproConfig, modeling
from modeling_roberta_repro.configuration import SIZES, UnsupportedModelError
from tokenization.errors import NO_MEMORY, NO_ROOM, InputError, cause_like, first_line
from tokenization.tokenizer_files import check_folder_or_hub_name

from .heads import head_of, unreadable_weights


def load_config(name: str) -> RobertaReproConfig:
    check_folder_or_hub_name(name)
    try:
        fields, _ = RobertaReproConfig.get_config_dict(name)
        if not fields:
            raise OSError("it has no config.json")
        return RobertaReproConfig.from_dict(fields)
    except UnsupportedModelError as error:
        raise InputError(str(error)) from None
    except (OSError, ValueError, TypeError) as error:
        where = "" if Path(name).is_dir() else ", which is no folder, from the Hub"
        raise InputError(
            f"Cannot load {name}{where}: {first_line(error)}. Give a finished model's folder, or a Hub name such as "
            "FacebookAI/roberta-base."
        ) from None


def saved_head(name: str) -> str:
    return head_of(name, load_config(name))


def nearest_size(config: RobertaReproConfig) -> str:
    return min(SIZES, key=lambda size: abs(SIZES[size]["hidden_size"] - config.hidden_size))


def load_model(name: str, head: str | None = None, **options: Any) -> PreTrainedModel:
    """Load `name` with the given head, or the one it was saved with. No weight is ever left random."""
    load_config(name)  # For its short errors.
    model, missing = load_weights(name, head or saved_head(name), **options)
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler = None
    elif missing and all(key.startswith("lm_head.") for key in missing):
        raise InputError(
            f"{name} has no language-model head among its weights, so it cannot predict masked tokens. Use the "
            "pretrained model that it was made from."
        )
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


def check_none_missing(name: str, missing: list[str]) -> None:
    if missing:
        raise InputError(f"{name} lacks {len(missing)} weights, such as {missing[0]}. Save the whole model again.")


def weights_digest(weights: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for _, weight in sorted(weights.items()):
        digest.update(weight.float().numpy().tobytes())
    return digest.hexdigest()
