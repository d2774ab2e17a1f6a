"""Whether our commands trained a model, and under which format version. That decides how it reads a text.

| the model was | outer whitespace | markers, a pair's layout, token types, the side that is cut |
| made elsewhere | is kept | are its tokenizer's |
| trained here, from version 3 | is stripped | are its tokenizer's |
| trained here before | is stripped | are RoBERTa's: markers are text, and the end is cut |

Markers are a tokenizer's added tokens, such as [E1], where a text spells them out.
"""

from pathlib import Path

from transformers import PreTrainedConfig

from modeling_roberta_repro import RobertaReproConfig
from tokenization.errors import InputError

from .sentence_modules import has_modules

FORMAT_VERSION = 3
# The fields of a config that hold the `format_version`. The second also holds what `predict` needs.
PRETRAINING, FINETUNING = "pretraining", "finetuning"


def finetuned_under(name: str, config: PreTrainedConfig) -> int | None:
    """The format version under which `finetune` made this model. None if it did not."""
    return _version_in(FINETUNING, name, config)


def trained_under(name: str, config: PreTrainedConfig) -> int | None:
    """The format version under which we trained this model. None if we did not, or if it is now someone's embedder."""
    if has_modules(name):
        return None
    if version := finetuned_under(name, config) or _version_in(PRETRAINING, name, config):
        return version
    # Before version 3, only its type or the record of its run told that a pretrained model was ours.
    model_type = PreTrainedConfig.get_config_dict(name)[0].get("model_type")
    return 2 if model_type == RobertaReproConfig.model_type or Path(name, "_work/run.json").is_file() else None


def keep_provenance(name: str, config: PreTrainedConfig) -> None:
    """Let a copy of the model, under another type or in another folder, read texts as the model does."""
    if not finetuned_under(name, config) and (version := trained_under(name, config)):
        mark_as_pretrained(config, version)


def mark_as_pretrained(config: PreTrainedConfig, version: int) -> None:
    setattr(config, PRETRAINING, {"format_version": version})


def _version_in(field: str, name: str, config: PreTrainedConfig) -> int | None:
    stored = getattr(config, field, None)
    version: int | None = stored.get("format_version") if isinstance(stored, dict) else None
    if version and version > FORMAT_VERSION:
        raise InputError(f"{name} was trained by a later release. Upgrade roberta-repro.")
    return version
