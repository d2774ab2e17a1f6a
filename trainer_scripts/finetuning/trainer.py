"""Fine-tuning's part in the set-up of `Trainer`, for any task: its batches, its scoring and its best epoch."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerState
from transformers.modeling_outputs import SequenceClassifierOutput

from modeling_roberta_repro.losses import sequence_loss
from tokenization.errors import InputError

from ..inference.engine import NotFiniteError
from ..inference.evaluation import score_examples
from ..inference.torch_engine import TorchEngine
from ..runs.batches import BatchSplit, Epochs, rows_that_fit, split_evenly
from ..runs.run import Run
from ..runs.trainer import GuardedTrainer, History, Training
from ..tasks.shared.metrics import TASK_SCORES, Scores, lower_is_better
from ..tasks.shared.task import Example, Task
from .data import FinetuningData, collate
from .plan import FinetuningPlan


class Finetuning(Training):
    def __init__(
        self,
        run: Run[Any, Any],
        plan: FinetuningPlan,
        data: FinetuningData,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        super().__init__(run, plan.batch_size, plan.seed)
        self.plan, self.task, self.data, self.model, self.tokenizer = plan, data.task, data, model, tokenizer
        self.epoch_steps, self.steps = plan.epoch_steps(len(data.rows)), plan.steps(len(data.rows))
        self.items = Epochs(data.rows, self.epoch_steps * plan.batch_size, plan.seed)
        self.collate, self.passes_per_step = partial(collate, encoder=data.task.encoder), 1 / self.epoch_steps
        self.split = self._split()
        if self.task.config.windows:
            pool_windows(model, self.task, rows_that_fit(model, plan.max_length, run.device))
        self.chooses_epoch = plan.chooses_epoch and not plan.few_shot
        self.scored_each_epoch = data.set_aside if self.chooses_epoch else data.scored
        self.latest: tuple[int, Scores] = 0, {}  # The last step that was scored, and its scores.
        if plan.chosen_by != self.task.main_score and self.scored_each_epoch:
            known = [name for name in self._scores(self.scored_each_epoch[:2]) if name in TASK_SCORES]
            if plan.chosen_by not in known:
                raise InputError(f"This task has no score {plan.chosen_by!r}. Choose from: {', '.join(known)}.")

    def best_step(self, history: History) -> int | None:
        """The step with the best score, if an epoch is chosen. Of equal scores, the later wins."""
        name, sign = f"eval_{self.plan.chosen_by}", -1 if lower_is_better(self.plan.chosen_by) else 1
        scored = [(sign * entry[name], entry["step"]) for entry in history if name in entry and entry["step"]]
        return max(scored)[1] if scored and self.chooses_epoch else None

    def saves_by_the_clock(self) -> bool:
        return self.run.fields.get("save_strategy") not in ("no", "best")  # The best step is saved in any case.

    def arguments(self, steps: int, given: dict[str, Any], stored: TrainerState | None) -> dict[str, Any]:
        every = steps if self.plan.few_shot else self.epoch_steps
        fields = {"eval_strategy": "steps", "eval_steps": every, "save_steps": every, **given, **self.plan.arguments}
        fields["save_strategy"] = "steps" if self.saves_by_the_clock() else "no"
        fields["label_names"] = [name for name in self.data.rows[0] if name not in ("input_ids", "windows")]
        # A signal at the end of an epoch saves without waiting for its scores. A resumed run makes up for that.
        if stored and fields["eval_strategy"] != "no":
            scored_steps = {entry["step"] for entry in stored.log_history if f"eval_{self.plan.chosen_by}" in entry}
            every = fields["eval_steps"]  # Below 1, it is a share of the run.
            was_due = stored.global_step % math.ceil(every * steps if every < 1 else every) == 0
            fields["eval_on_start"] = was_due and stored.global_step not in scored_steps
        return fields

    def evaluate(self, trainer: GuardedTrainer) -> dict[str, float]:
        if not self.scored_each_epoch:
            return trainer.report({})
        step = trainer.state.global_step
        try:
            scores = self.processes.on_first(lambda: self._scores(self.scored_each_epoch))
        except NotFiniteError:
            raise trainer.safeguards.diverged(step) from None
        shown = (*TASK_SCORES, self.task.main_score)
        metrics = trainer.report({f"eval_{name}": score for name, score in scores.items() if name in shown})
        self.latest, trainer.safeguards.best_step = (step, scores), self.best_step(trainer.state.log_history)
        trainer.control.should_save |= trainer.safeguards.best_step == step
        return metrics

    def _scores(self, examples: list[Example]) -> Scores:
        """In fp32, as `evaluate` gives them later: the engine does not call `forward`, which is under autocast."""
        return score_examples(TorchEngine(self.model.eval()), self.task, examples)

    def _split(self) -> BatchSplit:
        rows = self.data.rows
        if self.run.device.type == "cpu":  # Padding takes no room there.
            length = math.ceil(self.data.tokens / len(rows))
        else:
            length = max(self.collate([row])["input_ids"].numel() for row in rows)
        accumulation = self.run.fields.get("gradient_accumulation_steps")
        return split_evenly(self.batch_size, self.processes.count, self.most_rows(self.model, length), accumulation)


def pool_windows(model: PreTrainedModel, task: Task, at_once: int) -> None:
    """Train on whole texts: let `forward` take `windows`, a count for each text, and pool their logits.

    It keeps the activations of `at_once` windows at most, and computes the others again in the backward pass.
    """
    plain = model.forward

    def logits_of(*inputs: Tensor) -> Tensor:
        logits: Tensor = plain(*inputs).logits
        return logits.float()

    def pooled(logits: Tensor) -> Tensor:
        """As `Task.logits` does it in NumPy."""
        return logits.logsumexp(0) - math.log(len(logits)) if task.pools_by_log_mean_exp else logits.mean(0)

    def forward(windows: Tensor | None = None, **inputs: Any) -> Any:
        if windows is None:
            return plain(**inputs)
        names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in inputs]
        *earlier, last = zip(*(inputs[name].split(at_once) for name in names), strict=True)
        parts = [*(checkpoint(logits_of, *part, use_reentrant=False) for part in earlier), logits_of(*last)]
        logits = torch.stack(list(map(pooled, torch.cat(parts).split(windows.tolist()))))
        loss = sequence_loss(logits, inputs["labels"], model.config, inputs.get("num_items_in_batch"), None)
        return SequenceClassifierOutput(loss=loss, logits=logits)

    model.forward = forward
