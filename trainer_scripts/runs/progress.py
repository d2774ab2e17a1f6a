"""The progress bar, and the warning for a run that is not learning."""

import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# Knowing frequencies and noticing a rare word's repeats is worth about this much without real use of context.
STALL_GAP, STALL_GAIN, STALL_STEPS = 0.3, 0.05, 200
STALL_ADVICE = (
    "warning: masked_loss has stalled at the unigram level ({masked:.2f} against {unigram:.2f}), so the model is "
    "not using context yet. Try {other_recipe}a lower --learning_rate, a longer --warmup_steps or a larger "
    "--batch-size, and check that the corpus is running text."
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


class Progress(TrainerCallback):
    """Replaces `Trainer`'s own, which prints every log entry to standard output."""

    def __init__(self, show_bar: bool) -> None:
        self.show_bar = show_bar
        self.bar: Any = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar = tqdm(
            total=state.max_steps,
            initial=state.global_step,
            desc="Training",
            unit="step",
            dynamic_ncols=True,
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=60,
            disable=not self.show_bar,
        )

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.bar.total = state.max_steps  # It follows the clock under `--minutes`.
        self.bar.update()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        if "loss" in logs:
            self.bar.set_postfix(loss=f"{logs['loss']:.2f}", refresh=False)
        if any(name.startswith("eval_") for name in logs):
            self.show_scores(state, logs)

    def show_scores(self, state: TrainerState, logs: dict[str, float]) -> None:
        scores = (f"{name.removeprefix('eval_')} {x:.4f}" for name, x in logs.items() if name.startswith("eval_"))
        tqdm.write(f"epoch {state.epoch:.3g}: {', '.join(scores)}", sys.stderr)


class PretrainingProgress(Progress):
    def __init__(self, show_bar: bool, recipe: str) -> None:
        super().__init__(show_bar)
        self.warned, self.other_recipe = False, "" if recipe == "fast" else "--recipe fast, "

    def show_scores(self, state: TrainerState, logs: dict[str, float]) -> None:
        masked, unigram = logs["eval_masked_loss"], logs["eval_unigram_loss"]
        tqdm.write(f"step {state.global_step:,}: masked_loss {masked:.3f}, unigram_loss {unigram:.3f}", sys.stderr)
        if not self.warned and has_stalled(state.log_history):
            self.warned = True
            tqdm.write(STALL_ADVICE.format(masked=masked, unigram=unigram, other_recipe=self.other_recipe), sys.stderr)
