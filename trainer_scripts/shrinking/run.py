"""The `shrink` function: from unlabelled texts to a student, and a table that compares it with its teacher."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel

from tokenization.errors import InputError
from tokenization.model_files import MODEL_MARKER
from tokenization.tokenizer_files import load_tokenizer
from tokenization.trimming import check_can_be_trimmed, needed_ids, trimmed

from ..checkpoints.card import public_name
from ..checkpoints.description import describe
from ..checkpoints.loading import load_config, weights_digest
from ..checkpoints.saving import save_model
from ..checkpoints.sentence_modules import copy_modules
from ..declarations import takes
from ..files.columns import Columns
from ..files.folders import scratch_beside
from ..machine import why_no_compiled_kernels
from ..results import rounded
from ..runs.folder import step_of
from ..runs.record import RunRecord
from ..runs.run import Run
from ..runs.trainer import History
from ..settings import Precision, ShrinkSettings
from ..tasks.shared.examples import texts_of
from .adapters import ModelAdapter, adapter_for
from .data import hold_out_texts
from .model import (
    check_can_trim,
    layers_to_keep,
    ready_to_learn,
    restore,
    trim_model,
    unseen_share,
    used_ids,
    whole_model,
    with_layers,
)
from .plan import ShrinkingPlan, Start, make_plan, requested_settings, student_layers
from .pretrained_student import PretrainedStudent
from .reading import GivenRows, name_of
from .report import Measured, Shrunk, compare, write_shrinking_card
from .trainer import Distillation

log = logging.getLogger(__name__)

Record = RunRecord[ShrinkingPlan]


@takes(ShrinkSettings)
def shrink(settings: ShrinkSettings) -> Shrunk:
    """Make a smaller model that gives the same answers, from unlabelled text. The same call again resumes the run.

    Without `steps` or `minutes`, it trains for 30 minutes, or 20 passes if they end sooner.
    """
    return ShrinkingRun(settings).carry_out()


class ShrinkingRun(Run[ShrinkingPlan, Shrunk]):
    record_name, plan_class, keeps_checkpoints = "shrink.json", ShrinkingPlan, False

    def __init__(self, settings: ShrinkSettings, *others: Any) -> None:
        super().__init__(settings, *others)
        self.rows = GivenRows(settings.texts, settings.eval, Columns.of(settings), settings.encoding, settings.labels)
        self.origin, self.settings, self.texts_name = settings.model, settings, name_of(settings.texts)

    def set_up(self) -> Record:
        if isinstance(self.rows.texts, str | Path) and Path(self.rows.texts, MODEL_MARKER).is_file():
            raise InputError(f"{self.rows.texts} is a model. Give the `model` first, and then the `texts`.")
        settings, rows, self.config = self.settings, self.rows, load_config(self.origin)
        stored, self.given = self.processes.on_first(self.stored), describe(self.origin)
        self.given.check_has_no_other_head()
        older = stored.older if stored else None
        self.knows_its_rows = older.knows_its_rows if older else True
        self.depth = self.config.num_hidden_layers if older else self.given.depth
        layers = student_layers(settings, self.depth, self.fields)
        self.teacher = teacher = self._adapter(self.origin)
        self.pretrained = pretrained = (
            PretrainedStudent(settings.student, teacher, not older) if settings.student else None
        )
        unlabelled, self.scored = rows.read(teacher)
        if not self.knows_its_rows:
            seen = {tuple(texts_of(row)) for row in unlabelled}
            self.scored = [x for x in self.scored if tuple(texts_of(x.inputs)) not in seen]
        self.texts = hold_out_texts(teacher, (pretrained or teacher).encode, unlabelled, self.texts_name, self.scored)
        if settings.trim_vocabulary:
            check_can_be_trimmed(load_tokenizer(self.origin))
            check_can_trim(teacher, self.texts, self.texts_name)
        start = Start(
            teacher_digest=weights_digest(whole_model(teacher).state_dict()),
            teacher_type=teacher.loaded.config.model_type,
            scores_pairs=teacher.scores_pairs(self.texts.trained),
            config=(pretrained or self).config,
            kept_layers=[] if pretrained else layers_to_keep(teacher, self.depth, layers),
            teacher_layers=self.depth,
            student_digest=weights_digest(pretrained.new_model(0).base_model.state_dict()) if pretrained else None,
        )
        plan = make_plan(settings, self.fields, self.texts, start, self.processes.count)
        if stored and not self.knows_its_rows:
            plan = replace(plan, texts=stored.plan.texts)
        request = RunRecord(requested_settings(settings, self.fields, plan), plan)
        return self.processes.on_first(lambda: self.resumed(request))

    def train(self, record: Record, checkpoint: Path | None) -> History:
        plan = record.plan
        self.begin(record, checkpoint, self._describe(plan))
        if plan.steps == 0:
            return []
        self.before_training()
        student = ready_to_learn(self._new_student(plan), bool(self.pretrained), bool(self._pooling_layers))
        student.to(self.device)
        precision: Precision = "bf16" if self.trainer_arguments.bf16 else "fp32"
        if self.pretrained and self.device.type == "cpu" and not why_no_compiled_kernels():
            precision = "int8"  # The teacher's pass would be most of the run, and only its logits are wanted.
        teacher = self._adapter(self.origin, precision)
        return Distillation(self, plan, self.texts, teacher, student, self.pretrained).distil(checkpoint)

    def save(self, record: Record, history: History, staging: Path) -> dict[str, Any]:
        plan, record.steps, sizes = record.plan, 0, [self._size(whole_model(self.teacher), self.given.depth)]
        model = self._new_student(plan)
        if plan.steps != 0:
            restore(model if self.pretrained else model.base_model, last := self.folder.checkpoints()[-1])
            record.steps = step_of(last)
        self._write(model, plan, staging)
        sizes.append(self._size(model, describe(str(staging)).depth))
        del model
        adapters = self.teacher, self._adapter(str(staging))
        rates, agreement, least = compare(*adapters, self.texts.held_out)
        teacher, student = (
            Measured(**size, texts_per_second=round(rate, 2), scores=self._scores(adapter))
            for size, rate, adapter in zip(sizes, rates, adapters, strict=True)
        )
        result = Shrunk(
            task=self.teacher.kind,
            teacher=teacher,
            student=student,
            agreement=rounded(agreement) if self.knows_its_rows else None,
            least_agreement=least,
            held_out_texts=len(self.texts.held_out),
            unseen_share=rounded(unseen_share(self.texts)) if plan.trim_vocabulary else None,
            steps=record.steps,
            seed=plan.seed,
            out=str(self.folder.path),
        )
        scored_on = {"eval": name_of(self.rows.eval), "eval_rows": len(self.scored)} if self.scored else {}
        write_shrinking_card(staging, self.teacher, plan, self._describe(plan) | scored_on, result, history)
        stored = {name: value for name, value in asdict(result).items() if name not in ("out", "hub")}
        return stored | {"eval": self._eval_digest()}

    def result(self, record: Record, results: dict[str, Any]) -> Shrunk:
        stored, out = dict(results), str(self.folder.path)
        is_scored, result = stored.pop("eval") == self._eval_digest(), Shrunk.of_stored(stored, out)
        if not is_scored:  # They change no weight, so a finished run may be given other rows, or none.
            teacher = replace(result.teacher, scores=self._scores(self.teacher))
            student = replace(result.student, scores=self._scores(self._adapter(out)))
            result = replace(result, teacher=teacher, student=student)
        for doubt in result.doubts():
            log.warning(doubt)
        return result

    def _new_student(self, plan: ShrinkingPlan) -> PreTrainedModel:
        if self.pretrained:
            return self.pretrained.new_model(plan.seed)
        return with_layers(whole_model(self.teacher), plan.kept_layers + self._pooling_layers)

    @property
    def _pooling_layers(self) -> list[int]:
        """The teacher's last layer if it only pools, which a student that is cut from it needs too."""
        return [] if self.pretrained else list(range(self.depth, self.config.num_hidden_layers))

    def _write(self, model: PreTrainedModel, plan: ShrinkingPlan, staging: Path) -> None:
        tokenizer = self.pretrained.tokenizer if self.pretrained else load_tokenizer(self.origin)
        learned = self.teacher.fingerprints(self.texts.trained) if plan.steps != 0 else []
        provenance, rows = self.given.after_learning(learned)
        if self.pretrained:
            self.pretrained.fold_in_scale(model, self.texts)
            provenance, rows = self.pretrained.provenance(provenance, rows)
        elif provenance.pooling_layer is not None:
            is_kept = provenance.pooling_layer in plan.kept_layers + self._pooling_layers
            provenance = replace(provenance, pooling_layer=model.config.num_hidden_layers - 1 if is_kept else None)
        with scratch_beside(staging) as scratch:
            if plan.trim_vocabulary:
                kept = needed_ids(tokenizer, used_ids(self.teacher, tokenizer, self.texts))
                tokenizer = trimmed(tokenizer, kept, scratch)
                trim_model(model, kept)
            save_model(model.to(self._stored_dtype), tokenizer, staging, plan.save_as, provenance, rows)
        copy_modules(self.origin, staging)

    def _adapter(self, name: str, precision: Precision = "fp32") -> ModelAdapter:
        return adapter_for(name, self.device.type, precision)

    @property
    def _stored_dtype(self) -> torch.dtype:
        return self.config.dtype or torch.float32

    def _size(self, model: PreTrainedModel, layers: int) -> dict[str, Any]:
        config, parameters = model.config, model.num_parameters()
        counts = {"layers": layers, "vocab_size": config.vocab_size, "parameters": parameters}
        return counts | {"megabytes": round(parameters * self._stored_dtype.itemsize / 1e6, 2)}

    def _scores(self, adapter: ModelAdapter) -> dict[str, float] | None:
        return adapter.scores(self.scored) if self.scored else None

    def _eval_digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(ascii([(x.inputs, x.target) for x in self.scored]).encode())

    def _describe(self, plan: ShrinkingPlan) -> dict[str, Any]:
        described: dict[str, Any] = {
            "task": self.teacher.kind,
            "texts": self.texts_name,
        }
        if self.pretrained:
            described["student"] = public_name(self.pretrained.name)
        else:
            described |= {"layers": len(plan.kept_layers), "trim_vocabulary": plan.trim_vocabulary}
        if plan.steps == 0:
            return described
        return described | {
            "copied_teacher_layers": " ".join(str(number + 1) for number in plan.kept_layers) or None,
            f"train_{self.teacher.item_name}": len(self.texts.trained),
            "minutes": plan.minutes,
            "most_steps" if plan.minutes else "steps": plan.steps,
            "batch_size": plan.batch_size,
            "learning_rate": plan.arguments["learning_rate"],
            "precision": self.precision,
            "seed": plan.seed,
        }
