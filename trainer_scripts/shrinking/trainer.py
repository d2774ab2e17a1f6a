"""Distillation's part in the set-up of `Trainer`, which sees the encoder alone of a student that was cut."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainerState

from ..inference.predictor import Predictor
from ..runs.batches import split_batch
from ..runs.clock import MOST_STEPS
from ..runs.run import Run
from ..runs.trainer import GuardedTrainer, History, TimeLimit, Training
from .adapters import ModelAdapter
from .data import DistillationExample, DistillationExamples, Ids, Texts, collate
from .loss import Loss, Teacher
from .plan import ShrinkingPlan
from .pretrained_student import LogitLoss, PretrainedStudent

SAMPLE_TOKENS, FEWEST_SAMPLED = 2048, 2
EVALUATE_EVERY = 100
# Under `minutes`, the schedule is laid out over this many steps, and the clock stretches it.
NOMINAL_STEPS = 1000


class Distillation(Training):
    items: DistillationExamples

    def __init__(
        self,
        run: Run[Any, Any],
        plan: ShrinkingPlan,
        texts: Texts,
        adapter: ModelAdapter,
        student: PreTrainedModel,
        pretrained: PretrainedStudent | None,
    ) -> None:
        super().__init__(run, plan.batch_size, plan.seed)
        self.plan, self.texts, self.model = plan, texts, student if pretrained else student.base_model
        encoder = pretrained.task.encoder if pretrained else adapter.reader.encoder
        self.items = DistillationExamples(texts.sequences, plan.batch_size, plan.seed, adapter.masker())
        self.collate, self.passes_per_step = partial(collate, encoder=encoder), 1 / self.items.pass_steps
        # On a CPU, padding takes no room.
        length = round(texts.mean_length) if run.device.type == "cpu" else max(map(len, texts.sequences))
        accumulation = run.fields.get("gradient_accumulation_steps")
        self.split = split_batch(plan.batch_size, run.processes.count, self.most_rows(student, length), accumulation)

        repeats = not self.items.masker and (plan.steps or MOST_STEPS) > self.items.pass_steps
        self.loss: Loss | LogitLoss
        if pretrained and isinstance(adapter.loaded, Predictor):
            self.loss = LogitLoss(pretrained, adapter.loaded, texts, run.device)
        else:
            self.loss = Loss(adapter, student, Teacher(adapter.loaded.engine, encoder, repeats), self._sample())
        self.custom_loss = self._micro_batch_loss
        held_out = _first(texts.held_out_sequences)
        self.held_out = [self.items.example(ids, -1 - number) for number, ids in enumerate(held_out)]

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
        if not (examples := inputs["examples"].examples):
            return model(input_ids=inputs["input_ids"])[0].sum() * 0
        # `Trainer` takes the mean over micro-batches and processes, and this weight makes that the mean over texts.
        return self.loss.summed(model, examples) * (self.split.processes * self.split.accumulation / self.batch_size)

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        return float(self.loss.summed(self.model.eval(), self.held_out)) / len(self.held_out)

    def _sample(self) -> list[DistillationExample]:
        """The first examples that the student learns, which the teacher has to read anyway."""
        examples, tokens = list[DistillationExample](), 0
        while len(examples) < FEWEST_SAMPLED or (tokens < SAMPLE_TOKENS and len(examples) < len(self.texts.sequences)):
            examples.append(self.items[len(examples)]["example"])
            tokens += len(examples[-1].ids)
        return examples


def _first(sequences: list[Ids]) -> list[Ids]:
    """As many of the first sequences as make a sample."""
    totals = torch.tensor(list(map(len, sequences))).cumsum(0)
    return sequences[: max(1, int((totals <= SAMPLE_TOKENS).sum()))]
