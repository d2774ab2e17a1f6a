"""The size and the batch of a `fast` run, from the device, the time and the amount of text."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from modeling_roberta_repro.configuration import SIZES

from ..machine import threads
from .recipes import Recipe

# Operations a second in training. A core's is measured, on Zen 3 in fp32. The others are cautious guesses.
CORE_SPEED, ACCELERATOR_SPEEDS, OTHER_SPEED = 60e9, {"cuda": 30e12}, 2e12
GROWING_SIZES = ("small", "medium", "base")
TOKENS_PER_WEIGHT = 4  # A size is chosen if there is time for so many, and the text has at least one.
ENOUGH_STEPS = 2000  # A batch grows only while the run keeps so many.
MOST_TOKENS_PER_STEP = 65_536


@dataclass(frozen=True)
class Resources:
    """What a run has to work with."""

    speed: float  # In operations a second. Zero keeps the smallest size and batch.
    corpus_tokens: int

    @classmethod
    def of(cls, device: torch.device, precision: str, processes: int, corpus_tokens: int, is_counted: bool) -> Self:
        """A run that `is_counted` in steps or epochs is the same on any number of cores or processes."""
        if device.type != "cpu":
            return cls(
                ACCELERATOR_SPEEDS.get(device.type, OTHER_SPEED) * (1 if is_counted else processes), corpus_tokens
            )
        cores = 0 if is_counted else processes * threads()
        return cls(CORE_SPEED * cores * (2 if precision == "bf16" else 1), corpus_tokens)

    def size(self, minutes: float) -> str:
        def can_train(size: str) -> bool:
            shape = SIZES[size]
            weights = layer_weights(shape["num_hidden_layers"], shape["hidden_size"])
            return min(self._tokens(minutes, weights) / TOKENS_PER_WEIGHT, self.corpus_tokens) >= weights

        return [GROWING_SIZES[0], *filter(can_train, GROWING_SIZES)][-1]

    def batch_size(self, minutes: float, weights: int, recipe: Recipe, block_length: int) -> int:
        """The recipe's, or the largest power of two above it that leaves enough steps."""
        tokens = min(self._tokens(minutes, weights), recipe.most_passes * self.corpus_tokens)
        rows = min(tokens / ENOUGH_STEPS, MOST_TOKENS_PER_STEP) / block_length
        return max(recipe.batch_size, 1 << int(math.log2(max(rows, 1))))

    def _tokens(self, minutes: float, weights: int) -> float:
        return 60 * minutes * self.speed / (6 * weights)


def layer_weights(layers: int, width: int) -> int:
    return 12 * layers * width**2
