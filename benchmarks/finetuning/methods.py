"""`finetune` and its baselines. Each trains on a split, and returns its scores and the seconds that training took."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, matthews_corrcoef
from sklearn.pipeline import make_union

from trainer_scripts import Embedder, Predictor, finetune
from trainer_scripts.tasks.shared.label_words import NAME_WEIGHT

from .sets import Split

Outcome = dict[str, float]

SCORES: dict[str, Callable[[Any, Any], float]] = {
    "accuracy": accuracy_score,
    "matthews": matthews_corrcoef,
    "pearson": lambda true, found: stats.pearsonr(true.astype(float), found).statistic,
}
STRENGTHS = (1, 10, 100)
MOST_DRAWN_ROWS = 5000  # A larger training set is a published one, and all of it is trained on.
# With the settings of its paper (Tunstall et al., 2022). Its default, every pair of rows, is far slower.
SETFIT = """
import json, sys, time
import datasets, setfit
name, rows, texts, seed = json.load(sys.stdin)
started = time.perf_counter()
model = setfit.SetFitModel.from_pretrained(name)
settings = setfit.TrainingArguments(batch_size=16, num_iterations=20, seed=seed, save_strategy="no", report_to="none")
setfit.Trainer(model, settings, datasets.Dataset.from_dict(rows)).train()
seconds = time.perf_counter() - started
print(json.dumps([list(map(str, model.predict(texts))), seconds]))
"""


def ours(model: str, split: Split, seed: int, **flags: Any) -> Outcome:
    rows: dict[str, Any] = {"train": split.train} if len(split.train) else {"labels": split.labels}
    is_whole = len(split.train) > MOST_DRAWN_ROWS or "text_pair" in split.train
    with tempfile.TemporaryDirectory() as out:
        started, task = time.perf_counter(), "regress" if split.score == "pearson" else "classify"
        result = finetune(model, task=task, **rows, eval=split.test if is_whole else None, out=out, seed=seed, **flags)
        seconds, predictor = time.perf_counter() - started, Predictor(out)
        if split.validation is not None:
            threshold = predictor.evaluate(split.validation).best_threshold
            scores = predictor.evaluate(pd.concat([split.test, split.out_of_scope]), threshold=threshold).scores
            return {"score": scores["accuracy"], "rejected": scores["out_of_scope_rejected"], "seconds": seconds}
        evaluation = result.evaluation if is_whole and result.evaluation else predictor.evaluate(split.test)
        return {"score": evaluation.scores[split.score], "seconds": seconds}


def setfit(python: Path, model: str, split: Split, seed: int) -> Outcome:
    given = json.dumps([model, split.train.to_dict("list"), list(split.test.text), seed])
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output([python.absolute(), "-c", SETFIT], input=given.encode(), cwd=folder)
    found, seconds = json.loads(printed.splitlines()[-1])
    return {"score": SCORES[split.score](split.test.label, found), "seconds": seconds}


def tf_idf(split: Split) -> Outcome:
    """Of words, pairs of words and runs of characters."""
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    fewest = 2 if len(_training_rows(split)) > 10 else 1  # A few rows may share no run at all.
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True, min_df=fewest)
    vectorizer = make_union(words, characters).fit(_training_rows(split).drop(columns="label").stack())
    return _linear(split, vectorizer.transform)


def frozen_vectors(model: str, split: Split) -> Outcome:
    """The model's mean states. They are standardised, without which a masked-LM model's are nearly equal."""
    embedder, sample = Embedder(model), _training_rows(split).text
    vectors = embedder.embed(sample.sample(min(len(sample), 500), random_state=0))
    centre, spread = vectors.mean(0), np.linalg.norm(vectors.std(0))
    return _linear(split, lambda texts: (embedder.embed(texts) - centre) / spread)


def _training_rows(split: Split) -> pd.DataFrame:
    """As in few-shot training, each label's name counts as two rows, unless it is a number or the rows are pairs."""
    names = pd.DataFrame({"text": [label.replace("_", " ") for label in split.labels], "label": split.labels})
    has_names = "text_pair" not in split.train and not split.labels[0][0].isdecimal()
    return pd.concat([split.train, *[names] * NAME_WEIGHT], ignore_index=True) if has_names else split.train


def _linear(split: Split, vectors_of: Callable[[Any], Any]) -> Outcome:
    """Logistic regression, or ridge regression for numbers. A pair gives its vectors' product and difference.

    The penalty is the one that scores best on the scored rows, which flatters the baseline.
    """

    def features(rows: pd.DataFrame) -> Any:
        if "text_pair" not in rows:
            return vectors_of(rows.text)
        first, second = (sparse.csr_array(vectors_of(texts)) for texts in (rows.text, rows.text_pair))
        return sparse.hstack([first * second, abs(first - second), (first * second).sum(1)[:, None]])

    started, train = time.perf_counter(), _training_rows(split)
    known = features(train)
    if split.score == "pearson":
        fitted = [Ridge(10 / strength).fit(known, train.label.astype(float)) for strength in STRENGTHS]
    else:
        fitted = [LogisticRegression(C=strength, max_iter=200).fit(known, train.label) for strength in STRENGTHS]
    seconds, new = time.perf_counter() - started, features(split.test)
    return {"score": max(SCORES[split.score](split.test.label, x.predict(new)) for x in fitted), "seconds": seconds}
