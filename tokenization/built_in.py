"""Tokenizers with more built in than their own class would keep, so that Transformers alone reads a text as we do."""

from typing import Any

from tokenizers import Tokenizer, normalizers
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from .words import add_prefix_space


def lower_casing(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    steps = [normalizers.Lowercase(), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return _generic(tokenizer, backend, model_input_names=tokenizer.model_input_names)


def surrounding(
    tokenizer: PreTrainedTokenizerBase,
    around: list[list[int]],
    has_token_types: bool = False,
    follows_space: bool = True,
) -> PreTrainedTokenizerBase:
    """A tokenizer that puts the ids `around` before, between and after the texts, in place of its special tokens."""
    named = dict(zip(("before", "between", "after"), around, strict=True))
    added = [{"id": name, "ids": x, "tokens": tokenizer.convert_ids_to_tokens(x)} for name, x in named.items()]
    kind = int(has_token_types)
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.post_processor = TemplateProcessing("before $A after", f"before $A between $B:{kind} after:{kind}", added)
    if follows_space:
        add_prefix_space(backend)
    inputs = ["input_ids", *["token_type_ids"] * has_token_types, "attention_mask"]
    return _generic(tokenizer, backend, model_input_names=inputs)


def _generic(tokenizer: PreTrainedTokenizerBase, backend: Tokenizer, **settings: Any) -> PreTrainedTokenizerBase:
    """Of the one class that takes a tokenizer.json as it is."""
    settings |= {"model_max_length": tokenizer.model_max_length, "truncation_side": tokenizer.truncation_side}
    if hasattr(backend.pre_tokenizer, "add_prefix_space"):
        settings["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.special_tokens_map, **settings)
