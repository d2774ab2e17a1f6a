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

from ..checkpoints.description import describe
from ..checkpoints.loading import load_config, load_model, weights_digest
from ..checkpoints.saving import save_model
from ..checkpoints.sentence_modules import copy_modules
from ..declarations import takes
from ..files.folders import scratch_beside
from ..finetuning.model import restored
from ..machine import why_no_compiled_kernels
from ..results import rounded
from ..runs.folder import step_of
from ..runs.record import RunRecord
from ..runs.run import Run
from ..runs.trainer import History
from ..settings import Precision, ShrinkSettings
from ..tasks.shared.examples import copy_key
from .adapters import ModelAdapter, adapter_for
from .cut_student import CutStudent
from .data import hold_out_texts
from .plan import ShrinkingPlan, make_plan, requested_settings, student_layers
from .pretrained_student import PretrainedStudent
from .reading import name_of, read_rows
from .report import Measured, Shrunk, compare, write_shrinking_card
from .student import Student
from .trainer import Distillation
from .trimming import check_can_trim, unseen_share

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
        self.settings, self.texts_name = settings, name_of(settings.texts)

    def set_up(self) -> Record:
        settings, stored = self.settings, self.processes.on_first(self.stored)
        if isinstance(settings.texts, str | Path) and Path(settings.texts, MODEL_MARKER).is_file():
            raise InputError(f"{settings.texts} is a model. Give the `model` first, and then the `texts`.")
        self.dtype = load_config(settings.model).dtype or torch.float32
        given, older = describe(settings.model), stored.older if stored else None
        given.check_has_no_other_head()
        depth = given.config.num_hidden_layers if older else given.depth
        layers = student_layers(settings, depth, self.fields)
        self.teacher = teacher = self._adapter(settings.model)
        self.student: Student
        if settings.student:
            self.student = PretrainedStudent(settings.student, teacher, older)
        else:
            self.student = CutStudent(teacher, depth, layers, settings.trim_vocabulary)

        unlabelled, self.scored = read_rows(settings, teacher)
        self.knows_its_rows = older.knows_its_rows if older else True
        if not self.knows_its_rows:
            seen = set(map(copy_key, unlabelled))
            self.scored = [example for example in self.scored if copy_key(example.inputs) not in seen]
        self.texts = hold_out_texts(teacher, self.student.encode, unlabelled, self.texts_name, self.scored)
        if settings.trim_vocabulary:
            check_can_trim(settings.model, self.texts, self.texts_name)

        whole = load_model(settings.model, teacher.loaded.head, dtype=torch.float32)
        self.teachers_size = self._size(whole, given.depth)
        plan = make_plan(self, settings, given, weights_digest(whole.state_dict()), self.student, self.texts)
        if stored and not self.knows_its_rows:  # Its digest is of the tokens of its day.
            plan = replace(plan, texts=stored.plan.texts)
        request = RunRecord(requested_settings(settings, self.fields, plan), plan)
        return self.processes.on_first(lambda: self.resumed(request))

    def train(self, record: Record, checkpoint: Path | None) -> History:
        self.begin(record, checkpoint, self._describe(record.plan))
        if not self.student.learns:
            return []
        self.before_training()
        precision: Precision = "bf16" if self.trainer_arguments.bf16 else "int16" if self.execution.in_int16 else "fp32"
        if self.student.needs_logits_alone and self.device.type == "cpu" and not why_no_compiled_kernels():
            precision = "int8"  # Or the teacher's pass would be most of the run.
        teacher = self._adapter(self.settings.model, precision)
        return Distillation(self, record.plan, self.texts, teacher, self.student).distil(checkpoint)

    def save(self, record: Record, history: History, staging: Path) -> dict[str, Any]:
        plan, sizes = record.plan, [self.teachers_size, self._write_student(record, staging)]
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
            steps=record.steps or 0,
            seed=plan.seed,
            out=str(self.folder.path),
        )
        scored_on = {"eval": name_of(self.settings.eval), "eval_rows": len(self.scored)} if self.scored else {}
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

    def _write_student(self, record: Record, staging: Path) -> dict[str, Any]:
        """Returns its size."""
        model, record.steps = self.student.new_model(record.plan.seed), 0
        if self.student.learns:
            last = self.folder.checkpoints()[-1]
            restored(self.student.learning_part(model), last)
            record.steps = step_of(last)
        with scratch_beside(staging) as scratch:
            tokenizer, provenance, rows = self.student.finish(model, self.texts, scratch)
            save_model(model.to(self.dtype), tokenizer, staging, record.plan.save_as, provenance, rows)
        copy_modules(self.settings.model, staging)
        return self._size(model, describe(str(staging)).depth)

    def _adapter(self, name: str, precision: Precision = "fp32") -> ModelAdapter:
        return adapter_for(name, self.device.type, precision)

    def _size(self, model: PreTrainedModel, layers: int) -> dict[str, Any]:
        parameters = model.num_parameters()
        counts = {"layers": layers, "vocab_size": model.config.vocab_size, "parameters": parameters}
        return counts | {"megabytes": round(parameters * self.dtype.itemsize / 1e6, 2)}

    def _scores(self, adapter: ModelAdapter) -> dict[str, float] | None:
        return adapter.scores(self.scored) if self.scored else None

    def _eval_digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(ascii([(x.inputs, x.target) for x in self.scored]).encode())

    def _describe(self, plan: ShrinkingPlan) -> dict[str, Any]:
        described = {"task": self.teacher.kind, "texts": self.texts_name, **self.student.described()}
        if not self.student.learns:
            return described
        return described | {
            f"train_{self.teacher.item_name}": len(self.texts.trained),
            "minutes": plan.minutes,
            "most_steps" if plan.minutes else "steps": plan.steps,
            "batch_size": plan.batch_size,
            "learning_rate": plan.arguments["learning_rate"],
            "precision": self.precision,
            "seed": plan.seed,
        }
