"""What each setting may be, for functions and flags alike. No torch is imported."""

import math
import os
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, TypeVar, cast

from tokenization.errors import InputError

Place = str | os.PathLike[str]
Settings = TypeVar("Settings")

CHOICES = {
    "task": ["classify", "regress", "tag", "qa", "choice"],
    "size": ["tiny", "small", "base", "large"],
    "recipe": ["fast", "paper"],
    "document": ["file", "line", "blank-line"],
    "packing": ["full", "doc"],
    "masking": ["token", "word", "span"],
    "save_as": ["roberta-repro", "roberta"],
    "precision": ["fp32", "bf16", "int8"],
    "pooling": ["mean", "first"],
    "to": ["roberta", "onnx", "onnx-encoder"],
}
LOWEST = dict.fromkeys(["steps", "epochs", "batch_size", "vocab_size", "save_every", "top", "layers"], 1)
LOWEST |= {"seed": 0, "max_length": 6}  # <s>, </s> and the four bytes that one character may need.
SHORTEST_TASK_INPUT, SEEDS = 16, 2**32


def setting(name: str, value: Any) -> Any:
    """The value as the command line would give it. None stands for not given."""
    if value is None:
        return None
    if name in CHOICES and value not in CHOICES[name]:
        raise InputError(f"`{name}` is {value!r}. Choose from: {', '.join(CHOICES[name])}.")
    if name in LOWEST:
        if isinstance(value, bool) or not isinstance(value, Integral) or not LOWEST[name] <= int(value) < SEEDS:
            raise InputError(f"`{name}` is {value!r}. Give a whole number from {LOWEST[name]} to {SEEDS - 1:,}.")
        return int(value)
    if name == "minutes":
        if not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise InputError(f"`minutes` is {value!r}. Give a number above zero.")
        return float(value)
    if name == "label_words" and isinstance(value, Mapping):
        return [f"{label}={word}" for label, word in value.items()]
    if name in ("label", "labels", "choices", "targets", "label_words"):
        if name == "label" and not isinstance(value, str | int) and len(set(map(str, value))) < len(value):
            raise InputError("`label` takes the names of columns, each once. Put the labels themselves in the rows.")
        return [str(value)] if isinstance(value, str | int) else list(map(str, value))
    if name in ("start_from", "tokenizer"):
        return place(name, value)
    return str(value) if name in ("text", "text_pair") else value


def place(name: str, value: Place) -> str:
    """A path or a Hub name. No shell has expanded its ~ in Python, or after --out=."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"`{name}` is of type {type(value).__name__}. Give a path.")
    return os.path.expanduser(value)  # noqa: PTH111 (Path would drop the ./ that tells a folder from a Hub name)


def gathered(kind: type[Settings], arguments: Mapping[str, Any]) -> Settings:
    """A dataclass of settings, from the arguments that have its fields' names."""
    return kind(**{x.name: setting(x.name, arguments[x.name]) for x in fields(cast(Any, kind)) if x.name in arguments})
