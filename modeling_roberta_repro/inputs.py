"""Checks on what `forward` is given, and RoBERTa's position numbering.

Shapes: S = sequences, L = padded length.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import logging

from .capabilities import is_tracing
from .configuration import longest_sequence

logger = logging.get_logger("transformers.roberta_repro")

DECODER_ARGUMENTS = ("encoder_hidden_states", "encoder_attention_mask", "past_key_values", "cache")
FLATTENING_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")
FLATTENED_BATCH = (
    "This is a flattened batch (sequence boundaries, or jumps in position_ids with no attention_mask). "
    "Pass a padded batch with an attention_mask (DataCollatorWithPadding); padding costs nothing here."
)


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


def check_extra_arguments(arguments: Mapping[str, Any]) -> None:
    """Like stock RoBERTa we ignore unknown arguments, except those that would change its result."""
    for name in DECODER_ARGUMENTS:
        if arguments.get(name) is not None:
            raise ValueError(f"{name} is not supported: this model is an encoder. Use stock RoBERTa as a decoder.")
    if any(arguments.get(name) is not None for name in FLATTENING_ARGUMENTS):
        raise ValueError(FLATTENED_BATCH)


def number_positions(padded: Tensor, real: Tensor | None, pad_token_id: int) -> Tensor:
    """Position ids [S, L]. The released weights count from just past the padding id, and skip padding."""
    if padded.ndim == 2:
        counted = (padded != pad_token_id).long()
    else:
        counted = torch.ones_like(padded[:, :, 0], dtype=torch.long) if real is None else real.long()
    return counted.cumsum(1) * counted + pad_token_id


def check_given_positions(position_ids: Tensor, attention_mask: Tensor | None, config: PreTrainedConfig) -> None:
    if not _has_values(position_ids):
        return
    first = config.pad_token_id + 1
    rows = position_ids.reshape(-1, position_ids.shape[-1])
    # With no attention mask, Transformers takes any jump in the positions to start a new sequence.
    if attention_mask is None and (rows.diff() != 1).any():
        raise ValueError(FLATTENED_BATCH)
    if (rows[:, 0] == 0).all():
        logger.warning_once(
            f"position_ids start at 0, but RoBERTa was trained with positions from {first}. "
            "Leave position_ids out to get those."
        )


def check_token_ids(input_ids: Tensor, vocab_size: int) -> None:
    if (bad := first_outside(input_ids, vocab_size)) is not None:
        raise ValueError(
            f"input_ids holds {bad}, but this model's vocabulary has ids 0 to {vocab_size - 1}. Use the model's "
            "own tokenizer, or call model.resize_token_embeddings(len(tokenizer)) after adding tokens."
        )


def check_token_types(token_type_ids: Tensor, config: PreTrainedConfig) -> None:
    if (bad := first_outside(token_type_ids, config.type_vocab_size)) is not None:
        raise ValueError(
            f"token_type_ids holds {bad}, but this model has type_vocab_size={config.type_vocab_size}. "
            "RoBERTa has no segments and marks a pair with </s></s>. Leave token_type_ids out."
        )


def check_positions_fit(positions: Tensor, config: PreTrainedConfig, given: bool) -> None:
    if (bad := first_outside(positions, config.max_position_embeddings)) is None:
        return
    limit = longest_sequence(config)
    if given:
        raise ValueError(
            f"position_ids holds {bad}, but this model has positions 0 to {config.max_position_embeddings - 1}, "
            f"enough for {limit} tokens. Shorten the input, or leave position_ids out."
        )
    raise ValueError(
        f"Got a sequence of {bad - config.pad_token_id} tokens, but this model has positions for only {limit}, "
        f"counting <s> and </s>. Split the text, or tokenize it with truncation=True, max_length={limit}."
    )


def first_outside(ids: Tensor, size: int) -> int | None:
    """An id that does not index a table of `size` rows, if there is one."""
    if not _has_values(ids):
        return None
    lowest, highest = (int(end) for end in ids.aminmax())
    return lowest if lowest < 0 else highest if highest >= size else None


def _has_values(tensor: Tensor) -> bool:
    return not is_tracing() and not tensor.is_meta and tensor.numel() > 0
