"""Writing a model and its tokenizer, as `roberta-repro` or as plain `roberta`."""

from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, RobertaConfig

from modeling_roberta_repro import auto
from tokenization.tokenizer_files import save_tokenizer

OUR_FIELDS = ("model_type", "architectures", "auto_map", "sparse_prediction", "padding_free")


def plain_config(config: PreTrainedConfig) -> RobertaConfig:
    return RobertaConfig(**{name: value for name, value in config.to_dict().items() if name not in OUR_FIELDS})


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path, model_type: str) -> None:
    if model_type == "roberta":
        plain_class = getattr(auto, type(model).__name__.replace("Repro", ""))
        with torch.device("meta"):
            plain = plain_class(plain_config(model.config)).to(model.dtype)
        plain.save_pretrained(folder, state_dict=model.state_dict())
    else:
        model.save_pretrained(folder)
    save_tokenizer(tokenizer, folder)
