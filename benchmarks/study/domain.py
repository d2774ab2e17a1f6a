"""Is it the corpus that limits what pretraining is worth? Texts of the task's own kind, against novels.

Each model has size small and the same steps. The own texts are the training files of BANKING77 and CLINC150, without
their labels. `finetune` then gets a few labelled rows of each class. The same command goes on where it stopped.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.arguments import at_least
from benchmarks.finetuning import sets
from trainer_scripts import finetune, pretrain
from trainer_scripts.cli.process import keep_freed_memory

from .folder import run_resumably

SETS = {"BANKING77": sets.banking77, "CLINC150": sets.clinc150}
ROWS_A_CLASS = 5


def accuracy(model: Path, split: sets.Split, seed: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        train = split.drawn(ROWS_A_CLASS, seed).train
        evaluation = finetune(model, task="classify", train=train, eval=split.test, out=out, seed=seed).evaluation
    assert evaluation
    return float(evaluation.scores["accuracy"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study.domain", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the files that finetuning/sets.py names")
    parser.add_argument("novels", type=Path, help="text of another kind")
    parser.add_argument("--steps", type=at_least(1), nargs="+", default=[300, 1200])
    parser.add_argument("--seeds", type=at_least(1), default=3, help="for fine-tuning")
    parser.add_argument("--out", type=Path, default=Path("build/bench-domain"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    splits, own = {name: read(options.data) for name, read in SETS.items()}, options.out / "own.txt"
    own.write_text("\n\n".join(text for split in splits.values() for text in split.train.text), encoding="utf-8")
    for steps in options.steps:
        for name, corpus in {"own texts": own, "novels": options.novels}.items():
            model, file = options.out / f"{name}, {steps}", options.out / f"{name}, {steps}.json"
            if not file.exists():
                pretrain(corpus, out=model, size="small", steps=steps, document="blank-line")
                scores = {x: [accuracy(model, splits[x], seed) for seed in range(options.seeds)] for x in splits}
                file.write_text(json.dumps(scores))
            means = {title: round(fmean(scores), 3) for title, scores in json.loads(file.read_text()).items()}
            print(f"{name}, {steps} steps: {means}", flush=True)


if __name__ == "__main__":
    run_resumably(main)
