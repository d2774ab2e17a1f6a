"""Each choice that `finetune` makes for the user, beside the way that it passes over, on real rows.

The rules are chosen by this table, so it scores on development rows and on unused rows of training files, and never
on a test set. Each result is a file in --out, so the same command goes on where it stopped.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from trainer_scripts import Predictor, finetune, pretrain
from trainer_scripts.cli.process import keep_freed_memory

from .arguments import at_least
from .finetuning import sets
from .finetuning.methods import frozen_vectors

MODELS = {
    "pretrain": "",  # Size small, after 280 steps on four novels.
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "MiniLM-L12": "sentence-transformers/all-MiniLM-L12-v2",
    "roberta-base": "FacebookAI/roberta-base",
    "XLM-R": "FacebookAI/xlm-roberta-base",
}
SETS: dict[str, Callable[[Path], sets.Split]] = {
    "intents": sets.some_intents,
    "SST-2": sets.sst2,
    "Portuguese": sets.portuguese_novels,
}
MARGIN = 0.02
Outcome = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    model: str
    rows: str
    rows_a_class: int
    further: str = ""  # What a second run gets: the "grown" file, or the "new" rows alone.

    @property
    def name(self) -> str:
        return f"{self.model} {self.rows} {self.rows_a_class} {self.further}".strip()


ENGLISH = ("pretrain", "MiniLM-L6", "MiniLM-L12", "roberta-base")
TRIALS = [Trial(model, "intents", count) for model in ENGLISH for count in (5, 30)]
TRIALS += [Trial(model, "SST-2", count) for model in ENGLISH for count in (8, 40)]
TRIALS += [Trial("XLM-R", "Portuguese", count) for count in (8, 40)]
TRIALS += [Trial(model, "intents", 5, further) for model in ENGLISH[:2] for further in ("grown", "new")]
TRIALS += [Trial("roberta-base", "intents", 5, further) for further in ("grown", "new")]
ADDED_A_CLASS = 3


def trained(model: str, train: pd.DataFrame, split: sets.Split, out: Path, seed: int, **flags: Any) -> Outcome:
    """The accuracy on new rows, beside what `finetune` printed and how sure the model is of them."""
    started = time.process_time()
    result = finetune(model, task="classify", train=train, out=out, seed=seed, **flags)
    seconds, found = time.process_time() - started, Predictor(out).predict(list(split.test.text))
    accuracy = fmean(x.label == label for x, label in zip(found, split.test.label, strict=True))
    outcome = {"accuracy": accuracy, "few_shot": bool(result.few_shot), "seconds": seconds}
    if "eval" in flags or not result.evaluation:
        return outcome
    return outcome | {
        "printed": result.evaluation.scores["accuracy"],
        "probability": fmean(x.probability for x in found),
    }


def compare(trial: Trial, model: str, split: sets.Split, seed: int, folder: Path, folds: bool) -> dict[str, Outcome]:
    first, run = split.drawn(trial.rows_a_class, seed), partial(trained, split=split, seed=seed)
    # Given rows to score, a run does not cross-validate. It trains the same weights, and is several times as quick.
    quickly: dict[str, Any] = {"eval": split.test[:10], "calibrate": False}
    usual = {} if folds else quickly
    if not trial.further:
        default = run(model, first.train, out=folder / "default", **usual)
        other = run(model, first.train, out=folder / "other", few_shot=not default["few_shot"], **quickly)
        return {"default": default, "other": other, "frozen": {"accuracy": frozen_vectors(model, first)["score"]}}
    grown = split.drawn(trial.rows_a_class + ADDED_A_CLASS, seed).train
    before = run(model, first.train, out=folder / "first", eval=split.test[::4])
    rows = grown if trial.further == "grown" else grown.drop(first.train.index)
    default = run(str(folder / "first"), rows, out=folder / "default", **usual)
    # With the new rows alone, the other way is to keep the first model. With all of them, it is to start again.
    other = run(model, grown, out=folder / "other", **quickly) if trial.further == "grown" else before
    return {"default": default, "other": other}


def table(out: Path) -> str:
    rows = [
        ["model, rows, rows a class", "seeds", "chosen", "default", "other way", "frozen", "printed", "probability"]
    ]
    rows.append(["---"] * len(rows[0]))
    for trial in TRIALS:
        if not (runs := [json.loads(file.read_text()) for file in sorted(out.glob(f"{trial.name}, *.json"))]):
            continue
        wanted = [(way, "accuracy") for way in ("default", "other", "frozen")]
        wanted += [("default", "printed"), ("default", "probability")]
        means = [_mean([run[way][key] for run in runs if key in run.get(way, {})]) for way, key in wanted]
        cells = ["" if mean is None else f"{mean:.3f}" for mean in means]
        if (means[1] or 0) - (means[0] or 0) > MARGIN:
            cells[1] = f"**{cells[1]}**"
        chosen = "further" if trial.further else "few-shot" if runs[0]["default"]["few_shot"] else "plain"
        rows.append([trial.name, str(len(runs)), chosen, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _mean(numbers: list[float]) -> float | None:
    return fmean(numbers) if numbers else None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.choices", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the files that finetuning/sets.py names")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="TRIAL", help="names or globs, as in 'MiniLM*'")
    parser.add_argument("--seeds", type=at_least(0), default=3, help="0 only prints what is there")
    parser.add_argument("--no-folds", action="store_true", help="quicker, without the printed score and probability")
    parser.add_argument("--out", type=Path, default=Path("build/bench-choices"))
    options = parser.parse_args()
    if not (trials := [trial for glob in options.only for trial in TRIALS if Path(trial.name).match(glob)]):
        parser.error(f"--only names no trial. Choose from: {', '.join(trial.name for trial in TRIALS)}")
    options.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    novels = sorted((options.data / "corpora/english_novels").glob("*.txt"))[:4]
    for seed in range(options.seeds):
        for trial in trials:
            if (file := options.out / f"{trial.name}, {seed}.json").exists():
                continue
            model = MODELS[trial.model] or pretrain(*novels, size="small", steps=280, out=options.out / "model").out
            with tempfile.TemporaryDirectory() as folder:
                split = SETS[trial.rows](options.data)
                file.write_text(json.dumps(compare(trial, model, split, seed, Path(folder), not options.no_folds)))
            print(f"{file.stem}: {file.read_text()}", flush=True)
    print(table(options.out))


if __name__ == "__main__":
    main()
