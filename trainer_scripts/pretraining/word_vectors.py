"""Word vectors from counts alone: tokens that stand beside the same tokens get similar vectors.

This is canonical correlation analysis of square-rooted counts (Stratos et al., 2015).
Shapes: V = vocabulary, C = contexts, each a token at an offset.
"""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    import datasets

COUNTED_TOKENS = 4_000_000  # Keeps this to seconds on any corpus.
WEIGHT_BY_DISTANCE = {1: 1.0, 2: 0.5}
SINGULAR_VALUE_POWER = 0.75
ITERATIONS, SPARE_DIRECTIONS = 3, 16


def sample_tokens(blocks: "datasets.Dataset", tokens: int) -> NDArray[np.int64]:
    """Evenly spaced blocks, laid end to end. `tokens` is how many all of them hold."""
    chosen = list(range(0, len(blocks), math.ceil(tokens / COUNTED_TOKENS)))
    return blocks.with_format("arrow")[chosen]["input_ids"].combine_chunks().flatten().to_numpy().astype(np.int64)


def word_vectors(ids: NDArray[np.int64], vocab_size: int, width: int) -> Tensor:
    """[V, width], each of length 1. A token that `ids` lacks gets a random one."""
    counts = np.bincount(ids, minlength=vocab_size)
    vectors = functional.normalize(_leading_directions(_associations(ids, counts), min(width, vocab_size)))
    vectors -= vectors.mean(0)
    # A random rotation shares the strong directions among all dimensions, which suits Adam and layer norm.
    vectors = vectors @ torch.linalg.qr(torch.randn(width, vectors.shape[1])).Q.T
    return functional.normalize(torch.where(torch.from_numpy(counts > 0)[:, None], vectors, torch.randn_like(vectors)))


def _associations(ids: NDArray[np.int64], counts: NDArray[np.int64]) -> Tensor:
    """Sparse [V, C]."""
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
