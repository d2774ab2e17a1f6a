"""One fine-tuning run, for any task, from its first or latest step to its last."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import SequenceClassifierOutput

from modeling_roberta_repro.losses import sequence_loss
from tokenization.errors import InputError

from ..inference.batching import NotFiniteError
from ..inference.evaluation import score_examples
from ..runs.batches import Division, Epochs, TrainingSteps, divide_evenly, rows_that_fit
from ..runs.folder import RunFolder, step_of
from ..runs.options import in_steps
from ..runs.processes import Processes
from ..runs.progress import Progress
from ..runs.safeguards import Safeguards
from ..runs.trainer import GuardedTrainer, History, guarded_arguments, stored_state
from ..tasks.shared.metrics import TASK_SCORES, Scores
from ..tasks.shared.task import Task
from .data import FinetuningData, collate
from .plan import FinetuningPlan


class Finetuning:
    def __init__(
        self,
        plan: FinetuningPlan,
        data: FinetuningData,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        fields: dict[str, Any],
        device: torch.device,
        processes: Processes,
    ) -> None:
        self.plan, self.task, self.data, self.fields = plan, data.task, data, fields
        self.model, self.tokenizer, self.processes = model, tokenizer, processes
        self.division, task = self._division(device), data.task
        self.epoch_steps, self.steps = plan.epoch_steps(len(data.rows)), plan.steps(len(data.rows))
        if task.remembered.windows:
            pool_windows(model, task, rows_that_fit(model, plan.max_length, device))
        self.chooses_epoch = plan.chooses_epoch and not plan.few_shot
        self.watched = data.choosing if self.chooses_epoch else data.scored  # They are scored after each epoch.
        self.latest: tuple[int, Scores] = 0, {}  # The step at which they last were, and their scores.
        if plan.chosen_by != task.chosen_by and self.watched:
            known = [name for name in score_examples(model, task, self.watched[:2]) if name in TASK_SCORES]
            if plan.chosen_by not in known:
                raise InputError(f"This task has no score {plan.chosen_by!r}. Choose from: {', '.join(known)}.")

    def best_step(self, history: History) -> int | None:
        """None unless an epoch is chosen. Of equal scores, the later wins."""
        name, sign = f"eval_{self.plan.chosen_by}", -1 if self.plan.chosen_by == "rmse" else 1
        scored = [(sign * entry[name], entry["step"]) for entry in history if name in entry and entry["step"]]
        return max(scored)[1] if scored and self.chooses_epoch else None

    def train(self, checkpoint: Path | None, folder: RunFolder) -> History:
        done, history = (step_of(checkpoint), stored_state(checkpoint).log_history) if checkpoint else (0, [])
        if done >= self.steps:
            return history
        plan, given = self.plan, in_steps(self.fields, self.epoch_steps)
        # The best step is saved whatever the strategy.
        saves = "no" if given.get("save_strategy") in ("no", "best") else "steps"
        safeguards = Safeguards(folder, self.processes, self.fields.get("save_total_limit", 1), saves == "steps")
        safeguards.best_step = self.best_step(history)
        every = self.steps if plan.few_shot else self.epoch_steps
        fields: dict[str, Any] = {"eval_strategy": "steps", "eval_steps": every, "save_steps": every}
        fields |= {**given, **plan.arguments, "save_strategy": saves}
        # A signal at the end of an epoch saves without waiting for its scores.
        if checkpoint and fields["eval_strategy"] != "no":
            is_scored = any(entry["step"] == done and f"eval_{plan.chosen_by}" in entry for entry in history)
            every = fields["eval_steps"]  # Below 1, it is a share of the run.
            fields["eval_on_start"] = (
                done % math.ceil(every * self.steps if every < 1 else every) == 0 and not is_scored
            )
        fields["label_names"] = [name for name in self.data.rows[0] if name not in ("input_ids", "windows")]
        epochs = Epochs(self.data.rows, self.epoch_steps * plan.batch_size, plan.seed)
        trainer = _Trainer(
            self,
            safeguards=safeguards,
            passes_a_step=1 / self.epoch_steps,
            model=self.model,
            args=guarded_arguments(fields, folder, self.steps, plan.seed, self.division),
            train_dataset=TrainingSteps(epochs, plan.batch_size, plan.batch_size, self.steps, done),
            data_collator=partial(collate, encoder=self.task.encoder),
            processing_class=self.tokenizer,
            callbacks=[Progress(not self.fields.get("disable_tqdm"))] if self.processes.is_first else [],
        )
        return trainer.train_safely(checkpoint)

    def _division(self, device: torch.device) -> Division:
        rows, processes = self.data.rows, self.processes
        if device.type == "cpu":  # Padding takes no room there.
            length = math.ceil(self.data.tokens / len(rows))
        else:
            length = max(collate([row], self.task.encoder)["input_ids"].numel() for row in rows)
        most_rows = self.fields.get("per_device_train_batch_size") or processes.on_first(
            lambda: rows_that_fit(self.model, length, device)
        )
        accumulation = self.fields.get("gradient_accumulation_steps")
        return divide_evenly(self.plan.batch_size, processes.count, most_rows, accumulation)


class _Trainer(GuardedTrainer):
    def __init__(self, run: Finetuning, **options: Any) -> None:
        super().__init__(eval_dataset=run.watched, **options)
        self.run, self.fp32_forward = run, run.model.forward

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        run, step = self.run, self.state.global_step
        if not run.watched:
            return self.report({})
        # Accelerate wraps `forward` in autocast. Without that, the scores are those that `evaluate` gives later.
        training_forward, run.model.forward = run.model.forward, self.fp32_forward
        try:
            scores = self.processes.on_first(lambda: score_examples(run.model.eval(), run.task, run.watched))
        except NotFiniteError:
            raise self.safeguards.diverged(step) from None
        finally:
            run.model.forward = training_forward
        metrics = self.report({f"eval_{name}": scores[name] for name in scores if name in TASK_SCORES})
        run.latest, self.safeguards.best_step = (step, scores), run.best_step(self.state.log_history)
        self.control.should_save |= self.safeguards.best_step == step
        return metrics


def pool_windows(model: PreTrainedModel, task: Task, at_once: int) -> None:
    """Let `forward` take `windows`, a count for each text. It keeps the activations of `at_once` windows at most."""
    plain = model.forward

    def logits_of(ids: Tensor, mask: Tensor) -> Tensor:
        logits: Tensor = plain(**task.encoder.with_token_types({"input_ids": ids, "attention_mask": mask})).logits
        return logits.float()

    def forward(windows: Tensor | None = None, **inputs: Any) -> Any:
        if windows is None:
            return plain(**inputs)
        *earlier, last = zip(inputs["input_ids"].split(at_once), inputs["attention_mask"].split(at_once), strict=True)
        parts = [*(checkpoint(logits_of, *part, use_reentrant=False) for part in earlier), logits_of(*last)]
        logits = torch.stack(list(map(task.pooled, torch.cat(parts).split(windows.tolist()))))
        loss = sequence_loss(logits, inputs["labels"], model.config, inputs.get("num_items_in_batch"), None)
        return SequenceClassifierOutput(loss=loss, logits=logits)

    model.forward = forward
