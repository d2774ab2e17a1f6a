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

from ..checkpoints.heads import weight_shapes
from ..checkpoints.loading import load_config, load_model
from ..checkpoints.saving import save_model
from ..declarations import takes
from ..files.columns import listed
from ..inference.evaluation import score_examples
from ..inference.torch_engine import TorchEngine
from ..runs.folder import step_of
from ..runs.record import RunRecord
from ..runs.run import Run
from ..runs.trainer import History
from ..settings import FinetuneSettings
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.registry import task_named
from .data import FinetuningData, check_row_count, encoded_for, read_data
from .digests import first_tokens_digest, tokens_digest
from .few_shot import Readout, best_readout, given_words, start_from_readout, train_layers_alone
from .model import (
    calibrate,
    earlier_task,
    fold_in_target_scale,
    restored,
    warn_of_lost_head,
    with_adapters,
    with_task_head,
)
from .plan import FinetuningPlan, check_request, make_plan, requested_settings
from .report import Finetuned, write_finetuning_card
from .template import Template
from .trainer import Finetuning

log = logging.getLogger(__name__)

Record = RunRecord[FinetuningPlan]


@takes(FinetuneSettings)
def finetune(settings: FinetuneSettings) -> Finetuned:
    """Train a model for a task on labelled rows. The same call again resumes the run.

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
        settings, config = self.settings, load_config(self.origin)
        tokenizer = self._tokenizer(longest_sequence(config))
        version = self.processes.on_first(self.version)
        task = self.task_class(TextEncoder(tokenizer, config, version=version)).with_windows(settings.windows)
        if settings.few_shot and "lm_head.dense.weight" not in weight_shapes(self.origin, config):
            raise InputError(
                f"`few_shot` reads labels through a masked-LM head, and {self.origin} has none. Leave it out, or start "
                "from a pretrained model such as FacebookAI/roberta-base."
            )
        if task.encoder.has_template and task.long_texts != "pooled":
            raise InputError(f"{self.origin} puts a few-shot template around its texts. Start from a pretrained model.")
        earlier = None if settings.few_shot or version < 3 else earlier_task(self.origin)
        data = read_data(task, settings, earlier, chooses_epoch="metric_for_best_model" in self.fields)
        check_row_count(data, settings.few_shot)
        if not (task := data.task).keeps_head and version >= 3:
            warn_of_lost_head(self.origin)
        model, model_digest = with_task_head(self.origin, task, data.trained, settings.seed)
        plan = make_plan(settings, self.fields, data, config, model_digest, self.processes.count)
        request = RunRecord(requested_settings(settings, self.fields, plan), plan, tokens_digest(data.rows))
        record = self.processes.on_first(lambda: self._checked(request, data))
        self.scores_before: dict[str, float] | None = None
        if task.keeps_head and data.scored and not record.results:
            engine = TorchEngine(model.to(self.device).eval())
            scores = self.processes.on_first(lambda: score_examples(engine, task, data.scored))
            self.scores_before = {task.main_score: scores[task.main_score]}
        if record.plan.lora_rank:
            model = with_adapters(model, record.plan.lora_rank, record.plan.seed)
        if task.keeps_head and task.encoder.has_template:
            train_layers_alone(model)
        if record.plan.few_shot and not record.results:
            tokenizer = self._start_few_shot(record, model, tokenizer, data)
            data = encoded_for(replace(data.task, encoder=TextEncoder(tokenizer, config, version=version)), data)
        self.training = Finetuning(self, record.plan, data, model, tokenizer)
        return record

    def train(self, record: Record, checkpoint: Path | None) -> History:
        self.begin(record, checkpoint, self._describe())
        self.before_training()
        return self.training.train(self.training.steps, checkpoint)

    def save(self, record: Record, history: History, staging: Path) -> dict[str, Any]:
        training, plan, described = self.training, record.plan, self._describe()
        task, data, saved_steps = training.task, training.data, set(map(step_of, self.folder.checkpoints()))
        step = training.best_step([entry for entry in history if entry["step"] in saved_steps]) or max(saved_steps)
        model = restored(training.model, self.folder.path / f"checkpoint-{step}").to(self.device).eval()
        own = {name: described[name] for name in ("train_examples", "train_truncated", "epochs", "seed")}
        own |= {"scores_before": self.scores_before, "assumed": data.assumed}
        scored_step, scores = training.latest
        if plan.calibrate:
            own["temperature"] = calibrate(model, task, data.set_aside)
        if data.scored and (plan.calibrate or scored_step != step or training.scored_each_epoch is not data.scored):
            scores = score_examples(TorchEngine(model), task, data.scored)
        fold_in_target_scale(model, task)
        save_model(model, training.tokenizer, staging, plan.save_as)
        record.steps = training.steps
        own["best_epoch"] = None if plan.few_shot else round(step / training.epoch_steps, 2)
        results = {"task": plan.task, **scores, **own, **(record.chosen or {})}
        result = Finetuned.of_json({**results, "out": str(self.folder.path)})
        write_finetuning_card(staging, self.origin, training, described | (record.chosen or {}), result, history)
        return results

    def result(self, record: Record, results: dict[str, Any]) -> Finetuned:
        result = Finetuned.of_json({**results, "out": str(self.folder.path)})
        for doubt in result.doubts(self.training.task.could_take_windows):
            log.warning(doubt)
        return result

    def _start_few_shot(
        self, record: Record, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, data: FinetuningData
    ) -> PreTrainedTokenizerBase:
        """Choose the template and set the first head. Returns the tokenizer that has the template built in."""

        def search() -> Readout:
            teacher = load_model(self.origin, "ForMaskedLM", dtype=torch.float32).to(self.device)
            return best_readout(teacher.requires_grad_(False), tokenizer, data.trained, template, words)

        template = Template.parsed(record.plan.template) if record.plan.template else None
        words = given_words(record.plan.label_words, data.task.labels)
        # A checkpoint holds the head that was found, and another processor might now find another.
        if not (record.chosen and self.processes.on_first(self.folder.checkpoints)):
            start_from_readout(model, tokenizer, readout := self.processes.on_first(search))
            named = {label: " ".join(x) for label, x in zip(data.task.labels, readout.words, strict=True) if x}
            record.chosen = {"template": readout.template.as_text(data.task.needs_pairs()), "label_words": named}
        pairs = listed([f"{label}={word}" for label, word in record.chosen["label_words"].items()], 4)
        read = f"the words {pairs}" if record.chosen["label_words"] else "the rows alone, as no word for them helped"
        log.info(f"The template is {record.chosen['template']!r}. The labels are read through {read}.")
        train_layers_alone(model)
        return Template.parsed(record.chosen["template"]).built_into(tokenizer)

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
