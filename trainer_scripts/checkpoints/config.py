"""Reading a checkpoint's config.json, without Transformers."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tokenization.errors import InputError
from tokenization.model_files import MODEL_MARKER, check_folder_or_hub_name, find_file, read_json

if TYPE_CHECKING:
    from modeling_roberta_repro import families
else:  # Read by its path, since importing the model's package would import torch.
    _file = Path(importlib.util.find_spec("modeling_roberta_repro").origin).with_name("families.py")
    _spec = importlib.util.spec_from_file_location("families", _file)
    _spec.loader.exec_module(families := importlib.util.module_from_spec(_spec))

OUR_TYPE, INT8_TYPE = families.OUR_TYPE, "roberta-repro-int8"
MODEL_TYPES = (*families.FAMILIES, OUR_TYPE)
longest_sequence = families.longest_sequence
DIMENSIONS = {
    "vocab_size": 50265,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "max_position_embeddings": 514,
    "type_vocab_size": 1,
    "pad_token_id": 1,
}
# Those of `RobertaReproConfig`, which cannot be imported without torch.
DEFAULTS: dict[str, Any] = DIMENSIONS | {
    "model_type": OUR_TYPE,
    "encoder_family": "roberta",
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-5,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "tie_word_embeddings": True,
    "architectures": None,
    "problem_type": None,
}
FINETUNING = "finetuning"  # The field in which `finetune` keeps what `predict` needs.
QUANTIZATION = "quantization"  # The field in which an int8 export keeps its format version.
MAY_BE_ZERO = ("num_hidden_layers", "pad_token_id", "type_vocab_size")

Config = Any  # What `read_config` returns, or a model's own config. Both have their fields as attributes.


def read_config(name: str) -> Config:
    """The config of a folder or a Hub repository. One that no RoBERTa could have is refused."""
    check_folder_or_hub_name(name)
    fields = read_json(name, MODEL_MARKER)
    if find_file(name, "adapter_config.json"):
        raise InputError(
            f"{name} holds a PEFT adapter, which cannot be applied here. Merge it into its model with peft's "
            "merge_and_unload(), and save that and its tokenizer in a new folder."
        )
    if not fields:
        _check_is_not_in_a_subfolder(name)
        where = "" if Path(name).is_dir() else ", which is no folder, from the Hub"
        if revision := getattr(name, "revision", None):
            raise InputError(f"The Hub has no {MODEL_MARKER} of {name} at {revision!r}. Check the name and `revision`.")
        raise InputError(
            f"Cannot load {name}{where}: it has no {MODEL_MARKER}. Give a finished model's folder, or a Hub name such "
            "as FacebookAI/roberta-base."
        )
    if "model_type" not in fields:
        _check_is_not_in_a_subfolder(name)
        raise InputError(
            f"Cannot load {name}: its {MODEL_MARKER} has no model_type, and BERT and RoBERTa count positions "
            'differently. Add "model_type": "bert" to it, or "roberta".'
        )
    fields = DEFAULTS | families.our_fields(fields)
    _check_model_type(name, fields)
    if field := _impossible_field(fields):
        raise InputError(
            f"Cannot load {name}: {MODEL_MARKER} has the {field} {fields[field]!r:.60}, which cannot be. Correct it."
        )
    if field := families.unsupported_field(fields):
        raise InputError(
            f"{name} has {field}={fields[field]!r}, which is not supported: RoBERTa is an encoder with absolute "
            "positions and the usual heads. Load it with the code that it was trained with."
        )
    named = fields.get("id2label") or {}
    if (count := fields.get("num_labels", len(named) or 2)) != len(named):  # Transformers then drops the names too.
        named = {number: f"LABEL_{number}" for number in range(count)}
    labels = {int(number): label for number, label in named.items()}
    return SimpleNamespace(**fields | {"id2label": labels, "num_labels": len(labels)})


def check_is_not_int8(name: str, config: Config) -> None:
    if config.model_type == INT8_TYPE:
        raise InputError(
            f"{name} is an int8 export, which can only be run. To train, export or verify, use the model that it was "
            "exported from."
        )


def _check_is_not_in_a_subfolder(name: str) -> None:
    first = next(iter(read_json(name, "modules.json", list)), None)
    if isinstance(first, dict) and (subfolder := first.get("path")):
        raise InputError(
            f"{name} keeps its encoder in {subfolder}, as early releases of sentence-transformers did. Load it with "
            "SentenceTransformer, and save it to a new folder."
        )


def _check_model_type(name: str, fields: dict[str, Any]) -> None:
    if (kind := fields["model_type"]) not in (*MODEL_TYPES, INT8_TYPE):
        raise InputError(
            f"{name} is a {kind!r} model, which is not RoBERTa's architecture. Use a checkpoint of type "
            f"{', '.join(MODEL_TYPES)}."
        )


def _impossible_field(fields: dict[str, Any]) -> str | None:
    if str(fields["encoder_family"]) not in families.FAMILIES:
        return "encoder_family"
    for field in (*DIMENSIONS, families.FAMILIES[fields["encoder_family"]].embedding_size):
        if type(fields.setdefault(field, None)) is not int or fields[field] < (field not in MAY_BE_ZERO):
            return field
    labels, count, classes = fields.get("id2label") or {}, fields.get("num_labels", 2), fields["architectures"] or []
    act = fields["hidden_act"]
    holds = {
        "num_attention_heads": fields["hidden_size"] % fields["num_attention_heads"] == 0,
        "pad_token_id": fields["pad_token_id"] < min(fields["vocab_size"], fields["max_position_embeddings"] - 2),
        "layer_norm_eps": type(fields["layer_norm_eps"]) in (int, float) and 0 <= fields["layer_norm_eps"] < 1,
        "hidden_act": act == "gelu" or (isinstance(act, str) and fields["model_type"] != INT8_TYPE),
        "id2label": isinstance(labels, dict) and all(key.isdecimal() and len(key) < 10 for key in labels),
        "num_labels": type(count) is int and 0 <= count < 1 << 24,
        "architectures": isinstance(classes, list) and all(isinstance(x, str) for x in classes),
        **{field: type(fields[field] or 0) is int for field in ("bos_token_id", "eos_token_id")},
        FINETUNING: isinstance(fields.get(FINETUNING) or {}, dict),
    }
    return next((field for field, is_possible in holds.items() if not is_possible), None)
