"""The `pretrain` function: from the corpus to the saved model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from tokenization.errors import InputError

from ..checkpoints.card import CURVE_FILE
from ..checkpoints.provenance import mark_as_pretrained
from ..checkpoints.saving import save_model
from ..corpus.prepared import is_prepared, load_prepared, write_prepared
from ..corpus.sources import Corpus, corpus_arguments, find_corpus
from ..corpus.text import Reading
from ..files.folders import move_into_place, new_staging, vacate
from ..files.in_memory import Rows
from ..files.table import Table
from ..results import list_fields
from ..runs.options import Execution, check_fields, check_keeps_last_step
from ..runs.record import RunRecord, read_run_record
from ..runs.run import Run
from ..runs.trainer import History
from ..settings import Place, gathered, setting
from .plan import DATA_SETTINGS, Plan, PretrainSettings, given_tokenizer, make_plan, requested_settings
from .prepare import learn_tokenizer, opened
from .report import Estimate, Pretrained, duration, evaluations, write_pretraining_card
from .trainer import Training

log = logging.getLogger(__name__)

Record = RunRecord[Plan]


def pretrain(
    *corpus: Rows,
    out: Place,
    size: str | None = None,
    start_from: Place | None = None,
    recipe: str | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    tokenizer: Place | None = None,
    vocab_size: int | None = None,
    packing: str | None = None,
    max_length: int | None = None,
    masking: str | None = None,
    text: str | None = None,
    encoding: str | None = None,
    document: str | None = None,
    seed: int | None = None,
    save_as: str | None = None,
    save_every: int | None = None,
    push_to_hub: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    dry_run: bool = False,
    **arguments: Any,
) -> Any:
    """Train a masked language model into the folder `out`. The same call resumes it.

    A corpus is a file, a folder, a glob, a Hub name, prepared data, a list of texts, a `DataFrame` or a `Dataset`.
    Other keywords go to `TrainingArguments`. Returns `Pretrained` or, for a `dry_run`, an `Estimate`.
    """
    given = dict(locals())
    check_fields(arguments, given)
    if save_every is not None and "save_steps" in arguments:
        raise InputError("Give only one of `save_every` and `save_steps`.")
    arguments |= {"save_steps": setting("save_every", save_every)} if save_every is not None else {}
    execution = Execution.of(out, device, precision, push_to_hub, arguments)
    run = PretrainingRun(corpus_arguments(corpus), gathered(PretrainSettings, given), execution)
    return run.estimate() if dry_run else run.carry_out()


class PretrainingRun(Run[Plan, Pretrained]):
    record_name, plan_class = "run.json", Plan

    def __init__(self, corpus: list[str | Table], settings: PretrainSettings, execution: Execution) -> None:
        super().__init__(execution)
        check_keeps_last_step(self.fields)
        self.corpus, self.settings = corpus, settings
        first = corpus[0] if len(corpus) == 1 else None
        self.is_prepared = isinstance(first, str) and is_prepared(Path(first))
        self.data_folder = Path(str(first)) if self.is_prepared else self.folder.data

    def set_up(self) -> Record:
        return self.processes.on_first(self._plan_and_prepare)

    def train(self, record: Record, checkpoint: Path | None) -> History:
        training = self._open(record, checkpoint)
        record.steps, record.data_digest = record.steps or training.count_steps(), training.data.report["digest"]
        self.begin(record, checkpoint, self._describe(record.steps))
        return training.train(record.steps, self.folder)

    def estimate(self) -> Estimate:
        with self.claimed():
            record = self.set_up()
            training, plan = self._open(record, self.processes.on_first(self.folder.latest_checkpoint)), record.plan
            timing = training.time_step()
            steps = record.steps or training.count_steps(timing)
            return Estimate(
                **self._describe(steps),
                arguments=plan.arguments | {"warmup_steps": training.warmup_steps(steps)},
                dropout=plan.dropout,
                mask_share=plan.mask_share,
                memory_gb=round(timing.memory_bytes / 1e9, 2),
                seconds_per_step=round(timing.step_seconds, 3),
                expected_seconds=round(steps * timing.step_seconds),
                expected_duration=duration(steps * timing.step_seconds),
            )

    def save(self, record: Record, history: History, staging: Path) -> dict[str, Any]:
        training, first, last = self.training, evaluations(history)[0], evaluations(history)[-1]
        results = {
            **({"masked_loss_before": round(first["eval_masked_loss"], 4)} if first["step"] == 0 else {}),
            "masked_loss": round(last["eval_masked_loss"], 4),
            "unigram_loss": round(last["eval_unigram_loss"], 4),
            "steps": last["step"],
            "tokens_per_second": round(last["tokens_per_second"]),
        }
        described = {**self._describe(last["step"]), "warmup_steps": training.warmup_steps(last["step"])}
        mark_as_pretrained(training.model.config, record.version)
        save_model(training.model, training.data.tokenizer, staging, record.plan.save_as)
        write_pretraining_card(
            staging, self.folder.path, record.plan, described, training.data.report, results, history
        )
        return results | {name: training.data.report[name] for name in ("assumed", "skipped")}

    def result(self, record: Record, results: dict[str, Any]) -> Pretrained:
        result = Pretrained(**results, loss_curve=str(self.folder.path / CURVE_FILE), out=str(self.folder.path))
        for doubt in result.doubts():
            log.warning(doubt)
        return result

    def _plan_and_prepare(self) -> Record:
        settings, folder = self.settings, self.folder
        prepared = load_prepared(self.data_folder) if self.is_prepared else None
        corpus = None if prepared else find_corpus(self.corpus, settings.text)
        tokenizer = given_tokenizer(settings, prepared)
        digest = prepared.report["digest"] if prepared else corpus.digest() if corpus else ""
        plan = make_plan(settings, self.fields, digest, tokenizer, prepared, self.processes.count)
        record = RunRecord(requested_settings(settings, self.fields, plan), plan)
        earlier = read_run_record(folder, Plan)
        if resumed := self.resumed(record, " (with `start_from` {} to build on its weights)"):
            record = replace(resumed, plan=replace(resumed.plan, start_from=plan.start_from))
        same_data = earlier and all(getattr(earlier.plan, name) == getattr(record.plan, name) for name in DATA_SETTINGS)
        if corpus and not record.results and not (same_data and is_prepared(folder.data)):
            self._prepare(corpus, record, tokenizer)
        return record

    def _prepare(self, corpus: Corpus, record: Record, tokenizer: PreTrainedTokenizerBase | None) -> None:
        plan, folder, staging = record.plan, self.folder, new_staging(self.folder.scratch)
        with opened(corpus, Reading(plan.text, plan.encoding, plan.document), staging) as (text, scratch):
            tokenizer = tokenizer or learn_tokenizer(text, plan.vocab_size)[0]
            report = write_prepared(text, tokenizer, plan.max_length, plan.packing, staging, scratch)
        # In this order, a kill never leaves a record beside data that was made for another.
        vacate(folder.data, folder.scratch)
        record.write(folder)
        move_into_place(staging, folder.data, folder.scratch)
        log.info(list_fields({name: value for name, value in report.items() if name != "digest"}))

    def _open(self, record: Record, checkpoint: Path | None) -> Training:
        self.check_all_see(self.data_folder)
        data = load_prepared(self.data_folder)
        if checkpoint and record.data_digest != data.report["digest"]:
            raise InputError(
                f"The blocks in {self.data_folder} are not the ones that this run began with. Restore that folder, or "
                f"start a new run with `start_from` {checkpoint}."
            )
        self.training = Training(record.plan, data, checkpoint, self.fields, self.hardware, self.processes)
        self.ready_memory()
        return self.training

    def _describe(self, steps: int) -> dict[str, Any]:
        training, plan, division = self.training, self.training.plan, self.training.division
        return {
            "recipe": plan.recipe,
            "size": plan.size,
            "start_from": plan.start_from,
            "parameters": training.model.num_parameters(),
            "vocab_size": training.model.config.vocab_size,
            "max_length": plan.max_length,
            "steps": steps,
            "batch_size": plan.batch_size,
            "processes": division.processes,
            "micro_batch": division.micro_batch,
            "accumulation": division.accumulation,
            "tokens": round(steps * training.tokens_a_step),
            "passes": round(steps * training.passes_a_step, 3),
            "device": self.hardware.device.type,
            "precision": self.precision,
        }
