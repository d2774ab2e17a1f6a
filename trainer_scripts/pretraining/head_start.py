"""A head start for the fast recipe: word frequencies, counted word vectors, and heads that look at their neighbours.

Started the usual way, a small model spends thousands of steps at the unigram loss, until attention
finds out which tokens are adjacent. These are only starting values: the architecture is unchanged.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from modeling_roberta_repro import RobertaReproForMaskedLM
from modeling_roberta_repro.layers import Attention

from ..corpus.prepared import Prepared
from .data import unigram_log_probabilities

if TYPE_CHECKING:
    import datasets


FREQUENCIES, FASTEST, SLOWEST = 8, 1.7, 0.05  # In radians a token.
RESERVED = 2 * FREQUENCIES  # The first hidden dimensions hold a cosine and a sine of each.
# Five times the usual length at size small, so that the first noisy updates do not wash the counts out.
WORD_VECTOR_NORM = 1.5
POSITION_TO_WORD_NORM = 0.6
OFFSETS = (-1, 1, -2, 2)
PEAK_LOGIT = 9.0
VALUE_GAIN = 0.64  # What the value and output projections each do to a length.
ACTIVE_LAYERS = 4  # Each one blurs the word vectors. Through twelve, too little of them is left to learn from.

COUNTED_TOKENS = 4_000_000  # Keeps this to seconds on any corpus.
WEIGHT_BY_DISTANCE = {1: 1.0, 2: 0.5}
SINGULAR_VALUE_POWER = 0.75
ITERATIONS, SPARE_DIRECTIONS = 3, 16


@torch.no_grad()
def start_with_neighbours(model: RobertaReproForMaskedLM, data: Prepared) -> None:
    config, embeddings = model.config, model.roberta.embeddings
    model.lm_head.bias.copy_(unigram_log_probabilities(data))

    ids = sample_tokens(data.blocks["train"], int(data.token_counts.sum()))
    words = embeddings.word_embeddings.weight.zero_()
    words[:, RESERVED:] = WORD_VECTOR_NORM * word_vectors(ids, config.vocab_size, config.hidden_size - RESERVED)
    words[config.pad_token_id] = 0

    frequencies = torch.logspace(math.log10(FASTEST), math.log10(SLOWEST), FREQUENCIES)
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    waves = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(1) / math.sqrt(FREQUENCIES)  # Length 1.
    assert embeddings.token_type_embeddings
    embeddings.token_type_embeddings.weight.zero_()
    embeddings.position_embeddings.weight.zero_()
    embeddings.position_embeddings.weight[:, :RESERVED] = POSITION_TO_WORD_NORM * WORD_VECTOR_NORM * waves

    # Layer norm makes a hidden state's squared length `hidden_size`. This much of that is position.
    position_energy = config.hidden_size * POSITION_TO_WORD_NORM**2 / (1 + POSITION_TO_WORD_NORM**2)
    head_width = config.hidden_size // config.num_attention_heads
    gain = math.sqrt(PEAK_LOGIT * math.sqrt(head_width) / position_energy)
    for attention in (module for module in model.modules() if isinstance(module, Attention)):
        for linear in (attention.self.value, attention.output.dense):
            linear.weight.normal_(std=VALUE_GAIN / math.sqrt(config.hidden_size))
        for head, offset in enumerate(OFFSETS):
            rows = slice(head * head_width, head * head_width + RESERVED)
            # Turning position i's waves by `offset` gives those of position i + offset, whose key then matches best.
            attention.self.query.weight[rows, :RESERVED] += gain * _rotation(offset * frequencies)
            attention.self.key.weight[rows, :RESERVED] += gain * torch.eye(RESERVED)

    # Later layers start by passing their input on, and join in as these weights grow.
    for name, weight in model.roberta.encoder.layer[ACTIVE_LAYERS:].named_parameters():
        if name.endswith("output.dense.weight"):
            weight.zero_()


def _rotation(angles: Tensor) -> Tensor:
    return torch.block_diag(*(torch.tensor([[a.cos(), -a.sin()], [a.sin(), a.cos()]]) for a in angles))


def sample_tokens(blocks: "datasets.Dataset", tokens: int) -> NDArray[np.int64]:
    """Evenly spaced blocks, laid end to end. `tokens` is how many all of them hold."""
    chosen = list(range(0, len(blocks), math.ceil(tokens / COUNTED_TOKENS)))
    return blocks.with_format("arrow")[chosen]["input_ids"].combine_chunks().flatten().to_numpy().astype(np.int64)


def word_vectors(ids: NDArray[np.int64], vocab_size: int, width: int) -> Tensor:
    """Word vectors [V, width] of length 1, from counts alone: tokens with the same neighbours get similar ones.

    This is canonical correlation analysis of square-rooted counts (Stratos et al., 2015). An unseen token's is random.
    """
    counts = np.bincount(ids, minlength=vocab_size)
    vectors = functional.normalize(_leading_directions(_associations(ids, counts), min(width, vocab_size)))
    vectors -= vectors.mean(0)
    # A random rotation shares the strong directions among all dimensions, which suits Adam and layer norm.
    vectors = vectors @ torch.linalg.qr(torch.randn(width, vectors.shape[1])).Q.T
    return functional.normalize(torch.where(torch.from_numpy(counts > 0)[:, None], vectors, torch.randn_like(vectors)))


def _associations(ids: NDArray[np.int64], counts: NDArray[np.int64]) -> Tensor:
    """How strongly each token goes with each context, as a sparse [V, C]. A context is a token at an offset."""
    size, parts = len(counts), []
    for distance, weight in WEIGHT_BY_DISTANCE.items():
        pairs, together = np.unique(ids[:-distance] * size + ids[distance:], return_counts=True)
        left, right = np.divmod(pairs, size)
        strength = weight * np.sqrt(together / np.sqrt((counts[left] + 1.0) * (counts[right] + 1.0)))
        places = torch.from_numpy(np.stack([left, right]))
        part = torch.sparse_coo_tensor(places, torch.from_numpy(strength).float(), (size, size), check_invariants=True)
        parts += [part, part.t()]
    return torch.cat(parts, dim=1).coalesce()


def _leading_directions(matrix: Tensor, count: int) -> Tensor:
    """Weighted left singular vectors [V, count]. `torch.svd_lowrank` would also factorise the far longer side."""
    transposed, basis = matrix.t().coalesce(), torch.randn(len(matrix), count + SPARE_DIRECTIONS)
    for _ in range(ITERATIONS):
        basis = torch.linalg.qr(matrix @ (transposed @ basis)).Q.contiguous()
    projected = transposed @ basis
    squares, rotation = torch.linalg.eigh((projected.T @ projected).double())
    return basis @ (rotation * squares.clamp(min=0) ** (SINGULAR_VALUE_POWER / 2))[:, -count:].float()
