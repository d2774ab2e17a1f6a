"""One thread does all the model's work, and runs whatever is waiting as one batch."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from torch import Tensor

from ..tasks.task import Encoded

Runner = Callable[[list[list[int]]], list[Tensor]]


@dataclass(frozen=True)
class Work:
    answer: Callable[[list[list[Tensor]]], Any]  # From the outputs for each encoded input.
    encoded: Sequence[Encoded] = ()
    run: Runner | None = None  # Works with equal runners share a batch.


@dataclass
class _Job:
    plan: Callable[[], Work]
    future: Future[Any] = field(default_factory=Future)
    work: Work | None = None
    waiting: list[list[int]] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    expected: int = 0

    def attempt(self, step: Callable[["_Job"], None]) -> None:
        """Whatever goes wrong, it is this job's alone."""
        with suppress(InvalidStateError):  # Its client has gone.
            try:
                if not self.future.done():
                    step(self)
            except Exception as error:
                self.future.set_exception(error)

    def begin(self) -> None:
        self.work = self.plan()
        self.waiting = [ids for item in self.work.encoded for ids in item.sequences][::-1]
        self.expected = len(self.waiting)
        self.end_if_whole()

    def end_if_whole(self) -> None:
        if self.work and len(self.outputs) == self.expected:
            rows = iter(self.outputs)
            self.future.set_result(self.work.answer([[next(rows) for _ in x.sequences] for x in self.work.encoded]))


class Batcher:
    """Requests take turns, a sequence each, so that a long one holds up no other for more than a batch."""

    def __init__(self, budget: int) -> None:
        self.budget, self._jobs = budget, SimpleQueue[_Job | None]()
        self.on_batch: Callable[[list[list[int]]], None] = lambda sequences: None
        self._thread = threading.Thread(target=self._work, name="model", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return self._jobs.qsize()

    def submit(self, plan: Callable[[], Work]) -> Future[Any]:
        """Cancelling the future drops what has not run yet."""
        self._jobs.put(job := _Job(plan))
        return job.future

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        while (batches := self._drain()) is not None:
            for run, taken in batches.items():
                self._run(run, taken)

    def _drain(self) -> dict[Runner, list[tuple[_Job, list[int]]]] | None:
        """It waits only while it has nothing to run."""
        batches, tokens = defaultdict[Runner, list[tuple[_Job, list[int]]]](list), 0
        while tokens < self.budget and not (batches and self._jobs.empty()):
            if (job := self._jobs.get()) is None:
                return None
            if job.work is None:
                job.attempt(_Job.begin)
            if job.work and job.work.run and not job.future.done():
                batches[job.work.run].append((job, ids := job.waiting.pop()))
                tokens += len(ids)
                if job.waiting:
                    self._jobs.put(job)
        return batches

    def _run(self, run: Runner, taken: list[tuple[_Job, list[int]]]) -> None:
        self.on_batch(sequences := [ids for _, ids in taken])
        try:
            outputs: Sequence[Tensor | None] = run(sequences)
        except Exception:  # Each runs again by itself, to find whose fault it is.
            outputs = [None] * len(taken)
        for (job, ids), output in zip(taken, outputs, strict=True):
            job.attempt(partial(_receive, run=run, ids=ids, output=output))


def _receive(job: _Job, run: Runner, ids: list[int], output: Tensor | None) -> None:
    job.outputs.append(run([ids])[0] if output is None else output)
    job.end_if_whole()
