"""A fine-tuning run, from the rows to the best epoch's model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from modeling_roberta_repro.configuration import longest_sequence
from tokenization.errors import InputError
from tokenization.tokenizer_files import load_tokenizer

from ..checkpoints.card import draw_curve, fenced, markdown_table, markdown_text, public_name, use_section, write_card
from ..checkpoints.loading import load_config
from ..checkpoints.saving import save_model
from ..inference.evaluation import Evaluation
from ..runs.folder import step_of
from ..runs.options import Execution
from ..runs.record import RunRecord
from ..runs.run import Run
from ..runs.trainer import History
from ..tasks.encoding import TextEncoder
from ..tasks.registry import TASKS
from .data import FinetuningData, LabelledRows, read_data
from .digests import first_tokens_digest, tokens_digest
from .model import restored, with_adapters, with_task_head
from .plan import FinetuneSettings, FinetuningPlan, make_plan, requested_settings
from .results import Finetuned
from .trainer import Finetuning, best_entry

log = logging.getLogger(__name__)

Record = RunRecord[FinetuningPlan]


class FinetuningRun(Run[FinetuningPlan, Finetuned]):
    record_name, plan_class, keeps_checkpoints = "finetune.json", FinetuningPlan, False

    def __init__(self, model: str, rows: LabelledRows, settings: FinetuneSettings, execution: Execution) -> None:
        super().__init__(execution)
        self.origin, self.rows, self.settings = model, rows, settings

    def set_up(self) -> Record:
        settings, config = self.settings, load_config(self.origin)
        tokenizer = self._tokenizer(longest_sequence(config))
        data = read_data(TASKS[settings.task](TextEncoder(tokenizer, config)), self.rows)
        model, model_digest = with_task_head(self.origin, data.task, settings.seed or 0)
        plan = make_plan(settings, self.fields, data, config, model_digest, self.processes.count)
        request = RunRecord(requested_settings(settings, self.fields, plan), plan, tokens_digest(data.rows))
        record = self.processes.on_first(lambda: self._checked(request, data))
        if record.plan.lora_rank:
            model = with_adapters(model, record.plan.lora_rank, record.plan.seed)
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
        saved_steps = set(map(step_of, self.folder.checkpoints()))
        best = best_entry([entry for entry in history if entry["step"] in saved_steps], plan.chosen_by)
        assert best is not None  # The last step is always scored and saved.
        model = restored(training.model, self.folder.path / f"checkpoint-{best['step']}")
        training.task.finish(model)
        save_model(model, training.tokenizer, staging, plan.save_as)
        scores, record.steps = {"task": plan.task, **best["scores"]}, training.steps
        self._write_card(staging, Evaluation.of_json(scores), history)
        own = {name: described[name] for name in ("train_examples", "train_truncated", "epochs", "seed")}
        return {**scores, **own, "best_epoch": round(best["step"] / training.epoch_steps, 2)}

    def result(self, record: Record, results: dict[str, Any]) -> Finetuned:
        result = Finetuned.of_json({**results, "out": str(self.folder.path)})
        for doubt in result.doubts():
            log.warning(doubt)
        return result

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
            "best_epoch_by": plan.chosen_by,
            "precision": self.precision,
            "seed": plan.seed,
        }

    def _write_card(self, staging: Path, evaluation: Evaluation, history: History) -> None:
        task, plan, out = self.training.task, self.training.plan, self.folder.path
        results = [
            "These rows also picked the best epoch, so new rows may score a little lower.",
            markdown_table(evaluation.figures()),
            *(fenced(table, "text").strip() for table in evaluation.tables()),
            draw_curve(staging, history, [plan.chosen_by], are_losses=False),
        ]
        sections = {
            "": f"{markdown_text(public_name(self.origin))}, fine-tuned with roberta-repro for the task {task.name}.",
            "Use": use_section(task.example_code(str(out), plan.save_as)),
            "Results": "\n\n".join(results),
            "Data": markdown_table(self.training.data.report),
            "Recipe": markdown_table(self._describe() | plan.arguments),
        }
        write_card(staging, out, self.origin, sections, pipeline_tag=task.pipeline_tag)
