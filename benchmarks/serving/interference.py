"""How long one sentence waits while `serve` works on the largest requests that it allows."""

import argparse
import json
import statistics
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from socket import SHUT_RDWR
from typing import Any

import psutil

from trainer_scripts.serving.limits import LARGEST_BODY, LARGEST_OPENAI_BODY, MOST_CANDIDATES
from trainer_scripts.settings import MOST_INPUTS

from .__main__ import with_a_head
from .servers import Server, contenders, running

SENTENCE = json.dumps({"inputs": "A fine film, and a short one."}).encode()
WORDS = "some words here and there "
CLIENTS = 8


@dataclass(frozen=True)
class Burden:
    name: str
    path: str
    body: Any


def prose(characters: int) -> str:
    return (WORDS * (characters // len(WORDS) + 1))[:characters]


def classifier_burdens() -> list[Burden]:
    room = LARGEST_BODY - 20_000
    return [
        Burden("32 texts of 62,000 characters", "/predict", {"inputs": [[prose(room // 32)]] * 32}),
        Burden("one word of 2 MB", "/predict", {"inputs": "ab" * (room // 2)}),
        Burden("2,048 texts", "/predict", {"inputs": [[prose(room // MOST_INPUTS)]] * MOST_INPUTS}),
        Burden("660,000 lists in an unused field", "/", {"inputs": [{"text": "a", "x": [[]] * (room // 3)}]}),
        Burden("200,000 tokens to spell", "/tokenize", {"inputs": "1," * 100_000}),
    ]


def language_model_burdens() -> list[Burden]:
    room = LARGEST_OPENAI_BODY - 20_000
    targets = {"targets": [f"zq{number}xj" for number in range(MOST_CANDIDATES // 2)]}
    return [
        Burden("2,048 passages", "/v1/embeddings", {"input": [prose(room // MOST_INPUTS)] * MOST_INPUTS}),
        Burden("2,048 words", "/v1/embeddings", {"input": ["word"] * MOST_INPUTS}),
        Burden("8 MB of token ids", "/v1/embeddings", {"input": [[5] * (room // MOST_INPUTS // 2)] * MOST_INPUTS}),
        Burden("2.6 million empty lists", "/v1/embeddings", {"input": [[]] * (room // 3)}),
        Burden("50 targets of several pieces", "/", {"inputs": f"{prose(2400)}<mask>", "parameters": targets}),
    ]


def waits(server: Server, seconds: float) -> list[float]:
    """Of the sentence, which is sent again a tenth of a second after each answer."""
    found, end = [], time.perf_counter() + seconds
    with closing(server.connect()) as connection:
        while (started := time.perf_counter()) < end:
            connection.request("POST", "/", SENTENCE)
            response = connection.getresponse()
            if (answer := response.read()) and response.status != 200:
                raise SystemExit(f"error: the sentence got {response.status}: {answer[:200]!r}")
            found.append(time.perf_counter() - started)
            time.sleep(0.1)
    return found


def waits_under(burden: Burden, server: Server, seconds: float) -> tuple[list[float], set[int]]:
    """And the statuses that the burden got in that time."""
    content, statuses = json.dumps(burden.body, separators=(",", ":")).encode(), set[int]()
    connections, is_over = [server.connect() for _ in range(CLIENTS)], threading.Event()

    def keep_asking(number: int) -> None:
        with closing(connections[number]) as connection, suppress(OSError, HTTPException):
            while not is_over.is_set():
                connection.request("POST", burden.path, content)
                (response := connection.getresponse()).read()
                statuses.add(response.status)

    clients = [threading.Thread(target=keep_asking, args=(number,)) for number in range(CLIENTS)]
    for client in clients:
        client.start()
    found = waits(server, seconds)
    is_over.set()
    for connection, client in zip(connections, clients, strict=True):
        with suppress(OSError, AttributeError):
            connection.sock.shutdown(SHUT_RDWR)
        client.join()
    return found, statuses


def report(name: str, found: list[float], statuses: set[int], server: Server) -> None:
    times = [f"{1000 * figure:,.0f}" for figure in (statistics.median(found), max(found))]
    answers = ", ".join(map(str, sorted(statuses))) or "none yet"
    resident = f"{psutil.Process(server.pid).memory_info().rss / 1e6:,.0f}"
    print("", name, answers, *times, resident, "", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.interference", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="for each kind of request (default: 10)")
    parser.add_argument("--out", type=Path, default=Path("build/bench-serving"), help="for models and logs")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"| {CLIENTS} clients keep sending | answers | median ms | longest ms | resident MB |\n" + "| --- " * 5 + "|")
    models = [(with_a_head(options.out / "model").absolute(), classifier_burdens())]
    for model, burdens in [*models, (Path("FacebookAI/roberta-base"), language_model_burdens())]:
        with running(contenders(model, None, "fp32")["ours"], options.out) as server:
            report("nothing", waits(server, 2), set(), server)
            for burden in burdens:
                report(f"{burden.name}, to {burden.path}", *waits_under(burden, server, options.seconds), server)
                time.sleep(2)  # For the work that is running to end.


if __name__ == "__main__":
    main()
