"""One pretraining run on prepared data, from its first or latest step to its last."""

import math
from pathlib import Path
from typing import Any

from transformers import TrainerState, TrainingArguments
from transformers.integrations import TensorBoardCallback

from modeling_roberta_repro.masking import Masker
from tokenization.prepared import Prepared

from .held_out import HeldOut
from .masked_blocks import MaskedBlocks, RowPadder, TrainingSteps
from .micro_batches import divide, rows_that_fit
from .plan import Plan
from .processes import Processes
from .progress import Progress
from .results import RunStopped
from .run_folder import RunFolder, step_of
from .safeguards import Safeguards
from .saving import explaining_write_errors
from .starting_model import starting_model, trained_length
from .timing import Timing, time_step
from .trainer import PretrainingTrainer
from .trainer_flags import training_arguments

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
        self.items = MaskedBlocks(data.blocks["train"], Masker(data.tokenizer, masking=plan.masking), plan.seed)
        self.passes_a_step = plan.batch_size / len(data.blocks["train"])
        self.tokens_a_step = self.passes_a_step * int(data.token_counts.sum())
        most_rows = fields.get("per_device_train_batch_size") or processes.on_first(
            lambda: rows_that_fit(self.model, plan.max_length, hardware.device)
        )
        self.division = divide(plan.batch_size, processes.count, most_rows, fields.get("gradient_accumulation_steps"))

    def time_step(self) -> Timing:
        if self.hardware.activation_checkpointing:
            self.model.activation_checkpointing_enable()
        pad = RowPadder(self.data.tokenizer)
        return time_step(self.model, self.items, pad, self.division, self.hardware.bf16, self.processes)

    def count_steps(self, timing: Timing | None = None) -> int:
        plan = self.plan
        if plan.steps:
            return plan.steps
        if not plan.minutes:
            return math.ceil(plan.arguments["num_train_epochs"] / self.passes_a_step)
        steps = max(1, round(60 * plan.minutes / (timing or self.time_step()).step_seconds))
        return min(steps, math.ceil(plan.most_passes / self.passes_a_step)) if plan.most_passes else steps

    def warmup_steps(self, steps: int) -> int:
        warmup = self.plan.arguments["warmup_steps"]
        return round(warmup * steps if warmup < 1 else warmup)

    def train(self, steps: int, folder: RunFolder) -> list[dict[str, Any]]:
        """Returns `Trainer`'s log of the whole run, earlier sittings included."""
        done = step_of(self.checkpoint) if self.checkpoint else 0
        if self.checkpoint and done >= steps:
            return list(TrainerState.load_from_json(str(self.checkpoint / "trainer_state.json")).log_history)

        held_out = HeldOut(self.data)
        keep = self.fields.get("save_total_limit", KEPT_CHECKPOINTS)
        by_the_clock = not {"save_steps", "save_strategy"} & set(self.fields)
        safeguards = Safeguards(folder, self.processes, keep, by_the_clock)
        trainer = PretrainingTrainer(
            held_out,
            safeguards,
            self.processes,
            self.passes_a_step,
            model=self.model,
            args=self._arguments(steps, held_out, folder),
            train_dataset=TrainingSteps(self.items, self.plan.batch_size, self.division.slots, steps, done),
            data_collator=RowPadder(self.data.tokenizer),
            processing_class=self.data.tokenizer,
            callbacks=[Progress(not self.fields.get("disable_tqdm"))] if self.processes.is_first else [],
        )
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):  # Its default is inside `Trainer`'s own, temporary folder.
                callback.logging_dir = callback.logging_dir or str(folder.path / "runs")
        with safeguards.catching_signals(), explaining_write_errors(folder.path, safeguards.last_good):
            trainer.train(resume_from_checkpoint=str(self.checkpoint) if self.checkpoint else None)
        if safeguards.stopping:
            raise RunStopped(
                f"Stopped after step {trainer.state.global_step:,} of {steps:,}. {safeguards.last_good()}"
                "Run the same command again to resume.",
                exit_code=128 + (safeguards.received_signal or 15),
            )
        return list(trainer.state.log_history)

    def _arguments(self, steps: int, held_out: HeldOut, folder: RunFolder) -> TrainingArguments:
        # Scoring a token costs a third of training on it, so this keeps evaluation near 5% of the time.
        affordable = math.ceil(7 * held_out.tokens / self.tokens_a_step)
        defaults = {
            "eval_strategy": "steps",
            "eval_steps": max(affordable, min(steps // 20, 1000), 20),
            "eval_on_start": self.plan.start_from is not None,
            "per_device_eval_batch_size": self.division.micro_batch,
            "logging_steps": min(max(steps // 200, 1), 100),
            "save_steps": NEVER,
            "dataloader_pin_memory": self.hardware.device.type == "cuda",
            "run_name": folder.path.resolve().name,
            # Otherwise gradients are regrouped after each start's first step, and are summed in another order.
            "ddp_find_unused_parameters": True,
        }
        fields = {**defaults, **self.fields, **self.plan.arguments}
        fields.pop("hub_token", None)  # `Trainer` would store it in every checkpoint.
        fixed = {
            "output_dir": str(folder.trainer_output),
            "max_steps": steps,
            "warmup_steps": self.warmup_steps(steps),
            "seed": self.plan.seed,
            "per_device_train_batch_size": self.division.micro_batch,
            "gradient_accumulation_steps": self.division.accumulation,
            "eval_on_start": fields["eval_on_start"] and self.checkpoint is None,
            # The data set starts at the resumed step by itself.
            "train_sampling_strategy": "sequential",
            "ignore_data_skip": True,
            "remove_unused_columns": False,
            # `Safeguards` prunes and stops on NaN, and `Progress` draws the bar.
            "save_total_limit": None,
            "logging_nan_inf_filter": False,
            "disable_tqdm": True,
        }
        return training_arguments(**{**fields, **fixed})
