"""One pretraining run on prepared data, from its first or latest step to its last."""

import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainerState, TrainingArguments

from modeling_roberta_repro.masking import Masker

from ..corpus.prepared import Prepared
from ..hardware import memory_in_use, wait_for
from ..runs.batches import Division, TrainingSteps, divide, rows_that_fit
from ..runs.clock import MOST_STEPS, Clock, is_clocked
from ..runs.folder import RunFolder, step_of
from ..runs.options import in_steps
from ..runs.processes import Processes
from ..runs.safeguards import Safeguards
from ..runs.trainer import GuardedTrainer, guarded_arguments, stored_state
from .data import HeldOut, MaskedBlocks, RowPadder
from .model import starting_model, trained_length
from .plan import Plan
from .recipes import held_rate
from .report import PretrainingProgress

KEPT_CHECKPOINTS = 2
NEVER = 2**62

FEWEST_TRIALS, MOST_TRIALS, ENOUGH_SECONDS = 3, 40, 4.0


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    memory_bytes: int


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


class PretrainingTrainer(GuardedTrainer):
    def __init__(self, held_out: HeldOut, **options: Any) -> None:
        super().__init__(eval_dataset=held_out.rows, **options)
        self.held_out = held_out
        self.tokens: Tensor | int = 0
        self.seconds = 0.0

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        self.step_started = time.perf_counter()
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        self.tokens += inputs["attention_mask"].sum()  # Reading it now would make a GPU wait.
        return super().training_step(model, inputs, num_items_in_batch)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.seconds += time.perf_counter() - self.step_started
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self.step_started = time.perf_counter()

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        masked_loss = self.held_out.masked_loss(self.model, self.args.per_device_eval_batch_size, self.processes)
        metrics = {
            "eval_loss": masked_loss,
            "eval_masked_loss": masked_loss,
            "eval_unigram_loss": self.held_out.unigram_loss,
        }
        if self.seconds:
            metrics["tokens_per_second"] = self.processes.sum([int(self.tokens)])[0] / self.seconds
        return self.report(metrics)


def time_step(
    model: PreTrainedModel,
    items: MaskedBlocks,
    pad: RowPadder,
    division: Division,
    dtype: torch.dtype,
    processes: Processes,
) -> Timing:
    """Time single micro-batches and updates, since one whole step of 8,192 sequences can take hours.

    The learning rate is zero, so the weights stay as they are.
    """
    device = model.device
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)
    passes: list[float] = []
    updates: list[float] = []
    memory = 0
    for trial in range(MOST_TRIALS):
        started = time.perf_counter()
        rows = [items[trial * division.micro_batch + row] for row in range(division.micro_batch)]
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(**{name: x.to(device) for name, x in pad(rows).items()}).loss
        memory = max(memory, memory_in_use(device))
        loss.backward()
        wait_for(device)
        passes.append(time.perf_counter() - started)

        for parameter in model.parameters():
            if processes.count > 1 and parameter.grad is not None:
                torch.distributed.all_reduce(parameter.grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        memory = max(memory, memory_in_use(device))
        optimizer.zero_grad(set_to_none=division.accumulation == 1)
        wait_for(device)
        updates.append(time.perf_counter() - started - passes[-1])
        if processes.sum([len(passes) >= FEWEST_TRIALS and sum(passes) > ENOUGH_SECONDS])[0]:
            break
    optimizer.zero_grad()
    # The first trial also pays for warming up.
    seconds = division.accumulation * statistics.median(passes[1:]) + statistics.median(updates[1:])
    return processes.on_first(lambda: Timing(seconds, memory))
