"""Checks on what `forward` is given.

Shapes: S = rows of the batch, L = padded length.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.utils import logging

from .capabilities import is_tracing

logger = logging.get_logger("transformers.roberta_repro")

IGNORED = -100
DECODER_ARGUMENTS = ("encoder_hidden_states", "encoder_attention_mask", "past_key_values", "cache", "is_causal")

Integers = NDArray[np.int64]


def padded_input(input_ids: Tensor | None, inputs_embeds: Tensor | None, attention_mask: Tensor | None) -> Tensor:
    """Whichever of the ids [S, L] and the embeddings [S, L, D] was given."""
    padded = inputs_embeds if input_ids is None else input_ids
    if padded is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    if is_tracing():
        return padded
    name, dimensions = ("inputs_embeds", 3) if input_ids is None else ("input_ids", 2)
    if padded.ndim != dimensions or 0 in padded.shape:
        raise ValueError(
            f"{name} has shape {tuple(padded.shape)}, but needs {dimensions} dimensions, starting with at least "
            "one sequence of at least one token. Tokenize with return_tensors='pt'."
        )
    if attention_mask is not None and attention_mask.ndim != 4:
        check_shape("attention_mask", attention_mask, padded)
    return padded


def check_shape(name: str, tensor: Tensor, padded: Tensor) -> None:
    if not is_tracing() and tensor.shape != padded.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but the input has {tuple(padded.shape[:2])} "
            "(sequences, tokens). Pad both to the same length."
        )


def refuse_decoding(arguments: Mapping[str, Any]) -> None:
    """Like stock RoBERTa we ignore unknown arguments, except those that would change its result."""
    for name in DECODER_ARGUMENTS:
        if (given := arguments.get(name)) is not None and given is not False:
            raise ValueError(f"{name} is not supported: this model is an encoder. Use stock RoBERTa as a decoder.")


def rows_of(table: Any) -> int | None:
    """None for a module of the user's own, which may take any id."""
    table = getattr(table, "base_layer", table)
    # A sharded weight is empty between calls, and one that was swapped by hand may have grown.
    return max(table.num_embeddings, table.weight.shape[0]) if isinstance(table, nn.Embedding) else None


def check_token_ids(input_ids: Integers, rows: int | None) -> None:
    if rows and (bad := first_outside(input_ids, rows)) is not None:
        raise ValueError(
            f"input_ids holds {bad}, but this model's vocabulary has ids 0 to {rows - 1}. Use the model's "
            "own tokenizer, or call model.resize_token_embeddings(len(tokenizer)) after adding tokens."
        )


def check_token_types(token_type_ids: Integers, rows: int | None) -> None:
    if rows and (bad := first_outside(token_type_ids, rows)) is not None:
        raise ValueError(
            f"token_type_ids holds {bad}, but this model has type_vocab_size={rows}. "
            "RoBERTa has no segments and marks a pair with </s></s>. Leave token_type_ids out."
        )


def check_positions(positions: Integers, rows: int | None, pad_token_id: int, given: bool) -> None:
    if not rows or (bad := first_outside(positions, rows)) is None:
        return
    limit = rows - pad_token_id - 1
    if given:
        raise ValueError(
            f"position_ids holds {bad}, but this model has positions 0 to {rows - 1}, "
            f"enough for {limit} tokens. Shorten the input, or leave position_ids out."
        )
    raise ValueError(
        f"Got a sequence of {bad - pad_token_id} tokens, but this model has positions for only {limit}, "
        f"counting <s> and </s>. Split the text, or tokenize it with truncation=True, max_length={limit}."
    )


def warn_of_positions_from_zero(pad_token_id: int) -> None:
    logger.warning_once(
        f"position_ids start at 0, but RoBERTa was trained with positions from {pad_token_id + 1}. Leave position_ids "
        f"out to get those, or give DataCollatorWithFlattening position_ids_start={pad_token_id + 1}."
    )


def check_labels(labels: Integers | None, classes: int) -> None:
    if labels is not None and (bad := first_outside(labels[labels != IGNORED], classes)) is not None:
        raise ValueError(
            f"labels holds {bad}, but this head has classes 0 to {classes - 1}. Number the labels from 0, use "
            f"{IGNORED} for those to ignore, and check num_labels (or vocab_size) in the config."
        )


def first_outside(ids: Integers, size: int) -> int | None:
    """An id that does not index a table of `size` rows, if there is one."""
    lowest, highest = int(ids.min(initial=0)), int(ids.max(initial=0))
    return lowest if lowest < 0 else highest if highest >= size else None
