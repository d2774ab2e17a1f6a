"""The paper's ablations at a small scale: one decision at a time, at equal tokens. Run it again to resume."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from tokenization.bpe import train_tokenizer
from tokenization.corpus import Reading, read_corpus
from tokenization.errors import InputError
from tokenization.folders import new_folder, read_record, scratch_beside, write_record
from tokenization.packing import Packing
from tokenization.prepared import is_prepared, load_prepared, write_prepared
from tokenization.sources import PREPARED_RECORD, Corpus, find_corpus
from trainer_scripts.allocator import keep_freed_memory
from trainer_scripts.parser import at_least, minutes
from trainer_scripts.recipes import FROM_SCRATCH, Recipe

from .arms import ARMS, USUAL
from .report import draw, table
from .runs import Runs

FORMAT_VERSION = 1
PACKINGS: tuple[Packing, ...] = ("full", "doc")
TIMED_TOKENS = (20_000, 120_000)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("corpus", nargs="+", metavar="CORPUS")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--minutes", type=minutes, default=180, metavar="M", help="for all runs (default: 180)")
    budget.add_argument("--tokens", type=at_least(1), metavar="N", help="for each run of the usual length")
    parser.add_argument("--size", choices=["tiny", "small"], default="tiny", help="default: tiny")
    parser.add_argument("--seeds", type=at_least(1), default=3, metavar="N", help="default: 3")
    options = parser.parse_args(arguments)

    corpus, record_file = find_corpus(options.corpus), options.out / "study.json"
    asked = {"corpus": corpus.digest(), **{name: vars(options)[name] for name in ("minutes", "tokens", "size")}}
    if not record_file.exists():
        with new_folder(options.out, record_file.name) as staging:
            write_record(staging / record_file.name, FORMAT_VERSION, {"asked": asked, "runs": {}})
    record = read_record(record_file, FORMAT_VERSION)
    if differences := [name for name in asked if asked[name] != record["asked"][name]]:
        raise InputError(f"{options.out} holds a study that differs in: {', '.join(differences)}. Give another --out.")

    _prepare(corpus, FROM_SCRATCH["fast"][options.size], options.out)
    runs = Runs(options.size, *(load_prepared(options.out / packing) for packing in PACKINGS))
    keep_freed_memory()
    if "unit" not in record:
        record["unit"] = options.tokens or _affordable_tokens(runs, options.minutes, options.seeds)
    # Seed by seed, so that `--seeds 1` draws a first table from a study that was stopped.
    names = {(arm, seed): f"{arm.name}_seed-{seed}" for seed in range(options.seeds) for arm in ARMS}
    for (arm, seed), name in tqdm(names.items(), desc="Study", unit="run"):
        if name not in record["runs"]:
            record["runs"][name] = runs.run(arm, seed, record["unit"])
            write_record(record_file, FORMAT_VERSION, record)

    curves = {arm: [record["runs"][names[arm, seed]]["curve"] for seed in range(options.seeds)] for arm in ARMS}
    unigram_loss = runs.held_out.unigram_loss
    report = f"{record['unit']:,} tokens a run. `unigram_loss` is {unigram_loss:.3f}.\n\n{table(curves)}"
    (options.out / "study.md").write_text(report)
    draw(curves, unigram_loss, options.out / "study.png")
    print(report)


def _prepare(corpus: Corpus, recipe: Recipe, out: Path) -> None:
    """Both packings share a tokenizer, and hold out the same text."""
    if missing := [packing for packing in PACKINGS if not is_prepared(out / packing)]:
        with scratch_beside(out / "text") as scratch:
            text = read_corpus(corpus, Reading(), scratch)
            tokenizer = train_tokenizer(text, recipe.vocab_size)
            for packing in missing:
                with new_folder(out / packing, PREPARED_RECORD) as staging, scratch_beside(staging) as own_scratch:
                    write_prepared(text, tokenizer, recipe.max_length, packing, staging, own_scratch)


def _affordable_tokens(runs: Runs, budget_minutes: float, seeds: int) -> int:
    """Two timed runs separate the cost of a token from the fixed cost of scoring. The very first warms up."""
    _, short, long = (runs.run(USUAL, 0, tokens)["seconds"] for tokens in (1, *TIMED_TOKENS))
    a_token = max(long - short, long / 4) / (TIMED_TOKENS[1] - TIMED_TOKENS[0])
    left = 60 * budget_minutes / seeds - len(ARMS) * max(0, short - a_token * TIMED_TOKENS[0])
    if (tokens := round(left / a_token / sum(arm.length for arm in ARMS))) < TIMED_TOKENS[0]:
        raise InputError(f"--minutes {budget_minutes:g} is too little for {seeds * len(ARMS)} runs here. Give more.")
    return tokens


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command again to resume.")
