"""Time `serve` against Infinity and a stock pipeline, on the loopback interface. `make bench-serving` runs this."""

import argparse
import random
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np
import psutil
from transformers import AutoTokenizer, RobertaForSequenceClassification, set_seed

from benchmarks.arguments import at_least
from trainer_scripts import Predictor

from .servers import Server, contenders, running

BARE = "Predictor, without HTTP"
# Infinity optimises a Hub model's graph so, and fails to for a folder's.
TO_ONNX = """
import sys
from optimum.onnxruntime import OptimizationConfig, ORTModelForSequenceClassification, ORTOptimizer
model = ORTModelForSequenceClassification.from_pretrained(sys.argv[1], export=True)
ORTOptimizer.from_pretrained(model).optimize(OptimizationConfig(optimization_level=99), sys.argv[1] + "/onnx")
"""


def load(server: Server, texts: list[str], clients: int) -> tuple[float, list[float]]:
    """Each client asks again as soon as it is answered. Returns the seconds in all, and those of each request."""
    waiting = SimpleQueue[str]()
    for text in texts:
        waiting.put(text)

    def client(_: int) -> list[float]:
        seconds = []
        with closing(server.connect()) as connection, suppress(Empty):
            while True:
                text, started = waiting.get_nowait(), time.perf_counter()
                server.ask(connection, text)
                seconds.append(time.perf_counter() - started)
        return seconds

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        each = [x for seconds in pool.map(client, range(clients)) for x in seconds]
    return time.perf_counter() - started, each


def bare(predictor: Predictor, texts: list[str], clients: int) -> tuple[float, list[float]]:
    each = []
    for batch in [[text] for text in texts] if clients == 1 else [texts]:
        started = time.perf_counter()
        predictor.predict(batch)
        each.append(time.perf_counter() - started)
    return sum(each), each if clients == 1 else []


def compare(predictor: Predictor, servers: dict[str, Server], rounds: list[list[str]], clients: int) -> None:
    names = [BARE, *servers]
    rates, waits = ({name: list[float]() for name in names} for _ in range(2))
    for number, texts in enumerate(rounds):
        for name in names[:: -1 if number % 2 else 1]:
            time.sleep(0.5)  # The last contender's threads spin for a while.
            seconds, each = bare(predictor, texts, clients) if name == BARE else load(servers[name], texts, clients)
            rates[name].append(len(texts) / seconds)
            waits[name] += each
    for name in names:
        leads = np.divide(rates["ours"], rates[name])
        times = [f"{1000 * np.percentile(waits[name], share):,.1f}" if waits[name] else "" for share in (50, 99)]
        cells = [clients, name, f"{statistics.median(rates[name]):.1f}", *times]
        print(
            "", *cells, f"{np.median(leads):.2f}x ({leads.min():.2f} to {leads.max():.2f})", "", sep=" | ", flush=True
        )


def memory(server: Server, texts: list[str], requests: int) -> str:
    words, sizes = " ".join(texts).split(), []
    for _ in range(10):
        load(server, [" ".join(random.sample(words, random.randint(1, 400))) for _ in range(requests // 10)], 32)
        sizes.append(f"{psutil.Process(server.pid).memory_info().rss / 1e6:,.0f}")
    return f"resident MB after each {requests // 10:,} requests of random length: {'; '.join(sizes)}"


def with_a_head(folder: Path) -> Path:
    """A random head costs what a trained one does."""
    if not folder.exists():
        set_seed(0)
        labels = {"id2label": {0: "negative", 1: "positive"}, "label2id": {"negative": 0, "positive": 1}}
        RobertaForSequenceClassification.from_pretrained("FacebookAI/roberta-base", **labels).save_pretrained(folder)
        AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("sentences", type=Path, help="a text on each line, in UTF-8")
    parser.add_argument("--model", type=Path, help="a plain `roberta` classifier (default: roberta-base)")
    parser.add_argument("--infinity", type=Path, metavar="PROGRAM", help="`infinity_emb`, in its own environment")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16", "int8"], help="ours alone")
    parser.add_argument("--requests", type=at_least(32), default=192, help="in a round of 32 clients (default: 192)")
    parser.add_argument("--rounds", type=at_least(1), default=4)
    parser.add_argument("--memory", type=at_least(10), metavar="N", help="only follow our memory over N requests")
    parser.add_argument("--out", type=Path, default=Path("build/bench-serving"), help="for models and logs")
    options = parser.parse_args()
    random.seed(0)
    options.out.mkdir(parents=True, exist_ok=True)
    texts = list(filter(str.strip, options.sentences.read_text(encoding="utf-8").splitlines()))
    model = (options.model or with_a_head(options.out / "model")).absolute()
    starts = contenders(model, options.infinity, options.precision)
    if options.memory:
        with running(starts["ours"], options.out) as server:
            return print(memory(server, texts, options.memory))
    if options.infinity and not (model / "onnx").exists():
        subprocess.run([options.infinity.with_name("python"), "-c", TO_ONNX, model], check=True)
    predictor = Predictor.from_pretrained(model, device="cpu", precision=options.precision)
    with ExitStack() as stack:
        servers = {name: stack.enter_context(running(start, options.out)) for name, start in starts.items()}
        for name, server in servers.items():
            load(server, texts[:32], 32)
            distance = abs(server.ask(server.connect(), texts[0]) - predictor.predict(texts[:1])[0].probability)
            if options.precision == "fp32" and distance > 1e-3:
                raise SystemExit(f"error: {name} gives another answer, off by {distance:.2g}.")
        print(
            "| clients | server | requests a second | median ms | 99th percentile | our lead |\n" + "| --- " * 6 + "|"
        )
        for clients, count in [(32, options.requests), (1, options.requests // 6)]:
            compare(predictor, servers, [random.choices(texts, k=count) for _ in range(options.rounds)], clients)
    return None


if __name__ == "__main__":
    main()
