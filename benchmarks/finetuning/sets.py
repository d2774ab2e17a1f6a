"""The labelled sets, each as rows to train on and rows to score. A row has `text`, `label` and perhaps `text_pair`."""

import csv
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

NOVELS = {"domCasmurro": "Dom Casmurro", "esau": "Esaú e Jacó", "helena": "Helena", "quincas": "Quincas Borba"}
PARTIES, PART_WORDS, PARTS_A_PRESIDENT = {"d": "Democratic", "r": "Republican"}, 1000, 10


@dataclass(frozen=True)
class Split:
    train: pd.DataFrame
    test: pd.DataFrame
    score: str = "accuracy"
    # Rows to choose a threshold on, some of them out of scope, and more such rows to score it on.
    validation: pd.DataFrame | None = None
    out_of_scope: pd.DataFrame | None = None

    def drawn(self, rows_a_class: int, seed: int) -> Self:
        """With at most this many training rows of each class."""
        shuffled = self.train.sample(frac=1, random_state=seed)
        return replace(self, train=shuffled.groupby("label").head(rows_a_class))

    @property
    def labels(self) -> list[str]:
        return sorted(set(self.test.label))


def read_table(path: Path, **options: Any) -> pd.DataFrame:
    dialect = {"sep": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
    return pd.read_csv(path, dtype=str, keep_default_na=False, **dialect, **options)


def banking77(data: Path, train: str = "train") -> Split:
    files = (data / f"intents/banking77_{part}.csv" for part in (train, "test"))
    return Split(*(read_table(file, header=0, names=["text", "label"]) for file in files))


def some_intents(data: Path) -> Split:
    """Eleven intents of BANKING77's training file, with 40 rows of each to score."""
    rows = banking77(data).train.drop_duplicates("text")
    sizes = rows.label.value_counts()
    rows = rows[rows.label.isin(sorted(sizes.index[sizes >= 80])[::7])]
    return _scoring_some(rows, 40)


def portuguese_novels(data: Path) -> Split:
    """Which of four novels by Machado de Assis a short sentence is from. Each has a name, so there is a clue."""
    rows = []
    for name, title in NOVELS.items():
        file = data / f"corpora/machado_pt/{name}.txt"
        sentences = re.split(r"(?<=[.!?]) ", " ".join(file.read_text(encoding="utf-8").split()))
        rows += [(x, title) for x in sentences if 6 <= len(x.split()) <= 14 and re.search(r"[a-z] [A-Z][a-z]", x)]
    return _scoring_some(pd.DataFrame(rows, columns=["text", "label"]).drop_duplicates("text"), 100)


def _scoring_some(rows: pd.DataFrame, rows_a_class: int) -> Split:
    scored = rows.sample(frac=1, random_state=0).groupby("label").head(rows_a_class).sample(frac=1, random_state=0)
    return Split(rows.drop(scored.index), scored)


def clinc150(data: Path) -> Split:
    stored = json.loads((data / "intents/clinc150_imbalanced.json").read_bytes())

    def rows(*parts: str) -> pd.DataFrame:
        return pd.DataFrame([row for part in parts for row in stored[part]], columns=["text", "label"])

    return Split(rows("train"), rows("test"), validation=rows("val", "oos_val"), out_of_scope=rows("oos_test"))


def sst2_rows(path: Path) -> pd.DataFrame:
    return read_table(path, header=0, names=["text", "label"]).replace({"label": {"0": "negative", "1": "positive"}})


def sst2(data: Path) -> Split:
    return Split(sst2_rows(data / "glue/SST-2/train.tsv"), sst2_rows(data / "glue/SST-2/dev.tsv"))


def uneven_banking77(data: Path) -> Split:
    """Every other class has 2 rows, and the rest have 16. The scored classes are even."""
    split = banking77(data).drawn(16, seed=0)
    is_rare = split.train.label.isin(split.labels[::2])
    return replace(split, train=split.train[~is_rare | (split.train.groupby("label").cumcount() < 2)])


def rare_positives(data: Path) -> Split:
    """One row of SST-2 in nine is positive, in training and in scoring."""

    def thinned(rows: pd.DataFrame) -> pd.DataFrame:
        return rows[(rows.label == "negative") | (rows.groupby("label").cumcount() % 8 == 0)]

    split = sst2(data).drawn(600, seed=0)
    return Split(thinned(split.train), thinned(split.test), "matthews")


def cola(data: Path) -> Split:
    return _glue(data / "glue/CoLA", "matthews", header=None, usecols=[1, 3], names=["label", "text"])


def mrpc(data: Path) -> Split:
    return _glue(data / "glue/MRPC", "accuracy", header=0, usecols=[0, 3, 4], names=["label", "text", "text_pair"])


def stsb(data: Path) -> Split:
    return _glue(data / "glue/STS-B", "pearson", header=0, usecols=[7, 8, 9], names=["text", "text_pair", "label"])


def speeches(data: Path) -> Split:
    """The party of 1,000 words of a State of the Union address since 1933. Half of the presidents are held out."""
    rows = []
    for file in sorted((data / "corpora/sotu").glob("*.txt")):
        year, *name, party = file.stem.split("_")
        words = file.read_text(encoding="utf-8").split() if int(year) >= 1933 else []
        for start in range(0, len(words) - PART_WORDS, PART_WORDS):
            rows.append((" ".join(words[start : start + PART_WORDS]), PARTIES[party], " ".join(name)))
    parts = pd.DataFrame(rows, columns=["text", "label", "president"])
    is_held_out = parts.groupby("label").president.transform(lambda names: pd.factorize(names)[0] % 2 == 1)
    drawn = parts.sample(frac=1, random_state=0).groupby("president").head(PARTS_A_PRESIDENT)[["text", "label"]]
    return Split(drawn[~is_held_out[drawn.index]], drawn[is_held_out[drawn.index]])


def _glue(folder: Path, score: str, **layout: Any) -> Split:
    return Split(read_table(folder / "train.tsv", **layout), read_table(folder / "dev.tsv", **layout), score)
