"""The course of any run: claim the folder, resume, train, publish, upload."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch

from tokenization.errors import InputError

from ..checkpoints.upload import UploadFailed, check_can_upload, upload
from ..isolation import own_random_numbers, quiet
from ..machine import warn_of_missing_kernels
from ..results import Result, list_fields
from ..settings import TrainingSettings
from .folder import RunFolder
from .options import Execution, check_one_device, training_arguments
from .processes import Processes
from .record import P, RunRecord, read_run_record
from .trainer import History

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Result)


class Run(ABC, Generic[P, R]):
    """Each kind of training subclasses this. `P` is its plan, and `R` its result."""

    record_name: ClassVar[str]
    plan_class: type[P]
    keeps_checkpoints: ClassVar[bool] = True

    def __init__(self, settings: TrainingSettings, before_training: Callable[[], None] = lambda: None) -> None:
        """`before_training` is called once the data is ready. The command line tunes its process's memory there."""
        self.execution, self.before_training = Execution.of(settings), before_training
        self.fields = self.execution.fields
        self.folder = RunFolder(self.execution.out, self.record_name)

    @abstractmethod
    def set_up(self) -> RunRecord[P]:
        """Check the request and get the data ready. The record is a new one, or what `resumed` gives."""

    @abstractmethod
    def train(self, record: RunRecord[P], checkpoint: Path | None) -> History:
        """Train from the `checkpoint`, or from the start. It calls `begin` before the first step."""

    @abstractmethod
    def save(self, record: RunRecord[P], history: History, staging: Path) -> dict[str, Any]:
        """Write the model and its card, and return the results to store."""

    @abstractmethod
    def result(self, record: RunRecord[P], results: dict[str, Any]) -> R:
        """What the call returns, from the stored results."""

    def carry_out(self) -> R:
        """Take the run from wherever it stands to its end. Every process gets the result."""
        with self.claimed():
            record = self.set_up()
            if record.results is None:
                history = self.train(record, self.processes.on_first(self.folder.latest_checkpoint))
                self.processes.on_first(lambda: self._publish(record, history))
            else:
                log.info(f"{self.folder.path} is already finished.")
            return self.processes.on_first(lambda: self._close(record))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Join the other processes, and hold the folder's lock."""
        with quiet(), own_random_numbers(), torch.enable_grad(), ExitStack() as stack:
            # Built first, since it checks the fields and joins the other processes.
            self.trainer_arguments = training_arguments(**self.fields, output_dir=str(self.folder.path))
            self.device = self.trainer_arguments.device
            check_one_device(self.trainer_arguments, self.execution.device)
            self.processes = stack.enter_context(closing(Processes()))
            self.processes.on_first(lambda: stack.enter_context(self.folder.claimed()))
            self.check_all_see(self.folder.scratch)
            if repository := self.execution.push_to_hub:
                self.processes.on_first(lambda: check_can_upload(repository, self.fields))
            yield

    def check_all_see(self, folder: Path) -> None:
        if self.processes.sum([not folder.is_dir()])[0]:
            raise InputError(f"Not every machine can see {folder}. Put it on a shared file system.")

    def stored(self) -> RunRecord[P] | None:
        """The folder's record, if its run has checkpoints or a finished model."""
        earlier = read_run_record(self.folder, self.plan_class)
        is_finished = earlier and earlier.results and self.folder.holds_model()
        return earlier if is_finished or self.folder.checkpoints() else None

    def resumed(self, request: RunRecord[P], hint: str = "") -> RunRecord[P]:
        """The folder's record if `request` goes on with its work, and otherwise `request`."""
        earlier = read_run_record(self.folder, self.plan_class)
        return earlier if earlier and earlier.is_resumed_by(request, self.folder, hint) and self.stored() else request

    def begin(self, record: RunRecord[P], checkpoint: Path | None, description: dict[str, Any]) -> None:
        """Store the record, and say what is about to be trained."""
        warn_of_missing_kernels(self.device.type)
        self.processes.on_first(lambda: record.write(self.folder))
        log.info(f"Resuming from {checkpoint}." if checkpoint else list_fields(description))

    @property
    def precision(self) -> str:
        if self.execution.in_int16:
            return "int16"
        return next((name for name in ("bf16", "fp16") if getattr(self.trainer_arguments, name)), "fp32")

    def _publish(self, record: RunRecord[P], history: History) -> None:
        with self.folder.new_model() as staging:
            results = self.save(record, history, staging)
            record.files = sorted(file.name for file in staging.iterdir())
        record.results = results
        record.write(self.folder)

    def _close(self, record: RunRecord[P]) -> R:
        assert record.results is not None and record.files is not None
        if not self.keeps_checkpoints:
            self.folder.discard_checkpoints()
        result: Any = self.result(record, record.results)
        try:
            if repository := self.execution.push_to_hub:
                result = replace(result, hub=upload(repository, self.folder.path, record.files, self.fields))
        except UploadFailed as failure:
            failure.result = result
            raise
        return cast(R, result)
