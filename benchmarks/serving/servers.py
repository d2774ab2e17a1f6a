"""Starting each contender on the loopback interface, and asking it."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from ..speed.worker import TUNED_ALLOCATOR

NO_TELEMETRY = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_OFFLINE": "1"}
START_SECONDS = 600


@dataclass(frozen=True)
class Contender:
    command: list[Any]  # The port follows.
    path: str = "/predict"
    body: Callable[[str], Any] = lambda text: {"inputs": text, "truncate": True}
    scores: Callable[[Any], Any] = lambda answer: answer


@dataclass(frozen=True)
class Server:
    contender: Contender
    port: int
    pid: int

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=300)

    def ask(self, connection: HTTPConnection, text: str) -> float:
        """The best label's score."""
        body = json.dumps(self.contender.body(text)).encode()
        connection.request("POST", self.contender.path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(
                f"error: {self.contender.command[:3]} answered {response.status}: {response.read()[:200]!r}"
            )
        return float(max(label["score"] for label in self.contender.scores(json.load(response))))


def contenders(model: Path, infinity: Path | None, precision: str) -> dict[str, Contender]:
    ours = [sys.executable, "-m", "trainer_scripts", "serve", model, "--device", "cpu", "--precision", precision]
    found = {"ours": Contender([*ours, "--port"])}
    stock = [sys.executable, "-m", "benchmarks.serving.stock_server", model]
    found["stock pipeline, fp32"] = Contender(stock, body=lambda text: {"inputs": text})
    for engine in ("torch", "optimum") if infinity else ():
        flags = ["--model-id", model, "--engine", engine, "--device", "cpu", "--dtype", "float32", "--no-model-warmup"]
        flags += ["--no-bettertransformer", "--log-level", "error", "--host", "127.0.0.1", "--port"]
        found[f"Infinity, {engine}, fp32"] = Contender(
            [infinity, "v2", *flags], "/classify", lambda text: {"input": [text]}, lambda answer: answer["data"][0]
        )
    return found


@contextmanager
def running(contender: Contender, folder: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | TUNED_ALLOCATOR | NO_TELEMETRY | {"INFINITY_HOME": str(folder / "infinity")}
    with (folder / "servers.log").open("a") as log:
        process = subprocess.Popen([*map(str, contender.command), str(port)], env=environment, stdout=log, stderr=log)
    try:
        server, deadline = Server(contender, port, process.pid), time.monotonic() + START_SECONDS
        while not _is_ready(server):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"error: {contender.command[:3]} did not start. See {log.name}.")
            time.sleep(0.5)
        yield server
    finally:
        process.kill()
        process.wait()


def _is_ready(server: Server) -> bool:
    with suppress(OSError), closing(server.connect()) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
