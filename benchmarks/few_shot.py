"""`finetune --few-shot` beside plain `finetune` and SetFit, on the same few rows of each class."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd

from trainer_scripts import Predictor, finetune
from trainer_scripts.cli.process import keep_freed_memory

METHODS = ("few-shot", "plain", "setfit")
# With the settings of its paper (Tunstall et al., 2022). Its default, every pair of rows, is far slower.
SETFIT = """
import contextlib, json, sys, time
import datasets, setfit
name, rows, scored, seed, on_ours = json.load(sys.stdin)
if on_ours:
    from modeling_roberta_repro import use_for_roberta
    from trainer_scripts.cli.process import keep_freed_memory
    keep_freed_memory()
    (stack := contextlib.ExitStack()).enter_context(use_for_roberta())
started = time.perf_counter()
model = setfit.SetFitModel.from_pretrained(name)
settings = setfit.TrainingArguments(batch_size=16, num_iterations=20, seed=seed, save_strategy="no", report_to="none")
setfit.Trainer(model, settings, datasets.Dataset.from_dict(rows)).train()
seconds = time.perf_counter() - started
right = sum(str(guess) == label for guess, label in zip(model.predict(scored["text"]), scored["label"]))
print(json.dumps([right / len(scored["text"]), seconds]))
"""


def read(path: Path, names: list[str]) -> pd.DataFrame:
    dialect = {"sep": "\t", "quoting": 3} if path.suffix == ".tsv" else {}
    frame = pd.read_csv(path, header=0, names=["text", "label"], dtype=str, keep_default_na=False, **dialect)
    return frame.replace({"label": {str(number): name for number, name in enumerate(names)}})


def trial(options: argparse.Namespace, method: str, rows: pd.DataFrame, scored: pd.DataFrame, seed: int) -> list[float]:
    """The accuracy, and the seconds spent in training."""
    with tempfile.TemporaryDirectory() as out:
        if method == "setfit":
            given = json.dumps([options.model, rows.to_dict("list"), scored.to_dict("list"), seed, options.on_ours])
            printed = subprocess.check_output([options.setfit.absolute(), "-c", SETFIT], input=given.encode(), cwd=out)
            return list(json.loads(printed.splitlines()[-1]))
        started = time.perf_counter()
        finetune(options.model, task="classify", train=rows, out=out, few_shot=method == "few-shot", seed=seed)
        seconds = time.perf_counter() - started
        return [Predictor.from_pretrained(out).evaluate(scored).scores["accuracy"], seconds]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.few_shot", description=__doc__)
    parser.add_argument("train", type=Path, help="CSV or TSV, with a header, a text and a label")
    parser.add_argument("test", type=Path)
    parser.add_argument("--rows", type=int, required=True, help="for each class")
    parser.add_argument("--names", nargs="+", default=[], help="for the labels 0, 1 and so on")
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--setfit", type=Path, metavar="PYTHON", help="an interpreter that has setfit")
    parser.add_argument("--on-ours", action="store_true", help="run SetFit on our model class, which is faster")
    options = parser.parse_args()
    keep_freed_memory()
    train, scored = read(options.train, options.names), read(options.test, options.names)
    for method in (method for method in options.only if method != "setfit" or options.setfit):
        results = []
        for seed in range(options.draws):
            rows = train.groupby("label").sample(options.rows, random_state=seed)
            results.append(trial(options, method, rows, scored, seed))
            print(f"{method}, draw {seed}: accuracy {results[-1][0]:.4f} in {results[-1][1]:.0f} seconds", flush=True)
        accuracy, seconds = map(statistics.fmean, zip(*results, strict=True))
        print(f"{method}, mean: accuracy {accuracy:.4f} in {seconds:.0f} seconds", flush=True)


if __name__ == "__main__":
    main()
