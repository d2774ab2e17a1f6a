"""Fine-tuning recipes, as data, and the length of a run that follows from them."""

import math
from dataclasses import dataclass

from ..checkpoints.config import Config
from ..checkpoints.loading import nearest_size

FEW_ROWS_A_CLASS, SCARCE_ROWS_A_CLASS = 50, 20
# On few rows, a new head learns far too slowly at the encoder's rate. So where a recipe `tilts` the rates, the head
# gets a multiple of the top layer's rate, which is raised, and each layer below gets a share of the one above it.
HEAD_RATE_FACTOR, LAYER_DECAY = 20.0, 0.9
# Each is a number of epochs, and the steps that are enough to end sooner. A run takes the longest. So a small data set
# gets more epochs than the paper's ten (Mosbach et al., 2021), and a large one fewer. Tilted rates learn sooner.
LENGTHS = ((30, 250), (10, 6250))
TILTED_LENGTHS = ((30, 250), (10, 1250), (6, 6250))


@dataclass(frozen=True)
class FinetuningRecipe:
    """Liu et al. (2019), table 10, but for the clipping, the number of epochs and the tilted rates."""

    learning_rate: float
    lora_learning_rate: float
    gentle_learning_rate: float
    fold_tokens: int  # What cross-validation may train on. It is about five minutes of two cores.
    few_rows: int = 0  # So many rows count as few, however few the classes are.
    gains_from_tilting: bool = False  # It does on few rows, and in a gentle run.
    tilted_rows: int = 0  # It also does on up to so many rows that are not few.
    top_rate_factor: float = 5 / 3
    gains_from_templates: bool = False  # A smaller masked-LM model knows too little, and does better without.
    # For a RoBERTa that the fast recipe pretrained. Its word vectors are long, and would hardly move at the run's rate.
    word_rate_factor: float = 1.0
    # For a classifier of texts from such a model, which scarce rows leave undertrained. A tagger would lose by it.
    scarce_rate_factor: float = 1.0
    step_tokens: int = 70  # What the optimizer's step costs, in tokens.
    fewest_epochs: int = 3
    batch_size: int = 16
    warmup_share: float = 0.06
    max_grad_norm: float = 1.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.98
    adam_epsilon: float = 1e-6
    lora_rank: int = 16
    # A run that starts near its goal is gentle. It takes from 3 to 5 epochs, as it has many or few rows, and at least
    # 32 steps. One of under twice that many takes a lower rate in proportion.
    gentle_epochs: tuple[int, int] = (3, 5)
    gentle_steps: tuple[int, int] = (32, 1500)

    def are_few(self, rows: int, classes: int) -> bool:
        return rows <= max(FEW_ROWS_A_CLASS * classes, self.few_rows)

    def tilts(self, rows: int, classes: int, is_gentle: bool) -> bool:
        return self.gains_from_tilting and (is_gentle or rows <= self.tilted_rows or self.are_few(rows, classes))

    def gentle_rate(self, steps: int) -> float:
        return self.gentle_learning_rate * min(1.0, steps / (2 * self.gentle_steps[0]))

    def epochs(self, epoch_steps: int, is_gentle: bool, is_tilted: bool) -> int:
        """It follows from the rows alone, so a slower machine gets no worse a model."""
        if is_gentle:
            fewest, enough = (math.ceil(steps / epoch_steps) for steps in self.gentle_steps)
            return max(fewest, self.gentle_epochs[0], min(enough, self.gentle_epochs[1]))
        lengths = TILTED_LENGTHS if is_tilted else LENGTHS
        return max(self.fewest_epochs, *(min(most, math.ceil(steps / epoch_steps)) for most, steps in lengths))


# By the size of the model's layers. Base takes the middle one of the paper's three rates.
RECIPES = {
    "tiny": FinetuningRecipe(
        learning_rate=5e-4,
        lora_learning_rate=2e-3,
        gentle_learning_rate=5e-4,
        fold_tokens=1_670_000,
        word_rate_factor=10,
    ),
    "small": FinetuningRecipe(
        learning_rate=2e-4,
        lora_learning_rate=1e-3,
        gentle_learning_rate=1e-4,
        fold_tokens=667_000,
        word_rate_factor=10,
        scarce_rate_factor=3,
    ),
    "medium": FinetuningRecipe(
        learning_rate=1e-4,
        lora_learning_rate=7e-4,
        gentle_learning_rate=1e-4,
        fold_tokens=250_000,
        word_rate_factor=10,
    ),
    "base": FinetuningRecipe(
        learning_rate=2e-5,
        lora_learning_rate=5e-4,
        gentle_learning_rate=7e-5,
        fold_tokens=90_000,
        few_rows=2000,
        gains_from_tilting=True,
        tilted_rows=10_000,
        top_rate_factor=2.5,
        gains_from_templates=True,
    ),
    "large": FinetuningRecipe(
        learning_rate=1e-5,
        lora_learning_rate=2e-4,
        gentle_learning_rate=3e-5,
        fold_tokens=25_000,
        few_rows=2000,
        gains_from_tilting=True,
        gains_from_templates=True,
    ),
}


def recipe_for(config: Config) -> FinetuningRecipe:
    return RECIPES[nearest_size(config)]
