"""MiniLM from texts to vectors or to scores, against other libraries. `make bench-embedding` runs this."""

import argparse
import csv
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from trainer_scripts.machine import threads

from ..arguments import at_least
from ..speed.worker import TUNED_ALLOCATOR, Worker
from .contenders import EMBEDDER, RERANKER

OURS, IN_INT16 = "roberta-repro", "roberta-repro, int16"
PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "fastembed": ("fastembed", {}),
    "ST, torch": ("sentence_transformers", {"backend": "torch"}),
    "ST, ONNX": ("sentence_transformers", {"backend": "onnx"}),
    "ST, OpenVINO": ("sentence_transformers", {"backend": "openvino"}),
    "OpenVINO, two streams": ("openvino_streams", {}),
    "CTranslate2": ("ctranslate2", {}),
}
# Each peer gets the best of these batch sizes, which hold from about 128 to 2,048 tokens.
SENTENCES_AT_ONCE, PARAGRAPHS_AT_ONCE = (8, 16, 32, 64, 128), (1, 2, 4, 8, 16)
TUNING_BATCHES = 2  # Of the largest size.
MOST_DISTANCE = {"fp32": 0.01, "int8": 0.5}  # From our results, as a share of their size.
QUERY = "Who lived in the old house by the river?"
Calls = list[list[Any]]  # The inputs of each.
Work = tuple[Calls, tuple[int, ...]]  # With the batch sizes to choose from.


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedding", description=__doc__)
    parser.add_argument("stsb", type=argparse.FileType(encoding="utf-8"), help="STS-B's dev.tsv, for its sentences")
    parser.add_argument("prose", type=argparse.FileType(encoding="utf-8"), help="a novel, for its paragraphs")
    parser.add_argument("--peers", metavar="PYTHON", help="the peers' interpreter (default: time ours alone)")
    parser.add_argument("--rounds", type=at_least(1), default=3)
    parser.add_argument("--out", type=Path, default=Path("build/embedding"), help="it keeps the converted models")
    return parser.parse_args()


def started(stack: ExitStack, options: argparse.Namespace, name: str, precision: str) -> dict[str, Worker]:
    common: dict[str, Any] = {
        "name": name,
        "precision": precision,
        "threads": threads(),
        "folder": options.out.absolute() / name,
    }
    makers = {OURS: ("ours", {}), **(PEERS if options.peers else {})}
    if precision == "int8":
        makers.pop("ST, torch", None)
    else:
        makers[IN_INT16] = "ours", {"precision": "int16"}
    return {
        title: stack.enter_context(
            Worker(
                sys.executable if title.startswith(OURS) else options.peers,
                TUNED_ALLOCATOR,
                f".embedding.contenders.{maker}",
                **(common | own),
            )
        )
        for title, (maker, own) in makers.items()
    }


def best_batch_size(worker: Worker, inputs: list[Any], sizes: tuple[int, ...]) -> int:
    """By the time for a part of the inputs. It is cut from their sorted middle, and so has as little padding as all."""
    count = TUNING_BATCHES * max(sizes)
    part = sorted(inputs, key=lambda x: len(str(x)))[max(0, len(inputs) - count) // 2 :][:count]
    return min(sizes, key=lambda size: min(worker.ask("seconds", [(part, size)]) for _ in range(2)))


def compared(workers: dict[str, Worker], work: Work, precision: str, rounds: int) -> dict[str, list[float]]:
    """Each contender's seconds for a call, round by round. They take turns."""
    (calls, sizes), batches = work, {}
    first = calls[0][:40], sizes[-1]
    wanted, seconds = workers[OURS].ask("result", first), {title: list[float]() for title in workers}
    for title, worker in workers.items():
        if np.linalg.norm(worker.ask("result", first) - wanted) > MOST_DISTANCE[precision] * np.linalg.norm(wanted):
            sys.exit(f"error: {title} gives other results than ours in {precision}, so it does another job.")
        size = 0 if title.startswith(OURS) else best_batch_size(worker, calls[0], sizes)
        batches[title] = [(inputs, size) for inputs in calls]
        worker.ask("seconds", batches[title][1:10])
    for _ in range(rounds):
        for title, worker in workers.items():
            time.sleep(0.3)  # The last contender's threads spin for a while.
            seconds[title].append(worker.ask("seconds", batches[title]) / len(calls))
    return seconds


def main(options: argparse.Namespace) -> None:
    rows = list(csv.DictReader(options.stsb, delimiter="\t", quoting=csv.QUOTE_NONE))
    sentences = [row[side] for row in rows for side in ("sentence1", "sentence2")]
    words, lengths = options.prose.read().split(), np.random.default_rng(0).integers(40, 160, 500)
    paragraphs = [" ".join(words[end - length : end]) for length, end in zip(lengths, lengths.cumsum(), strict=True)]
    pairs = [(QUERY, paragraph) for paragraph in paragraphs[:50]]
    works: dict[str, dict[str, Work]] = {
        EMBEDDER: {
            "one query": ([[sentence] for sentence in sentences[::15]], (1,)),
            "2,000 sentences": ([sentences[:2000]], SENTENCES_AT_ONCE),
            "500 paragraphs": ([paragraphs], PARAGRAPHS_AT_ONCE),
        },
        RERANKER: {"reranking 50 paragraphs": ([pairs], PARAGRAPHS_AT_ONCE)},
    }
    for name, sample in [(EMBEDDER, sentences[-48:] + paragraphs[-16:]), (RERANKER, pairs[-32:])]:
        if options.peers and not (folder := options.out.absolute() / name).joinpath("ctranslate2").exists():
            with Worker(
                options.peers, {}, ".embedding.contenders.convert", name=name, folder=folder, calibration=sample
            ):
                pass
    for precision in ("fp32", "int8"):
        for name, by_title in works.items():
            with ExitStack() as stack:
                workers, leads = started(stack, options, name, precision), []
                for title, work in by_title.items():
                    seconds = compared(workers, work, precision, options.rounds)
                    times = "; ".join(f"{who} {1000 * median(each):,.1f}" for who, each in seconds.items())
                    ours = seconds.pop(OURS)
                    seconds.pop(IN_INT16, None)
                    best = min(seconds.values(), key=median, default=ours)
                    leads.append(median(theirs / own for theirs, own in zip(best, ours, strict=True)))
                    print(f"{precision}, {title}: our lead is {leads[-1]:.2f}x. In ms: {times}", flush=True)
                if name == EMBEDDER:
                    vectors = workers[OURS].ask("result", (sentences, 0))
                    score = spearmanr((vectors[::2] * vectors[1::2]).sum(1), [float(row["score"]) for row in rows])
                    print(
                        f"{precision}: mean lead {geometric_mean(leads):.2f}x, Spearman {score.statistic:.4f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main(parse())
