"""roberta-base on public sets: `finetune` with no flags but the files, and the last epoch's score.

--ways adds the paper's settings, on our model and on stock's with a plain `Trainer`, and varies one default at a time.
The same command goes on where it stopped, also in the middle of a run.
"""

import argparse
import json
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from xml.etree import ElementTree

import pandas as pd
from sklearn.metrics import matthews_corrcoef
from transformers import AutoTokenizer, RobertaForSequenceClassification, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from trainer_scripts import Predictor, finetune
from trainer_scripts.cli.process import keep_freed_memory

from .arguments import at_least
from .finetuning import sets
from .study.folder import run_resumably

MODEL = "FacebookAI/roberta-base"
SST2_ROWS = 10_000
# Whole articles go to one side, and one question is taken from each paragraph.
QA_TRAINING, QA_SCORED, QA_SCORED_ARTICLES = 600, 150, 10
CONNECTIVES = {"cause": "because", "effect": "so"}  # So that a premise and a choice read as one sentence.

Rows = tuple[Any, Any]  # To train on and to score, as `finetune` takes them.


def glue(read: Callable[[Path], sets.Split], data: Path) -> Rows:
    split = read(data)
    return split.train, split.test


def some_of_sst2(data: Path) -> Rows:
    split = sets.sst2(data)
    return split.train.sample(SST2_ROWS, random_state=0), split.test


def wnut(data: Path) -> Rows:
    return data / "tagging/wnut17/train.conll", data / "tagging/wnut17/test.conll"


def copa(data: Path) -> Rows:
    def row(item: ElementTree.Element) -> dict[str, str]:
        premise, first, second = (item.findtext(tag, "").strip() for tag in ("p", "a1", "a2"))
        opening = f"{premise.rstrip('.')} {CONNECTIVES[item.attrib['asks-for']]}"
        label = item.attrib["most-plausible-alternative"]
        return {"premise": opening, "choice1": first, "choice2": second, "label": label}

    files = (data / f"choice/copa_{part}.xml" for part in ("balanced_dev", "test"))
    train, test = (pd.DataFrame(map(row, ElementTree.parse(file).findall("item"))) for file in files)
    return train, test


def squad_shifts(data: Path) -> Rows:
    articles, chance = json.loads((data / "qa/squadshifts_new_wiki.json").read_bytes())["data"], random.Random(0)

    def questions(chosen: list[Any], count: int) -> list[dict[str, Any]]:
        paragraphs = chance.sample([paragraph for article in chosen for paragraph in article["paragraphs"]], count)
        return [{"context": paragraph["context"], **chance.choice(paragraph["qas"])} for paragraph in paragraphs]

    return questions(articles[QA_SCORED_ARTICLES:], QA_TRAINING), questions(articles[:QA_SCORED_ARTICLES], QA_SCORED)


@dataclass(frozen=True)
class Set:
    read: Callable[[Path], Rows]
    task: str
    score: str


SETS = {
    "CoLA": Set(partial(glue, sets.cola), "classify", "matthews"),
    "MRPC": Set(partial(glue, sets.mrpc), "classify", "accuracy"),
    "STS-B": Set(partial(glue, sets.stsb), "regress", "pearson"),
    "SST-2": Set(some_of_sst2, "classify", "accuracy"),
    "WNUT-17": Set(wnut, "tag", "f1"),
    "COPA": Set(copa, "choice", "accuracy"),
    "SQuADShifts": Set(squad_shifts, "qa", "f1"),
}
# Liu et al. (2019), table 10, with fairseq's rate for CoLA. What is not named here is our default too.
PAPER = {"num_train_epochs": 10, "learning_rate": 1e-5, "max_grad_norm": 0.0}
WAYS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": PAPER | {"precision": "fp32"},
    "stock": PAPER,
    "one-rate": {"learning_rate": 2e-5},  # For all layers, and so for ten epochs.
    "3-epochs": {"epochs": 3},
    "tenth-held-out": {"eval": None},
    "no-clipping": {"max_grad_norm": 0.0},
    "fp32": {"precision": "fp32"},
}
FURTHER = "tenth-held-out and then an epoch on all rows"


def ours(chosen: Set, rows: Rows, model: str | Path, folder: Path, seed: int, flags: dict[str, Any]) -> float:
    given = {"train": rows[0], "eval": rows[1], **flags}
    evaluation = finetune(model, task=chosen.task, out=folder, seed=seed, **given).evaluation
    if given["eval"] is None:
        evaluation = Predictor(folder).evaluate(rows[1])
    assert evaluation
    return float(evaluation.scores[chosen.score])


def stock_on_cola(rows: Rows, folder: Path, seed: int) -> float:
    set_seed(seed)
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), RobertaForSequenceClassification.from_pretrained(MODEL)
    train, test = ([{**tokenizer(x.text), "label": int(x.label)} for x in part.itertuples()] for part in rows)
    shared = {"per_device_train_batch_size": 16, "warmup_steps": 0.06, "weight_decay": 0.1, "adam_beta2": 0.98}
    arguments = TrainingArguments(str(folder), **PAPER, **shared, adam_epsilon=1e-6, seed=seed, save_total_limit=1)
    trainer = Trainer(model, arguments, train_dataset=train, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    return float(matthews_corrcoef([row["label"] for row in test], trainer.predict(test).predictions.argmax(1)))


def run(name: str, way: str, seed: int, options: argparse.Namespace) -> None:
    folder, file = options.out / f"{name}, {way}, {seed}", options.out / f"{name}, {way}, {seed}.json"
    if file.exists() or (way == "stock" and name != "CoLA"):
        return
    chosen, rows = SETS[name], SETS[name].read(options.data)
    if way == "stock":
        score = stock_on_cola(rows, folder, seed)
    else:
        score = ours(chosen, rows, MODEL, folder / "first", seed, WAYS[way])
    if way == "tenth-held-out":
        further = ours(chosen, rows, folder / "first", folder / "further", seed, {"epochs": 1})
        file.with_stem(f"{name}, {FURTHER}, {seed}").write_text(json.dumps(further))
    file.write_text(json.dumps(score))
    shutil.rmtree(folder)
    print(f"{file.stem}: {score:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the files that this script and finetuning/sets.py name")
    parser.add_argument("--only", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["default"], help="stock is for CoLA alone")
    parser.add_argument("--seeds", type=at_least(0), default=3, help="0 only prints what is there")
    parser.add_argument("--out", type=Path, default=Path("build/bench-paper"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    for seed in range(options.seeds):
        for name in options.only:
            for way in options.ways:
                run(name, way, seed, options)
    for name in SETS:
        for way in (*WAYS, FURTHER):
            if scores := [json.loads(file.read_text()) for file in options.out.glob(f"{name}, {way}, *.json")]:
                print(f"{name}, {way}: {SETS[name].score} {fmean(scores):.3f}, mean of {len(scores)}")


if __name__ == "__main__":
    run_resumably(main)
