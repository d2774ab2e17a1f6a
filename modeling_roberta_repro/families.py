"""All that tells BERT from RoBERTa. The encoder is the same, so a BERT checkpoint is read into RoBERTa's modules.

| | RoBERTa | BERT |
| positions | count from just past the padding id, and skip padding | count from 0 |
| a sequence's head | dropout, `classifier.dense`, tanh, `classifier.out_proj` | `pooler.dense`, tanh, `classifier` |
| the language model's head | `lm_head`, with GELU | `cls.predictions`, with the layers' activation |

Token types and WordPiece come with the tokenizer. This file needs no torch, so the native engine can read it too.
"""

import re
from typing import Any

OUR_TYPE = "roberta-repro"
# Each model type that holds this architecture, and how the names of Transformers' classes for it begin.
CLASS_PREFIXES = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "camembert": "Camembert", "bert": "Bert"}
# What a config of Transformers' means by a field that it leaves out.
ROBERTA_DEFAULTS = {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12}
BERT_DEFAULTS = {
    "encoder_family": "bert",
    "vocab_size": 30522,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# How a weight's name begins in a BERT checkpoint, and here.
NAMES = {
    "cls.predictions.transform.dense.": "lm_head.dense.",
    "cls.predictions.transform.LayerNorm.": "lm_head.layer_norm.",
    "cls.predictions.decoder.": "lm_head.decoder.",
    "cls.predictions.bias": "lm_head.bias",
    "bert.": "roberta.",
}
NAMES_UNDER_A_SEQUENCE_HEAD = {
    "bert.pooler.dense.": "classifier.dense.",
    "pooler.dense.": "classifier.dense.",
    "classifier.weight": "classifier.out_proj.weight",
    "classifier.bias": "classifier.out_proj.bias",
}


def is_bert(config: Any) -> bool:
    return getattr(config, "encoder_family", None) == "bert"


def with_family_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a config.json, completed as Transformers' own config for its type would be."""
    if isinstance(ends := fields.get("eos_token_id"), list):  # Only generating text has a use for several.
        fields = fields | {"eos_token_id": next(iter(ends), None)}
    if "bert" in (fields.get("model_type"), fields.get("encoder_family")):
        # BERT's positions do not depend on its padding id, so it may have none.
        return BERT_DEFAULTS | fields | ({"pad_token_id": 0} if fields.get("pad_token_id") is None else {})
    return ROBERTA_DEFAULTS | fields if fields.get("model_type") in tuple(CLASS_PREFIXES) else fields


def position_origin(config: Any) -> int:
    """The number before the first position. A token that has this id takes no position."""
    return -1 if is_bert(config) else int(config.pad_token_id)


def longest_sequence(config: Any) -> int:
    """How many tokens fit the position table."""
    return int(config.max_position_embeddings - position_origin(config) - 1)


def end_tokens(config: Any) -> tuple[int, int]:
    """The ids that most likely open and close a text. If a config names none, the official BERT's are taken."""
    first, last = (101, 102) if config.bos_token_id is None else (config.bos_token_id, config.eos_token_id or 0)
    return min(first, config.vocab_size - 1), min(last, config.vocab_size - 1)


def bert_names(head: str) -> dict[str, str]:
    """The renamings for a model whose class name ends in `head`. Of those that fit a weight, the first holds."""
    return NAMES_UNDER_A_SEQUENCE_HEAD | NAMES if head.endswith("ForSequenceClassification") else NAMES


def from_bert(key: str, head: str) -> str:
    return _renamed(key, list(bert_names(head).items()))


def to_bert(key: str, head: str) -> str:
    return _renamed(key, [(ours, theirs) for theirs, ours in bert_names(head).items()])


def bert_key_mapping(head: str) -> dict[str, str]:
    """`from_bert`, as the `key_mapping` of Transformers' `from_pretrained`."""
    mapping = {f"^{re.escape(theirs)}": ours for theirs, ours in bert_names(head).items()}
    # The first checkpoints have TensorFlow's names, which Transformers knows only under `LayerNorm`.
    return mapping | {r"layer_norm\.gamma$": "layer_norm.weight", r"layer_norm\.beta$": "layer_norm.bias"}


def _renamed(key: str, pairs: list[tuple[str, str]]) -> str:
    return next((new + key.removeprefix(old) for old, new in pairs if key.startswith(old)), key)
