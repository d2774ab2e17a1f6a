"""What has to look as it does in stock, with its padding: masks, custom attention functions and recorded states.

Shapes: S = rows of the batch, L = padded length.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import create_bidirectional_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .kernels import REFERENCE, Layout
from .unpadding import Batch, Padded, Selection

AttentionFunction = Callable[..., tuple[Tensor, Tensor | None]]

# All states or none, or the indices of some.
Wanted = bool | int | Iterable[int] | None


def stock_mask(model: PreTrainedModel, batch: Batch, layout: Layout, hidden: Tensor) -> Any:
    """What stock's layers are given as `attention_mask`."""
    if custom_attention(model.config) is not None:
        packing = {} if batch.starts is None else {"position_ids": batch.positions}
        return create_bidirectional_mask(model.config, hidden, batch.inputs.attention_mask, **packing)
    mask = layout.score_bias(hidden) if model.config._attn_implementation == "eager" else layout.mask()
    return None if mask is None else mask.expand(-1, -1, hidden.shape[1], -1)


def padded_layout(hidden: Tensor, mask: Tensor | None, config: PreTrainedConfig, options: Mapping[str, Any]) -> Layout:
    """The layout for an attention module that was called with stock's arguments."""
    if hidden.ndim != 3:
        raise ValueError(f"Attention got states of shape {tuple(hidden.shape)} without their layout.")
    if mask is not None and mask.ndim == 2 and mask.dtype in (torch.int32, torch.int64):  # A tokenizer's.
        mask = mask[:, None, None, :] != 0
    is_eager = config._attn_implementation == "eager"
    return Layout(Padded(hidden.shape), REFERENCE, mask, is_eager or bool(options.get("output_attentions")))


def custom_attention(config: PreTrainedConfig) -> AttentionFunction | None:
    """The function that `attn_implementation` names. None for `eager` and `sdpa`, which our kernels stand for."""
    name = config._attn_implementation
    function = None if name is None else ALL_ATTENTION_FUNCTIONS.get_interface(name, sdpa_attention_forward)
    return None if function is sdpa_attention_forward else function


class Recorder:
    """Collects the hidden states and attention maps that a caller asked for.

    It is no list or dataclass, because Accelerate and FSDP would hand each layer a copy of those.
    """

    def __init__(self, tokens: Selection, layers: int, states: Wanted, maps: bool) -> None:
        self.tokens = tokens
        self.states: list[Tensor | None] | None = [] if states else None
        self.maps: list[Tensor] | None = [] if maps else None
        self._depths: list[int] | None = None
        if states and not isinstance(states, bool):
            indices = [states] if isinstance(states, int) else states
            self._depths = [index + layers + 1 if index < 0 else index for index in indices]

    def keep_state(self, hidden: Tensor) -> Tensor:
        """Keep a layer's input. The layer must read the result, so that the kept state gets its gradient."""
        if self.states is None:
            return hidden
        state = self.tokens.scatter(hidden) if self._wants_next() else None
        self.states.append(state)
        return self.tokens.gather(state) if state is not None and state.requires_grad else hidden

    def keep_maps(self, maps: Tensor | None) -> None:
        if self.maps is not None and maps is not None:
            self.maps.append(maps)

    def all_states(self, last: Tensor) -> tuple[Tensor | None, ...] | None:
        return None if self.states is None else (*self.states, last if self._wants_next() else None)

    def _wants_next(self) -> bool:
        return self._depths is None or len(self.states or ()) in self._depths
