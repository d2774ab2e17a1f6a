"""Attention functions from Transformers' registry: its own others, and those that users add.

Shapes: S = rows of the batch, L = padded length, H = heads, d = head width.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

AttentionFunction = Callable[..., tuple[Tensor, Tensor | None]]


def chosen_function(config: PreTrainedConfig | None) -> AttentionFunction | None:
    """None for `eager` and `sdpa`, which our kernels stand for."""
    name = None if config is None else config._attn_implementation
    function = None if name is None else ALL_ATTENTION_FUNCTIONS.get_interface(name, sdpa_attention_forward)
    return None if function is sdpa_attention_forward else function


def attend_with(
    function: AttentionFunction,
    module: nn.Module,
    projected: list[Tensor],
    mask: Any,
    dropout: float,
    options: Mapping[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Call it as stock does, on the query, the key and the value [S, L, H, d]."""
    query, key, value = (x.transpose(1, 2) for x in projected)
    return function(module, query, key, value, mask, dropout=dropout, scaling=module.scaling, **options)
