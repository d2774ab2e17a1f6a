"""One thread does all the model's work, and runs whatever is waiting as one batch."""

import heapq
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence, Sized
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

# From sequences of tokens to an output for each. Requests with equal runners share a batch.
Runner = Callable[[list[Any]], Sequence[Any]]

# A request that arrives waits for the running batch, so a batch is sized to take about this long.
BATCH_SECONDS = 0.4
FIRST_BUDGET = 256


@dataclass
class _Job:
    sequences: Sequence[Sized]
    run: Runner
    future: Future[list[Any]] = field(default_factory=Future)
    taken: int = 0
    outputs: list[Any] = field(default_factory=list)

    def receive(self, output: Any) -> None:
        """Take the output for the next sequence, or the error that took its place."""
        self.outputs.append(output)
        with suppress(InvalidStateError):  # Its client has gone, or it has failed already.
            if isinstance(output, Exception):
                self.future.set_exception(output)
            elif len(self.outputs) == len(self.sequences):
                self.future.set_result(self.outputs)


Batches = dict[Runner, list[tuple[_Job, Sized]]]


class Batcher:
    """Requests share the model's tokens equally (fair queueing), so a short one passes all long ones that wait."""

    def __init__(self, most_tokens: int) -> None:
        self.most_tokens, self.budget = most_tokens, min(FIRST_BUDGET, most_tokens)
        self.is_failing = False  # Whether nothing in the last batch could be run.
        self.on_batch: Callable[[list[Sized]], None] = lambda sequences: None
        # Fair queueing: a heap of jobs by virtual finish time, which is counted in tokens.
        self._waiting: list[tuple[float, int, _Job]] = []
        self._share, self._order = 0.0, itertools.count()
        self._recent_tokens, self._recent_seconds = 0.0, 0.0
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="model", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._waiting)

    def submit(self, sequences: Sequence[Sized], run: Runner) -> Future[list[Any]]:
        """Queue a request's sequences. Cancelling the future drops those that have not run yet."""
        with self._changed:
            self._queue(job := _Job(sequences, run), self._share)
            self._changed.notify()
        return job.future

    def call(self, function: Callable[[], object]) -> None:
        """Run something on the model's thread, and wait for it."""
        self.submit([()], lambda _: [function()]).result()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _queue(self, job: _Job, share: float) -> None:
        heapq.heappush(self._waiting, (share + len(job.sequences[job.taken]), next(self._order), job))

    def _work(self) -> None:
        while (batches := self._next_batches()) is not None:
            for run, taken in batches.items():
                outputs = self._outputs(run, [sequence for _, sequence in taken])
                self.is_failing = all(isinstance(output, Exception) for output in outputs)
                for (job, _), output in zip(taken, outputs, strict=True):
                    job.receive(output)

    def _next_batches(self) -> Batches | None:
        """What to run next, by runner. It waits only while there is nothing, and gives None once it is closed."""
        batches: Batches = defaultdict(list)
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            room = self.budget
            while self._waiting and not self._is_closed:
                share, _, job = self._waiting[0]
                if job.future.done():
                    heapq.heappop(self._waiting)
                    continue
                if len(sequence := job.sequences[job.taken]) > room and batches:
                    break
                room, self._share = room - len(sequence), self._share + len(sequence) / len(self._waiting)
                heapq.heappop(self._waiting)
                batches[job.run].append((job, sequence))
                job.taken += 1
                if job.taken < len(job.sequences):
                    self._queue(job, share)
            return None if self._is_closed else batches

    def _outputs(self, run: Runner, sequences: list[Sized]) -> Sequence[Any]:
        started = time.perf_counter()
        try:
            outputs = run(sequences)
        except Exception as error:  # Each runs again by itself, to find whose fault it is.
            return [error] if len(sequences) == 1 else [self._outputs(run, [alone])[0] for alone in sequences]
        if tokens := sum(map(len, sequences)):
            self.on_batch(sequences)
            self._recent_tokens = self._recent_tokens / 2 + tokens
            self._recent_seconds = self._recent_seconds / 2 + time.perf_counter() - started
            self.budget = min(int(BATCH_SECONDS * self._recent_tokens / self._recent_seconds), self.most_tokens)
        return outputs
