"""Whether our commands trained a model, and under which format version. That decides how it reads a text.

| the model was | outer whitespace | markers, a pair's layout, token types, the side that is cut |
| made elsewhere | is kept | are its tokenizer's |
| trained here, from version 3 | is stripped | are its tokenizer's |
| trained here before | is stripped | are RoBERTa's: markers are text, and the end is cut |

Markers are a tokenizer's added tokens, such as [E1], where a text spells them out.
"""

from pathlib import Path

from tokenization.errors import InputError

from .config import FINETUNING, OUR_TYPE, Config, read_config
from .sentence_modules import has_modules

FORMAT_VERSION = 3
# These fields of a config hold the `format_version`, and so does `FINETUNING`.
PRETRAINING, QUANTIZATION = "pretraining", "quantization"


def finetuned_under(name: str, config: Config) -> int | None:
    """The format version under which `finetune` made this model. None if it did not."""
    return _version_in(FINETUNING, name, config)


def trained_under(name: str, config: Config) -> int | None:
    """The format version under which we trained this model. None if we did not, or if it is now someone's embedder.

    `config` is from `read_config`, which keeps the stored model type.
    """
    if has_modules(name):
        return None
    if version := finetuned_under(name, config) or _version_in(PRETRAINING, name, config):
        return version
    # Before version 3, only its type or the record of its run told that a pretrained model was ours.
    return 2 if config.model_type == OUR_TYPE or Path(name, "_work/run.json").is_file() else None


def pretrained_under(name: str, config: Config) -> int | None:
    """As `trained_under`, but None for a model that `finetune` made, whose config says so already."""
    return None if finetuned_under(name, config) else trained_under(name, config)


def is_roberta_pretrained_here(name: str) -> bool:
    """A BERT never is, since we only train those further."""
    config = read_config(name)
    return config.model_type != "bert" and bool(pretrained_under(name, config))


def keep_provenance(name: str, copys_config: Config) -> None:
    """Let a copy of the model, under another type or in another folder, read texts as the model does."""
    if version := pretrained_under(name, read_config(name)):
        mark_as_pretrained(copys_config, version)


def check_int8_version(name: str, config: Config) -> None:
    _version_in(QUANTIZATION, name, config)


def mark_as_pretrained(config: Config, version: int) -> None:
    setattr(config, PRETRAINING, {"format_version": version})


def _version_in(field: str, name: str, config: Config) -> int | None:
    stored = getattr(config, field, None)
    version: int | None = stored.get("format_version") if isinstance(stored, dict) else None
    if version and version not in range(FORMAT_VERSION + 1):
        raise InputError(f"{name} was written by a later release. Upgrade roberta-repro.")
    return version
