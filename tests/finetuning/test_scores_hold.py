"""What is printed about a model holds on rows that it has never seen."""

import csv
import random
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import torch
from support.task_files import classify_rows, tag_rows, write_rows

from tokenization.errors import InputError
from trainer_scripts import Predictor, finetune, pretrain
from trainer_scripts.finetuning import trainer as finetuning
from trainer_scripts.finetuning.holding_out import hold_out
from trainer_scripts.inference.evaluation import Evaluation
from trainer_scripts.tasks.shared.confidence import RISK, confidence_scores
from trainer_scripts.tasks.shared.examples import Example
from trainer_scripts.tasks.shared.metrics import class_scores

DRAWS = 300
# How often a simulated model is right when it gives this probability.
MODELS = {
    "calibrated": lambda sure: sure,
    "overconfident": lambda sure: 0.5 + 0.94 * (sure - 0.5),
    "just short of 95%": lambda sure: np.full_like(sure, 0.945),
    "at chance": lambda sure: np.full_like(sure, 0.5),
}


def simulated(model, rows, chance):
    """Logits whose best class is 0, the probability of that class, and the chance that it is the true one."""
    logits = torch.tensor(np.stack([chance.exponential(4, rows), np.zeros(rows)], 1), dtype=torch.float32)
    sure = logits.softmax(1)[:, 0].double().numpy()
    return logits, sure, MODELS[model](sure)


def noise(count, seed):
    chance = random.Random(seed)
    texts = (" ".join("".join(chance.choices(string.ascii_lowercase, k=3)) for _ in range(4)) for _ in range(count))
    return [{"text": text, "label": chance.choice("ab")} for text in texts]


def accuracy(model, rows):
    return np.mean([x.label == row["label"] for x, row in zip(Predictor(model).predict(rows), rows, strict=True)])


@pytest.mark.parametrize("rows", [40, 300, 2000])
@pytest.mark.parametrize("model", MODELS)
def test_the_interval_and_the_thresholds_hold_on_fresh_rows_at_their_stated_confidence(model, rows):
    chance, misses, offered = np.random.default_rng(0), np.zeros(4), 0
    _, fresh_sure, fresh_right = simulated(model, 50_000, chance)
    for _ in range(DRAWS):
        logits, _, right = simulated(model, rows, chance)
        scores = confidence_scores(np.asarray(logits), (chance.random(rows) > right).astype(int).tolist(), range(rows))
        low, high = scores["accuracy_interval"]
        misses[3] += not low <= fresh_right.mean() <= high
        for number, level in enumerate(scores["automation"]):
            if level["threshold"] is not None:
                offered += 1
                misses[number] += fresh_right[fresh_sure >= level["threshold"]].mean() < level["accuracy"]
    assert misses.max() / DRAWS <= RISK + 2 * (RISK / DRAWS) ** 0.5  # With the simulation's own noise.
    assert offered >= DRAWS / 2 or rows == 40 or model in ("at chance", "just short of 95%")


def test_copies_of_a_row_add_no_confidence():
    logits = np.array([[9.0, 0.0]] * 1000)
    many, few = (confidence_scores(logits, [0] * 1000, range(count)) for count in (1000, 10))
    assert many["automation"][2]["share"] == 1 and few["automation"][0]["threshold"] is None
    assert few["accuracy_interval"][0] < 0.7 < 0.99 < many["accuracy_interval"][0]


@pytest.mark.parametrize("rows", [32, 300])
def test_a_model_at_chance_is_hardly_ever_said_to_beat_the_baseline(rows):
    chance, passed = np.random.default_rng(0), 0
    for _ in range(DRAWS):
        true, logits = chance.integers(2, size=rows).tolist(), chance.normal(size=(rows, 2))
        scores = class_scores(true, logits.argmax(1).tolist(), "ab") | confidence_scores(logits, true, range(rows))
        passed += Evaluation.of_json({"task": "", "examples": rows, "truncated": 0, **scores}).beats_baseline()
    assert passed / DRAWS <= RISK / 2


@pytest.mark.parametrize("options", [{}, {"metric_for_best_model": "accuracy"}])
def test_the_printed_score_of_random_labels_is_that_of_fresh_rows(base, tmp_path, options):
    """Each text also comes with a full stop, a capital and a double space. The model learns them all by heart."""
    forms = [str, "{}.".format, str.capitalize, lambda text: text.replace(" ", "  ", 1)]
    rows = [row | {"text": form(row["text"])} for row in noise(150, 0) for form in forms]
    result = finetune(base, task="classify", train=rows, out=tmp_path, learning_rate=2e-3, epochs=8, **options)
    on_training_rows, on_fresh_rows = (accuracy(tmp_path, x) for x in (rows, noise(999, 1)))
    assert options or on_training_rows > 0.85
    assert result.accuracy_interval[0] < on_fresh_rows < result.accuracy_interval[1]
    assert "no more than chance" in result.doubts()[0] and result.evaluation.scores["accuracy"] < 0.75


def test_random_labels_score_at_chance_although_few_shot_chooses_a_template_and_words(base, tmp_path):
    """Chosen on the scored rows, the best of its fifteen starts would score about 0.6."""
    found = []
    for seed in range(8):
        rows = [row | {"label": n % 2} for n, row in enumerate(noise(30, seed))]
        result = finetune(base, task="classify", train=rows, few_shot=True, max_steps=1, out=tmp_path / str(seed))
        assert result.cross_validated and result.evaluation.examples == 30
        found.append(result.evaluation.scores["accuracy"])
    assert np.mean(found) == pytest.approx(0.5, abs=0.065)  # Twice the error of 240 rows.


@pytest.mark.parametrize("watched", [{}, {"eval_steps": 1}], ids=["cross-validated", "held out"])
def test_random_labels_score_at_chance_after_retraining_on_a_grown_file(base, shared, tmp_path, watched):
    first, added = noise(100, 0), noise(100, 1)
    settings = {"task": "classify", "train": first, "eval": noise(9, 2), "learning_rate": 2e-3, "epochs": 30}
    model = shared("by-heart", lambda out: finetune(base, out=out, **settings) and None)[0]
    assert accuracy(model, first) > 0.9
    grown = [row | {"text": row["text"].upper()} for row in first[:50]] + first[50:] + added
    result = finetune(model, task="classify", train=grown, out=tmp_path / "second", max_steps=1, **watched)
    assert result.evaluation.examples == (20 if watched else 100) and result.accuracy_interval[0] < 0.5
    scored = {row["text"] for row in csv.DictReader(Path(result.mistakes).read_text().splitlines())}
    assert scored <= {row["text"] for row in added}
    # The second model has learned the first one's rows too, whatever it was trained on.
    third = finetune(result.out, task="classify", train=first, out=tmp_path / "third", max_steps=1)
    assert third.evaluation is None and "no estimate" in third.doubts()[0]
    fit = Predictor(third.out).evaluate(first)
    assert fit.as_json()["trained_on"] == 100 and "nothing of new rows" in fit.doubts()[0]
    assert fit.accuracy_interval is None and fit.automation is None
    with pytest.raises(InputError, match="was trained on this row and on all the others"):
        finetune(model, task="classify", train=added, eval=first, out=tmp_path / "fourth")


def test_a_model_whose_rows_are_not_known_gets_a_score_only_from_eval(tuned, tmp_path):
    shutil.copytree(tuned("classify")[0], model := tmp_path / "public", ignore=shutil.ignore_patterns("*.npy"))
    settings = {"task": "classify", "train": classify_rows(), "max_steps": 1}
    assert finetune(model, **settings, out=tmp_path / "a").evaluation is None
    assert finetune(tmp_path / "a", **settings | {"train": noise(9, 0)}, out=tmp_path / "b").evaluation is None
    assert finetune(model, **settings, eval=classify_rows(9, new=True), out=tmp_path / "c").evaluation.examples == 9


def test_the_score_before_is_that_of_the_model_as_it_was_given(tuned, tmp_path):
    rows = [row | {"label": row["label"].replace("stays", "rests")} for row in classify_rows(120, new=True)]
    settings = {"task": "classify", "train": rows[:60], "eval": rows[60:], "max_length": 16, "max_steps": 1}
    wanted = Predictor(tuned("classify")[0]).evaluate(rows[60:]).scores["matthews"]
    assert finetune(tuned("classify")[0], **settings, out=tmp_path).scores_before == {"matthews": pytest.approx(wanted)}


def test_a_run_that_is_stopped_in_a_fold_goes_on_from_that_fold(base, tmp_path, monkeypatch, caplog):
    settings = {"task": "classify", "train": classify_rows(40), "epochs": 1}
    whole, train, calls = finetune(base, **settings, out=tmp_path / "a"), finetuning.Finetuning.train, []

    def failing_once(self, *given, **named):
        calls.append(self.is_trial)
        return 1 / 0 if len(calls) == 4 else train(self, *given, **named)

    monkeypatch.setattr(finetuning.Finetuning, "train", failing_once)
    with pytest.raises(ZeroDivisionError):
        finetune(base, **settings, out=tmp_path / "b")
    resumed = finetune(base, **settings, out=tmp_path / "b")
    assert calls.count(True) == 5 + 1 and (resumed.evaluation, resumed.temperature) == (
        whole.evaluation,
        whole.temperature,
    )
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"}) == 1


def test_no_row_has_two_roles_and_rows_of_eval_are_not_trained_on(base, tmp_path, monkeypatch, caplog):
    seen, train = [], finetuning.Finetuning.train
    monkeypatch.setattr(
        finetuning.Finetuning, "train", lambda self, *given: seen.append(self.data) or train(self, *given)
    )
    rows = noise(200, 0)
    scored = [row | {"text": row["text"].upper() + "!"} for row in rows[:20]]
    settings = {"task": "classify", "train": rows, "max_steps": 1}
    finetune(base, **settings, eval=scored, out=tmp_path / "a", metric_for_best_model="accuracy")
    trained, set_aside = ({x.inputs[0] for x in part} for part in (seen[0].trained, seen[0].set_aside))
    assert len(set_aside) >= 17 and trained ^ set_aside == {row["text"] for row in rows[20:]}
    assert "20 of the 200 rows of `train` are in `eval` too" in caplog.text
    with pytest.raises(InputError, match="Every row of `train` is in `eval`"):
        finetune(base, **settings, eval=rows, out=tmp_path / "b")


@pytest.mark.parametrize(("classes", "each"), [(77, 2), (77, 3), (77, 5), (3000, 3), (3000, 10)])
def test_a_tenth_is_held_out_however_small_the_classes(tuned, classes, each):
    examples = [Example("", [f"Text {n}"], n % classes) for n in range(classes * each)]
    held = hold_out(Predictor(tuned("classify")[0]).task, examples)[1]
    assert len(held) == pytest.approx(min(len(examples) / 10, 2000), abs=1)


def test_a_class_that_was_not_scored_is_named(cli, base, tmp_path):
    rows = write_rows(tmp_path / "a.csv", classify_rows(60) + [{"text": "Send money.", "label": "fraud"}] * 4)
    flags = ["--task", "classify", "--train", rows, "--eval_steps", 1, "--max_steps", 1]
    outcome = cli("finetune", base, *flags, "--out", tmp_path / "out")
    assert "no scored row has 'fraud'" in outcome.err and "Mind the warnings" in outcome.err


def test_a_tagger_is_set_beside_looking_each_word_up(base, tmp_path):
    result = finetune(base, task="tag", train=tag_rows(), out=tmp_path, max_steps=3)
    scores = result.evaluation.scores
    assert scores["f1"] < scores["lookup_baseline"] == 1 and "each word its commonest tag" in result.doubts()[0]
    rows = [{"tokens": ["Ada"], "tags": ["B-who"]}] * 2 + [
        {"tokens": ["Bo", "sang", "it"], "tags": ["B-who", "O", "O"]}
    ]
    rows += [{"tokens": ["so"] * 3, "tags": ["O"] * 3}]
    assert Predictor(tmp_path).evaluate(rows).scores["lookup_baseline"] == pytest.approx(0.8)  # Bo is seen only once.


def test_a_run_that_learned_nothing_or_ended_worse_says_so_at_any_length(base, corpus, tuned, tmp_path, caplog):
    fresh = pretrain(
        corpus,
        out=tmp_path / "a",
        size="tiny",
        vocab_size=360,
        steps=1,
        learning_rate=0.0,
        recipe="paper",
        batch_size=2,
    )
    assert "learned little or nothing" in fresh.doubts()[0] and fresh.doubts()[0] in caplog.text and fresh.assumed
    harmed = pretrain(corpus, start_from=base, out=tmp_path / "b", steps=2, learning_rate=0.1)
    assert "no better than it began" in harmed.doubts()[-1]
    worse = finetune(
        tuned("classify")[0],
        task="classify",
        train=classify_rows(new=True),
        out=tmp_path / "c",
        max_steps=3,
        learning_rate=0.1,
    )
    assert worse.scores_before["matthews"] > 0.8 and any("ended worse than it began" in x for x in worse.doubts())
