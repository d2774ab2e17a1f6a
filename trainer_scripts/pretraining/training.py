"""One pretraining run on prepared data, from its first or latest step to its last."""

import math
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerState, TrainingArguments

from modeling_roberta_repro.masking import Masker
from tokenization.corpus.prepared import Prepared

from ..runs.clock import MOST_STEPS, Clock, is_clocked
from ..runs.division import divide, rows_that_fit
from ..runs.folder import RunFolder, step_of
from ..runs.options import in_steps
from ..runs.order import TrainingSteps
from ..runs.processes import Processes
from ..runs.safeguards import Safeguards
from ..runs.trainer import guarded_arguments, stored_state
from .data import MaskedBlocks, RowPadder
from .model import starting_model, trained_length
from .plan import Plan
from .progress import PretrainingProgress
from .recipes import held_rate
from .timing import Timing, time_step
from .trainer import PretrainingTrainer
from .validation import HeldOut

KEPT_CHECKPOINTS = 2
NEVER = 2**62


class Training:
    def __init__(
        self,
        plan: Plan,
        data: Prepared,
        checkpoint: Path | None,
        fields: dict[str, Any],
        hardware: TrainingArguments,
        processes: Processes,
    ) -> None:
        self.plan, self.data, self.checkpoint, self.fields = plan, data, checkpoint, fields
        self.hardware, self.processes = hardware, processes
        self.model = starting_model(plan, data, checkpoint).to(hardware.device)
        data.tokenizer.model_max_length = trained_length(plan)
        self.items = MaskedBlocks(
            data.blocks["train"], Masker(data.tokenizer, plan.mask_share, plan.masking), plan.seed
        )
        self.passes_a_step = plan.batch_size / len(data.blocks["train"])
        self.tokens_a_step = self.passes_a_step * int(data.token_counts.sum())
        most_rows = fields.get("per_device_train_batch_size") or processes.on_first(
            lambda: rows_that_fit(self.model, plan.max_length, hardware.device)
        )
        self.division = divide(plan.batch_size, processes.count, most_rows, fields.get("gradient_accumulation_steps"))

    def time_step(self) -> Timing:
        hardware, pad = self.hardware, RowPadder(self.data.tokenizer)
        for name in ("activation_checkpointing", "gradient_checkpointing"):  # Transformers has renamed it.
            if getattr(hardware, name, False):
                getattr(self.model, f"{name}_enable")()
                break
        dtype = torch.bfloat16 if hardware.bf16 else torch.float16 if hardware.fp16 else torch.float32
        return time_step(self.model, self.items, pad, self.division, dtype, self.processes)

    def count_steps(self, timing: Timing | None = None) -> int:
        """For `minutes`, this is the estimate that the schedule is made for."""
        plan = self.plan
        if plan.steps:
            return plan.steps
        if not plan.minutes:
            return math.ceil(plan.arguments["num_train_epochs"] / self.passes_a_step)
        steps = max(1, round(60 * plan.minutes / (timing or self.time_step()).step_seconds))
        return min(steps, self._most_steps())

    def warmup_steps(self, steps: int) -> int:
        warmup = self.plan.arguments["warmup_steps"]
        return round(warmup * steps if warmup < 1 else warmup)

    def train(self, steps: int, folder: RunFolder) -> list[dict[str, Any]]:
        """Returns `Trainer`'s log of the whole run, earlier sittings included."""
        done = step_of(self.checkpoint) if self.checkpoint else 0
        stored = stored_state(self.checkpoint) if self.checkpoint else None
        clock = self._clock(steps, stored)
        if stored and done >= (clock.last_step if clock else steps):
            return list(stored.log_history)

        held_out = HeldOut(self.data)
        arguments = self._arguments(steps, held_out, folder)
        if clock:
            arguments.max_steps = clock.most
        keep = self.fields.get("save_total_limit", KEPT_CHECKPOINTS)
        saves_by_the_clock = not {"save_steps", "save_strategy"} & set(self.fields)
        safeguards = Safeguards(folder, self.processes, keep, saves_by_the_clock)
        progress = PretrainingProgress(not self.fields.get("disable_tqdm"), self.plan.recipe)
        trainer = PretrainingTrainer(
            held_out,
            scheduled_steps=steps,
            safeguards=safeguards,
            passes_a_step=self.passes_a_step,
            model=self.model,
            args=arguments,
            train_dataset=TrainingSteps(
                self.items, self.plan.batch_size, self.division.slots, arguments.max_steps, done
            ),
            data_collator=RowPadder(self.data.tokenizer),
            processing_class=self.data.tokenizer,
            callbacks=[*([clock] if clock else []), *([progress] if self.processes.is_first else [])],
        )
        return trainer.train_safely(self.checkpoint)

    def _most_steps(self) -> int:
        return math.ceil(self.plan.most_passes / self.passes_a_step) if self.plan.most_passes else MOST_STEPS

    def _clock(self, steps: int, stored: TrainerState | None) -> Clock | None:
        if not self.plan.minutes or (stored and not is_clocked(stored)):
            return None
        counted = int(self.plan.arguments["warmup_steps"])  # A share of the run gives zero.
        return Clock(60 * self.plan.minutes, steps, self._most_steps(), counted, stored, self.processes)

    def _arguments(self, steps: int, held_out: HeldOut, folder: RunFolder) -> TrainingArguments:
        # Scoring a token costs a third of training on it, so this keeps evaluation near 1% of the time.
        affordable = math.ceil(28 * held_out.tokens / self.tokens_a_step)
        defaults = {
            "eval_strategy": "steps",
            "eval_steps": max(affordable, min(steps // 20, 1000), 20),
            "eval_on_start": self.plan.start_from is not None,
            "per_device_eval_batch_size": self.division.micro_batch,
            "save_steps": NEVER,
            # An untied head has a second bias, which nothing reads.
            "ddp_find_unused_parameters": not self.model.config.tie_word_embeddings,
        }
        given = in_steps(self.fields, math.ceil(1 / self.passes_a_step))
        fields = {**defaults, **given, **self.plan.arguments, "warmup_steps": self.warmup_steps(steps)}
        if self.plan.decay_share:
            fields |= held_rate(steps, self.warmup_steps(steps), self.plan.decay_share)
        fields["eval_on_start"] &= self.checkpoint is None
        return guarded_arguments(fields, folder, steps, self.plan.seed, self.division)
