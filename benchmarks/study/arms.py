"""The study's arms. Each differs from the first of its question in one decision."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Arm:
    masks: int | None = None  # How many masks a block ever gets. None draws a fresh one each epoch.
    inputs: Literal["full", "doc", "pairs"] = "full"
    batch_size: int = 16
    epochs: int | None = None  # The data is cut to last this many. None takes it all.
    length: float = 1.0  # In the study's unit of tokens.

    @property
    def name(self) -> str:
        masks, data = self.masks or "fresh", f"{self.epochs}-epochs" if self.epochs else "all-data"
        return f"{self.inputs}_{masks}-masks_batch-{self.batch_size}_{data}_length-{self.length:g}"


@dataclass(frozen=True)
class Question:
    title: str
    arms: dict[str, Arm]
    paper: dict[str, str]  # Liu et al. (2019), tables 1 to 4, by arm.


USUAL = Arm()
REPEATED = Arm(epochs=40)  # As often as BERT saw its data.
QUESTIONS = [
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
ARMS = list(dict.fromkeys(arm for question in QUESTIONS for arm in question.arms.values()))
