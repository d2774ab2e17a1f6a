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

OURS = "roberta-repro"
PEERS: dict[str, tuple[str, dict[str, str]]] = {
    "fastembed": ("fastembed", {}),
    "ST, torch": ("sentence_transformers", {"backend": "torch"}),
    "ST, ONNX": ("sentence_transformers", {"backend": "onnx"}),
    "ST, OpenVINO": ("sentence_transformers", {"backend": "openvino"}),
    "CTranslate2": ("ctranslate2", {}),
}
# About 512 tokens, which suits the runtimes best at base size.
SENTENCES_AT_ONCE, PARAGRAPHS_AT_ONCE = 32, 4
MOST_DISTANCE = {"fp32": 0.01, "int8": 0.5}  # From our results, as a share of their size.
QUERY = "Who lived in the old house by the river?"
Batches = list[tuple[list[Any], int]]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedding", description=__doc__)
    parser.add_argument("stsb", type=argparse.FileType(encoding="utf-8"), help="STS-B's dev.tsv, for its sentences")
    parser.add_argument("prose", type=argparse.FileType(encoding="utf-8"), help="a novel, for its paragraphs")
    parser.add_argument("--peers", metavar="PYTHON", help="the peers' interpreter (default: time ours alone)")
    parser.add_argument("--rounds", type=at_least(1), default=3)
    parser.add_argument("--out", type=Path, default=Path("build/embedding"), help="it keeps the converted models")
    return parser.parse_args()


def started(stack: ExitStack, options: argparse.Namespace, name: str, precision: str) -> dict[str, Worker]:
    common = {"name": name, "precision": precision, "threads": threads(), "folder": options.out.absolute() / name}
    makers = {OURS: ("ours", {}), **(PEERS if options.peers else {})}
    if precision == "int8":
        makers.pop("ST, torch", None)
    return {
        title: stack.enter_context(
            Worker(
                sys.executable if title == OURS else options.peers,
                TUNED_ALLOCATOR,
                f".embedding.contenders.{maker}",
                **common,
                **own,
            )
        )
        for title, (maker, own) in makers.items()
    }


def compared(workers: dict[str, Worker], batches: Batches, precision: str, rounds: int) -> dict[str, list[float]]:
    """Each contender's seconds for a call, round by round. They take turns."""
    first = batches[0][0][:40], batches[0][1]
    wanted, seconds = workers[OURS].ask("result", first), {title: list[float]() for title in workers}
    for title, worker in workers.items():
        if np.linalg.norm(worker.ask("result", first) - wanted) > MOST_DISTANCE[precision] * np.linalg.norm(wanted):
            sys.exit(f"error: {title} gives other results than ours in {precision}, so it does another job.")
        worker.ask("seconds", batches[1:10])
    for _ in range(rounds):
        for title, worker in workers.items():
            time.sleep(0.3)  # The last contender's threads spin for a while.
            seconds[title].append(worker.ask("seconds", batches) / len(batches))
    return seconds


def main(options: argparse.Namespace) -> None:
    rows = list(csv.DictReader(options.stsb, delimiter="\t", quoting=csv.QUOTE_NONE))
    sentences = [row[side] for row in rows for side in ("sentence1", "sentence2")]
    words, lengths = options.prose.read().split(), np.random.default_rng(0).integers(40, 160, 500)
    paragraphs = [" ".join(words[end - length : end]) for length, end in zip(lengths, lengths.cumsum(), strict=True)]
    pairs = [(QUERY, paragraph) for paragraph in paragraphs[:50]]
    works: dict[str, dict[str, Batches]] = {
        EMBEDDER: {
            "one query": [([sentence], 1) for sentence in sentences[::15]],
            "2,000 sentences": [(sentences[:2000], SENTENCES_AT_ONCE)],
            "500 paragraphs": [(paragraphs, PARAGRAPHS_AT_ONCE)],
        },
        RERANKER: {"reranking 50 paragraphs": [(pairs, PARAGRAPHS_AT_ONCE)]},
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
                for title, batches in by_title.items():
                    seconds = compared(workers, batches, precision, options.rounds)
                    times = "; ".join(f"{who} {1000 * median(each):,.1f}" for who, each in seconds.items())
                    ours = seconds.pop(OURS)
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
