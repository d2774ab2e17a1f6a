"""Writing a model and its tokenizer, as `roberta-repro` or as plain `roberta`."""

from collections.abc import Collection
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from modeling_roberta_repro import auto
from modeling_roberta_repro.families import OUR_TYPE, family_of
from modeling_roberta_repro.pretrained import stock_config
from tokenization.errors import InputError
from tokenization.tokenizer_files import save_tokenizer

from .provenance import Provenance, store_provenance, write_fingerprints
from .weights import let_others_read_weights


def type_to_save(asked: str | None, config: PreTrainedConfig | None, default: str = OUR_TYPE) -> str:
    """The model type of what is trained from a model with this `config`. "roberta" stands for any plain checkpoint."""
    if not (config and family_of(config).names):
        return asked or default
    if asked == OUR_TYPE:
        kind = config.encoder_family
        raise InputError(
            f"What is trained from a model of type {kind} is saved as a plain {kind}. Leave out `save_as`."
        )
    return "roberta"


def save_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    model_type: str,
    provenance: Provenance,
    training_rows: Collection[int] = (),
) -> None:
    store_provenance(model.config, provenance)
    write_fingerprints(folder, training_rows)
    if model_type == "roberta" and not family_of(model.config).names:  # Other families always save as their own type.
        plain_class = getattr(auto, type(model).__name__.replace("Repro", ""))
        with torch.device("meta"):
            plain = plain_class(stock_config(model.config)).to(model.dtype)
        plain.save_pretrained(folder, state_dict=model.state_dict())
    else:
        model.save_pretrained(folder)
    save_tokenizer(tokenizer, folder)
    let_others_read_weights(folder)
