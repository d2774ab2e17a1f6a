"""Pretraining's part in the set-up of `Trainer`: its data, its schedule, its held-out loss and the time of a step."""

import functools
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback, TrainerState

from modeling_roberta_repro.masking import Masker
from modeling_roberta_repro.native import int16_products
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import set_dropout
from ..corpus.prepared import Prepared
from ..hardware import loader_processes, memory_in_use, wait_for
from ..runs.batches import BatchSplit, split_batch
from ..runs.clock import MOST_STEPS
from ..runs.processes import Processes
from ..runs.run import Run
from ..runs.trainer import GuardedTrainer, Training
from .best_weights import BestWeights, Scored
from .bpe_dropout import BpeDropout
from .data import HeldOut, MaskedBlocks, RowPadder
from .long_ending import LongEnding
from .model import starting_model, trained_length
from .new_rows import NewRowsFirst, names_of_word_tables
from .plan import Plan, regularised
from .recipes import held_rate
from .report import PretrainingProgress

NEVER = 2**62
START_METHOD = "dataloader_multiprocessing_context"

FEWEST_TRIALS, MOST_TRIALS, ENOUGH_SECONDS = 3, 40, 4.0


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    memory_bytes: int


class Pretraining(Training):
    kept_checkpoints = 2

    def __init__(self, run: Run[Any, Any], plan: Plan, data: Prepared, checkpoint: Path | None) -> None:
        super().__init__(run, plan.batch_size, plan.seed)
        self.plan, self.data, self.tokenizer, self.collate = plan, data, data.tokenizer, RowPadder(data.tokenizer)
        self.model = starting_model(plan, data, checkpoint).to(run.device)
        data.tokenizer.model_max_length = trained_length(plan)
        masker = Masker(data.tokenizer, plan.mask_share, plan.masking)
        self.items = self.blocks = MaskedBlocks(data.blocks["train"], masker, plan.seed)
        self._split_tokens_as_planned()
        self.best = BestWeights(run.folder)
        self.word_tables = names_of_word_tables(self.model)
        if plan.long_share:
            self.items = LongEnding(self.blocks, plan.max_length, plan.batch_size, plan.long_share)
        self.passes_per_step = plan.batch_size / len(data.blocks["train"])
        self.tokens_per_step = self.passes_per_step * int(data.token_counts.sum())
        self.most_steps = math.ceil(plan.most_passes / self.passes_per_step) if plan.most_passes else MOST_STEPS
        most_rows, accumulation = (
            self.most_rows(self.model, plan.max_length),
            run.fields.get("gradient_accumulation_steps"),
        )
        self.split = split_batch(plan.batch_size, run.processes.count, most_rows, accumulation)

    @functools.cached_property
    def held_out(self) -> HeldOut:
        return HeldOut(self.data)

    def progress(self, show_bar: bool) -> PretrainingProgress:
        return PretrainingProgress(show_bar, self.plan.recipe)

    def callbacks(self) -> list[TrainerCallback]:
        plan, found = self.plan, list[TrainerCallback]()
        if isinstance(self.items, LongEnding):
            found.append(self.items)
        if plan.fit_vocabulary and plan.start_from:
            found.append(
                NewRowsFirst(self.model, load_tokenizer(plan.start_from), self.data.tokenizer, plan.word_factor)
            )
        return found

    def rate_factor(self, name: str) -> float:
        return self.plan.word_factor if name in self.word_tables else 1.0

    def time_step(self) -> Timing:
        for name in ("activation_checkpointing", "gradient_checkpointing"):  # Transformers 5.17 has only the second.
            if getattr(self.run.trainer_arguments, name, False):
                getattr(self.model, f"{name}_enable")()
                break
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.run.precision, torch.float32)
        with int16_products(self.run.execution.in_int16):
            return time_step(self.model, self.blocks, self.collate, self.split, dtype, self.processes, self.loaders)

    @property
    def loaders(self) -> int:
        """How many processes make the batches ahead."""
        return int(self.run.fields.get("dataloader_num_workers", loader_processes(self.run.device)))

    def count_steps(self, timing: Timing | None = None) -> int:
        """The run's steps. Under `minutes`, this is the estimate that the schedule is made for."""
        plan = self.plan
        if plan.steps:
            return plan.steps
        if not plan.minutes:
            return math.ceil(plan.arguments["num_train_epochs"] / self.passes_per_step)
        steps = max(1, round(60 * plan.minutes / (timing or self.time_step()).step_seconds))
        return min(steps, self.most_steps)

    def regularised_for(self, steps: int) -> Plan:
        """Set the regularisation for a run of so many steps. Returns the plan with it."""
        self.plan = regularised(
            self.plan, steps * self.passes_per_step, int(self.data.token_counts.sum()), self.run.fields
        )
        self._split_tokens_as_planned()
        set_dropout(self.model, self.plan.dropout)
        return self.plan

    def go_back_if_worse(self, last_loss: float, steps: int) -> Scored | None:
        """Give the model the weights of its best step, if that was clearly better than the last."""
        earlier = self.best.restore_if_better(self.model, last_loss)
        if earlier and self.plan.long_share and earlier.step <= (1 - self.plan.long_share) * steps:
            self.data.tokenizer.model_max_length = self.plan.max_length  # It had not reached the long blocks.
        return earlier

    def warmup_steps(self, steps: int) -> int:
        warmup = self.plan.arguments["warmup_steps"]
        return round(warmup * steps if warmup < 1 else warmup)

    def evaluate(self, trainer: GuardedTrainer) -> dict[str, float]:
        loss = self.held_out.masked_loss(self.model, trainer.args.per_device_eval_batch_size, self.processes)
        metrics = {"eval_loss": loss, "eval_masked_loss": loss, "eval_unigram_loss": self.held_out.unigram_loss}
        if trainer.seconds:
            metrics["tokens_per_second"] = self.processes.sum([int(trainer.tokens)])[0] / trainer.seconds
        reported = trainer.report(metrics)  # It stops a run whose loss is not finite.
        if trainer.state.global_step < trainer.state.max_steps:
            self.processes.on_first(lambda: self.best.offer(self.model, Scored(trainer.state.global_step, loss)))
        return reported

    def arguments(self, steps: int, given: dict[str, Any], stored: TrainerState | None) -> dict[str, Any]:
        # Scoring a token costs a third of training on it, so this keeps evaluation near 1% of the time.
        affordable = math.ceil(28 * self.held_out.tokens / self.tokens_per_step)
        defaults = {
            "eval_strategy": "steps",
            "eval_steps": max(affordable, min(steps // 20, 1000), 20),
            "eval_on_start": self.plan.start_from is not None,
            "per_device_eval_batch_size": self.split.micro_batch,
            "save_steps": NEVER,
            "dataloader_num_workers": self.loaders,
            # An untied head has a second bias, which nothing reads.
            "ddp_find_unused_parameters": not self.model.config.tie_word_embeddings,
        }
        if self.loaders and sys.platform == "linux" and hasattr(self.run.trainer_arguments, START_METHOD):
            # Python's own choice from 3.14 on would run the user's script again in each loader.
            defaults[START_METHOD] = "fork"
        fields = {**defaults, **given, **self.plan.arguments, "warmup_steps": self.warmup_steps(steps)}
        if self.plan.decay_share:
            fields |= held_rate(steps, self.warmup_steps(steps), self.plan.decay_share)
        fields["eval_on_start"] &= stored is None
        return fields

    def _split_tokens_as_planned(self) -> None:
        if self.plan.bpe_dropout:
            self.blocks.split_tokens = BpeDropout(self.data.tokenizer, self.plan.bpe_dropout, self.plan.max_length)


def time_step(
    model: PreTrainedModel,
    items: MaskedBlocks,
    pad: Callable[..., dict[str, Tensor]],
    split: BatchSplit,
    dtype: torch.dtype,
    processes: Processes,
    loaders: int,
) -> Timing:
    """Time single micro-batches and updates, since one whole step of 8,192 sequences can take hours.

    The optimizer's rate is zero, so the weights stay as they are.
    """
    device, optimizer = model.train().device, torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    makings: list[float] = []
    passes: list[float] = []
    updates: list[float] = []
    memory = 0
    for trial in range(MOST_TRIALS):
        started = time.perf_counter()
        batch = pad([items[trial * split.micro_batch + row] for row in range(split.micro_batch)])
        makings.append(time.perf_counter() - started)

        started = time.perf_counter()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(**{name: x.to(device) for name, x in batch.items()}).loss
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
        optimizer.zero_grad(set_to_none=split.accumulation == 1)
        wait_for(device)
        updates.append(time.perf_counter() - started - passes[-1])
        if processes.sum([len(passes) >= FEWEST_TRIALS and sum(makings + passes) > ENOUGH_SECONDS])[0]:
            break
    optimizer.zero_grad()
    # The first trial also pays for warming up.
    making = split.accumulation * statistics.median(makings[1:])
    training = split.accumulation * statistics.median(passes[1:]) + statistics.median(updates[1:])
    seconds = max(making / loaders, training) if loaders else making + training  # Loaders work while the model trains.
    return processes.on_first(lambda: Timing(seconds, memory))
