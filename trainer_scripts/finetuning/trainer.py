"""Fine-tuning's part in the set-up of `Trainer`, for any task: its batches, its scoring and its best epoch."""

import math
import re
from functools import partial
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerState

from tokenization.errors import InputError

from ..inference.engine import NotFiniteError
from ..inference.evaluation import run_examples, scores_of
from ..inference.torch_engine import TorchEngine
from ..runs.batches import BatchSplit, Epochs, rows_that_fit, split_evenly
from ..runs.run import Run
from ..runs.trainer import GuardedTrainer, History, Training
from ..tasks.shared.examples import Example
from ..tasks.shared.metrics import TASK_SCORES, Scores, lower_is_better
from ..tasks.shared.task import Answered
from .data import FinetuningData, collate
from .loss import BalancedLoss, pool_windows
from .plan import FinetuningPlan

MOST_SCORINGS = 10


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
        if plan.class_weights == "balanced":
            self.custom_loss = BalancedLoss(self.task, data.trained, plan.arguments.get("label_smoothing_factor", 0.0))
        self.chooses_epoch = plan.chooses_epoch and not plan.few_shot
        self.scored_each_epoch = data.set_aside if self.chooses_epoch else data.scored
        if plan.few_shot and "eval_steps" not in run.fields and "eval_strategy" not in run.fields:
            self.scored_each_epoch = []  # It is scored once, when it is saved.
        self.latest: tuple[int, list[Answered]] = 0, []  # The last step that was scored, and the model's answers.
        if plan.chosen_by != self.task.main_score and self.scored_each_epoch:
            sample = self.scored_each_epoch[:2]
            known = [name for name in scores_of(self.task, self.answers(sample)) if name in TASK_SCORES]
            if plan.chosen_by not in known:
                raise InputError(f"This task has no score {plan.chosen_by!r}. Choose from: {', '.join(known)}.")

    def best_step(self, history: History) -> int | None:
        """The step with the best score, if an epoch is chosen. Of equal scores, the later wins."""
        name, sign = f"eval_{self.plan.chosen_by}", -1 if lower_is_better(self.plan.chosen_by) else 1
        scored = [(sign * entry[name], entry["step"]) for entry in history if name in entry and entry["step"]]
        return max(scored)[1] if scored and self.chooses_epoch else None

    def rate_factor(self, name: str) -> float:
        if not name.startswith("roberta."):
            return self.plan.head_rate_factor
        layers, layer = self.model.config.num_hidden_layers, re.search(r"\.layer\.(\d+)\.", name)
        below_top = layers if ".embeddings." in name else layers - 1 - int(layer[1]) if layer else 0
        return float(self.plan.layer_decay**below_top) * (
            self.plan.word_rate_factor if ".word_embeddings." in name else 1
        )

    def saves_by_the_clock(self) -> bool:
        return self.run.fields.get("save_strategy") not in ("no", "best")  # The best step is saved in any case.

    def arguments(self, steps: int, given: dict[str, Any], stored: TrainerState | None) -> dict[str, Any]:
        every = steps if self.plan.few_shot else self.epoch_steps * self._epochs_between_scores()
        fields = {"eval_strategy": "steps", "eval_steps": every, "save_steps": every, **given, **self.plan.arguments}
        fields["save_strategy"] = "steps" if self.saves_by_the_clock() else "no"
        fields["label_names"] = [name for name in self.data.rows[0] if name not in ("input_ids", "windows")]
        # A signal at the end of an epoch saves without waiting for its scores. A resumed run makes up for that.
        if stored and fields["eval_strategy"] != "no":
            scored_steps = {entry["step"] for entry in stored.log_history if f"eval_{self.plan.chosen_by}" in entry}
            every = fields["eval_steps"]  # Below 1, it is a share of the run.
            was_due = stored.global_step % math.ceil(every * steps if every < 1 else every) == 0
            fields["eval_on_start"] = was_due and stored.global_step not in scored_steps
        return fields | ({"report_to": "none"} if self.is_trial else {})

    def evaluate(self, trainer: GuardedTrainer) -> dict[str, float]:
        if not self.scored_each_epoch:
            return trainer.report({})
        step = trainer.state.global_step
        try:
            scores = self.processes.on_first(lambda: self._scores_at(step))
        except NotFiniteError:
            raise trainer.safeguards.diverged(step) from None
        shown = (*TASK_SCORES, self.task.main_score)
        metrics = trainer.report({f"eval_{name}": score for name, score in scores.items() if name in shown})
        trainer.safeguards.best_step = self.best_step(trainer.state.log_history)
        trainer.control.should_save |= trainer.safeguards.best_step == step
        return metrics

    def _epochs_between_scores(self) -> int:
        """One, unless scoring and saving would then take over a sixth of the run."""
        if self.chooses_epoch:
            return 1
        cost = len(self.data.scored) / len(self.data.rows) / 3  # In epochs. Scoring a row is a third of training on it.
        return math.ceil(max(self.steps / self.epoch_steps / MOST_SCORINGS, 5 * cost))

    def _scores_at(self, step: int) -> Scores:
        self.latest = step, self.answers(self.scored_each_epoch)
        return scores_of(self.task, self.latest[1])

    def answers(self, examples: list[Example]) -> list[Answered]:
        """In fp32, as `evaluate` does it later: the engine does not call `forward`, which is under autocast."""
        return run_examples(TorchEngine(self.model.eval()), self.task, examples)

    def _split(self) -> BatchSplit:
        rows = self.data.rows
        if self.run.device.type == "cpu":  # Padding takes no room there.
            length = math.ceil(self.data.tokens / len(rows))
        else:
            length = max(self.collate([row])["input_ids"].numel() for row in rows)
        accumulation = self.run.fields.get("gradient_accumulation_steps")
        return split_evenly(self.batch_size, self.processes.count, self.most_rows(self.model, length), accumulation)
