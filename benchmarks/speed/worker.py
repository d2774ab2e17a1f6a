"""One contender in a process of its own, so that its libraries, threads and memory are its own.

This file runs in the peers' environment too, so it imports nothing of ours.
"""

import importlib
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

ROOT = Path(__file__).parents[2]
OFFICIAL = "FacebookAI/roberta-base"
Batch = dict[str, np.ndarray]
Run = Callable[[Batch], Any]

QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
NO_TELEMETRY = dict.fromkeys(
    ["HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI"], "1"
)
# What our commands do for themselves, given to every contender alike: keep freed memory, in huge pages.
TUNED_ALLOCATOR = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**62}:glibc.malloc.hugetlb=1",
    "THP_MEM_ALLOC_ENABLE": "1",
}


class Worker:
    """The benchmark's end of the pipe. `maker` names a function, as module.function, that returns a `Run`."""

    def __init__(
        self, python: str, environment: dict[str, str], maker: str, checkout: Path = ROOT, **settings: Any
    ) -> None:
        self.maker = maker
        self.process = subprocess.Popen(
            [python, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=checkout,
            env={**os.environ, **QUIET, **NO_TELEMETRY, **environment},
        )
        self.ask("start", maker, settings)

    def ask(self, *request: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            sys.exit(f"error: {self.maker} stopped with code {self.process.wait()}. If it was killed, free memory.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()


class _Contender:
    def start(self, maker: str, settings: dict[str, Any]) -> None:
        module, function = maker.rsplit(".", 1)
        self.run = getattr(importlib.import_module(f".{module}", __package__), function)(**settings)

    def seconds(self, batches: list[Batch]) -> float:
        started = time.perf_counter()
        for batch in batches:
            self.run(batch)
        return time.perf_counter() - started

    def output(self, batch: Batch) -> np.ndarray:
        """Hidden states at the real tokens or, in training, the loss without dropout."""
        if "labels" in batch:
            return np.array(self.run.loss(batch))
        states = self.run(batch)
        return np.asarray(states.float().cpu() if hasattr(states, "cpu") else states)[batch["attention_mask"] == 1]

    def result(self, batch: Any) -> np.ndarray:
        return np.asarray(self.run(batch))

    def peak_bytes(self) -> int:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            return int(torch.cuda.max_memory_allocated())
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _serve() -> None:
    answers, contender = os.fdopen(os.dup(1), "wb"), _Contender()
    os.dup2(2, 1)  # Libraries print.
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        method, *arguments = pickle.load(requests)
        pickle.dump(getattr(contender, method)(*arguments), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
