"""The `finetune` function: from labelled rows to the saved model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from modeling_roberta_repro.families import longest_sequence
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.loading import load_config, load_model
from ..checkpoints.provenance import FORMAT_VERSION, is_roberta_pretrained_here
from ..checkpoints.saving import save_model
from ..declarations import takes
from ..inference.evaluation import Answered, run_examples, score_examples, scores_of
from ..inference.torch_engine import TorchEngine
from ..runs.folder import step_of
from ..runs.record import RunRecord
from ..runs.run import Run
from ..runs.trainer import History
from ..settings import FinetuneSettings
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.metrics import Scores
from ..tasks.shared.registry import task_named
from . import few_shot
from .data import FinetuningData, encoded_for, read_data
from .digests import first_tokens_digest, tokens_digest
from .method import Method
from .mistakes import mistakes_file, write_mistakes
from .model import (
    calibrate,
    earlier_task,
    fold_in_target_scale,
    restored,
    warn_of_lost_head,
    with_adapters,
    with_task_head,
)
from .plan import FinetuningPlan, check_request, has_long_word_vectors, make_plan, requested_settings
from .pooling_layer import add_pooling_layer
from .recipes import relative_speed
from .report import Finetuned, write_finetuning_card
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
        self.origin, self.settings, self.task_class = settings.model, settings, task_named(settings.task)
        check_request(settings, self.task_class, self.fields)

    def set_up(self) -> Record:
        settings, config, stored = self.settings, load_config(self.origin), self.processes.on_first(self.stored)
        tokenizer, version = self._tokenizer(longest_sequence(config)), stored.version if stored else FORMAT_VERSION
        method = Method.of(settings, self.fields, self.task_class, config, stored.plan.few_shot if stored else None)
        task = self.task_class(TextEncoder(tokenizer, config, version=version)).with_windows(settings.windows)
        if task.encoder.has_template and task.long_texts != "pooled":
            raise InputError(f"{self.origin} puts a few-shot template around its texts. Start from a pretrained model.")
        earlier = None if method.few_shot or version < 3 else earlier_task(self.origin)
        data = read_data(task, settings, method, earlier, chooses_epoch="metric_for_best_model" in self.fields)
        if not (task := data.task).keeps_head and version >= 3:
            warn_of_lost_head(self.origin)
        model, model_digest = with_task_head(self.origin, task, data.trained, settings.seed)
        speed = relative_speed(self.device, self.precision, self.processes.count)
        is_counted = is_roberta_pretrained_here(self.origin) and has_long_word_vectors(model)
        plan = make_plan(settings, self.fields, data, config, model_digest, self.processes.count, speed, is_counted)
        request = RunRecord(requested_settings(settings, self.fields, plan), plan, tokens_digest(data.rows))
        record = self.processes.on_first(lambda: self._checked(request, data))
        self.scores_before: dict[str, float] | None = None
        self.cross_validated: Answered | None = None
        if not record.results:
            model, tokenizer, data = self._ready_to_train(record, method, model, tokenizer, data)
        self.training = Finetuning(self, record.plan, data, model, tokenizer)
        return record

    def train(self, record: Record, checkpoint: Path | None) -> History:
        self.begin(record, checkpoint, self._describe())
        if self.cross_validated and self.processes.is_first:
            write_mistakes(self.folder, self.training.task, self.training.data.trained, *self.cross_validated)
        self.before_training()
        return self.training.train(self.training.steps, checkpoint)

    def save(self, record: Record, history: History, staging: Path) -> dict[str, Any]:
        training, plan, described = self.training, record.plan, self._describe()
        task, data, saved_steps = training.task, training.data, set(map(step_of, self.folder.checkpoints()))
        step = training.best_step([entry for entry in history if entry["step"] in saved_steps]) or max(saved_steps)
        model = restored(training.model, self.folder.path / f"checkpoint-{step}").to(self.device).eval()
        own = {name: described[name] for name in ("train_examples", "train_truncated", "epochs", "seed")}
        own |= {"scores_before": self.scores_before, "assumed": data.assumed, "few_shot": plan.few_shot or None}
        chosen = dict(record.chosen or {})
        if spread := chosen.pop(few_shot.SPREAD, None):
            few_shot.restore_spread(model, data, spread)
        if plan.calibrate:
            own["temperature"] = calibrate(model, task, data.set_aside)
        scores: Scores = {}
        if data.scored:
            scored_step, answered = training.latest
            if plan.calibrate or spread or scored_step != step or training.scored_each_epoch is not data.scored:
                answered = run_examples(TorchEngine(model), task, data.scored)
            scores = scores_of(task, data.scored, *answered)
            write_mistakes(self.folder, task, data.scored, *answered)
        fold_in_target_scale(model, task)
        save_model(model, training.tokenizer, staging, plan.save_as)
        record.steps = training.steps
        own["best_epoch"] = None if plan.few_shot else round(step / training.epoch_steps, 2)
        results = {"task": plan.task, **scores, **own, **chosen}
        result = Finetuned.of_json({**results, "out": str(self.folder.path)})
        described |= {"template": result.template, "label_words": result.label_words}
        write_finetuning_card(staging, self.origin, training, described, result, history)
        return results

    def result(self, record: Record, results: dict[str, Any]) -> Finetuned:
        mistakes = str(file) if (file := mistakes_file(self.folder)).exists() else None
        result = Finetuned.of_json({**results, "mistakes": mistakes, "out": str(self.folder.path)})
        for doubt in result.doubts(self.training.task.could_take_windows):
            log.warning(doubt)
        return result

    def _ready_to_train(
        self,
        record: Record,
        method: Method,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        data: FinetuningData,
    ) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, FinetuningData]:
        """The three as they are at the first step, with all that is not to be trained frozen."""
        task, plan = data.task, record.plan
        if task.keeps_head and data.scored:
            engine = TorchEngine(model.to(self.device).eval())
            scores = self.processes.on_first(lambda: score_examples(engine, task, data.scored))
            self.scores_before = {task.main_score: scores[task.main_score]}
        if plan.lora_rank:
            model = with_adapters(model, plan.lora_rank, plan.seed)
        if plan.few_shot:
            self._start_few_shot(record, method, model, tokenizer, data)
        if template := (record.chosen or {}).get("template"):
            tokenizer = Template.parsed(template).built_into(tokenizer)
            encoder = TextEncoder(tokenizer, model.config, version=record.version)
            data = encoded_for(replace(task, encoder=encoder), data)
        if task.has_fixed_head:
            few_shot.train_layers_alone(model)
        elif plan.trains_used_rows and not plan.lora_rank:
            train_used_rows_alone(model, data.rows)
        return model, tokenizer, data

    def _start_few_shot(
        self,
        record: Record,
        method: Method,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        data: FinetuningData,
    ) -> None:
        """Set the model's head, and note in the record what was chosen."""

        def search() -> few_shot.Start:
            if method.reading != "mask":
                return few_shot.embedders_start(model, data)
            teacher = load_model(self.origin, "ForMaskedLM", dtype=torch.float32).to(self.device).requires_grad_(False)
            return few_shot.templates_start(teacher, tokenizer, data, record.plan.template)

        if method.few_shot is None:
            reason = f"{len(data.trained):,} rows are few" if method.reading == "mask" else "The model is an embedder"
            log.info(f"{reason}, so this run is few-shot. `few_shot`=False turns that off.")
        if method.reading == "mean":
            add_pooling_layer(model)
        model.to(self.device)
        # A checkpoint holds the head that was found, and another processor might now find another.
        if not (record.chosen and self.processes.on_first(self.folder.checkpoints)):
            start = self.processes.on_first(search)
            record.chosen = few_shot.begin_from(start, model, tokenizer, data)
            if data.trained and not data.scored:
                self.cross_validated = few_shot.held_out_answers(start, data)
                record.chosen |= few_shot.cross_validated_scores(data, self.cross_validated)
        log.info(few_shot.described(record.chosen, data))

    def _tokenizer(self, limit: int) -> PreTrainedTokenizerBase:
        # Every word is tagged with a space before it. Pipelines should give the first word one too.
        options = {"add_prefix_space": True} if self.task_class.takes_words else {}
        tokenizer, length = load_tokenizer(self.origin, **options), self.settings.max_length
        if (length or 0) > limit:
            raise InputError(f"Inputs of {length} tokens do not fit {self.origin}. Use `max_length` {limit}.")
        tokenizer.model_max_length = length or min(limit, tokenizer.model_max_length)
        return tokenizer

    def _checked(self, request: Record, data: FinetuningData) -> Record:
        """The record to go on with: the folder's if this run resumes it on the same tokens, and otherwise `request`."""
        if not (earlier := self.resumed(request)):
            return request
        differs = not earlier.results and self.folder.checkpoints() and earlier.data_digest != request.data_digest
        if differs and earlier.data_digest != first_tokens_digest(data.task, data.trained):
            raise InputError(
                f"{self.folder.path} holds a run that began with other tokens for these rows. Restore the tokenizer of "
                f"{self.origin}, or give another `out`."
            )
        return replace(earlier, data_digest=request.data_digest)

    def _describe(self) -> dict[str, Any]:
        training, plan = self.training, self.training.plan
        return {
            "task": plan.task,
            **{name: training.data.report[name] for name in ("train_examples", "train_truncated")},
            "eval_examples": len(training.data.scored),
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
