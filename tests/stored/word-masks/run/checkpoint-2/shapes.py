"""Choosing between tokens laid end to end and stock's shapes, once for each call of a model."""

import sys
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_bidirectional_mask

from .attention_functions import chosen_function
from .batch import Batch
from .capabilities import is_hooked, is_tracing
from .kernels import REFERENCE, choose
from .layout import Layout
from .padding import Padded, Selection

# Their hooks take the first dimension for the examples, and fail far from here when it is not.
NEED_STOCK_SHAPES = ("captum", "opacus")
FLAT_SHAPES = (
    "Inside this model, hooks and modules of your own get the real tokens as [tokens, hidden]. "
    "For stock's [batch, length, hidden] and its arguments, set model.config.padding_free = False."
)


# The real tokens laid end to end, the same with the padding among them, or stock's shapes and arguments.
Shapes = Literal["flat", "with padding", "stock"]


def keeps_stock_shapes(model: PreTrainedModel) -> bool:
    if not getattr(model.config, "padding_free", True) or chosen_function(model.config) is not None:
        return True
    if is_tracing() or not any(library in sys.modules for library in NEED_STOCK_SHAPES):
        return False
    hooks = (h for m in model.modules() for kind in (m._forward_hooks, m._forward_pre_hooks) for h in kind.values())
    return any(_library_of(getattr(hook, "func", hook)) in NEED_STOCK_SHAPES for hook in hooks)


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


def stock_layout(
    hidden: Tensor, mask: Tensor | None, config: PreTrainedConfig | None, options: Mapping[str, Any]
) -> Layout:
    """For attention that is called with stock's arguments."""
    if hidden.ndim != 3:
        raise ValueError(f"Attention got states of shape {tuple(hidden.shape)} without their layout.")
    if mask is not None and mask.ndim == 2 and mask.dtype in (torch.int32, torch.int64):  # A tokenizer's.
        mask = mask[:, None, None, :] != 0
    is_eager = config is not None and config._attn_implementation == "eager"
    return Layout(Padded(hidden), REFERENCE, mask, is_eager or bool(options.get("output_attentions")))


def explain_flat_shapes(error: Exception, model: nn.Module) -> None:
    """Add the remedy to an error that code of the user's may have caused."""
    known = ("torch", "transformers.activations", __name__.rpartition(".")[0])
    inner = (module for child in model.children() for module in child.modules())
    if any(is_hooked(module) or not type(module).__module__.startswith(known) for module in inner):
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\n{FLAT_SHAPES}",)
        else:
            error.add_note(FLAT_SHAPES)


def _library_of(function: object) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]
