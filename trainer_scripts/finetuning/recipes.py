"""Fine-tuning recipes, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FinetuningRecipe:
    """Liu et al. (2019), table 10, but for the clipping and the number of epochs."""

    learning_rate: float
    lora_learning_rate: float
    # The default is as many epochs as fit this, which keeps a few thousand rows near half an hour on two cores.
    token_budget: int
    step_tokens: int = 100  # What the optimizer's step costs, in tokens.
    fewest_epochs: int = 2
    most_epochs: int = 10
    batch_size: int = 16
    warmup_share: float = 0.06
    max_grad_norm: float = 1.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.98
    adam_epsilon: float = 1e-6
    lora_rank: int = 16
    # At least both. So short a run takes a third of the rate, and one three times as long all of it.
    few_shot_steps: int = 32
    few_shot_epochs: int = 5


# By the size nearest to the model's. Base takes the highest of the paper's three rates, since its runs are short.
FINETUNING = {
    "tiny": FinetuningRecipe(learning_rate=5e-4, lora_learning_rate=2e-3, token_budget=10_000_000),
    "small": FinetuningRecipe(learning_rate=2e-4, lora_learning_rate=1e-3, token_budget=4_000_000),
    "base": FinetuningRecipe(learning_rate=3e-5, lora_learning_rate=5e-4, token_budget=450_000),
    "large": FinetuningRecipe(learning_rate=1e-5, lora_learning_rate=2e-4, token_budget=150_000),
}
