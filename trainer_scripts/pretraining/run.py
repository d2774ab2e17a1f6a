"""The `pretrain` function: from the corpus to the saved model."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from tokenization.errors import InputError
from tokenization.model_files import TRAINING_TEXT_FILE
from tokenization.nfc import reading_nfc, reads_nfc
from tokenization.tokenizer_files import load_tokenizer, tokenizer_digest

from ..checkpoints.card import CURVE_FILE
from ..checkpoints.description import describe
from ..checkpoints.loading import load_model
from ..checkpoints.provenance import Provenance
from ..checkpoints.saving import save_model
from ..corpus.prepared import is_prepared, load_prepared, with_nfc_tokenizer, write_prepared
from ..corpus.sources import Corpus, corpus_arguments, find_corpus
from ..declarations import takes
from ..files.folders import move_into_place, new_staging, vacate
from ..results import duration, list_fields
from ..runs.options import check_keeps_last_step
from ..runs.record import RunRecord, read_run_record
from ..runs.run import Run
from ..runs.trainer import History, TimeLimit
from ..settings import PretrainSettings
from .plan import DATA_SETTINGS, Plan, given_tokenizer, make_plan, requested_settings
from .prepare import fitted_tokenizer, learn_tokenizer, opened
from .recipes import FROM_SCRATCH
from .report import Estimate, Pretrained, evaluations, write_pretraining_card
from .scale import Resources
from .seen_text import fingerprints_after, stored_fingerprints, with_unseen_held_out
from .trainer import Pretraining

log = logging.getLogger(__name__)

Record = RunRecord[Plan]

BYTES_PER_TOKEN = 4


@takes(PretrainSettings)
def pretrain(settings: PretrainSettings) -> Any:
    """Train a masked language model on raw text or prepared data. The same call again resumes the run.

    Returns a `Pretrained`, with the held-out `masked_loss`, or an `Estimate` for a dry run.
    """
    return PretrainingRun(settings).train_or_estimate()


class PretrainingRun(Run[Plan, Pretrained]):
    record_name, plan_class = "run.json", Plan

    def __init__(self, settings: PretrainSettings, *others: Any) -> None:
        super().__init__(settings, *others)
        check_keeps_last_step(self.fields)
        if settings.save_every and self.fields.setdefault("save_steps", settings.save_every) != settings.save_every:
            raise InputError("Give only one of `save_every` and `save_steps`.")
        self.corpus, self.settings = corpus_arguments(settings.corpus), settings
        first = self.corpus[0] if len(self.corpus) == 1 else None
        self.is_prepared = isinstance(first, str) and is_prepared(Path(first))
        self.data_folder = Path(str(first)) if self.is_prepared else self.folder.data

    def train_or_estimate(self) -> Pretrained | Estimate:
        return self.estimate() if self.settings.dry_run else self.carry_out()

    def set_up(self) -> Record:
        return self.processes.on_first(self._plan_and_prepare)

    def train(self, record: Record, checkpoint: Path | None) -> History:
        training = self._open(record, checkpoint)
        if not record.steps:
            record.steps = training.count_steps()
            record.plan = training.regularised_for(record.steps)
        record.data_digest = training.data.report["digest"]
        self.begin(record, checkpoint, self._describe(record.steps))
        if not checkpoint:
            self.processes.on_first(training.best.forget)
        time_limit = TimeLimit(record.plan.minutes, training.most_steps) if record.plan.minutes else None
        return training.train(record.steps, checkpoint, time_limit)

    def estimate(self) -> Estimate:
        with self.claimed():
            record = self.set_up()
            training = self._open(record, self.processes.on_first(self.folder.latest_checkpoint))
            timing = training.time_step()
            steps = record.steps or training.count_steps(timing)
            plan = record.plan if record.steps else training.regularised_for(steps)
            return Estimate(
                **self._describe(steps),
                arguments=plan.arguments | {"warmup_steps": training.warmup_steps(steps)},
                mask_share=plan.mask_share,
                memory_gb=round(timing.memory_bytes / 1e9, 2),
                seconds_per_step=round(timing.step_seconds, 3),
                expected_seconds=round(steps * timing.step_seconds),
                expected_duration=duration(steps * timing.step_seconds),
            )

    def save(self, record: Record, history: History, staging: Path) -> dict[str, Any]:
        training, last = self.training, evaluations(history)[-1]
        earlier = training.go_back_if_worse(last["eval_masked_loss"], last["step"])
        results: dict[str, Any] = {
            **self._before(record.plan, history),
            "masked_loss": round(earlier.loss if earlier else last["eval_masked_loss"], 4),
            "unigram_loss": round(last["eval_unigram_loss"], 4),
            "bits_per_character": training.held_out.bits_per_character(training.model, training.data.tokenizer),
            "steps": last["step"],
            **({"kept_step": earlier.step} if earlier else {}),
            "tokens_per_second": round(last["tokens_per_second"]),
        }
        described = {**self._describe(last["step"]), "warmup_steps": training.warmup_steps(last["step"])}
        save_model(training.model, training.data.tokenizer, staging, record.plan.save_as, self._provenance(record))
        np.save(staging / TRAINING_TEXT_FILE, fingerprints_after(training.data, self.seen, self.held_out_is_unseen))
        write_pretraining_card(
            staging, self.folder.path, record.plan, described, training.data.report, results, history
        )
        results["held_out_is_unseen"] = self.held_out_is_unseen
        return results | {name: training.data.report[name] for name in ("assumed", "skipped")}

    def result(self, record: Record, results: dict[str, Any]) -> Pretrained:
        result = Pretrained(**results, loss_curve=str(self.folder.path / CURVE_FILE), out=str(self.folder.path))
        for doubt in result.doubts():
            log.warning(doubt)
        return result

    def _provenance(self, record: Record) -> Provenance:
        start = self.settings.start_from
        are_long = describe(start).provenance.has_long_word_vectors if start else record.plan.neighbour_initialisation
        return Provenance("ours", has_long_word_vectors=are_long)

    def _before(self, plan: Plan, history: History) -> dict[str, float]:
        """The held-out score of the model as it was given. A loss for each token holds only under the same tokens."""
        if plan.start_from:
            own = load_tokenizer(plan.start_from)
            if tokenizer_digest(own) != tokenizer_digest(self.training.data.tokenizer):
                given = load_model(plan.start_from, "ForMaskedLM", dtype=torch.float32).to(self.device)
                return {"bits_per_character_before": self.training.held_out.bits_per_character(given, own)}
        first = evaluations(history)[0]
        return {"masked_loss_before": round(first["eval_masked_loss"], 4)} if first["step"] == 0 else {}

    def _plan_and_prepare(self) -> Record:
        settings, folder = self.settings, self.folder
        prepared = load_prepared(self.data_folder) if self.is_prepared else None
        corpus = None if prepared else find_corpus(self.corpus, settings.text)
        tokenizer = given_tokenizer(settings, prepared)
        digest = prepared.report["digest"] if prepared else corpus.digest() if corpus else ""
        tokens = prepared.report["tokens"] if prepared else corpus.size() // BYTES_PER_TOKEN if corpus else 0
        is_counted = bool(settings.steps or {"max_steps", "num_train_epochs"} & set(self.fields))
        resources = Resources.of(self.device, self.precision, self.processes.count, tokens, is_counted)
        plan = make_plan(settings, self.fields, digest, tokenizer, prepared, self.processes.count, resources)
        record = RunRecord(requested_settings(settings, self.fields, plan), plan)
        earlier = read_run_record(folder, Plan)
        record = self.resumed(record, " (with `start_from` {} to build on its weights)")
        record.plan = replace(record.plan, start_from=plan.start_from)  # Its folder may have moved.
        same_data = earlier and all(getattr(earlier.plan, name) == getattr(record.plan, name) for name in DATA_SETTINGS)
        if corpus and not record.results and not (same_data and is_prepared(folder.data)):
            self._prepare(corpus, record, tokenizer)
        return record

    def _prepare(self, corpus: Corpus, record: Record, tokenizer: PreTrainedTokenizerBase | None) -> None:
        plan, folder, staging = record.plan, self.folder, new_staging(self.folder.scratch)
        # A run that has lost its blocks makes them again with the tokenizer that its weights have learned.
        checkpoints = folder.checkpoints()
        learned = load_tokenizer(str(checkpoints[-1])) if checkpoints else None
        nfc = learned is None or reads_nfc(learned.backend_tokenizer)
        with opened(corpus, plan, staging, nfc) as (text, scratch):
            if learned:
                tokenizer = learned
            elif tokenizer is None:
                most_tokens = FROM_SCRATCH[plan.recipe][str(plan.size)].vocab_size
                tokenizer, _ = learn_tokenizer(text, plan.vocab_size, most_tokens)
            elif plan.fit_vocabulary:
                tokenizer = fitted_tokenizer(tokenizer, text, scratch)
            else:
                tokenizer = reading_nfc(tokenizer)
            report = write_prepared(text, tokenizer, plan.max_length, plan.packing, staging, scratch)
        # In this order, a kill never leaves a record beside data that was made for another.
        vacate(folder.data, folder.scratch)
        record.write(folder)
        move_into_place(staging, folder.data, folder.scratch)
        log.info(list_fields({name: value for name, value in report.items() if name != "digest"}))

    def _open(self, record: Record, checkpoint: Path | None) -> Pretraining:
        self.check_all_see(self.data_folder)
        data = with_nfc_tokenizer(load_prepared(self.data_folder))
        if checkpoint and record.data_digest != data.report["digest"]:
            raise InputError(
                f"The blocks in {self.data_folder} are not the ones that this run began with. Restore that folder, or "
                f"start a new run with `start_from` {checkpoint}."
            )
        self.seen = stored_fingerprints(record.plan.start_from)
        fair = with_unseen_held_out(data, self.seen)
        self.held_out_is_unseen = fair is not None
        self.training = Pretraining(self, record.plan, fair or data, checkpoint)
        self.before_training()
        return self.training

    def _describe(self, steps: int) -> dict[str, Any]:
        training, plan, split = self.training, self.training.plan, self.training.split
        return {
            "recipe": plan.recipe,
            "size": plan.size,
            "start_from": plan.start_from,
            "parameters": training.model.num_parameters(),
            "vocab_size": training.model.config.vocab_size,
            "max_length": plan.max_length,
            "steps": steps,
            "batch_size": plan.batch_size,
            "processes": split.processes,
            "micro_batch": split.micro_batch,
            "accumulation": split.accumulation,
            "tokens": round(steps * training.tokens_per_step),
            "passes": round(steps * training.passes_per_step, 3),
            "dropout": plan.dropout,
            "bpe_dropout": plan.bpe_dropout,
            "device": self.device.type,
            "precision": self.precision,
        }
