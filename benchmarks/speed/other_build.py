"""Time this checkout against another build of ours, in turns: an earlier checkout, or the wheel under Wine."""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from roberta_kernels.library import PRECISIONS

from .options import INFERENCE, TRAINING
from .rounds import PAUSE_SECONDS
from .worker import OFFICIAL, ROOT, TUNED_ALLOCATOR, Worker
from .works import PRETRAINING, Work, Works


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.other_build", description=__doc__)
    parser.add_argument("--checkout", type=Path, default=ROOT, help="the other's folder, with its kernels compiled")
    parser.add_argument("--python", default=sys.executable, help="the other's interpreter")
    parser.add_argument("--only", nargs="+", choices=[*INFERENCE, "paragraphs", *TRAINING], default=INFERENCE)
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--other-precision", choices=PRECISIONS, help="default: the same")
    parser.add_argument("--model", help=f"for inference without torch (default: {OFFICIAL})")
    parser.add_argument("--torch", choices=["before", "after"], help="run a frozen model, and import torch then")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--processes", type=int, default=1, help="how many of each run at once")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--text", type=Path, help="English prose in UTF-8 (default: Python's documentation)")
    parser.add_argument("--mrpc", type=Path, help="MRPC's train.tsv")
    return parser.parse_args()


def started(options: argparse.Namespace, work: Work, python: str, checkout: Path, precision: str) -> Worker:
    settings: dict[str, Any] = {"precision": precision, "threads": options.threads}
    in_torch = {**settings, "device": "cpu", "ours": True}
    if work.head:
        makers = [("torch_models.Step", {**in_torch, "head": work.head, "size": work.size})]
    else:
        native = "runtimes.native_engine", settings | ({"model": options.model} if options.model else {})
        frozen = "torch_models.encoder", {**in_torch, "frozen": True}
        makers = {None: [native], "before": [frozen], "after": [native, frozen]}[options.torch]
    worker = Worker(python, TUNED_ALLOCATOR, makers[0][0], checkout=checkout, **makers[0][1])
    for maker in makers[1:]:
        worker.ask("start", *maker)
    return worker


def seconds(workers: list[Worker], batches: list[Any]) -> float:
    time.sleep(PAUSE_SECONDS)
    with ThreadPoolExecutor(len(workers)) as pool:
        return float(max(pool.map(lambda worker: worker.ask("seconds", batches), workers)))


def main() -> None:
    options = parse()
    works = Works(options.text, options.rounds, options.model or OFFICIAL)
    sides = [
        (sys.executable, ROOT, options.precision),
        (options.python, options.checkout, options.other_precision or options.precision),
    ]
    with ExitStack() as stack:
        teams: list[list[Worker]] = []
        for name in options.only:
            if name in TRAINING:
                work = works.mrpc(options.mrpc) if name == "mrpc" else works.pretraining(*PRETRAINING[name])
            else:
                work = getattr(works, name)()
            if work.head or not teams:
                stack.close()
                teams = [
                    [stack.enter_context(started(options, work, *x)) for _ in range(options.processes)] for x in sides
                ]
            for team in teams:
                seconds(team, work.warm_up)
            times = []
            for number, turn in enumerate(work.turns):
                order = -1 if number % 2 else 1
                times.append([seconds(team, turn) for team in teams[::order]][::order])
            leads, ours = [theirs / mine for mine, theirs in times], statistics.median(x[0] for x in times)
            lead = f"{statistics.median(leads):.3f}x the other's rate ({min(leads):.2f} to {max(leads):.2f})"
            print(
                f"{work.title}: {lead}, {ours:.3f} s a turn",
                flush=True,
            )


if __name__ == "__main__":
    main()
