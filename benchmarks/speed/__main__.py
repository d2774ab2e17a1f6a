"""Time our model against its peers, on Linux. `make bench` builds the peers' environment and runs this."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import psutil
import torch

from tokenization.errors import InputError

from .options import AVX2_ONLY, INFERENCE, PRECISIONS, conditions, parse
from .results import Results
from .rounds import Comparison, compare
from .worker import TUNED_ALLOCATOR, Worker
from .works import PRETRAINING, Works

# The function that makes each, and the precisions that it has on a CPU.
RUNTIMES = {
    "ONNX Runtime": ("runtimes.onnx_runtime", ("fp32", "int8")),
    "OpenVINO": ("runtimes.openvino", PRECISIONS),
    "OpenVINO, two streams": ("runtimes.openvino_streams", PRECISIONS),
    "CTranslate2": ("runtimes.ctranslate2", ("fp32", "int8")),
}
STEPS: dict[str, dict[str, Any]] = {"ours": {"ours": True}, "stock": {}, "stock, compiled": {"compiled": True}}
# What stock takes at 16 x 512, and all the contenders together at 4 x 512.
NEEDED_GB = {"memory": 21, "base": 25}
COMPILED_GB = {"base": 8}


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.works = options, Works(options.text, options.rounds)
        self.steps = {name: self.works.pretraining(*shape) for name, shape in PRETRAINING.items()}
        if options.mrpc:
            self.steps["mrpc"] = self.works.mrpc(options.mrpc)
        self.environment = TUNED_ALLOCATOR if options.allocator == "tuned" else {}
        self.peers = str(Path(options.peers).absolute()) if options.peers else None
        self.threads = torch.get_num_threads()
        self.trainers = {name: x for name, x in STEPS.items() if not (x.get("compiled") and options.no_compiled)}

    def inference(self, precision: str) -> Iterator[tuple[str, Comparison]]:
        if not (names := [name for name in INFERENCE if name in self.options.only]):
            return
        say(f"Starting the contenders for inference in {precision}.")
        with ExitStack() as stack:
            workers = {name: stack.enter_context(start()) for name, start in self._encoders(precision).items()}
            reference = (
                workers["ours"] if precision == "fp32" else stack.enter_context(self._encoders("fp32")["ours"]())
            )
            for name in names:
                yield name, compare(getattr(self.works, name)(), precision, self.options.device, workers, reference)

    def memory_over_shapes(self, precision: str) -> str:
        """One layer is enough, since every layer uses the same scratch memory."""
        peaks = []
        with self._encoders(precision)["ours, frozen"](num_hidden_layers=1) as worker:
            for batches in self.works.shapes():
                for batch in batches:
                    worker.ask("seconds", [batch])
                peaks.append(f"{worker.ask('peak_bytes') / 1e6:,.0f}")
        return f"peak MB of one frozen layer after each 2,500 new shapes: {'; '.join(peaks)}"

    def training(self, precision: str) -> Iterator[tuple[str, Comparison]]:
        for name, work in self.steps.items():
            if not self.runs(name):
                continue
            say(f"Starting the contenders for {work.title}, {precision}.")
            with ExitStack() as stack:
                shape = {"head": work.head, "size": work.size}
                workers = {
                    contender: stack.enter_context(self._stepper(self.environment, precision, **shape, **settings))
                    for contender, settings in self.trainers.items()
                }
                if self._races_int16(precision):
                    stepper = self._stepper(self.environment, "int16", **shape, ours=True)
                    workers["ours, int16"] = stack.enter_context(stepper)
                yield name, compare(work, precision, self.options.device, workers, workers["ours"])

    def memory_of_a_step(self, precision: str) -> str:
        """One contender at a time, with the system's allocator. The short step first gives the optimizer its state."""
        peaks = {}
        for name in ("ours", "stock"):
            with self._stepper({}, precision, head="ForMaskedLM", size="base", **STEPS[name]) as worker:
                for shape in ((1, 64), (16, 512)):
                    worker.ask("seconds", self.works.pretraining("base", *shape).warm_up)
                peaks[name] = worker.ask("peak_bytes")
        return "peak GB in a step of base, 16 x 512: " + ", ".join(f"{name} {x / 1e9:.1f}" for name, x in peaks.items())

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

    def _races_int16(self, precision: str) -> bool:
        """No peer has int16, so it runs beside fp32."""
        return precision == "fp32" and self.options.device == "cpu"

    def _encoders(self, precision: str) -> dict[str, Callable[..., Worker]]:
        def starter(python: str, maker: str, **settings: Any) -> Callable[..., Worker]:
            return partial(
                Worker, python, self.environment, maker, precision=precision, threads=self.threads, **settings
            )

        in_torch = partial(starter, maker="torch_models.encoder", device=self.options.device)
        starters = {"ours, frozen": in_torch(sys.executable, ours=True, frozen=True)}
        if self.options.device == "cpu":
            starters["ours, native engine"] = starter(sys.executable, "runtimes.native_engine")
        if self._races_int16(precision):
            starters["ours, native engine, int16"] = partial(starters["ours, native engine"], precision="int16")
        if precision != "int8":
            starters |= {"ours": in_torch(sys.executable, ours=True), "stock": in_torch(self.peers or sys.executable)}
        if self.peers:
            models = self._converted_models
            for name, (maker, precisions) in RUNTIMES.items():
                if precision in precisions and not (self.options.avx2 and name == "ONNX Runtime"):
                    starters[name] = starter(self.peers, maker, models=models)
        return starters

    @cached_property
    def _converted_models(self) -> Path:
        assert self.peers
        models = self.options.out.absolute() / "models"
        with Worker(self.peers, {}, "conversion.convert", models=models, calibration=self.works.calibration()):
            return models

    def _stepper(self, environment: dict[str, str], precision: str, **settings: Any) -> Worker:
        common = {"precision": precision, "threads": self.threads, "device": self.options.device}
        return Worker(sys.executable, environment, "torch_models.Step", **common, **settings)


say = partial(print, file=sys.stderr, flush=True)


def run(options: argparse.Namespace) -> None:
    if options.avx2:
        os.environ.update(AVX2_ONLY)
    torch.set_num_threads(options.threads or torch.get_num_threads())
    benchmark, results = Benchmark(options), Results(options.out, conditions(options))
    for precision in options.precision:
        for name, result in benchmark.inference(precision):
            say(results.add_comparison(name, result))
        if benchmark.runs("shapes"):
            say(results.add_line("shapes", precision, benchmark.memory_over_shapes(precision)))
        if precision == "int8":
            continue
        for name, result in benchmark.training(precision):
            say(results.add_comparison(name, result))
        if benchmark.runs("memory"):
            say(results.add_line("memory", precision, benchmark.memory_of_a_step(precision)))
    print(results.publish())


if __name__ == "__main__":
    try:
        run(parse())
    except (InputError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The finished comparisons are stored: name the others with --only.")
