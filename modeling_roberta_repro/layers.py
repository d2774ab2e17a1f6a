"""The embeddings, the encoder and the heads, under stock RoBERTa's module names.

Shapes: S = sequences, L = padded length, T = real tokens laid end to end, D = hidden size, H = heads.
The encoder's kernels come with its `Layout`. The heads take stock's arguments, so each chooses its own.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from .inputs import check_positions_fit, check_token_ids, check_token_types, number_positions
from .kernels import REFERENCE, choose
from .layout import Kernels, Layout
from .padding import Selection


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

    def forward(
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        tokens: Selection | None = None,
        kernels: Kernels = REFERENCE,
    ) -> Tensor:
        """Embed a padded batch as [T, D], or as [S, L, D] for a caller who selects no `tokens`."""
        if inputs_embeds is None:
            assert input_ids is not None
            check_token_ids(input_ids, self.config.vocab_size)
            # Looked up before unpadding: NEFTune and attribution tools hook this and expect [S, L, D].
            inputs_embeds = self.word_embeddings(input_ids)
        selection = tokens or Selection.of(None, inputs_embeds)
        given = position_ids is not None
        if position_ids is None:
            padded = inputs_embeds if input_ids is None else input_ids
            position_ids = number_positions(padded, selection.chosen, self.padding_idx)
        positions = selection.gather(position_ids.expand(selection.shape))  # [T]
        check_positions_fit(positions, self.config, given)
        if token_type_ids is None:
            types = torch.zeros_like(positions)
        else:
            types = selection.gather(token_type_ids.expand(selection.shape))
            check_token_types(types, self.config)

        summed = selection.gather(inputs_embeds) + self.token_type_embeddings(types)
        hidden = kernels.drop(self.dropout, self.LayerNorm(summed + self.position_embeddings(positions)))
        return hidden if tokens else selection.scatter(hidden)


class SelfAttention(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.attention_head_size = config.hidden_size // config.num_attention_heads
        self.num_attention_heads = config.num_attention_heads
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def forward(self, hidden: Tensor, layout: Layout) -> tuple[Tensor, Tensor | None]:
        if joined := getattr(self, "joined", None):  # Freezing puts one layer in place of the three.
            projected = joined(hidden).chunk(3, dim=-1)
        else:
            projected = layout.kernels.project_together([self.query, self.key, self.value], hidden)
        heads = (self.num_attention_heads, self.attention_head_size)
        query, key, value = (x.reshape(x.shape[0], *heads) for x in projected)  # [T, H, D / H]
        context, maps = layout.kernels.attend(query, key, value, layout, self.dropout.p if self.training else 0.0)
        return context.flatten(1), maps


class AddAndNorm(nn.Module):
    """A sub-layer's output projection, then dropout, the residual sum and layer norm."""

    def __init__(self, config: PreTrainedConfig, input_width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(input_width, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, update: Tensor, residual: Tensor, kernels: Kernels = REFERENCE) -> Tensor:
        return kernels.add_and_norm(self.dropout, self.LayerNorm, kernels.project(self.dense, update), residual)


class Attention(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.self = SelfAttention(config)
        self.output = AddAndNorm(config, config.hidden_size)

    def forward(self, hidden: Tensor, layout: Layout, rows: Tensor | None) -> tuple[Tensor, Tensor | None]:
        context, maps = self.self(hidden, layout)
        if rows is not None:
            context, hidden = context.index_select(0, rows), hidden.index_select(0, rows)
        return call_with(layout.kernels, self.output, context, hidden), maps


class Intermediate(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.intermediate_size)
        self.intermediate_act_fn = ACT2FN[config.hidden_act]

    def forward(self, hidden: Tensor, kernels: Kernels = REFERENCE) -> Tensor:
        return kernels.project_and_activate(self.dense, self.intermediate_act_fn, hidden)


class EncoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.intermediate = Intermediate(config)
        self.output = AddAndNorm(config, config.intermediate_size)

    def forward(
        self, hidden: Tensor, layout: Layout, rows: Tensor | None, with_map: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        """[T, D] -> [T, D], or just the given `rows` of it."""
        hidden, attention_map = self.attention(hidden, layout, rows)
        expanded = call_with(layout.kernels, self.intermediate, hidden)
        hidden = call_with(layout.kernels, self.output, expanded, hidden)
        return (hidden, attention_map) if with_map else hidden


class Encoder(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(EncoderLayer(config) for _ in range(config.num_hidden_layers))

    def forward(
        self,
        hidden: Tensor,
        layout: Layout,
        rows: Tensor | None,
        states: list[Tensor] | None,
        maps: list[Tensor] | None,
    ) -> Tensor:
        """Run every layer, the last on `rows` alone. Fills whichever of `states` and `maps` is a list."""
        if states is None and maps is None:
            return layout.kernels.encode(list(self.layer), hidden, layout, rows)
        for depth, layer in enumerate(self.layer, start=1):
            read = rows if depth == len(self.layer) else None
            if states is not None:
                states.append(hidden)
            if maps is None:
                hidden = layout.kernels.encode([layer], hidden, layout, read)
            else:
                hidden, attention_map = layer(hidden, layout, read, True)
                maps.append(attention_map)
        return hidden


class Pooler(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.activation = nn.Tanh()

    def forward(self, first: Tensor) -> Tensor:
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

    def forward(self, features: Tensor) -> Tensor:
        """[..., D] -> [..., vocabulary]"""
        kernels = choose(features.device)
        logits = kernels.project(self.decoder, self.transform(features.reshape(-1, features.shape[-1]), kernels))
        return logits.view(*features.shape[:-1], logits.shape[-1])


class ClassificationHead(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = classifier_dropout(config)
        self.out_proj = nn.Linear(config.hidden_size, config.num_labels)

    def forward(self, features: Tensor) -> Tensor:
        """Classify [S, L, D] by its first column. Like stock's head, so that one can replace the other."""
        first = self.dropout(features[:, 0])
        return self.out_proj(self.dropout(choose(first.device).project(self.dense, first).tanh()))


_TAKE_KERNELS = (Embeddings.forward, AddAndNorm.forward, Intermediate.forward)


def call_with(kernels: Kernels, module: nn.Module, *inputs: object) -> Tensor:
    """A module or a `forward` that a user put in the place of ours knows nothing of kernels."""
    is_ours = getattr(module.forward, "__func__", None) in _TAKE_KERNELS
    return module(*inputs, kernels=kernels) if is_ours else module(*inputs)


def classifier_dropout(config: PreTrainedConfig) -> nn.Dropout:
    return nn.Dropout(config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout)
