"""Run `pretrain`, and report the share of its training time that goes to the bare step.

    python benchmarks/pretrain_overhead.py CORPUS --out DIR --minutes 3

The bare step is forward, backward and the optimizer. The rest is masking, loading, clipping, logging, held-out scoring
and checkpoints. Both are clocked in one run, so that a noisy machine slows them alike.
"""

import functools
import json
import resource
import sys
import time
from collections import defaultdict
from typing import Any

from trainer_scripts.cli import main
from trainer_scripts.cli.process import use_huge_pages

seconds: dict[str, float] = defaultdict(float)


def clock(owner: Any, method: str, name: str) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter()
        try:
            return original(*args, **kwargs)
        finally:
            seconds[name] += time.perf_counter() - started

    setattr(owner, method, timed)


def measure() -> None:
    use_huge_pages()
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    from trainer_scripts.runs.trainer import GuardedTrainer

    clock(GuardedTrainer, "train", "all")
    clock(GuardedTrainer, "compute_loss", "bare step")
    clock(Accelerator, "backward", "bare step")
    clock(AcceleratedOptimizer, "step", "bare step")
    clock(GuardedTrainer, "get_batch_samples", "masking and loading")
    clock(Accelerator, "clip_grad_norm_", "clipping")
    clock(GuardedTrainer, "evaluate", "held-out scoring")
    try:
        main(["pretrain", *sys.argv[1:]])
    finally:
        if total := seconds.pop("all", 0):
            shares = {name: round(taken / total, 3) for name, taken in seconds.items()}
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(json.dumps({"seconds": round(total), **shares, "peak_gb": round(peak, 2)}))


if __name__ == "__main__":
    measure()
