"""Distillation's part in the set-up of `Trainer`."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerState

from ..checkpoints.loading import set_dropout
from ..runs.batches import let_forward_take_sequences, split_batch
from ..runs.clock import MOST_STEPS
from ..runs.run import Run
from ..runs.trainer import GuardedTrainer, History, TimeLimit, Training
from .adapters import ModelAdapter
from .data import Batch, DistillationExamples, Texts, collate
from .plan import ShrinkingPlan
from .student import Student

EVALUATE_EVERY = 100
# Under `minutes`, the schedule is laid out over this many steps, and the clock stretches it.
NOMINAL_STEPS = 1000


class Distillation(Training):
    items: DistillationExamples

    def __init__(
        self, run: Run[Any, Any], plan: ShrinkingPlan, texts: Texts, teacher: ModelAdapter, student: Student
    ) -> None:
        super().__init__(run, plan.batch_size, plan.seed)
        whole, has_types = student.new_model(plan.seed).to(run.device), student.encoder.has_token_types
        set_dropout(whole, 0.0)
        self.plan, self.model = plan, student.learning_part(whole)
        let_forward_take_sequences(self.model, lambda sequences, **_: student.outputs(whole, sequences))
        self.items = DistillationExamples(texts.sequences, plan.batch_size, plan.seed, teacher.masker())
        self.collate, self.passes_per_step = partial(collate, has_token_types=has_types), 1 / self.items.pass_steps
        # On a GPU, attention may be padded.
        length = round(texts.mean_length) if run.device.type == "cpu" else max(map(len, texts.sequences))
        accumulation = run.fields.get("gradient_accumulation_steps")
        self.split = split_batch(plan.batch_size, run.processes.count, self.most_rows(whole, length), accumulation)

        repeats = not self.items.masker and (plan.steps or MOST_STEPS) > self.items.pass_steps
        self.loss = student.loss(whole, teacher, texts, Batch(self.items.sample(), has_types), repeats)
        self.custom_loss = self._micro_batch_loss
        self.held_out = Batch(self.items.held_out(texts.held_out_sequences), has_types)

    def distil(self, checkpoint: Path | None) -> History:
        steps = self.plan.steps or MOST_STEPS
        if not self.plan.minutes:
            return self.train(steps, checkpoint)
        scheduled = min(max(NOMINAL_STEPS, 2 * self.counted_warmup), steps)
        return self.train(scheduled, checkpoint, TimeLimit(self.plan.minutes, steps))

    def arguments(self, steps: int, given: dict[str, Any], stored: TrainerState | None) -> dict[str, Any]:
        defaults = {"eval_strategy": "steps", "eval_steps": EVALUATE_EVERY, "save_steps": MOST_STEPS}
        return {**defaults, "logging_steps": min(max(steps // 100, 1), 100), **given, **self.plan.arguments}

    def evaluate(self, trainer: GuardedTrainer) -> dict[str, float]:
        return trainer.report({"eval_loss": self.processes.on_first(self._held_out_loss)})

    def _micro_batch_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        outputs, batch = model(**inputs).float(), inputs["sequences"]
        if not batch.examples:
            return outputs.sum() * 0
        # `Trainer` takes the mean over micro-batches and processes, and this weight makes that the mean over texts.
        return self.loss(outputs, batch) * (self.split.processes * self.split.accumulation / self.batch_size)

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        outputs = self.model.eval()(sequences=self.held_out).float()
        return float(self.loss(outputs, self.held_out)) / len(self.held_out.examples)
