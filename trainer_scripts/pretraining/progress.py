"""The held-out losses as they come, and the warning for a run that is not learning."""

import logging
from collections.abc import Sequence
from typing import Any

from transformers import TrainerState

from ..runs.progress import Progress

log = logging.getLogger(__name__)

# Knowing frequencies and noticing a rare word's repeats is worth about this much without real use of context.
STALL_GAP, STALL_GAIN, STALL_STEPS = 0.3, 0.05, 200
STALL_ADVICE = (
    "masked_loss has stalled at the unigram level ({masked:.2f} against {unigram:.2f}), so the model is "
    "not using context yet. Try {other_recipe}a lower `learning_rate`, a longer `warmup_steps` or a larger "
    "`batch_size`, and check that the corpus is running text."
)


def evaluations(history: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [entry for entry in history if "eval_masked_loss" in entry]


def has_stalled(history: Sequence[dict[str, Any]]) -> bool:
    scored = evaluations(history)
    earlier = [entry for entry in scored if entry["step"] <= scored[-1]["step"] - STALL_STEPS]
    if not earlier:
        return False
    now = scored[-1]["eval_masked_loss"]
    return bool(
        now > scored[-1]["eval_unigram_loss"] - STALL_GAP and earlier[-1]["eval_masked_loss"] - now < STALL_GAIN
    )


class PretrainingProgress(Progress):
    def __init__(self, show_bar: bool, recipe: str) -> None:
        super().__init__(show_bar)
        self.warned, self.other_recipe = False, "" if recipe == "fast" else "`recipe` fast, "

    def show_scores(self, state: TrainerState, logs: dict[str, float]) -> None:
        masked, unigram = logs["eval_masked_loss"], logs["eval_unigram_loss"]
        log.info(f"step {state.global_step:,}: masked_loss {masked:.3f}, unigram_loss {unigram:.3f}")
        if not self.warned and has_stalled(state.log_history):
            self.warned = True
            log.warning(STALL_ADVICE.format(masked=masked, unigram=unigram, other_recipe=self.other_recipe))
