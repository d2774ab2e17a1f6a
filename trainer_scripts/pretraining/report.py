"""What `pretrain` reports: its progress, its result and the model's card."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainerState

from ..checkpoints.card import (
    draw_curve,
    markdown_table,
    markdown_text,
    public_name,
    write_card,
)
from ..results import FLAT, UNPRINTED, Result
from ..runs.progress import Progress
from ..runs.trainer import History
from .plan import Plan

log = logging.getLogger(__name__)

# Knowing frequencies and noticing a rare word's repeats is worth about this much without real use of context.
STALL_GAP, STALL_GAIN, STALL_STEPS = 0.3, 0.05, 200
STALL_ADVICE = (
    "masked_loss has stalled at or above the unigram level ({masked:.2f} against {unigram:.2f}), so the model is "
    "not using context yet. Try {other_recipe}a lower `learning_rate`, a longer `warmup_steps` "
    "or a larger `batch_size`, and check that the corpus is running text, and not too short."
)

MEASURES = """`masked_loss` is the cross-entropy at `<mask>` positions of held-out text, in nats. `unigram_loss` is what
token frequencies alone score there, so the gap between them is what the model gains from context. Both depend
on the tokenizer. `bits_per_character`, for whole hidden words, does not."""


@dataclass(frozen=True, kw_only=True)
class Pretrained(Result):
    """The result of `pretrain`. The model uses context if `masked_loss` is well below `unigram_loss`."""

    # The score of the model that the run started from: the first under the same tokens, and otherwise the second.
    masked_loss_before: float | None = None
    bits_per_character_before: float | None = None
    masked_loss: float
    unigram_loss: float
    bits_per_character: float | None = None  # A run that finished before format version 3 has none.
    steps: int
    kept_step: int | None = None  # Of the saved weights, if the last step's were clearly worse on held-out text.
    tokens_per_second: int
    loss_curve: str
    out: str
    hub: str | None = None
    held_out_is_unseen: bool = field(default=True, repr=False, metadata=UNPRINTED)
    # How the corpus was read. The command says this while it prepares the text.
    assumed: list[str] = field(default_factory=list, repr=False, metadata=UNPRINTED)
    skipped: list[str] = field(default_factory=list, repr=False, metadata=UNPRINTED)

    def doubts(self) -> list[str]:
        """The reasons not to rely on the model."""
        found = []
        if self.masked_loss > self.unigram_loss - STALL_GAP:
            or_time = "" if self.kept_step is not None else " or, if it made only a few passes, more `minutes`"
            found.append(
                f"the model has learned little or nothing from context: masked_loss is {self.masked_loss:.2f}, and "
                f"word frequencies alone give {self.unigram_loss:.2f}. Give it more text{or_time}."
            )
        if self.kept_step is not None:
            found.append(
                f"masked_loss rose after step {self.kept_step:,}, so the model has that step's weights. "
                "More steps will not help: give it more text, or a lower `learning_rate`."
            )
        for measure, before, after in [
            ("masked_loss", self.masked_loss_before, self.masked_loss),
            ("bits_per_character", self.bits_per_character_before, self.bits_per_character),
        ]:
            if before is not None and after is not None and after >= before:
                found.append(
                    f"the model is no better than it began: {measure} went from {before:.3f} to {after:.3f}. "
                    "Keep the model that it started from, or try more `minutes` or a lower `learning_rate`."
                )
        if not self.held_out_is_unseen:
            found.append(
                "the model that it started from has trained on all of this text, so the scores flatter it. "
                "Evaluate both models on another text."
            )
        return found


@dataclass(frozen=True, kw_only=True)
class Estimate(Result):
    """The result of a dry run: the plan, with its memory and duration."""

    recipe: str
    size: str | None
    start_from: str | None = field(metadata={"key": "from"})
    parameters: int
    vocab_size: int
    max_length: int
    steps: int
    batch_size: int
    processes: int
    micro_batch: int
    accumulation: int
    tokens: int
    passes: float
    device: str
    precision: str
    arguments: dict[str, Any] = field(metadata=FLAT)
    dropout: float
    bpe_dropout: float
    mask_share: float
    memory_gb: float
    seconds_per_step: float
    expected_seconds: int
    expected_duration: str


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
        self.recipe, self.warned = recipe, False

    def show_scores(self, state: TrainerState, logs: dict[str, float]) -> None:
        masked, unigram = logs["eval_masked_loss"], logs["eval_unigram_loss"]
        log.info(f"step {state.global_step:,}: masked_loss {masked:.3f}, unigram_loss {unigram:.3f}")
        if not self.warned and has_stalled(state.log_history):
            self.warned = True
            other_recipe = "" if self.recipe == "fast" else "`recipe` fast, "
            log.warning(STALL_ADVICE.format(masked=masked, unigram=unigram, other_recipe=other_recipe))


def write_pretraining_card(
    staging: Path,
    out: Path,
    plan: Plan,
    run: dict[str, Any],
    data: dict[str, Any],
    results: dict[str, Any],
    history: History,
) -> None:
    origin = plan.start_from
    start = f"further pretrained from {markdown_text(public_name(origin))}" if origin else "trained from scratch"
    corpus = {"corpus": ", ".join(data["corpus"][:5]) + (" and more" if len(data["corpus"]) > 5 else "")}
    corpus |= {key: data[key] for key in ("documents", "tokens", "train_blocks", "validation_blocks", "packing")}
    choices = {key: getattr(plan, key) for key in ("masking", "mask_share", "decay_share", "dropout", "seed")}
    curve = draw_curve(staging, history, ["masked_loss", "unigram_loss"], are_losses=True)
    summary = f"A RoBERTa masked language model with {run['parameters']:,} parameters, {start} with roberta-repro.\n"
    summary += "It can repeat what is in its training text, biases included."
    sections = {
        "Results": "\n\n".join([markdown_table(results), MEASURES, curve]),
        "Data": markdown_table(corpus),
        "Recipe": markdown_table({**plan.arguments, **run, "start_from": None, **choices}),
    }
    write_card(staging, out, origin, summary, sections, datasets=data["hub_datasets"] or None)
