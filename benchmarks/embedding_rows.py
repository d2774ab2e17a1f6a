"""A fine-tuning step that trains the whole embedding table, against one that trains only the rows that the texts use.

Each runs in a process of its own, so that each has its own peak of memory.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from tokenization.tokenizer_files import load_tokenizer
from trainer_scripts.checkpoints.loading import load_weights
from trainer_scripts.cli.process import keep_freed_memory
from trainer_scripts.finetuning.used_rows import train_used_rows_alone
from trainer_scripts.isolation import quiet

BATCH_SIZE, WARM_UP = 16, 2


@quiet()
def measure(name: str, texts: list[str], steps: int, used_alone: bool) -> tuple[float, float]:
    """A step's median seconds, and the process's peak gigabytes."""
    keep_freed_memory()
    tokenizer, model = load_tokenizer(name), load_weights(name, "ForSequenceClassification")[0].train()
    if used_alone:
        train_used_rows_alone(model, [{"input_ids": ids} for ids in tokenizer(texts)["input_ids"]])
    optimizer, seconds = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True), []
    for step in range(WARM_UP + steps):
        batch, started = (
            tokenizer(texts[step::100][:BATCH_SIZE], padding=True, return_tensors="pt"),
            time.perf_counter(),
        )
        model(**batch, labels=torch.arange(len(batch["input_ids"])) % 2).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[WARM_UP:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embedding_rows", description=__doc__)
    parser.add_argument("texts", type=Path, help="at least 1,600 short ones, one a line, in UTF-8")
    parser.add_argument("--model", default="FacebookAI/xlm-roberta-base")
    parser.add_argument("--steps", type=int, default=10)
    options, found = parser.parse_args(), []
    texts = options.texts.read_text(encoding="utf-8").splitlines()
    for title, used_alone in [("the whole table", False), ("the used rows", True)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found.append(pool.submit(measure, options.model, texts, options.steps, used_alone).result())
        print(f"{title}: {found[-1][0]:.2f} seconds a step, {found[-1][1]:.2f} GB", flush=True)
    print(f"{found[0][0] / found[1][0]:.2f}x the speed, in {found[1][1] / found[0][1]:.0%} of the memory")


if __name__ == "__main__":
    main()
