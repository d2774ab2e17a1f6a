"""The model's configuration and the named sizes."""

import os
from typing import Any

from transformers import PreTrainedConfig

from .families import FAMILIES, OUR_TYPE, our_fields, unsupported_field

SIZES: dict[str, dict[str, Any]] = {
    name: {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": 4 * width,
    }
    for name, layers, width, heads in [
        ("tiny", 2, 128, 4),
        ("small", 4, 256, 4),
        ("medium", 8, 512, 8),
        ("base", 12, 768, 12),
        ("large", 24, 1024, 16),
    ]
}


class UnsupportedModelError(ValueError):
    """The checkpoint is whole, but of an architecture that this model does not compute."""


class RobertaReproConfig(PreTrainedConfig):
    """The fields of Transformers' own RoBERTa ("stock"), with roberta-base's values as defaults.

    Three fields are new.

    Args:
        sparse_prediction: A masked language model that is in training mode and is given labels scores the target
            positions alone, and returns no logits.
        padding_free: Submodules work on the real tokens laid end to end, as [tokens, hidden], unless a hook or a
            module of the user's could tell. If false, each always takes and returns stock's shapes, at stock's speed.
        encoder_family: The model type that it was loaded from and is saved as, if that is no kind of RoBERTa.
    """

    model_type = OUR_TYPE

    vocab_size: int = 50265
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 514
    type_vocab_size: int = 1
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-5
    pad_token_id: int = 1
    bos_token_id: int | None = 0
    eos_token_id: int | None = 2
    classifier_dropout: float | None = None
    tie_word_embeddings: bool = True
    use_cache: bool = True
    is_decoder: bool = False
    add_cross_attention: bool = False
    sparse_prediction: bool = True
    padding_free: bool = True
    encoder_family: str = "roberta"

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        check_config(self)

    @classmethod
    def get_config_dict(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        fields, unused = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        model_type = fields.get("model_type", cls.model_type)
        if model_type not in (cls.model_type, *FAMILIES):
            raise UnsupportedModelError(
                f"{pretrained_model_name_or_path} is a {model_type!r} model, which is not RoBERTa's "
                f"architecture. Use a checkpoint of type {', '.join(FAMILIES)} "
                f"or {cls.model_type}."
            )
        if "model_type" in fields:
            fields = our_fields(fields) | {"model_type": cls.model_type}
        return fields, unused


def check_config(config: PreTrainedConfig) -> None:
    """Refuse settings that would run here but compute something other than they ask for."""
    if field := unsupported_field(vars(config)):
        raise UnsupportedModelError(
            f"{field}={getattr(config, field)!r} is not supported: this model is an encoder with absolute positions "
            "and the usual heads. Load this checkpoint with stock Transformers, or the code that it was trained with."
        )
    if config.hidden_size % config.num_attention_heads:
        raise ValueError(
            f"hidden_size={config.hidden_size} cannot be split over {config.num_attention_heads} "
            "attention heads. Make it a multiple of num_attention_heads."
        )
