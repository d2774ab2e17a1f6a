"""Pretraining recipes, as data."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tokenization.bpe import OFFICIAL_VOCAB_SIZE

PAPER_MASK_SHARE = 0.15
FULL_LENGTH = 512


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    warmup_share: float
    batch_size: int
    max_length: int
    vocab_size: int  # At most. A short text gets fewer tokens.
    dropout: float
    max_grad_norm: float  # Zero is no clipping.
    neighbour_initialisation: bool
    mask_share: float = PAPER_MASK_SHARE
    decay_share: float | None = None  # The rate stays at its peak until this last share of the run.
    long_share: float | None = None  # This last share of the run has blocks of `FULL_LENGTH`.
    word_factor: float = 1.0  # The word vectors' rate, as a multiple of the run's.
    # The budget when the user names none: `steps`, or else `minutes` but no more than `most_passes`.
    steps: int | None = None
    minutes: float = 10.0
    most_passes: int = 40
    # Liu et al. (2019), table 9.
    adam_beta1: float = 0.9
    adam_beta2: float = 0.98
    adam_epsilon: float = 1e-6
    weight_decay: float = 0.01


def held_rate(steps: int, warmup_steps: int, decay_share: float) -> dict[str, Any]:
    """`TrainingArguments` for a rate that stays at its peak, then falls linearly to zero."""
    decay_steps = max(1, min(int(steps * decay_share), steps - warmup_steps))
    return {
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": decay_steps, "decay_type": "linear"},
    }


class Regularisation(NamedTuple):
    dropout: float
    bpe_dropout: float
    weight_decay: float


FEW_PASSES, MANY_PASSES, FEW_TOKENS = 8, 20, 200_000


def regularisation(passes: float, tokens: int) -> Regularisation:
    """A few passes learn nothing by heart, and dropout would only slow them. Many over a short text need the most."""
    if passes < FEW_PASSES:
        return Regularisation(dropout=0.0, bpe_dropout=0.0, weight_decay=0.01)
    if passes < MANY_PASSES or tokens > FEW_TOKENS:
        return Regularisation(dropout=0.1, bpe_dropout=0.0, weight_decay=0.1)
    return Regularisation(dropout=0.2, bpe_dropout=0.1, weight_decay=0.1)


# Liu et al. (2019), table 9.
PAPER_BASE = Recipe(
    learning_rate=6e-4,
    warmup_share=24_000 / 500_000,
    batch_size=8192,
    max_length=512,
    vocab_size=OFFICIAL_VOCAB_SIZE,
    dropout=0.1,
    max_grad_norm=0.0,
    neighbour_initialisation=False,
    steps=500_000,
)
PAPER_LARGE = replace(PAPER_BASE, learning_rate=4e-4, warmup_share=30_000 / 500_000)

# Ours. Small batches need clipping. From scratch, `regularisation` has the last word on dropout and weight decay.
FAST = Recipe(
    learning_rate=1e-3,
    warmup_share=0.06,
    batch_size=16,
    max_length=128,
    vocab_size=8192,
    dropout=0.0,
    max_grad_norm=1.0,
    neighbour_initialisation=True,
)
# The study measured these two gains on small models from scratch, so only those get them.
FAST_SMALL = replace(FAST, mask_share=0.3, decay_share=0.5, long_share=0.1)
FAST_TINY = replace(FAST_SMALL, learning_rate=2e-3)
FAST_MEDIUM = replace(FAST_SMALL, learning_rate=5e-4, vocab_size=16_384)
FAST_BASE = replace(FAST, learning_rate=2e-4, max_length=512, vocab_size=OFFICIAL_VOCAB_SIZE)
FAST_LARGE = replace(FAST_BASE, learning_rate=1e-4, batch_size=32)

FROM_SCRATCH = {
    "paper": {"tiny": PAPER_BASE, "small": PAPER_BASE, "medium": PAPER_BASE, "base": PAPER_BASE, "large": PAPER_LARGE},
    "fast": {"tiny": FAST_TINY, "small": FAST_SMALL, "medium": FAST_MEDIUM, "base": FAST_BASE, "large": FAST_LARGE},
}

# For `start_from`, by the size nearest to the model's. Lower rates keep what it has learned:
# with batches this small, 5e-5 already leaves roberta-base worse on held-out text than it began.
ADAPTING = replace(FAST, neighbour_initialisation=False, most_passes=10)
CONTINUING = {
    "paper": FROM_SCRATCH["paper"],
    "fast": {
        "tiny": replace(ADAPTING, learning_rate=1e-3),
        "small": replace(ADAPTING, learning_rate=3e-4),
        "medium": replace(ADAPTING, learning_rate=5e-5, batch_size=8),  # Not measured: it is between its neighbours.
        "base": replace(ADAPTING, learning_rate=1e-5, batch_size=8),
        "large": replace(ADAPTING, learning_rate=5e-6, batch_size=8),
    },
}

# For `fit_vocabulary`. A new language needs more steps and larger ones than a new domain, and its new rows most of all.
FITTING_LENGTH, FITTING_RATE_FACTOR, NEW_ROWS_RATE = 128, 5.0, 2e-3


def fitting(recipe: Recipe) -> Recipe:
    rate = min(FITTING_RATE_FACTOR * recipe.learning_rate, CONTINUING["fast"]["tiny"].learning_rate)
    return replace(recipe, learning_rate=rate, word_factor=NEW_ROWS_RATE / rate, mask_share=0.25, decay_share=0.5)
