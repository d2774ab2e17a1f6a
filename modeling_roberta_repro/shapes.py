"""A batch's layout, for tokens laid end to end or in stock's shapes."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_bidirectional_mask

from .attention_functions import chosen_function
from .batch import Batch
from .kernels import REFERENCE, choose
from .layout import Layout
from .padding import Padded, Selection

# The real tokens laid end to end, the same with the padding among them, or stock's shapes and arguments.
Shapes = Literal["flat", "with padding", "stock"]


def lay_out(batch: Batch, explicit: bool, shapes: Shapes = "flat") -> Layout:
    mask = batch.inputs.attention_mask
    is_custom = mask is not None and mask.ndim == 4
    visible = mask if is_custom else None if batch.real is None else batch.real[:, None, None, :]
    if shapes == "stock":
        return Layout(Padded(batch.padded), REFERENCE, visible, explicit, batch.starts)
    if shapes == "with padding" and batch.real is not None:
        return Layout(Selection(batch.padded), REFERENCE, visible, explicit, batch.starts)
    lengths = batch.lengths or ()
    kernels = choose(batch.padded.device) if any(lengths) and not (explicit or is_custom) else REFERENCE
    return Layout(batch.tokens, kernels, visible, explicit, batch.starts, lengths)


def stock_mask(model: PreTrainedModel, batch: Batch, layout: Layout, hidden: Tensor) -> Any:
    """What stock's layers are given as `attention_mask`."""
    if chosen_function(model.config) is not None:
        packing = {} if batch.starts is None else {"position_ids": batch.positions}
        return create_bidirectional_mask(model.config, hidden, batch.inputs.attention_mask, **packing)
    mask = layout.score_bias(hidden) if model.config._attn_implementation == "eager" else layout.mask()
    return None if mask is None else mask.expand(-1, -1, hidden.shape[1], -1)


def stock_layout(hidden: Tensor, mask: Tensor | None, config: PreTrainedConfig, options: Mapping[str, Any]) -> Layout:
    """For attention that is called with stock's arguments."""
    if hidden.ndim != 3:
        raise ValueError(f"Attention got states of shape {tuple(hidden.shape)} without their layout.")
    if mask is not None and mask.ndim == 2 and mask.dtype in (torch.int32, torch.int64):  # A tokenizer's.
        mask = mask[:, None, None, :] != 0
    is_eager = config._attn_implementation == "eager"
    return Layout(Padded(hidden), REFERENCE, mask, is_eager or bool(options.get("output_attentions")))
