"""Writing a model and its tokenizer, as `roberta-repro` or as plain `roberta`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, RobertaConfig

from modeling_roberta_repro import plain_roberta
from tokenization.errors import InputError, first_line
from tokenization.tokenizer_files import save_tokenizer

# `from_pretrained` finds nothing in a folder without this file.
MODEL_MARKER = "config.json"
OUR_FIELDS = ("model_type", "architectures", "auto_map", "sparse_prediction", "padding_free")


def plain_config(config: PreTrainedConfig) -> RobertaConfig:
    return RobertaConfig(**{name: value for name, value in config.to_dict().items() if name not in OUR_FIELDS})


def save_model(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path, model_type: str) -> None:
    with explaining_write_errors(folder):
        if model_type == "roberta":
            plain_class = getattr(plain_roberta, type(model).__name__.replace("Repro", ""))
            with torch.device("meta"):
                plain = plain_class(plain_config(model.config)).to(model.dtype)
            plain.save_pretrained(folder, state_dict=model.state_dict())
        else:
            model.save_pretrained(folder)
        save_tokenizer(tokenizer, folder)


@contextmanager
def explaining_write_errors(folder: Path, comfort: Callable[[], str] = str) -> Iterator[None]:
    """safetensors, tokenizers and torch each report a full disk with an exception of their own."""
    try:
        yield
    except Exception as error:
        text = str(error)
        if not (
            isinstance(error, OSError) or "os error" in text or "inline_container" in text or "write failed" in text
        ):
            raise
        raise InputError(
            f"Could not write to {folder}: {first_line(error)}. {comfort()}Free some disk space, then run the same "
            "command again."
        ) from None
