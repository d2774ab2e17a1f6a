"""Distilling, from the first or the latest step to the last. `Trainer` sees the student's encoder alone."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from modeling_roberta_repro.masking import Masker

from ..runs.batches import TrainingSteps, divide, rows_that_fit
from ..runs.clock import MOST_STEPS, Clock
from ..runs.folder import RunFolder, step_of
from ..runs.options import in_steps
from ..runs.processes import Processes
from ..runs.progress import Progress
from ..runs.safeguards import Safeguards
from ..runs.trainer import GuardedTrainer, History, guarded_arguments, stored_state
from .adapters import LanguageModel, Subject
from .data import Ids, Lesson, Lessons, Texts, collate
from .loss import Loss, Teacher
from .plan import ShrinkingPlan

SAMPLE_TOKENS, FEWEST_SAMPLED = 2048, 2
EVALUATE_EVERY = 100
# Under `minutes`, the schedule is laid out over this many steps, and the clock stretches it.
NOMINAL_STEPS = 1000


class Distilling:
    def __init__(
        self, plan: ShrinkingPlan, texts: Texts, subject: Subject, student: PreTrainedModel, processes: Processes
    ) -> None:
        self.plan, self.texts, self.student, self.processes = plan, texts, student, processes
        masker = Masker(subject.loaded.tokenizer) if isinstance(subject, LanguageModel) else None
        self.lessons = Lessons(texts.sequences, plan.batch_size, plan.seed, masker)
        repeats = not masker and (plan.steps or MOST_STEPS) > self.lessons.pass_steps
        teacher = Teacher(subject.loaded.model.base_model, subject.reader.encoder, keeps_states=repeats)
        self.loss = Loss(subject, student, teacher, self._sample())
        held_out = _first(texts.held_out_sequences)
        self.held_out = [self.lessons.lesson(ids, -1 - number) for number, ids in enumerate(held_out)]

    def train(self, checkpoint: Path | None, folder: RunFolder, given: dict[str, Any]) -> History:
        plan, processes, steps = self.plan, self.processes, self.plan.steps or MOST_STEPS
        done, stored = (step_of(checkpoint), stored_state(checkpoint)) if checkpoint else (0, None)
        if stored and done >= stored.max_steps:
            return list(stored.log_history)
        warm_up = plan.arguments["warmup_steps"]
        scheduled = min(max(NOMINAL_STEPS, 2 * int(warm_up)), steps) if plan.minutes else steps
        clocks = [Clock(60 * plan.minutes, scheduled, steps, int(warm_up), stored, processes)] if plan.minutes else []
        most_rows = given.get("per_device_train_batch_size") or processes.on_first(self._rows_that_fit)
        division = divide(plan.batch_size, processes.count, most_rows, given.get("gradient_accumulation_steps"))
        fields = {"eval_strategy": "steps", "eval_steps": EVALUATE_EVERY, "save_steps": MOST_STEPS}
        fields |= {"logging_steps": min(max(scheduled // 100, 1), 100), **in_steps(given, self.lessons.pass_steps)}
        saves_by_the_clock = not {"save_steps", "save_strategy"} & set(given)
        trainer = _Trainer(
            self,
            weight=division.processes * division.accumulation / plan.batch_size,
            scheduled_steps=scheduled,
            safeguards=Safeguards(folder, processes, given.get("save_total_limit", 1), saves_by_the_clock),
            passes_a_step=1 / self.lessons.pass_steps,
            model=self.student.base_model,
            args=guarded_arguments(fields | plan.arguments, folder, steps, plan.seed, division),
            train_dataset=TrainingSteps(self.lessons, plan.batch_size, division.slots, steps, done),
            data_collator=partial(collate, pad_token_id=self.student.config.pad_token_id),
            callbacks=[*clocks, *([Progress(not given.get("disable_tqdm"))] if processes.is_first else [])],
        )
        return trainer.train_safely(checkpoint)

    @torch.no_grad()
    def held_out_loss(self) -> float:
        return float(self.loss.summed(self.student.base_model.eval(), self.held_out)) / len(self.held_out)

    def _sample(self) -> list[Lesson]:
        """The first that the student learns, which the teacher has to read anyway."""
        lessons, tokens = list[Lesson](), 0
        while len(lessons) < FEWEST_SAMPLED or (tokens < SAMPLE_TOKENS and len(lessons) < len(self.texts.sequences)):
            lessons.append(self.lessons[len(lessons)]["lesson"])
            tokens += len(lessons[-1].ids)
        return lessons

    def _rows_that_fit(self) -> int:
        device = self.student.device  # On a CPU, padding takes no room.
        length = self.texts.mean_length if device.type == "cpu" else max(map(len, self.texts.sequences))
        return rows_that_fit(self.student, round(length), device)


class _Trainer(GuardedTrainer):
    def __init__(self, run: Distilling, weight: float, **options: Any) -> None:
        super().__init__(eval_dataset=run.held_out, **options)
        # `Trainer` takes the mean over micro-batches and processes, and the weight makes that the mean over texts.
        self.run, self.weight, self.model_accepts_loss_kwargs = run, weight, False

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        if lessons := inputs["lessons"].lessons:
            return self.run.loss.summed(model, lessons) * self.weight
        return model(input_ids=inputs["input_ids"])[0].sum() * 0

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        return self.report({"eval_loss": self.processes.on_first(self.run.held_out_loss)})


def _first(sequences: list[Ids]) -> list[Ids]:
    totals = torch.tensor(list(map(len, sequences))).cumsum(0)
    return sequences[: max(1, int((totals <= SAMPLE_TOKENS).sum()))]
