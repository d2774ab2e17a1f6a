"""Dropout that draws 16 random bits an element, where torch's CPU kernel draws 64."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

LEVELS = 1 << 16

Dropout = nn.Dropout  # Models that were pickled whole look their dropout layers up under this name.


def draw_kept(shape: Sequence[int], probability: float) -> tuple[Tensor, float]:
    """Draw a 0/1 mask on the CPU. Returns it with the scale that keeps the mean unchanged."""
    dropped_levels = round(probability * LEVELS)
    if dropped_levels >= LEVELS:
        return torch.zeros(shape, dtype=torch.uint8, device="cpu"), 0.0
    count = math.prod(shape)
    words = torch.empty((count + 3) // 4, dtype=torch.int64, device="cpu").random_(-(2**63), None)
    levels = words.view(torch.int16)[:count]
    # Comparing in place and multiplying by bytes are vectorised. The same work on bools is not.
    kept = levels.ge_(dropped_levels - LEVELS // 2).to(torch.uint8)
    return kept.view(*shape), LEVELS / (LEVELS - dropped_levels)
