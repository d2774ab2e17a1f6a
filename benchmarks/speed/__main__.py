"""Race our model against its peers, on Linux. `make bench` builds the peers' environment and runs this."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import torch

from tokenization.errors import InputError
from trainer_scripts.results import say

from .options import INFERENCE, PRECISIONS, conditions, parse
from .race import Race, race
from .results import Results
from .worker import TUNED_ALLOCATOR, Worker
from .works import Works

PRETRAINING = {"base": ("base", 4, 512), "small": ("small", 32, 128)}
# The function that makes each, and the precisions that it has on a CPU.
RUNTIMES = {
    "ONNX Runtime": ("runtimes.onnx_runtime", ("fp32", "int8")),
    "OpenVINO": ("runtimes.openvino", PRECISIONS),
    "CTranslate2": ("runtimes.ctranslate2", ("fp32", "int8")),
}
STEPS: dict[str, dict[str, Any]] = {"ours": {"ours": True}, "stock": {}, "stock, compiled": {"compiled": True}}
# Stock at 16 x 512 takes this much, and so do all three contenders together at 4 x 512.
NEEDED_GB = {"memory": 21, "base": 21}
COMPILED_GB = {"base": 8}


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.works = options, Works(options.text, options.rounds)
        self.steps = {name: self.works.pretraining(*shape) for name, shape in PRETRAINING.items()}
        if options.mrpc:
            self.steps["mrpc"] = self.works.mrpc(options.mrpc)
        self.environment = TUNED_ALLOCATOR if options.allocator == "tuned" else {}
        self.peers = str(Path(options.peers).absolute()) if options.peers else None
        self.threads, self.models = torch.get_num_threads(), options.out.absolute() / "models"
        self.torch_settings = {"device": options.device, "onednn": not options.no_onednn}

    def inference(self, precision: str) -> Iterator[tuple[str, Race]]:
        if not (names := [name for name in INFERENCE if name in self.options.only]):
            return
        say(f"Starting the contenders for inference in {precision}.")
        if self.peers:
            with Worker(self.peers, {}, "conversion.convert", models=self.models, calibration=self.works.calibration()):
                pass
        with ExitStack() as stack:

            def start(python: str, maker: str, precision: str = precision, **settings: Any) -> Worker:
                worker = Worker(python, self.environment, maker, precision=precision, threads=self.threads, **settings)
                return stack.enter_context(worker)

            ours, common = (sys.executable, "torch_models.encoder"), self.torch_settings
            workers = {"ours, frozen": start(*ours, precision, **common, ours=True, frozen=True)}
            if precision != "int8":
                workers["ours"] = start(*ours, precision, **common, ours=True)
                workers["stock"] = start(self.peers or sys.executable, "torch_models.encoder", precision, **common)
            for name, (maker, precisions) in RUNTIMES.items():
                if self.peers and precision in precisions:
                    workers[name] = start(self.peers, maker, models=self.models)
            reference = workers["ours"] if precision == "fp32" else start(*ours, "fp32", **common, ours=True)
            for name in names:
                yield name, race(getattr(self.works, name)(), precision, self.options.device, workers, reference)

    def training(self, precision: str) -> Iterator[tuple[str, Race]]:
        for name, work in self.steps.items():
            if not self.runs(name):
                continue
            say(f"Starting the contenders for {work.title}, {precision}.")
            with ExitStack() as stack:
                shape = {"head": work.head, "size": work.size}
                workers = {
                    contender: stack.enter_context(self._stepper(self.environment, precision, **shape, **settings))
                    for contender, settings in STEPS.items()
                    if not (settings.get("compiled") and self.options.no_compiled)
                }
                yield name, race(work, precision, self.options.device, workers, workers["ours"])

    def peak_bytes(self, precision: str) -> dict[str, int]:
        """One contender at a time, with the system's allocator. The short step first gives the optimizer its state."""
        peaks = {}
        for name in ("ours", "stock"):
            with self._stepper({}, precision, head="ForMaskedLM", size="base", **STEPS[name]) as worker:
                for shape in ((1, 64), (16, 512)):
                    worker.ask("seconds", self.works.pretraining("base", *shape).warm_up)
                peaks[name] = worker.ask("peak_bytes")
        return peaks

    def runs(self, name: str) -> bool:
        """Whether this work was asked for, and fits in memory."""
        if name not in self.options.only:
            return False
        needed, free = NEEDED_GB.get(name, 0), psutil.virtual_memory().available / 1e9
        needed -= COMPILED_GB.get(name, 0) if self.options.no_compiled else 0
        if self.options.device == "cpu" and needed > free:
            say(f"warning: the work '{name}' is left out, since it needs {needed} GB and {free:.0f} are free.")
            return False
        return True

    def _stepper(self, environment: dict[str, str], precision: str, **settings: Any) -> Worker:
        common = {"precision": precision, "threads": self.threads, **self.torch_settings}
        return Worker(sys.executable, environment, "torch_models.Step", **common, **settings)


def run(options: argparse.Namespace) -> None:
    benchmark, results = Benchmark(options), Results(options.out, conditions(options))
    for precision in options.precision:
        for name, result in benchmark.inference(precision):
            say(results.add_race(name, result))
        if precision == "int8":
            continue
        for name, result in benchmark.training(precision):
            say(results.add_race(name, result))
        if benchmark.runs("memory"):
            say(results.add_memory("a step of base, 16 x 512", precision, benchmark.peak_bytes(precision)))
    print(results.publish())


if __name__ == "__main__":
    try:
        run(parse())
    except (InputError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The finished races are stored: name the others with --only.")
