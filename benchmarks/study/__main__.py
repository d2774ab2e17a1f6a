"""Training decisions at a small scale: one at a time, at equal tokens. Run it again to resume."""

import argparse
import time
from collections.abc import Sequence

from tqdm import tqdm
from transformers import logging

from benchmarks.arguments import at_least, minutes
from tokenization.errors import InputError
from trainer_scripts.cli.process import keep_freed_memory
from trainer_scripts.pretraining.recipes import FROM_SCRATCH

from .arms import QUESTIONS, Arm, arms_of
from .folder import StudyFolder, add_corpus_and_out, run_resumably
from .report import draw, table
from .runs import Runs
from .training import Curve

TIMED_TOKENS = 60_000


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    settings = {name: vars(options)[name] for name in ("minutes", "tokens", "size", "max_length")}
    folder, questions = StudyFolder(options.out, options.corpus, settings), QUESTIONS[options.questions]
    arms, seeds, recipe = arms_of(questions), range(options.seeds), FROM_SCRATCH["fast"][options.size]
    runs = Runs(options.size, folder.blocks(recipe.vocab_size, options.max_length, ["full", "doc"]))
    keep_freed_memory()
    logging.disable_progress_bar()
    unit = options.tokens or folder.once("tokens", _affordable_tokens, runs, arms, options.minutes, options.seeds)

    curves: dict[Arm, list[Curve]] = {arm: [] for arm in arms}
    # Seed by seed, so that `--seeds 1` draws a first table from a study that was stopped.
    for seed, arm in tqdm([(seed, arm) for seed in seeds for arm in arms], desc="Study", unit="run"):
        name = f"{arm.name}_seed-{seed}"
        curves[arm].append(folder.once(name, runs.run, arm, seed, unit, options.out / "models" / name))

    unigram_loss = runs.held_out.unigram_loss
    report = f"{unit:,} tokens a run. `unigram_loss` is {unigram_loss:.3f}.\n\n{table(questions, curves)}"
    (options.out / f"{options.questions}.md").write_text(report)
    draw(questions, curves, unigram_loss, options.out / f"{options.questions}.png")
    print(report)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    add_corpus_and_out(parser)
    parser.add_argument(
        "--questions",
        choices=list(QUESTIONS),
        default="paper",
        help="the paper's ablations (the default), the fast recipe's choices, or its first weights against the usual",
    )
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--minutes", type=minutes, default=180, metavar="M", help="for all runs (default: 180)")
    budget.add_argument("--tokens", type=at_least(1), metavar="N", help="for each run of the usual length")
    parser.add_argument("--size", choices=["tiny", "small"], default="tiny", help="default: tiny")
    parser.add_argument("--max-length", type=int, choices=[32, 64, 128, 256], default=128, help="default: 128")
    parser.add_argument("--seeds", type=at_least(1), default=3, metavar="N", help="default: 3")
    return parser.parse_args(arguments)


def _affordable_tokens(runs: Runs, arms: list[Arm], budget_minutes: float, seeds: int) -> int:
    runs.run(arms[0], 0, 1)  # Warms up.
    started = time.perf_counter()
    training_seconds = runs.run(arms[0], 0, TIMED_TOKENS)[-1][1]
    scoring_seconds = time.perf_counter() - started - training_seconds
    left = 60 * budget_minutes / seeds - len(arms) * scoring_seconds
    if (tokens := round(left / training_seconds * TIMED_TOKENS / sum(arm.length for arm in arms))) < TIMED_TOKENS / 3:
        raise InputError(
            f"--minutes {budget_minutes:g} is too little for {seeds * len(arms)} runs here. Give more, and a new --out."
        )
    return tokens


if __name__ == "__main__":
    run_resumably(main)
