"""Race our model against its peers, on Linux. `make bench` builds the peers' environment and runs this."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from tokenization.errors import InputError
from trainer_scripts.hardware import choose_device, has_bf16

from .race import Entry, Race, race
from .report import draw, table
from .worker import TUNED_ALLOCATOR, Worker
from .works import Works

INFERENCE = ("mixed", "sorted", "sentence", "long")
PRETRAINING = {"base": ("base", 4, 512), "small": ("small", 32, 128)}
WORKS = (*INFERENCE, *PRETRAINING, "mrpc", "memory")
PRECISIONS = ("fp32", "bf16", "int8")
# The function that makes each, and the precisions that it has on a CPU.
RUNTIMES = {
    "ONNX Runtime": ("runtimes.onnx_runtime", ("fp32", "int8")),
    "OpenVINO": ("runtimes.openvino", PRECISIONS),
    "CTranslate2": ("runtimes.ctranslate2", ("fp32", "int8")),
}
STEPS: dict[str, dict[str, Any]] = {"ours": {"ours": True}, "stock": {}, "stock, compiled": {"compiled": True}}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--text", type=Path, help="English prose in UTF-8 (default: Python's documentation)")
    parser.add_argument("--mrpc", type=Path, help="MRPC's train.tsv, without which fine-tuning is left out")
    parser.add_argument("--peers", metavar="PYTHON", help="the peers' interpreter (default: race stock alone)")
    parser.add_argument("--only", nargs="*", choices=WORKS, default=WORKS, help="with none, only draw the results")
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, help="default: all that the device has")
    parser.add_argument("--device", default="cpu", help="on any other than cpu, the only peer is stock")
    parser.add_argument("--allocator", choices=["tuned", "system"], default="tuned", help="for every contender")
    parser.add_argument("--no-compiled", action="store_true", help="leave compiled stock out, and its long start")
    parser.add_argument("--rounds", type=int, choices=range(1, 33), default=4, metavar="N", help="default: 4")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="a race replaces its last result here")
    options = parser.parse_args()
    for file in (options.text, options.mrpc, options.peers):
        if file and not Path(file).is_file():
            parser.error(f"{file} is not a file")
    return options


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.works, device = options, Works(options.text, options.rounds), choose_device(options.device)
        offered = {"fp32": True, "bf16": has_bf16(device), "int8": device.type == "cpu"}
        self.precisions = options.precision or [name for name in PRECISIONS if offered[name]]
        self.environment = TUNED_ALLOCATOR if options.allocator == "tuned" else {}
        self.peers = str(Path(options.peers).absolute()) if options.peers and device.type == "cpu" else None
        self.threads, self.models = torch.get_num_threads(), options.out.absolute() / "models"

    def inference(self, precision: str) -> Iterator[tuple[str, Race]]:
        if not (names := [name for name in INFERENCE if name in self.options.only]):
            return
        if self.peers:
            with Worker(self.peers, {}, "conversion.convert", models=self.models, calibration=self.works.calibration()):
                pass
        with ExitStack() as stack:

            def start(python: str, maker: str, precision: str = precision, **settings: Any) -> Worker:
                worker = Worker(python, self.environment, maker, precision=precision, threads=self.threads, **settings)
                return stack.enter_context(worker)

            ours, device = (sys.executable, "torch_models.encoder"), self.options.device
            workers = {"ours, frozen": start(*ours, device=device, ours=True, frozen=True)}
            if precision != "int8":
                workers["ours"] = start(*ours, device=device, ours=True)
                workers["stock"] = start(self.peers or sys.executable, "torch_models.encoder", device=device)
            for name, (maker, precisions) in RUNTIMES.items():
                if self.peers and precision in precisions:
                    workers[name] = start(self.peers, maker, models=self.models)
            reference = workers["ours"] if precision == "fp32" else start(*ours, "fp32", device=device, ours=True)
            for name in names:
                yield name, race(getattr(self.works, name)(), precision, device, workers, reference)

    def training(self, precision: str) -> Iterator[tuple[str, Race]]:
        works = {name: self.works.pretraining(*shape) for name, shape in PRETRAINING.items()}
        if self.options.mrpc:
            works["mrpc"] = self.works.mrpc(self.options.mrpc)
        for name in (name for name in works if name in self.options.only):
            with ExitStack() as stack:
                shape = {"head": works[name].head, "size": works[name].size}
                workers = {
                    contender: stack.enter_context(self._stepper(self.environment, precision, **shape, **settings))
                    for contender, settings in STEPS.items()
                    if not (settings.get("compiled") and self.options.no_compiled)
                }
                yield name, race(works[name], precision, self.options.device, workers, workers["ours"])

    def memory(self, precision: str) -> dict[str, float]:
        """One at a time, since stock alone takes 20 GB. The short step first gives the optimizer its state."""
        peaks = {}
        for name in ("ours", "stock"):
            with self._stepper({}, precision, head="ForMaskedLM", size="base", **STEPS[name]) as worker:
                for shape in ((1, 64), (16, 512)):
                    worker.ask("seconds", self.works.pretraining("base", *shape).warm_up)
                peaks[name] = round(worker.ask("peak_bytes") / 1e9, 2)
        return peaks

    def _stepper(self, environment: dict[str, str], precision: str, **settings: Any) -> Worker:
        common = {"device": self.options.device, "precision": precision, "threads": self.threads}
        return Worker(sys.executable, environment, "torch_models.Step", **common, **settings)


def run(options: argparse.Namespace) -> None:
    benchmark = Benchmark(options)
    if options.mrpc:
        benchmark.works.mrpc(options.mrpc)  # So that a wrong file is refused at once.
    options.out.mkdir(parents=True, exist_ok=True)
    for precision in benchmark.precisions:
        for races in (benchmark.inference(precision), () if precision == "int8" else benchmark.training(precision)):
            for name, result in races:
                (options.out / f"{name}-{precision}.json").write_text(json.dumps(asdict(result)))
                print(table([result]), file=sys.stderr, flush=True)
        if "memory" in options.only and precision != "int8":
            print(f"Peak GB of a step of base, 16 x 512, {precision}: {benchmark.memory(precision)}\n", flush=True)

    order = [(name, precision) for names in (INFERENCE, WORKS[4:]) for precision in PRECISIONS for name in names]
    files = [file for name, precision in order if (file := options.out / f"{name}-{precision}.json").exists()]
    if results := [_stored(file) for file in files]:
        (options.out / "speed.md").write_text(table(results))
        draw(results, options.out / "speed.png")
        print(table(results))


def _stored(file: Path) -> Race:
    fields = json.loads(file.read_text())
    return Race(**{**fields, "entries": {name: Entry(**entry) for name, entry in fields["entries"].items()}})


if __name__ == "__main__":
    try:
        run(parse())
    except (InputError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
