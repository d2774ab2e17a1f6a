"""Fine-tuning's part in the set-up of `Trainer`, for any task: its batches, its scoring and its best epoch."""

import math
import re
from functools import partial
from typing import Any

from transformers import PreTrainedModel, TrainerState

from tokenization.errors import InputError

from ..inference.engine import NotFiniteError
from ..inference.evaluation import run_examples, scores_of
from ..inference.torch_engine import TorchEngine
from ..runs.batches import BatchSplit, Epochs, let_forward_take_sequences, rows_that_fit, split_evenly
from ..runs.folder import step_of
from ..runs.progress import Progress
from ..runs.run import Run
from ..runs.trainer import GuardedTrainer, History, Training
from ..tasks.shared.examples import Example
from ..tasks.shared.metrics import TASK_SCORES, Scores, lower_is_better
from ..tasks.shared.task import Answered
from .forecast import Forecast
from .loss import BalancedLoss, TaskLoss, collate
from .method import Method, Start
from .model import restored, train_layers_alone, with_adapters
from .origin import Origin
from .plan import FinetuningPlan
from .used_rows import train_used_rows_alone

MOST_SCORINGS = 10


class Finetuning(Training):
    def __init__(self, run: Run[Any, Any], plan: FinetuningPlan, origin: Origin, method: Method, start: Start) -> None:
        super().__init__(run, plan.batch_size, plan.seed)
        self.plan, self.method, self.data, self.task = plan, method, start.data, start.data.task
        self.tokenizer, self.found, self.rows = start.tokenizer, start.found, start.data.encoded.rows
        self.has_fixed_head = method.fixes_head or origin.keeps_fixed_head
        self.model = self._ready_to_learn(
            start.model, keeps_pooling_layer=origin.keeps_head and origin.has_pooling_layer
        )

        self.epoch_steps, self.steps = plan.epoch_steps(len(self.rows)), plan.steps(len(self.rows))
        self.items = Epochs(self.rows, self.epoch_steps * plan.batch_size, plan.seed)
        self.collate = partial(collate, has_token_types=self.task.encoder.has_token_types)
        self.passes_per_step = 1 / self.epoch_steps
        self.split = self._split()
        most_windows = rows_that_fit(self.model, plan.max_length, run.device)
        let_forward_take_sequences(self.model, TaskLoss(start.model, self.task, most_windows))
        if plan.class_weights == "balanced" and not plan.shifts_odds:
            smoothing = plan.arguments.get("label_smoothing_factor", 0.0)
            self.custom_loss = BalancedLoss(self.task, self.data.trained, smoothing)

        self.scored_each_epoch = self.data.set_aside if plan.chooses_epoch else self.data.scored
        if not (method.scores_each_epoch or "eval_steps" in run.fields or "eval_strategy" in run.fields):
            self.scored_each_epoch = []
        self.latest: tuple[int, list[Answered]] = 0, []  # The last step that was scored, and the model's answers.
        self._check_has_score(plan.chosen_by)

    def progress(self, show_bar: bool) -> Progress:
        return Progress(show_bar) if self.is_trial else Forecast(show_bar, self.epoch_steps)

    def best_step(self, history: History) -> int | None:
        """The step with the best score, if an epoch is chosen. Of equal scores, the later wins."""
        name, sign = f"eval_{self.plan.chosen_by}", -1 if lower_is_better(self.plan.chosen_by) else 1
        scored = [(sign * entry[name], entry["step"]) for entry in history if name in entry and entry["step"]]
        return max(scored)[1] if scored and self.plan.chooses_epoch else None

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
        every = self.epoch_steps * self._epochs_between_scores() if self.method.scores_each_epoch else steps
        fields = {"eval_strategy": "steps", "eval_steps": every, "save_steps": every, **given, **self.plan.arguments}
        fields["save_strategy"] = "steps" if self.saves_by_the_clock() else "no"
        fields["label_names"] = [name for name in self.rows[0] if name != "input_ids"]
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

    def trained_model(self, history: History) -> tuple[PreTrainedModel, int]:
        """An ordinary model with the weights of the best or the last checkpoint, and that one's step."""
        saved = set(map(step_of, self.run.folder.checkpoints()))
        step = self.best_step([entry for entry in history if entry["step"] in saved]) or max(saved)
        return restored(self.model, self.run.folder.path / f"checkpoint-{step}").to(self.run.device).eval(), step

    def scored_answers(self, model: PreTrainedModel, step: int) -> list[Answered]:
        """The answers of the model of this `step` to the rows that are scored."""
        scored_step, answered = self.latest
        if scored_step == step and self.scored_each_epoch is self.data.scored:
            return answered
        return run_examples(TorchEngine(model), self.task, self.data.scored)

    def _ready_to_learn(self, model: PreTrainedModel, keeps_pooling_layer: bool) -> PreTrainedModel:
        """The model, with all that is not to be trained frozen."""
        if keeps_pooling_layer:
            model.base_model.encoder.layer[-1].requires_grad_(False)
        if rank := self.plan.lora_rank:
            model = with_adapters(model, rank, self.seed, layers=model.config.num_hidden_layers - keeps_pooling_layer)
        if self.has_fixed_head:
            train_layers_alone(model)
        elif self.plan.trains_used_rows and not rank:
            train_used_rows_alone(model, self.rows)
        return model

    def _check_has_score(self, name: str) -> None:
        if name != self.task.main_score and self.scored_each_epoch:
            known = [x for x in scores_of(self.task, self.answers(self.scored_each_epoch[:2])) if x in TASK_SCORES]
            if name not in known:
                raise InputError(f"This task has no score {name!r}. Choose from: {', '.join(known)}.")

    def _epochs_between_scores(self) -> int:
        """One, unless scoring and saving would then take over a sixth of the run."""
        if self.plan.chooses_epoch:
            return 1
        cost = len(self.data.scored) / len(self.rows) / 3  # In epochs. Scoring a row is a third of training on it.
        return math.ceil(max(self.steps / self.epoch_steps / MOST_SCORINGS, 5 * cost))

    def _scores_at(self, step: int) -> Scores:
        self.latest = step, self.answers(self.scored_each_epoch)
        return scores_of(self.task, self.latest[1])

    def answers(self, examples: list[Example]) -> list[Answered]:
        """In fp32, as `evaluate` does it later: the engine does not call `forward`, which is under autocast."""
        return run_examples(TorchEngine(self.model.eval()), self.task, examples)

    def _split(self) -> BatchSplit:
        if self.run.device.type == "cpu":
            length = math.ceil(self.data.encoded.tokens / len(self.rows))
        else:  # Attention may be padded there.
            length = max(self.collate([row])["input_ids"].numel() for row in self.rows)
        accumulation = self.run.fields.get("gradient_accumulation_steps")
        return split_evenly(self.batch_size, self.processes.count, self.most_rows(self.model, length), accumulation)
