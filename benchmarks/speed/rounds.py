"""Running contenders in turns, so that a noisy machine slows them alike."""

import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .matrix_peak import operations_a_second
from .worker import Worker
from .works import Work, real_tokens

# The largest relative distance from our fp32 hidden states. An int8 peer may be far off, and the table shows how far.
OUTPUT_LIMITS = {"fp32": 1e-4, "bf16": 0.1, "int16": 2e-3, "int8": 0.7}
# Losses start equal, and then differ by their dropout masks.
FIRST_LOSS_LIMIT, LAST_LOSS_LIMIT = 1e-5, 0.05
# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.15


@dataclass(frozen=True)
class Entry:
    tokens_a_second: list[float]  # One for each round.
    operations_a_second: float
    peak_bytes: int
    distance: float


@dataclass(frozen=True)
class Comparison:
    title: str
    training: bool
    precision: str
    matrix_peak: float
    entries: dict[str, Entry]
    conditions: Sequence[str] = ()

    def speedups(self, name: str, peer: str) -> list[float]:
        rates = zip(self.entries[name].tokens_a_second, self.entries[peer].tokens_a_second, strict=True)
        return [mine / theirs for mine, theirs in rates]

    def best_peer(self) -> str | None:
        peers = [name for name in self.entries if not name.startswith("ours")]
        return min(peers, key=lambda peer: statistics.median(self.speedups(self.champion(), peer)), default=None)

    def champion(self) -> str:
        """The native engine where it runs, since that is what the commands use."""
        return next(name for name in ("ours, native engine", "ours, frozen", *self.entries) if name in self.entries)


def compare(work: Work, precision: str, device: str, workers: dict[str, Worker], reference: Worker) -> Comparison:
    limit = FIRST_LOSS_LIMIT if work.head else OUTPUT_LIMITS[precision]
    distances = _checked(work, workers, reference, limit)
    for worker in workers.values():
        worker.ask("seconds", work.warm_up if work.head else work.warm_up[1:])  # The check ran the first.
    seconds: dict[str, list[float]] = {name: [] for name in workers}
    peak, names = 0.0, list(workers)
    for number, turn in enumerate(work.turns):
        peak = max(peak, operations_a_second(precision, torch.device(device)))
        for name in names[::-1] if number % 2 else names:
            time.sleep(PAUSE_SECONDS)
            seconds[name].append(workers[name].ask("seconds", turn))
    peaks = {name: worker.ask("peak_bytes") for name, worker in workers.items()}
    if work.head:
        _checked(work, workers, reference, LAST_LOSS_LIMIT)
    entries = {
        name: Entry(
            [real_tokens(turn) / taken for turn, taken in zip(work.turns, times, strict=True)],
            statistics.median(work.operations(turn) / taken for turn, taken in zip(work.turns, times, strict=True)),
            peaks[name],
            distances[name],
        )
        for name, times in seconds.items()
    }
    return Comparison(work.title, bool(work.head), precision, peak, entries)


def _checked(work: Work, workers: dict[str, Worker], reference: Worker, limit: float) -> dict[str, float]:
    expected, distances = reference.ask("output", work.warm_up[0]), {}
    for name, worker in workers.items():
        output = expected if worker is reference else worker.ask("output", work.warm_up[0])
        distances[name] = float(np.linalg.norm(output - expected) / np.linalg.norm(expected))
        allowed = OUTPUT_LIMITS["int16"] if name.endswith("int16") and not work.head else limit
        if not distances[name] <= allowed:
            sys.exit(f"error: on {work.title}, {name} is off by {distances[name]:.2g}, and the limit is {allowed}.")
    return distances
