"""RoBERTa's modules: the embeddings, the encoder and the heads.

Their names and arguments are those of Transformers' own RoBERTa ("stock"), and called so they work on [S, L, D].
The model usually also passes a `layout`. Then the same modules work on [T, D], with no padding, and run the
layout's kernels. To read the arithmetic, take each kernel to do what its name says: kernels.py has it in plain torch.

Shapes: S = sequences, L = padded length, T = real tokens laid end to end, D = hidden size, H = heads, d = head width.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from .families import Head, embedding_size, family_of, position_origin
from .inputs import refuse_decoding
from .kernels import REFERENCE, Kernels, Layout, choose
from .stock_shapes import Recorder, custom_attention, padded_layout
from .unpadding import Padded, number_positions

ACTIVATIONS = {"gelu": functional.gelu, "relu": torch.relu, "tanh": torch.tanh}  # Others have to be built as modules.


class Embeddings(nn.Module):
    """The sum of word, token-type and position vectors, normalised."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config
        width, self.padding_idx = embedding_size(config), config.pad_token_id
        self.word_embeddings = nn.Embedding(config.vocab_size, width, self.padding_idx)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width) if config.type_vocab_size else None
        self.LayerNorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        unused_position = self.padding_idx if position_origin(config) >= 0 else None
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width, unused_position)
        self.projection = nn.Linear(width, config.hidden_size) if width != config.hidden_size else None
        # These two are unused here. Stock has them, and some scripts read or replace them.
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
        past_key_values_length: int = 0,  # Its name in Transformers 5.17.
        layout: Layout | None = None,
    ) -> Tensor:
        """[S, L] -> [S, L, D], or [T, D] with a `layout`."""
        if position_ids is None and input_ids is not None:
            skipped = cache_length + past_key_values_length
            position_ids = self.create_position_ids_from_input_ids(input_ids, position_origin(self.config), skipped)
        if inputs_embeds is None:
            # Looked up before unpadding: NEFTune and attribution tools hook this and expect [S, L, D].
            inputs_embeds = self.word_embeddings(input_ids)
        if position_ids is None:
            position_ids = self.create_position_ids_from_inputs_embeds(inputs_embeds, position_origin(self.config))

        tokens = Padded(inputs_embeds.shape) if layout is None else layout.tokens
        positions = tokens.gather(position_ids.expand(tokens.shape))
        types = None if token_type_ids is None else tokens.gather(token_type_ids.expand(tokens.shape))
        return self.add_and_norm(tokens.gather(inputs_embeds), types, positions, layout)

    def add_and_norm(self, words: Tensor, type_ids: Tensor | None, positions: Tensor, layout: Layout | None) -> Tensor:
        if self.token_type_embeddings is not None:
            words = words + self.token_type_embeddings(torch.zeros_like(positions) if type_ids is None else type_ids)
        places = self.position_embeddings(positions)
        if words.dtype != places.dtype:  # The caller passed fp32 embeddings to a model in bf16.
            words = words.to(places.dtype)
        hidden = kernels_of(layout).drop(self.dropout, self.LayerNorm(words + places))
        # Under autocast, the projection gives a narrower type than the layers' residual sums have.
        return hidden if self.projection is None else self.projection(hidden).to(hidden.dtype)

    @staticmethod
    def create_position_ids_from_input_ids(input_ids: Tensor, padding_idx: int, cache_length: int = 0) -> Tensor:
        positions = number_positions(input_ids, padding_idx, None, None)
        return positions + cache_length * (input_ids != padding_idx) if cache_length else positions

    @staticmethod
    def create_position_ids_from_inputs_embeds(inputs_embeds: Tensor, padding_idx: int) -> Tensor:
        return number_positions(inputs_embeds, padding_idx, None, None)


class SelfAttention(nn.Module):
    """Multi-head attention: softmax(query x key / sqrt(d)) x value."""

    is_decoder = False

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
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        cache: None = None,
        *,
        layout: Layout | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the context, and the attention maps [S, H, L, L] if they were formed."""
        refuse_decoding({"cache": cache, "is_causal": self.is_causal})
        query, key, value = self._project(hidden_states, kernels_of(layout))  # [T, H, d] or [S, L, H, d]
        dropout = self.dropout.p if self.training else 0.0
        if layout is None:
            if (function := custom_attention(self.config)) is not None:
                heads_first = (x.transpose(1, 2) for x in (query, key, value))
                context, maps = function(
                    self, *heads_first, attention_mask, dropout=dropout, scaling=self.scaling, **kwargs
                )
                return context.flatten(2), maps
            layout = padded_layout(hidden_states, attention_mask, self.config, kwargs)
        if (factor := self.extra_scaling()) is not None:
            query = query * factor
        context, maps = layout.kernels.attend(query, key, value, layout, dropout)
        return context.flatten(-2), maps

    def _project(self, hidden: Tensor, kernels: Kernels) -> list[Tensor]:
        """The query, the key and the value, each split into heads."""
        if joined := getattr(self, "joined", None):  # Freezing puts one layer in place of the three.
            projected = joined(hidden).chunk(3, dim=-1)
        else:
            projected = kernels.project_together([self.query, self.key, self.value], hidden)
        # The heads are counted from the weights, which may have been pruned.
        width = self.attention_head_size
        return [x.reshape(*x.shape[:-1], x.shape[-1] // width, width) for x in projected]

    def extra_scaling(self) -> float | None:
        """The kernels divide by sqrt(d). If a user has changed `scaling`, this factor makes up the difference."""
        usual: float = self.attention_head_size**-0.5
        return None if self.scaling == usual else self.scaling / usual


class AddAndNorm(nn.Module):
    """A sub-layer's output projection, then dropout, the residual sum and layer norm."""

    def __init__(self, config: PreTrainedConfig, input_width: int, drops: bool = True) -> None:
        super().__init__()
        self.dense = nn.Linear(input_width, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob if drops else 0.0)

    def forward(self, hidden_states: Tensor, input_tensor: Tensor, *, layout: Layout | None = None) -> Tensor:
        kernels = kernels_of(layout)
        update = kernels.project(self.dense, hidden_states)
        return kernels.add_and_norm(self.dropout, self.LayerNorm, update, input_tensor)


class Attention(nn.Module):
    """The first half of a layer: attention, then add and norm."""

    is_cross_attention = False

    def __init__(self, config: PreTrainedConfig, is_causal: bool = False, layer_idx: int | None = None) -> None:
        super().__init__()
        self.self = SelfAttention(config, is_causal, layer_idx)
        self.output = AddAndNorm(config, config.hidden_size, family_of(config).drops_attention_output)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: None = None,
        encoder_attention_mask: None = None,
        cache: None = None,
        *,
        layout: Layout | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        context, maps = self.self(
            hidden_states, attention_mask=attention_mask, cache=cache, **layout_keyword(layout), **kwargs
        )
        if layout is not None and layout.rows is not None:  # In the last layer, only the rows that a head reads go on.
            context, hidden_states = context.index_select(0, layout.rows), hidden_states.index_select(0, layout.rows)
        return self.output(context, hidden_states, **layout_keyword(layout)), maps


class Intermediate(nn.Module):
    """The widening half of the feed-forward network: a linear layer, then GELU."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.intermediate_size)
        activation = config.hidden_act
        self.intermediate_act_fn = ACT2FN[activation] if isinstance(activation, str) else activation

    def forward(self, hidden_states: Tensor, *, layout: Layout | None = None) -> Tensor:
        return kernels_of(layout).project_and_activate(self.dense, self.intermediate_act_fn, hidden_states)


class EncoderLayer(GradientCheckpointingLayer):
    """One Transformer layer: attention, add and norm, feed-forward, add and norm."""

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
        attention_mask: Tensor | None = None,
        encoder_hidden_states: None = None,
        encoder_attention_mask: None = None,
        cache: None = None,
        *,
        layout: Layout | None = None,
        recorder: Recorder | None = None,
        **kwargs: Any,
    ) -> Tensor:
        attended, maps = self.attention(hidden_states, attention_mask, cache=cache, **layout_keyword(layout), **kwargs)
        if recorder is not None:
            recorder.keep_maps(maps)
        if not self.chunk_size_feed_forward:
            return self.feed_forward_chunk(attended, **layout_keyword(layout))
        # As in stock, the config may ask for a few positions at a time, which saves memory.
        parts = attended.split(self.chunk_size_feed_forward * (layout.tokens.shape[0] if layout else 1), dim=-2)
        return torch.cat([self.feed_forward_chunk(part, **layout_keyword(layout)) for part in parts], dim=-2)

    def feed_forward_chunk(self, attention_output: Tensor, *, layout: Layout | None = None) -> Tensor:
        widened = self.intermediate(attention_output, **layout_keyword(layout))
        return self.output(widened, attention_output, **layout_keyword(layout))


class Encoder(nn.Module):
    """The stack of layers."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config
        self.layer = nn.ModuleList(EncoderLayer(config, depth) for depth in range(config.num_hidden_layers))

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: None = None,
        encoder_attention_mask: None = None,
        cache: None = None,
        use_cache: bool | None = None,
        *,
        layout: Layout | None = None,
        recorder: Recorder | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPastAndCrossAttentions:
        if layout is not None and recorder is None:
            # This calls each layer in turn, or runs them all in one call of compiled code.
            hidden_states = layout.kernels.run_layers(list(self.layer), hidden_states, layout)
            return BaseModelOutputWithPastAndCrossAttentions(hidden_states)
        if recorder is not None and recorder.maps is not None:
            kwargs["recorder"] = recorder
        for layer in self.layer:
            if recorder is not None:
                hidden_states = recorder.keep_state(hidden_states)
            if layout is not None and not kwargs:
                hidden_states = layout.kernels.run_layers([layer], hidden_states, layout)
            else:
                hidden_states = layer(
                    hidden_states,
                    attention_mask,
                    encoder_hidden_states,
                    cache=cache,
                    **layout_keyword(layout),
                    **kwargs,
                )
        return BaseModelOutputWithPastAndCrossAttentions(hidden_states)


class Pooler(nn.Module):
    """A vector for each sequence, from the state of its `<s>`."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        [activation] = (step.name for step in family_of(config).heads["ForMultipleChoice"] if step.kind == "activation")
        self.activation = ACT2FN[activation]

    def forward(self, hidden_states: Tensor) -> Tensor:
        """[S, L, D], or its first column [S, D], -> [S, D]"""
        first = hidden_states if hidden_states.ndim == 2 else hidden_states[:, 0]
        return self.activation(choose(first.device).project(self.dense, first))


class LanguageModelHead(nn.Module):
    """Scores every token of the vocabulary at a position."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.steps, width = head_steps(config, "ForMaskedLM"), embedding_size(config)
        self.dense = nn.Linear(config.hidden_size, width)
        self.layer_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.decoder = nn.Linear(width, config.vocab_size)
        # Checkpoints store the decoder's bias under this name. The two are tied.
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def transform(self, rows: Tensor, kernels: Kernels = REFERENCE) -> Tensor:
        return follow(self.steps[:-1], self, rows, kernels)

    def forward(self, features: Tensor, **kwargs: Any) -> Tensor:
        """[..., D] -> [..., vocabulary]"""
        kernels = choose(features.device) if features.ndim == 2 else REFERENCE
        return kernels.project(self.decoder, self.transform(features, kernels))


class ClassificationHead(nn.Module):
    """Classifies a sequence from the state of its `<s>`."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.steps = head_steps(config, "ForSequenceClassification")
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = head_dropout(config, "ForSequenceClassification")
        self.out_proj = nn.Linear(config.hidden_size, config.num_labels)

    def forward(self, features: Tensor, **kwargs: Any) -> Tensor:
        """[S, L, D] -> [S, labels]"""
        return self.out_proj(follow(self.steps[:-1], self, features[:, 0], choose(features.device)))


def head_steps(config: PreTrainedConfig, head: str) -> Head:
    steps = family_of(config).heads[head]
    return tuple(step._replace(name=config.hidden_act) if step.name == "hidden_act" else step for step in steps)


def head_dropout(config: PreTrainedConfig, head: str) -> Any:
    """The head's dropout module, or None if it has none."""
    for step in family_of(config).heads[head]:
        if step.kind == "dropout":
            share = getattr(config, step.name)
            return nn.Dropout(config.hidden_dropout_prob if share is None else share)
    return None


def follow(steps: Head, head: Any, rows: Tensor, kernels: Kernels) -> Tensor:
    """Take `rows` through a head's steps, as families.py lists them. For RoBERTa's classifier: dropout, dense, tanh."""
    for step in steps:
        if step.kind == "activation":
            rows = ACTIVATIONS[step.name](rows) if step.name in ACTIVATIONS else ACT2FN[step.name](rows)
            continue
        module = head.dropout if step.kind == "dropout" else getattr(head, step.name.rpartition(".")[2])
        rows = kernels.project(module, rows) if step.kind == "linear" else module(rows)
    return rows


def kernels_of(layout: Layout | None) -> Kernels:
    return REFERENCE if layout is None else layout.kernels


def layout_keyword(layout: Layout | None) -> dict[str, Layout]:
    """The keyword that hands a layout on. Without one, a submodule may be a user's, which takes no such keyword."""
    return {} if layout is None else {"layout": layout}
