"""The embeddings, the encoder and the heads, under stock RoBERTa's module names and with its arguments.

A module that is called as stock's is works on [S, L, D]. With a `Layout` in the place of the mask, the same module
works on [T, D], with the layout's kernels. The heads always take stock's arguments, so each chooses its own kernels.

Shapes: S = sequences, L = padded length, T = real tokens laid end to end, D = hidden size, H = heads.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from .attention_functions import attend_with, chosen_function
from .inputs import refuse_decoding
from .kernels import REFERENCE, choose
from .layout import Kernels, Layout
from .padding import Padded
from .positions import number_positions
from .records import Records
from .shapes import stock_layout

Mask = Layout | Tensor | None


class Embeddings(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config
        width, self.padding_idx = config.hidden_size, config.pad_token_id
        self.word_embeddings = nn.Embedding(config.vocab_size, width, self.padding_idx)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
        self.LayerNorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width, self.padding_idx)
        # Only for scripts that read or replace stock's.
        self.position_ids = nn.Buffer(torch.arange(config.max_position_embeddings)[None], persistent=False)
        self.token_type_ids = nn.Buffer(torch.zeros_like(self.position_ids), persistent=False)

    def forward(
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache_length: int = 0,
        *,
        past_key_values_length: int = 0,  # The same, in older releases of Transformers.
        layout: Layout | None = None,
    ) -> Tensor:
        if position_ids is None and input_ids is not None:
            skipped = cache_length + past_key_values_length
            position_ids = self.create_position_ids_from_input_ids(input_ids, self.padding_idx, skipped)
        if inputs_embeds is None:
            # Looked up before unpadding: NEFTune and attribution tools hook this and expect [S, L, D].
            inputs_embeds = self.word_embeddings(input_ids)
        if position_ids is None:
            position_ids = self.create_position_ids_from_inputs_embeds(inputs_embeds, self.padding_idx)

        tokens, kernels = (Padded(inputs_embeds), REFERENCE) if layout is None else (layout.tokens, layout.kernels)
        positions = tokens.gather(position_ids.expand(tokens.shape))
        if token_type_ids is None:
            types = torch.zeros_like(positions)
        else:
            types = tokens.gather(token_type_ids.expand(tokens.shape))
        summed = tokens.gather(inputs_embeds) + self.token_type_embeddings(types)
        return kernels.drop(self.dropout, self.LayerNorm(summed + self.position_embeddings(positions)))

    @staticmethod
    def create_position_ids_from_input_ids(input_ids: Tensor, padding_idx: int, cache_length: int = 0) -> Tensor:
        positions = number_positions(input_ids, padding_idx, None, None)
        return positions + cache_length * (input_ids != padding_idx) if cache_length else positions

    @staticmethod
    def create_position_ids_from_inputs_embeds(inputs_embeds: Tensor, padding_idx: int) -> Tensor:
        return number_positions(inputs_embeds, padding_idx, None, None)


class SelfAttention(nn.Module):
    # Models that were pickled whole before these existed find them here.
    config: PreTrainedConfig | None = None
    scaling: float | None = None
    is_causal = is_decoder = False

    def __init__(self, config: PreTrainedConfig, is_causal: bool = False, layer_idx: int | None = None) -> None:
        super().__init__()
        self.config, self.is_causal, self.layer_idx = config, is_causal, layer_idx
        self.attention_head_size = config.hidden_size // config.num_attention_heads
        self.num_attention_heads, self.all_head_size = config.num_attention_heads, config.hidden_size
        self.scaling = self.attention_head_size**-0.5
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def forward(
        self, hidden_states: Tensor, attention_mask: Mask = None, cache: None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        refuse_decoding({"cache": cache, "is_causal": self.is_causal})
        kernels, width = kernels_of(attention_mask), self.attention_head_size
        if joined := getattr(self, "joined", None):  # Freezing puts one layer in place of the three.
            projected = joined(hidden_states).chunk(3, dim=-1)
        else:
            projected = kernels.project_together([self.query, self.key, self.value], hidden_states)
        # The heads are counted from the weights, which may have been pruned.
        query, key, value = (x.reshape(*x.shape[:-1], x.shape[-1] // width, width) for x in projected)
        dropout = self.dropout.p if self.training else 0.0

        if isinstance(attention_mask, Layout):
            layout = attention_mask
        elif (function := chosen_function(self.config)) is not None:
            context, maps = attend_with(function, self, [query, key, value], attention_mask, dropout, kwargs)
            return context.flatten(2), maps
        else:
            layout = stock_layout(hidden_states, attention_mask, self.config, kwargs)
        if (factor := self.extra_scaling()) is not None:
            query = query * factor
        context, maps = kernels.attend(query, key, value, layout, dropout)
        return context.flatten(-2), maps

    def extra_scaling(self) -> float | None:
        """The kernels scale as usual. This makes up for a `scaling` that a user has changed."""
        usual: float = self.attention_head_size**-0.5
        return None if self.scaling is None or self.scaling == usual else self.scaling / usual


class AddAndNorm(nn.Module):
    """A sub-layer's output projection, then dropout, the residual sum and layer norm."""

    def __init__(self, config: PreTrainedConfig, input_width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(input_width, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, hidden_states: Tensor, input_tensor: Tensor, kernels: Kernels = REFERENCE) -> Tensor:
        update = kernels.project(self.dense, hidden_states)
        return kernels.add_and_norm(self.dropout, self.LayerNorm, update, input_tensor)


class Attention(nn.Module):
    is_cross_attention = False

    def __init__(self, config: PreTrainedConfig, is_causal: bool = False, layer_idx: int | None = None) -> None:
        super().__init__()
        self.self = SelfAttention(config, is_causal, layer_idx)
        self.output = AddAndNorm(config, config.hidden_size)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        encoder_hidden_states: None = None,
        encoder_attention_mask: None = None,
        cache: None = None,
        _rows: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        context, maps = self.self(hidden_states, attention_mask=attention_mask, cache=cache, **kwargs)
        if _rows is not None:
            context, hidden_states = context.index_select(0, _rows), hidden_states.index_select(0, _rows)
        return call_with(kernels_of(attention_mask), self.output, context, hidden_states), maps


class Intermediate(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.intermediate_size)
        activation = config.hidden_act
        self.intermediate_act_fn = ACT2FN[activation] if isinstance(activation, str) else activation

    def forward(self, hidden_states: Tensor, kernels: Kernels = REFERENCE) -> Tensor:
        return kernels.project_and_activate(self.dense, self.intermediate_act_fn, hidden_states)


class EncoderLayer(GradientCheckpointingLayer):
    chunk_size_feed_forward, seq_len_dim = 0, 1
    is_decoder = add_cross_attention = False

    def __init__(self, config: PreTrainedConfig, layer_idx: int | None = None) -> None:
        super().__init__()
        self.chunk_size_feed_forward = config.chunk_size_feed_forward
        self.attention = Attention(config, layer_idx=layer_idx)
        self.intermediate = Intermediate(config)
        self.output = AddAndNorm(config, config.intermediate_size)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        encoder_hidden_states: None = None,
        encoder_attention_mask: None = None,
        cache: None = None,
        _maps: Records | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """With `_rows` among the keywords, the result is those rows alone."""
        hidden, attention_map = self.attention(hidden_states, attention_mask, cache=cache, **kwargs)
        if _maps is not None and _maps.maps is not None and attention_map is not None:
            _maps.maps.append(attention_map)
        kernels, chunk = kernels_of(attention_mask), self.chunk_size_feed_forward
        if not chunk:
            return call_with(kernels, self.feed_forward_chunk, hidden)
        sequences = attention_mask.tokens.shape[0] if isinstance(attention_mask, Layout) else 1
        parts = hidden.split(chunk * sequences, dim=-2)
        return torch.cat([call_with(kernels, self.feed_forward_chunk, part) for part in parts], dim=-2)

    def feed_forward_chunk(self, attention_output: Tensor, kernels: Kernels = REFERENCE) -> Tensor:
        expanded = call_with(kernels, self.intermediate, attention_output)
        return call_with(kernels, self.output, expanded, attention_output)


class Encoder(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config
        self.layer = nn.ModuleList(EncoderLayer(config, depth) for depth in range(config.num_hidden_layers))

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        encoder_hidden_states: None = None,
        encoder_attention_mask: None = None,
        cache: None = None,
        use_cache: bool | None = None,
        _rows: Tensor | None = None,
        _records: Records | None = None,
        **kwargs: Any,
    ) -> Tensor | BaseModelOutputWithPastAndCrossAttentions:
        """With a layout it returns [T, D], or the given `_rows` of it, which alone the last layer computes."""
        layout = attention_mask if isinstance(attention_mask, Layout) else None
        if layout is not None and _records is None:
            return layout.kernels.encode(list(self.layer), hidden_states, layout, _rows)
        if _records is not None and _records.maps is not None:
            kwargs["_maps"] = _records
        for layer in self.layer:
            if _records is not None:
                hidden_states = _records.keep_state(hidden_states)
            if layout is None or kwargs:
                hidden_states = layer(hidden_states, attention_mask, encoder_hidden_states, cache=cache, **kwargs)
            else:
                hidden_states = layout.kernels.encode([layer], hidden_states, layout, None)
        return BaseModelOutputWithPastAndCrossAttentions(hidden_states) if layout is None else hidden_states


class Pooler(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.activation = nn.Tanh()

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Pool [S, L, D] by its first column, or take that column as it is."""
        first = hidden_states if hidden_states.ndim == 2 else hidden_states[:, 0]
        return self.activation(choose(first.device).project(self.dense, first))


class LanguageModelHead(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)
        # Checkpoints store the decoder's bias under this name. The two are tied.
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def transform(self, rows: Tensor, kernels: Kernels = REFERENCE) -> Tensor:
        return self.layer_norm(functional.gelu(kernels.project(self.dense, rows)))

    def forward(self, features: Tensor, **kwargs: Any) -> Tensor:
        """[..., D] -> [..., vocabulary]"""
        kernels = choose(features.device) if features.ndim == 2 else REFERENCE
        return kernels.project(self.decoder, self.transform(features, kernels))


class ClassificationHead(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = classifier_dropout(config)
        self.out_proj = nn.Linear(config.hidden_size, config.num_labels)

    def forward(self, features: Tensor, **kwargs: Any) -> Tensor:
        """Classify [S, L, D] by its first column. Like stock's head, so that one can replace the other."""
        first = self.dropout(features[:, 0])
        return self.out_proj(self.dropout(choose(first.device).project(self.dense, first).tanh()))


_KINDS = (Embeddings, AddAndNorm, Attention, Intermediate, EncoderLayer, Encoder, Pooler, ClassificationHead)
_OURS = (*(kind.forward for kind in _KINDS), EncoderLayer.feed_forward_chunk)


def is_ours(part: Callable[..., Any]) -> bool:
    """False for a module or a method that a user put in the place of ours. That knows only stock's arguments."""
    if isinstance(part, nn.Module):
        return "forward" not in vars(part) and type(part).forward in _OURS
    return isinstance(part, MethodType) and part.__func__ in _OURS


def call_with(kernels: Kernels, part: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return part(*inputs, kernels=kernels) if kernels is not REFERENCE and is_ours(part) else part(*inputs)


def kernels_of(mask: Mask) -> Kernels:
    return mask.kernels if isinstance(mask, Layout) else REFERENCE


def classifier_dropout(config: PreTrainedConfig) -> nn.Dropout:
    return nn.Dropout(config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout)
