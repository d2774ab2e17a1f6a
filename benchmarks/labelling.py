"""What `review` and unlabelled rows are worth, through `review` and `finetune` with their defaults.

The pool is nine tenths of a training file, drawn by the seed and cut to 10,000 rows. The labels come from its
hidden column. The scored rows are the test set's, or SST-2's development set.
Each result is a file in --out, so the same command goes on.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from trainer_scripts import Embedder, Predictor, finetune, review
from trainer_scripts.cli.process import keep_freed_memory

from .arguments import at_least
from .finetuning import sets

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SETS = {"BANKING77": sets.banking77, "CLINC150": sets.clinc150, "SST-2": sets.sst2}
ROUNDS, ROWS_A_CLASS, FEWEST_ROWS, MOST_POOLED, WRONG = 10, 5, 100, 10_000, 500
Outcome = dict[str, float]


def accuracy(split: sets.Split, train: pd.DataFrame | None, seed: int) -> float:
    """Of `finetune`, which is told the classes. Given rows to score, it spends no time on cross-validation."""
    rows: dict[str, Any] = {"train": train, "eval": split.test[:10], "labels": split.labels, "calibrate": False}
    with tempfile.TemporaryDirectory() as out:
        finetune(MODEL, task="classify", **rows, out=out, seed=seed)
        found = Predictor(out).predict(list(split.test.text))
    return fmean(x.label == label for x, label in zip(found, split.test.label, strict=True))


def reviewed(rows: pd.DataFrame, count: int, **flags: Any) -> tuple[pd.DataFrame, float | None]:
    with tempfile.TemporaryDirectory() as folder:
        result = review(MODEL, rows, count=count, out=Path(folder, "sheet.csv"), **flags)
        return sets.read_table(Path(result.out)), result.accuracy


def chosen_rows(split: sets.Split, seed: int) -> Outcome:
    """Five rows a class in ten rounds, against as many random rows and twice as many."""
    pool, count = split.train, max(ROWS_A_CLASS * len(split.labels), FEWEST_ROWS)
    sheet, truth = pool.assign(label=""), pool.label.to_numpy()
    for number in range(ROUNDS):
        wanted = count * (number + 1) // ROUNDS - count * number // ROUNDS
        sheet, _ = reviewed(sheet, wanted, labels=split.labels)
        marked = sheet.review == "label"
        sheet.loc[marked, "label"] = truth[sheet.row[marked].astype(int) - 1]
    return {
        "chosen": accuracy(split, sheet, seed),
        "random": accuracy(split, pool[:count], seed),
        "twice as many random": accuracy(split, pool[: 2 * count], seed),
        "the estimate of `review`": reviewed(sheet, 1, labels=split.labels)[1] or float("nan"),
    }


def unlabelled_rows(split: sets.Split, seed: int) -> Outcome:
    """What `finetune` makes of rows without labels, beside leaving them out."""
    blank = split.train.assign(label="")
    return {"names and unlabelled rows": accuracy(split, blank, seed), "names alone": accuracy(split, None, seed)}


def wrong_labels(split: sets.Split, seed: int) -> Outcome:
    """The share of the spoilt labels that are among as many marked rows."""
    pool, chance, outcome = split.train, np.random.default_rng(seed), {}
    vectors, true = Embedder(MODEL).embed(list(pool.text)), np.searchsorted(split.labels, pool.label)
    centres = np.stack([vectors[true == number].mean(0) for number in range(len(split.labels))])
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    nearest = (centres @ centres.T - 2 * np.eye(len(centres))).argmax(1)
    others = (true + chance.integers(1, len(centres), len(true))) % len(centres)
    is_spoilt = chance.permutation(len(pool)) < WRONG
    for kind, wrong in {"random": others, "nearest": nearest[true]}.items():
        classes = np.where(is_spoilt, wrong, true)
        sheet, _ = reviewed(pool.assign(label=np.array(split.labels)[classes]), WRONG)
        outcome[kind] = is_spoilt[sheet.row[sheet.review == "check"].astype(int) - 1].sum() / WRONG
        if find_spec("cleanlab"):
            outcome[f"{kind}, cleanlab"] = max(is_spoilt[rows[:WRONG]].mean() for rows in _cleanlab(vectors, classes))
    return outcome


def _cleanlab(vectors: np.ndarray, classes: np.ndarray) -> list[np.ndarray]:
    """The rows in the order of each of its rankings. The better one counts."""
    from cleanlab.rank import get_label_quality_scores

    probabilities = cross_val_predict(LogisticRegression(C=10), vectors, classes, method="predict_proba")
    methods = ("self_confidence", "normalized_margin")
    return [np.argsort(get_label_quality_scores(classes, probabilities, method=method)) for method in methods]


def seconds(split: sets.Split, seed: int) -> Outcome:
    """With no labels, with a twentieth and with all, beside embedding the same rows."""
    pool, outcome = split.train, {}
    jobs: dict[str, Callable[[], object]] = {
        "embed": lambda: Embedder(MODEL).embed(pool),
        "review, no labels": lambda: reviewed(pool.assign(label=""), 50),
        "a twentieth": lambda: reviewed(pool.assign(label=pool.label.where(pool.index % 20 == 0, "")), 50),
        "all": lambda: reviewed(pool, 50),
    }
    for name, job in jobs.items():
        started = time.perf_counter()
        job()
        outcome[name] = time.perf_counter() - started
    return outcome


TRIALS = {f"{name} {trial.__name__}": (name, trial) for name in SETS for trial in (chosen_rows, unlabelled_rows)}
TRIALS |= {f"BANKING77 {trial.__name__}": ("BANKING77", trial) for trial in (wrong_labels, seconds)}


def remembering(embed: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """`Embedder.embed`, computing each text once. A text has the same vector in any batch, so no score changes."""
    vectors: dict[str, np.ndarray] = {}

    def remembered(embedder: Embedder, texts: list[str]) -> np.ndarray:
        if new := list(set(texts) - vectors.keys()):
            vectors.update(zip(new, embed(embedder, new), strict=True))
        return np.stack([vectors[text] for text in texts])

    return remembered


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.labelling", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the files that finetuning/sets.py names")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="TRIAL", help="names or globs, as in 'SST-2*'")
    parser.add_argument("--seeds", type=at_least(0), default=3, help="0 only prints what is there")
    parser.add_argument("--out", type=Path, default=Path("build/bench-labelling"))
    options = parser.parse_args()
    if not (names := [name for glob in options.only for name in TRIALS if Path(name).match(glob)]):
        parser.error(f"--only names no trial. Choose from: {', '.join(TRIALS)}")
    options.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    remembered = remembering(Embedder.embed)
    for seed in range(options.seeds):
        for name in (name for name in names if not (options.out / f"{name}, {seed}.json").exists()):
            split, trial = SETS[TRIALS[name][0]](options.data), TRIALS[name][1]
            pool = split.train.sample(frac=1 if trial is seconds else 0.9, random_state=seed)[:MOST_POOLED]
            with mock.patch.object(Embedder, "embed", Embedder.embed if trial is seconds else remembered):
                outcome = trial(replace(split, train=pool.reset_index(drop=True)), seed)
            (options.out / f"{name}, {seed}.json").write_text(json.dumps(outcome))
            print(f"{name}, {seed}: {outcome}", flush=True)
    for name in TRIALS:
        if runs := [json.loads(file.read_text()) for file in options.out.glob(f"{name}, *.json")]:
            print(f"{name}, mean of {len(runs)}: {pd.DataFrame(runs).mean().round(3).to_dict()}")


if __name__ == "__main__":
    main()
