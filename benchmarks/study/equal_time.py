"""Does faster pretraining give a better model? Ours and stock get the same time at size small, and are fine-tuned."""

import argparse
import itertools
import multiprocessing
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.arguments import at_least, minutes
from trainer_scripts.cli.process import use_huge_pages
from trainer_scripts.finetuning.recipes import RECIPES
from trainer_scripts.pretraining.recipes import FAST_SMALL
from trainer_scripts.tasks.shared.registry import task_named

from . import contenders
from .contenders import Outcome
from .folder import StudyFolder, add_corpus_and_out, run_resumably

ARMS = ("ours-short", "ours-long", "stock", "none")
STOCK_TRIALS = [(8, 3e-4), (16, 5e-4), (32, 1e-3)]  # Batch size and rate.
# The task, its metric and its epochs.
SETS = {"SST-2": ("classify", "accuracy", 2), "WNUT-17": ("tag", "f1", 3), "part of speech": ("tag", "accuracy", 3)}
Runs = dict[str, tuple[Any, ...]]  # By name: the function that pretrains, and its arguments.


class Experiment:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.models = options, options.out / "models"
        self.folder = StudyFolder(options.out, options.corpus, {"minutes": options.minutes, "jobs": options.jobs})
        self.folder.blocks(FAST_SMALL.vocab_size, FAST_SMALL.max_length, ["full"])

    def pretrain(self) -> tuple[dict[str, Outcome], dict[str, Outcome]]:
        """Stock's trials, and the models to fine-tune. A stage's runs are equally long, so they can share cores."""
        long, short, arms = self.options.minutes, self.options.minutes / 6, self.options.only
        tried = STOCK_TRIALS if "stock" in arms else []
        names = {f"stock, {short:g} minutes, batch {size}, rate {rate:g}": (size, rate) for size, rate in tried}
        first: Runs = {name: (contenders.stock, short, *settings) for name, settings in names.items()}
        if "ours-short" in arms:
            first[f"ours, {short:g} minutes"] = (contenders.ours, short)
        found = self._pretrain(first)
        trials = {name: found.pop(name) for name in names}
        second: Runs = {}
        if "ours-long" in arms:
            second[f"ours, {long:g} minutes"] = (contenders.ours, long)
        if trials:
            size, rate = names[min(trials, key=lambda name: trials[name]["masked_loss"])]
            second[f"stock, {long:g} minutes, batch {size}, rate {rate:g}"] = (contenders.stock, long, size, rate)
        if "none" in arms:
            second["no pretraining"] = (contenders.untrained,)
        return trials, found | self._pretrain(second)

    def grammar(self, models: Sequence[str]) -> dict[str, float]:
        runs = {
            f"{name}, BLiMP": partial(contenders.grammar, self.models / name, self.options.blimp) for name in models
        }
        return dict(zip(models, self._side_by_side(runs, "Minimal pairs").values(), strict=True))

    def finetune(self, models: Sequence[str]) -> dict[str, dict[str, list[float]]]:
        files = dict(zip(SETS, (self.options.sst2, self.options.wnut, self.options.pos), strict=True))
        runs, seeds, suffix = {}, range(self.options.seeds), ", one rate" if self.options.one_rate else ""
        for seed, (title, (task, metric, epochs)), model in itertools.product(seeds, SETS.items(), models):
            flags: list[object] = ["--task", task, "--epochs", epochs]
            flags += itertools.chain(*zip(("--train", "--eval"), files[title], strict=False))
            if self.options.one_rate:  # A rate that is given holds for all weights.
                flags += ["--learning-rate", f"{RECIPES['small'].learning_rate * task_named(task).rate_factor:.2g}"]
            name = f"{model}, {title}, seed {seed}{suffix}"
            runs[name] = partial(contenders.finetuned, self.models / model, self.models / name, flags, metric, seed)
        scores = self._side_by_side(runs, "Fine-tuning")
        return {
            model: {title: [scores[f"{model}, {title}, seed {seed}{suffix}"] for seed in seeds] for title in SETS}
            for model in models
        }

    def _pretrain(self, runs: Runs) -> dict[str, Outcome]:
        blocks = self.options.out / "full"
        works = {name: partial(work, blocks, self.models / name, *rest) for name, (work, *rest) in runs.items()}
        return self._side_by_side(works, "Pretraining")

    def _side_by_side(self, runs: dict[str, partial[Any]], title: str) -> dict[str, Any]:
        threads = max(1, torch.get_num_threads() // self.options.jobs)
        start: Callable[[], None] = partial(torch.set_num_threads, threads)
        done = self.folder.record["results"]
        with ProcessPoolExecutor(self.options.jobs, multiprocessing.get_context("spawn"), start) as pool:
            names = {pool.submit(work): name for name, work in runs.items() if name not in done}
            try:
                for future in tqdm(as_completed(names), title, len(names), unit="run"):
                    self.folder.once(names[future], future.result)
            finally:
                pool.shutdown(cancel_futures=True)
        return {name: done[name] for name in runs}


def table(outcomes: dict[str, Outcome], scores: dict[str, dict[str, list[float]]], grammar: dict[str, float]) -> str:
    header = ["model", "seconds", "million tokens", "`masked_loss`", *SETS, "mean", "BLiMP"]
    rows = [header, ["---"] * len(header)]
    for name, run in outcomes.items():
        row = [name, f"{run['seconds']:,.0f}", f"{run['tokens'] / 1e6:.1f}", f"{run['masked_loss']:.3f}"]
        if sets := list(scores.get(name, {}).values()):
            means = [statistics.fmean(of_a_seed) for of_a_seed in zip(*sets, strict=True)]
            row += [f"{statistics.fmean(x):.3f} ({min(x):.3f} to {max(x):.3f})" for x in (*sets, means)]
            row.append(f"{grammar[name]:.3f}")
        rows.append(row + [""] * (len(header) - len(row)))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study.equal_time", description=__doc__)
    add_corpus_and_out(parser)
    for flag in ("--sst2", "--wnut"):
        parser.add_argument(flag, type=Path, nargs=2, metavar=("TRAIN", "DEV"), required=True)
    parser.add_argument("--pos", type=Path, nargs=1, metavar="CONLLU", required=True, help="a tenth is held out")
    parser.add_argument("--blimp", type=Path, metavar="PAIRS", required=True, help="as `evaluate` takes them")
    parser.add_argument("--only", nargs="+", choices=ARMS, default=ARMS)
    parser.add_argument("--one-rate", action="store_true", help="fine-tune the word vectors no faster than the rest")
    parser.add_argument("--minutes", type=minutes, default=60, metavar="M", help="short runs get a sixth (default: 60)")
    parser.add_argument("--jobs", type=at_least(1), default=1, metavar="N", help="runs at once, which share the cores")
    parser.add_argument("--seeds", type=at_least(1), default=3, metavar="N", help="for fine-tuning (default: 3)")
    options = parser.parse_args(arguments)
    if missing := [file for file in (*options.sst2, *options.wnut, *options.pos, options.blimp) if not file.is_file()]:
        parser.error(f"{missing[0]} is not a file")

    use_huge_pages()
    experiment = Experiment(options)
    trials, models = experiment.pretrain()
    report = table(models | trials, experiment.finetune(list(models)), experiment.grammar(list(models)))
    (options.out / "equal_time.md").write_text(report)
    print(report)


if __name__ == "__main__":
    run_resumably(main)
