"""What int16 costs in exactness: answers beside fp32's, and loss curves beside those of fp32 with several seeds."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from matplotlib.figure import Figure

from trainer_scripts import Embedder, MaskedLM, Predictor, finetune, pretrain
from trainer_scripts.runs.trainer import GuardedTrainer
from trainer_scripts.settings import Precision

BASE, MINILM = "FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RUNS = [("fp32", 0), ("int16", 0), ("fp32", 1), ("int16", 1), ("fp32", 2)]
POINTS = 10  # Of a curve, each the mean over its part of the run.


def labelled(file: Path) -> list[dict[str, str]]:
    lines = file.read_text(encoding="utf-8").splitlines()[1:]
    return [dict(zip(("text", "label"), line.split("\t"), strict=True)) for line in lines]


def answers(options: argparse.Namespace) -> None:
    sentences = [row["text"] for row in labelled(options.sst2 / "dev.tsv")][:400]
    texts = [*sentences, *(" ".join(sentences[start : start + 20]) for start in range(0, 200, 20))]
    masked = [text.replace(" the ", " <mask> ", 1) for text in texts if " the " in text and len(text) < 2000][-100:]

    def classified(name: str, precision: Precision) -> Any:
        return [x.probability for x in Predictor.from_pretrained(name, precision=precision).predict(texts)]

    def filled(precision: Precision) -> Any:
        model = MaskedLM.from_pretrained(BASE, precision=precision)
        return [model.fill(text).masks[0][0].probability for text in masked]

    ways: dict[str, Callable[[Precision], Any]] = {
        f"a probability of {name}": partial(classified, name) for name in [CLASSIFIER, *options.classifiers]
    }
    ways[f"the best token's probability, from {BASE}"] = filled
    ways[f"a vector of {MINILM}"] = lambda precision: Embedder.from_pretrained(MINILM, precision=precision).embed(texts)
    for what, way in ways.items():
        differences = np.abs(np.subtract(way("int16"), way("fp32")))
        print(f"{what}: at most {differences.max():.1e} from fp32, and {differences.mean():.1e} on average", flush=True)


def trained(options: argparse.Namespace, out: str, precision: str, seed: int) -> float:
    common: dict[str, Any] = {"out": out, "precision": precision, "seed": seed, "batch_size": 16}
    if options.what == "pretraining":
        return float(pretrain(options.corpus, size="small", steps=300, max_length=128, **common).masked_loss)
    rows = {"train": labelled(options.sst2 / "train.tsv")[:1600], "eval": labelled(options.sst2 / "dev.tsv")}
    result = finetune(BASE, task="classify", epochs=1, few_shot=False, calibrate=False, **rows, **common)
    return float(result.as_json()["accuracy"])


def curves(options: argparse.Namespace) -> None:
    found, train = [], GuardedTrainer.train_safely
    history: list[dict[str, Any]] = []

    def noting(*arguments: Any) -> Any:
        history[:] = train(*arguments)
        return list(history)

    for precision, seed in RUNS:
        with tempfile.TemporaryDirectory() as out, patch.object(GuardedTrainer, "train_safely", noting):
            score = trained(options, out, precision, seed)
        losses = [entry["loss"] for entry in history if "loss" in entry]
        curve = [round(statistics.fmean(part), 4) for part in np.array_split(losses, POINTS)]
        found.append({"precision": precision, "seed": seed, "score": round(score, 4), "losses": curve})
        print(json.dumps(found[-1]), flush=True)
    (options.out / f"{options.what}.json").write_text(json.dumps(found))
    draw(options.out)


def draw(folder: Path) -> None:
    files = sorted(folder.glob("*.json"), reverse=True)
    figure = Figure(figsize=(4.2 * len(files), 2.8), layout="constrained")
    for number, file in enumerate(files, start=1):
        axes = figure.add_subplot(1, len(files), number, title=file.stem, xlabel="tenth of the run", ylabel="loss")
        for run in json.loads(file.read_text()):
            style = "-" if run["precision"] == "fp32" else "x"
            label = f"{run['precision']}, seed {run['seed']}"
            axes.plot(range(1, POINTS + 1), run["losses"], style, color=f"C{run['seed']}", label=label)
        axes.legend(fontsize=8)
    figure.savefig(folder / "int16.png", dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.int16", description=__doc__)
    parser.add_argument("what", choices=["answers", "pretraining", "finetuning"])
    parser.add_argument("corpus", help="English prose")
    parser.add_argument("sst2", type=Path, help="the folder with SST-2's train.tsv and dev.tsv")
    parser.add_argument("--classifiers", nargs="*", default=[], help="more models whose answers are compared")
    parser.add_argument("--out", type=Path, default=Path("build/int16"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    (answers if given.what == "answers" else curves)(given)
