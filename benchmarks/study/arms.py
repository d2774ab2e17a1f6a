"""The study's arms. Each differs from the first of its question in one decision."""

from dataclasses import dataclass, field, replace
from typing import Literal

from trainer_scripts.pretraining.recipes import FAST_SMALL, PAPER_MASK_SHARE


@dataclass(frozen=True)
class Arm:
    masks: int | None = None  # How many masks a block ever gets. None draws a fresh one each epoch.
    inputs: Literal["full", "doc", "pairs"] = "full"
    batch_size: int = 16  # At 128 tokens. Shorter blocks come in larger batches, of as many tokens.
    epochs: int | None = None  # The data is cut to last this many. None takes it all.
    length: float = 1.0  # In the study's unit of tokens.
    start: Literal["fast", "no-counts", "no-neighbours", "usual"] = "fast"
    mask_share: float = PAPER_MASK_SHARE
    dropout: float = 0.0
    rate: float = 1.0  # Times the recipe's.
    holds_rate: bool = False  # At its peak, for the first half of the run.

    @property
    def name(self) -> str:
        changes = {name: value for name, value in vars(self).items() if value != getattr(Arm, name)}
        named = (f"{name}-{round(x, 2) if isinstance(x, float) else x}" for name, x in changes.items())
        return "_".join(named) or "default"


@dataclass(frozen=True)
class Question:
    title: str
    arms: dict[str, Arm]
    paper: dict[str, str] = field(default_factory=dict)  # Liu et al. (2019), tables 1 to 4, by arm.


USUAL = Arm()
REPEATED = Arm(epochs=40)  # As often as BERT saw its data.
PAPER = [
    Question(
        "Masking, over 40 epochs",
        {"fresh": REPEATED, "ten masks": replace(REPEATED, masks=10), "one mask": replace(REPEATED, masks=1)},
        {"fresh": "SQuAD 78.7, MNLI 84.0", "ten masks": "SQuAD 78.3, MNLI 84.3"},
    ),
    Question(
        "Input format",
        {"FULL-SENTENCES": USUAL, "DOC-SENTENCES": Arm(inputs="doc"), "pairs, next sentence": Arm(inputs="pairs")},
        {
            "FULL-SENTENCES": "SQuAD 79.1, MNLI 84.7",
            "DOC-SENTENCES": "SQuAD 79.7, MNLI 84.7",
            "pairs, next sentence": "SQuAD 78.7, MNLI 84.0",
        },
    ),
    Question(
        "Batch size",
        {"16": USUAL, "128": Arm(batch_size=128)},
        {"16": "batch 256: perplexity 3.99", "128": "batch 2,000: perplexity 3.68"},
    ),
    Question(
        "Data",
        {"all": USUAL, "cut to last 40 epochs": REPEATED},
        {"all": "large, 160 GB: MNLI 89.3", "cut to last 40 epochs": "large, 16 GB: MNLI 89.0"},
    ),
    Question(
        "Training length",
        {"usual": USUAL, "a third": Arm(length=1 / 3), "three times": Arm(length=3)},
        {"usual": "large, 100,000 steps: MNLI 89.3", "three times": "large, 300,000 steps: MNLI 90.0"},
    ),
]

FAST = Arm(mask_share=FAST_SMALL.mask_share)
RECIPE = [
    Question(
        "First weights",
        {
            "reference": FAST,
            "no counted vectors": replace(FAST, start="no-counts"),
            "no neighbour heads": replace(FAST, start="no-neighbours"),
        },
    ),
    Question(
        "Rate",
        {
            "reference": FAST,
            "half": replace(FAST, rate=0.5),
            "twice": replace(FAST, rate=2.0),
            "held for half the run": replace(FAST, holds_rate=True),
        },
    ),
    Question("Batch", {"reference": FAST, "batch 8": replace(FAST, batch_size=8)}),
    Question("Noise", {"reference": FAST, "15% masked": USUAL, "dropout 0.1": replace(FAST, dropout=0.1)}),
]
LONG_RUN = [Question("First weights", {"the usual": replace(FAST, start="usual"), "the fast recipe's": FAST})]
QUESTIONS = {"paper": PAPER, "recipe": RECIPE, "long-run": LONG_RUN}


def arms_of(questions: list[Question]) -> list[Arm]:
    return list(dict.fromkeys(arm for question in questions for arm in question.arms.values()))
