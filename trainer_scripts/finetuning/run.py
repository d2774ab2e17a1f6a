"""The `finetune` function: from labelled rows to the saved model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from tokenization.errors import InputError

from ..checkpoints.description import describe
from ..checkpoints.loading import load_config, load_model
from ..checkpoints.provenance import Provenance
from ..checkpoints.saving import save_model
from ..declarations import takes
from ..inference.evaluation import run_examples, scores_of
from ..inference.predictor import Predictor
from ..inference.torch_engine import TorchEngine
from ..runs.folder import step_of
from ..runs.record import RunRecord
from ..runs.run import Run
from ..runs.trainer import History
from ..settings import FinetuneSettings
from ..tasks.shared.examples import Example, fingerprint
from ..tasks.shared.metrics import Scores
from ..tasks.shared.registry import task_named
from ..tasks.shared.task import Answered, Task
from ..tasks.shared.task_reader import TaskReader
from . import few_shot
from .calibration import calibrated, logit_spread
from .cross_validation import affordable_folds, answers_of_folds, run_folds
from .data import FinetuningData, encoded_for, read_data
from .digests import tokens_digest
from .method import Method
from .mistakes import mistakes_file, write_mistakes
from .model import apply_temperature, fold_in_target_scale, restored, with_adapters, with_task_head
from .older_runs import origin_as_begun, roles_as_begun
from .origin import Origin
from .plan import FinetuningPlan, check_request, make_plan, requested_settings
from .pooling_layer import add_pooling_layer
from .recipes import relative_speed
from .report import Finetuned, write_finetuning_card
from .roles import Roles, roles_of
from .template import Template
from .trainer import Finetuning
from .used_rows import train_used_rows_alone

log = logging.getLogger(__name__)

Record = RunRecord[FinetuningPlan]


@takes(FinetuneSettings)
def finetune(settings: FinetuneSettings) -> Finetuned:
    """Train a model for a task on labelled rows, or a classifier on its labels' names. The same call again resumes.

    The result's `evaluation` has the scores on rows that were not trained on.
    """
    return FinetuningRun(settings).carry_out()


class FinetuningRun(Run[FinetuningPlan, Finetuned]):
    record_name, plan_class, keeps_checkpoints = "finetune.json", FinetuningPlan, False

    def __init__(self, settings: FinetuneSettings, *others: Any) -> None:
        super().__init__(settings, *others)
        self.settings, self.task_class = settings, task_named(settings.task)
        check_request(settings, self.task_class, self.fields)

    def set_up(self) -> Record:
        settings, stored = self.settings, self.processes.on_first(self.stored)
        load_config(settings.model)  # It refuses a model that cannot be trained.
        given, older = describe(settings.model), stored and stored.older
        self.method = Method.of(settings, self.fields, self.task_class, given, stored.plan.few_shot if stored else None)
        self.origin = Origin.of(given, self.task_class, settings.max_length, not self.method.few_shot)
        if stored and older:
            max_length = settings.max_length or stored.plan.max_length
            self.origin = origin_as_begun(self.origin, self.task_class, max_length, older)

        def parted(reader: TaskReader[Task], examples: list[Example], scored: list[Example]) -> tuple[Task, Roles]:
            if stored and older:
                return reader.task, roles_as_begun(reader.task, examples, scored, self.origin, stored.plan, older)
            return reader.with_related_labels(), roles_of(reader.task, examples, scored, self.origin, self.fields)

        task = self.task_class(self.origin.encoder()).with_windows(settings.windows)
        self.data = data = read_data(task, settings, self.fields, self.method, self.origin, parted)
        if not data.keeps_head:
            self.origin.warn_of_lost_head()
        model, model_digest = with_task_head(self.origin, data.task, data.trained, data.keeps_head, settings.seed)
        speed = relative_speed(self.device, self.precision, self.processes.count)
        plan = make_plan(settings, self.fields, data, self.origin, model_digest, self.processes.count, speed)
        request = RunRecord(requested_settings(settings, self.fields, plan), plan, tokens_digest(data.rows))
        record = self.processes.on_first(lambda: self._checked(request))
        if record.results:
            return record
        self._explain(record.plan)
        if record.plan.few_shot:
            # A checkpoint holds the head that was found, and another processor might now find another.
            found = record.chosen if self.processes.on_first(self.folder.checkpoints) else None
            record.chosen = self._start_few_shot(record.plan, model, data, found)
            log.info(few_shot.described(record.chosen, data))
        self.training = self._training(record.plan, model, data, record.chosen)
        self.folds = affordable_folds(data, record.plan, self.method.recipe)
        return record

    def train(self, record: Record, checkpoint: Path | None) -> History:
        def repeat_on(data: FinetuningData) -> Finetuning:
            model = with_task_head(self.origin, data.task, data.trained, data.keeps_head, record.plan.seed)[0]
            chosen = self._start_few_shot(record.plan, model, data, None) if record.plan.few_shot else None
            return self._training(record.plan, model, data, chosen)

        self.begin(record, checkpoint, self._describe())
        self.before_training()
        history = self.training.train(self.training.steps, checkpoint)
        run_folds(self, record, self.data, self.folds, repeat_on)
        return history

    def save(self, record: Record, history: History, staging: Path) -> dict[str, Any]:
        training, plan, described = self.training, record.plan, self._describe()
        task, data, saved_steps = training.task, training.data, set(map(step_of, self.folder.checkpoints()))
        step = training.best_step([entry for entry in history if entry["step"] in saved_steps]) or max(saved_steps)
        model = restored(training.model, self.folder.path / f"checkpoint-{step}").to(self.device).eval()
        results = {"task": plan.task, **self._score_and_calibrate(record, model, step)}
        results |= {name: described[name] for name in ("train_examples", "train_truncated", "epochs", "seed")}
        results |= {name: (record.chosen or {}).get(name) for name in ("template", "label_words")}
        results |= {"assumed": data.assumed, "few_shot": plan.few_shot or None}
        results["best_epoch"] = None if plan.few_shot else round(step / training.epoch_steps, 2)
        fold_in_target_scale(model, task)
        save_model(model, training.tokenizer, staging, plan.save_as, *self._provenance(plan, model))
        record.steps, record.folds = training.steps, None
        result = Finetuned.of_json({**results, "out": str(self.folder.path)})
        described |= {"template": result.template, "label_words": result.label_words}
        write_finetuning_card(staging, self.settings.model, training, described, result, history)
        return results

    def result(self, record: Record, results: dict[str, Any]) -> Finetuned:
        mistakes = str(file) if (file := mistakes_file(self.folder)).exists() else None
        result = Finetuned.of_json({**results, "mistakes": mistakes, "out": str(self.folder.path)})
        for doubt in result.doubts(self.data.task.could_take_windows):
            log.warning(doubt)
        return result

    def _explain(self, plan: FinetuningPlan) -> None:
        """Say what was decided for the user."""
        data, name = self.data, self.settings.model
        if plan.few_shot and self.method.few_shot is None:
            reason = (
                f"{len(data.trained):,} rows are few" if self.method.reading == "mask" else "The model is an embedder"
            )
            log.info(f"{reason}, so this run is few-shot. `few_shot`=False turns that off.")
        if self.settings.eval is not None:
            return
        if self.origin.model.has_unrecorded_rows:
            log.info(f"{name} has no record of the rows that it was trained on, so no row of `train` can be scored.")
        elif known := len(data.trained) - len(self.origin.unlearned(data.task, data.trained)):
            log.info(f"{name} was already trained on {known:,} of these rows, so those are not scored.")

    def _start_few_shot(
        self, plan: FinetuningPlan, model: PreTrainedModel, data: FinetuningData, found: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Set the model's head, and return what was chosen for it. That may have been `found` before."""
        is_balanced = plan.class_weights == "balanced"

        def search() -> few_shot.Start:
            if self.method.reading != "mask":
                return few_shot.embedders_start(model, data, is_balanced)
            teacher = load_model(self.settings.model, "ForMaskedLM", dtype=torch.float32).requires_grad_(False)
            return few_shot.templates_start(teacher.to(self.device), self.origin, data, plan.template, is_balanced)

        if self.method.reading == "mean":
            add_pooling_layer(model)
        model.to(self.device)
        return found or few_shot.begin_from(self.processes.on_first(search), model, self.origin.tokenizer, data)

    def _training(
        self, plan: FinetuningPlan, model: PreTrainedModel, data: FinetuningData, chosen: dict[str, Any] | None
    ) -> Finetuning:
        """The model and its rows as they are at the first step, with all that is not to be trained frozen."""
        task, tokenizer = data.task, self.origin.tokenizer
        keeps_pooling_layer = data.keeps_head and self.origin.has_pooling_layer
        if keeps_pooling_layer:
            model.base_model.encoder.layer[-1].requires_grad_(False)
        if plan.lora_rank:
            model = with_adapters(
                model, plan.lora_rank, plan.seed, model.config.num_hidden_layers - keeps_pooling_layer
            )
        if template := (chosen or {}).get("template"):
            tokenizer = Template.parsed(template).built_into(tokenizer)
            data = encoded_for(replace(task, encoder=self.origin.encoder(tokenizer)), data)
        if self._has_fixed_head(plan):
            few_shot.train_layers_alone(model)
        elif plan.trains_used_rows and not plan.lora_rank:
            train_used_rows_alone(model, data.rows)
        return Finetuning(self, plan, data, model, tokenizer)

    def _has_fixed_head(self, plan: FinetuningPlan) -> bool:
        return plan.few_shot or (self.data.keeps_head and self.origin.has_fixed_head)

    def _answers(self, record: Record, model: PreTrainedModel, step: int) -> list[Answered]:
        """The rows that are scored, with the answers of a model that was not trained on them."""
        training, data = self.training, self.training.data
        if record.folds:
            return answers_of_folds(data, self.folds, record.folds)
        scored_step, answered = training.latest
        if scored_step != step or training.scored_each_epoch is not data.scored:
            answered = run_examples(TorchEngine(model), data.task, data.scored)
        return answered

    def _score_and_calibrate(self, record: Record, model: PreTrainedModel, step: int) -> Scores:
        task, answered = self.training.task, self._answers(record, model, step)
        if not answered:
            self._restore_spread(record, model)
            return {}
        if record.plan.calibrate:
            answered, scores = calibrated(task, answered)
            apply_temperature(model, scores["temperature"])
            task = task.at_temperature(scores["temperature"])
        else:
            scores = scores_of(task, answered)
        if record.folds:  # A threshold holds only for the model that it was found on.
            scores = {name: x for name, x in scores.items() if name not in ("automation", "curve")}
            scores["cross_validated"] = True
        if self.data.keeps_head:
            scores["scores_before"] = self.origin.score_before(task, [x.example for x in answered], str(self.device))
        write_mistakes(self.folder, task, answered)
        return scores

    def _restore_spread(self, record: Record, model: PreTrainedModel) -> None:
        """With no rows to calibrate on, keep a classifier about as sure of its answers as it was before training."""
        task, data = self.training.task, self.training.data
        examples, spread = [*data.trained, *data.named], (record.chosen or {}).get(few_shot.SPREAD)
        if data.keeps_head and task.classifies_texts and record.plan.calibrate:
            given = Predictor(self.settings.model, device=str(self.device))
            spread = logit_spread(given.engine, given.task, examples)
        if spread:
            apply_temperature(model, logit_spread(TorchEngine(model), task, examples) / spread)

    def _provenance(self, plan: FinetuningPlan, model: PreTrainedModel) -> tuple[Provenance, frozenset[int]]:
        task, data, given = self.training.task, self.training.data, self.origin.model
        learned = [fingerprint(example.inputs) for example in [*data.trained, *data.set_aside]]
        provenance, rows = given.after_learning(learned)
        layers = model.config.num_hidden_layers
        return replace(
            provenance,
            rules=task.encoder.reading.rules,
            has_template=task.encoder.reading.has_template,
            pooling_layer=layers - 1 if layers > given.depth else None,
            has_fixed_head=self._has_fixed_head(plan),
        ), rows

    def _checked(self, request: Record) -> Record:
        """The record to go on with: the folder's if this run resumes it on the same tokens, and otherwise `request`."""
        record = self.resumed(request)
        if not record.results and record.data_digest not in (None, request.data_digest):
            raise InputError(
                f"{self.folder.path} holds a run that began with other tokens for these rows. Restore the tokenizer of "
                f"{self.settings.model}, or give another `out`."
            )
        return record

    def _describe(self) -> dict[str, Any]:
        training, plan = self.training, self.training.plan
        return {
            "task": plan.task,
            **{name: training.data.report[name] for name in ("train_examples", "train_truncated")},
            "eval_examples": len(training.data.scored) + sum(map(len, self.folds)),
            "max_length": plan.max_length,
            "epochs": round(training.steps / training.epoch_steps, 2),
            "steps": training.steps,
            "batch_size": plan.batch_size,
            "learning_rate": plan.arguments["learning_rate"],
            "lora_rank": plan.lora_rank,
            "best_epoch_by": plan.chosen_by if training.chooses_epoch else None,
            "precision": self.precision,
            "seed": plan.seed,
        }
