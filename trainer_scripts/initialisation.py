"""A head start for the fast recipe: word frequencies, and heads that already look at their neighbours.

Started the usual way, a small model spends thousands of steps at the unigram loss, until attention
finds out which tokens are adjacent. These are only starting values: the architecture is unchanged.
"""

import math

import torch
from torch import Tensor

from modeling_roberta_repro import RobertaReproForMaskedLM
from modeling_roberta_repro.layers import SelfAttention

FREQUENCIES, FASTEST, SLOWEST = 8, 1.7, 0.05  # In radians a token.
RESERVED = 2 * FREQUENCIES  # The first hidden dimensions hold a cosine and a sine of each.
POSITION_TO_WORD_LENGTH = 0.8
OFFSETS = (-1, 1, -2, 2)
PEAK_LOGIT = 6.0


@torch.no_grad()
def start_with_neighbours(model: RobertaReproForMaskedLM, log_frequencies: Tensor) -> None:
    config, embeddings = model.config, model.roberta.embeddings
    model.lm_head.bias.copy_(log_frequencies)

    frequencies = torch.logspace(math.log10(FASTEST), math.log10(SLOWEST), FREQUENCIES)
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    waves = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1) / math.sqrt(FREQUENCIES)  # Length 1.
    word_length = config.initializer_range * math.sqrt(config.hidden_size - RESERVED)
    embeddings.word_embeddings.weight[:, :RESERVED] = 0
    embeddings.token_type_embeddings.weight.zero_()
    embeddings.position_embeddings.weight.zero_()
    embeddings.position_embeddings.weight[:, :RESERVED] = POSITION_TO_WORD_LENGTH * word_length * waves

    # Layer norm makes a hidden state's squared length `hidden_size`. This much of that is position.
    position_energy = config.hidden_size * POSITION_TO_WORD_LENGTH**2 / (1 + POSITION_TO_WORD_LENGTH**2)
    head_width = config.hidden_size // config.num_attention_heads
    gain = math.sqrt(PEAK_LOGIT * math.sqrt(head_width) / position_energy)
    for attention in (module for module in model.modules() if isinstance(module, SelfAttention)):
        for head, offset in enumerate(OFFSETS):
            rows = slice(head * head_width, head * head_width + RESERVED)
            # Turning position i's waves by `offset` gives those of position i + offset, whose key then matches best.
            attention.query.weight[rows, :RESERVED] += gain * _rotation(offset * frequencies)
            attention.key.weight[rows, :RESERVED] += gain * torch.eye(RESERVED)


def _rotation(angles: Tensor) -> Tensor:
    return torch.block_diag(*(torch.tensor([[a.cos(), -a.sin()], [a.sin(), a.cos()]]) for a in angles))
