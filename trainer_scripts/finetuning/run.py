"""The `finetune` function: from labelled rows to the saved model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from modeling_roberta_repro.configuration import longest_sequence
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.heads import stored_shapes
from ..checkpoints.loading import load_config, load_model
from ..checkpoints.saving import save_model
from ..files.columns import Columns, listed
from ..files.in_memory import Rows, located
from ..inference.evaluation import score_examples
from ..runs.folder import step_of
from ..runs.options import Execution, check_fields, check_keeps_last_step, check_scores_in_own_batches
from ..runs.record import RunRecord
from ..runs.run import Run
from ..runs.trainer import History
from ..settings import Place, gathered, place, setting
from ..tasks.shared.encoding import TextEncoder
from ..tasks.shared.registry import TASKS
from .data import FinetuningData, LabelledRows, check_row_count, encoded_for, read_data
from .digests import first_tokens_digest, tokens_digest
from .few_shot import Reading, best_reading, given_words, start_from_reading, train_layers_alone
from .model import (
    calibrate,
    check_can_use_lora,
    earlier_task,
    restored,
    warn_of_lost_head,
    with_adapters,
    with_task_head,
)
from .plan import FinetuningPlan, make_plan, requested_settings
from .report import Finetuned, write_finetuning_card
from .settings import FinetuneSettings
from .template import Template
from .trainer import Finetuning

log = logging.getLogger(__name__)

Record = RunRecord[FinetuningPlan]


def finetune(
    model: Place,
    *,
    task: str,
    train: Rows,
    out: Place,
    eval: Rows = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    lora: bool = False,
    windows: bool = False,
    calibrate: bool = False,
    few_shot: bool = False,
    template: str | None = None,
    label_words: Mapping[str, str] | Sequence[str] | None = None,
    text: str | None = None,
    text_pair: str | None = None,
    choices: Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    multi_label: bool | None = None,
    encoding: str | None = None,
    seed: int | None = None,
    save_as: str | None = None,
    push_to_hub: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    **arguments: Any,
) -> Finetuned:
    """Train `model` for a task, into the folder `out`. The same call resumes it.

    `train` and `eval` are a path, a Hub name, a list of mappings, a `DataFrame` or a `Dataset`. Without `eval`, a tenth
    of `train` is held out. Other keywords go to `TrainingArguments`.
    """
    given = dict(locals())
    check_fields(arguments, given)
    if "metric_for_best_model" not in arguments:
        check_keeps_last_step(arguments)
    elif few_shot:
        raise InputError("`few_shot` trains on every row, and has none to choose an epoch on. Leave one out.")
    elif "no" in (arguments.get("save_strategy"), arguments.get("eval_strategy")):
        raise InputError("`metric_for_best_model` needs each epoch scored and saved. Leave out the strategy no.")
    check_scores_in_own_batches(arguments)
    if few_shot and calibrate and eval is None:
        raise InputError("`few_shot` holds out no rows to `calibrate` on. Give `eval`, or leave one out.")
    if lora:
        check_can_use_lora()
    settings, execution = (
        gathered(FinetuneSettings, given),
        Execution.of(out, device, precision, push_to_hub, arguments),
    )
    scored = None if eval is None else located(eval, "eval")
    rows = LabelledRows(
        located(train, "train"), scored, gathered(Columns, given), encoding, setting("labels", labels), multi_label
    )
    return FinetuningRun(place("model", model), rows, settings, execution).carry_out()


class FinetuningRun(Run[FinetuningPlan, Finetuned]):
    record_name, plan_class, keeps_checkpoints = "finetune.json", FinetuningPlan, False

    def __init__(self, model: str, rows: LabelledRows, settings: FinetuneSettings, execution: Execution) -> None:
        super().__init__(execution)
        self.origin, self.rows, self.settings = model, rows, settings

    def set_up(self) -> Record:
        settings, config = self.settings, load_config(self.origin)
        tokenizer = self._tokenizer(longest_sequence(config))
        version = self.processes.on_first(self.version)
        task = TASKS[settings.task](TextEncoder(tokenizer, config, version=version)).with_windows(settings.windows)
        if settings.few_shot and "lm_head.dense.weight" not in stored_shapes(self.origin):
            raise InputError(
                f"`few_shot` reads labels through a masked-LM head, and {self.origin} has none. Leave it out, or start "
                "from a pretrained model such as FacebookAI/roberta-base."
            )
        if task.encoder.has_template and task.long_texts != "pooled":
            raise InputError(f"{self.origin} puts a few-shot template around its texts. Start from a pretrained model.")
        earlier = None if settings.few_shot or version < 3 else earlier_task(self.origin)
        data = read_data(task, self.rows, earlier, settings, chooses_epoch="metric_for_best_model" in self.fields)
        check_row_count(data, settings.few_shot)
        if not (task := data.task).keeps_head and version >= 3:
            warn_of_lost_head(self.origin)
        model, model_digest = with_task_head(self.origin, task, data.trained, settings.seed or 0)
        plan = make_plan(settings, self.fields, data, config, model_digest, self.processes.count)
        request = RunRecord(requested_settings(settings, self.fields, plan), plan, tokens_digest(data.rows))
        record = self.processes.on_first(lambda: self._checked(request, data))
        self.scores_before: dict[str, float] | None = None
        if task.keeps_head and data.scored and not record.results:
            scores = self.processes.on_first(
                lambda: score_examples(model.to(self.hardware.device).eval(), task, data.scored)
            )
            self.scores_before = {task.chosen_by: scores[task.chosen_by]}
        if record.plan.lora_rank:
            model = with_adapters(model, record.plan.lora_rank, record.plan.seed)
        if task.keeps_head and task.encoder.has_template:
            train_layers_alone(model)
        if record.plan.few_shot and not record.results:
            tokenizer = self._start_few_shot(record, model, tokenizer, data)
            data = encoded_for(replace(data.task, encoder=TextEncoder(tokenizer, config, version=version)), data)
        self.training = Finetuning(
            record.plan, data, model, tokenizer, self.fields, self.hardware.device, self.processes
        )
        return record

    def train(self, record: Record, checkpoint: Path | None) -> History:
        self.begin(record, checkpoint, self._describe())
        self.ready_memory()
        return self.training.train(checkpoint, self.folder)

    def save(self, record: Record, history: History, staging: Path) -> dict[str, Any]:
        training, plan, described = self.training, record.plan, self._describe()
        task, data, saved_steps = training.task, training.data, set(map(step_of, self.folder.checkpoints()))
        step = training.best_step([entry for entry in history if entry["step"] in saved_steps]) or max(saved_steps)
        model = restored(training.model, self.folder.path / f"checkpoint-{step}").to(self.hardware.device).eval()
        own = {name: described[name] for name in ("train_examples", "train_truncated", "epochs", "seed")}
        own |= {"scores_before": self.scores_before, "assumed": data.assumed}
        scored_step, scores = training.latest
        if plan.calibrate:
            own["temperature"] = calibrate(model, task, data.choosing)
        if data.scored and (plan.calibrate or scored_step != step or training.watched is not data.scored):
            scores = score_examples(model, task, data.scored)
        task.finish(model)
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
        def search() -> Reading:
            teacher = load_model(self.origin, "ForMaskedLM", dtype=torch.float32).to(self.hardware.device)
            return best_reading(teacher.requires_grad_(False), tokenizer, data.trained, template, words)

        template = Template.parsed(record.plan.template) if record.plan.template else None
        words = given_words(record.plan.label_words, data.task.labels)
        # A checkpoint holds the head that was found, and another processor might now find another.
        if not (record.chosen and self.processes.on_first(self.folder.checkpoints)):
            start_from_reading(model, tokenizer, reading := self.processes.on_first(search))
            named = {label: " ".join(x) for label, x in zip(data.task.labels, reading.words, strict=True) if x}
            record.chosen = {"template": reading.template.spelt(data.task.needs_pairs()), "label_words": named}
        spelt = listed([f"{label}={word}" for label, word in record.chosen["label_words"].items()], 4)
        read = f"the words {spelt}" if record.chosen["label_words"] else "the rows alone, as no word for them helped"
        log.info(f"The template is {record.chosen['template']!r}. The labels are read through {read}.")
        train_layers_alone(model)
        return Template.parsed(record.chosen["template"]).built_into(tokenizer)

    def _tokenizer(self, limit: int) -> PreTrainedTokenizerBase:
        # Every word is tagged with a space before it. Pipelines should give the first word one too.
        options = {"add_prefix_space": True} if TASKS[self.settings.task].takes_words else {}
        tokenizer, length = load_tokenizer(self.origin, **options), self.settings.max_length
        if (length or 0) > limit:
            raise InputError(f"Inputs of {length} tokens do not fit {self.origin}. Use `max_length` {limit}.")
        tokenizer.model_max_length = length or min(limit, tokenizer.model_max_length)
        return tokenizer

    def _checked(self, request: Record, data: FinetuningData) -> Record:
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
