"""Rare classes, texts that belong to no class, and the list of mistakes."""

import csv
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, matthews_corrcoef
from support.task_files import classify_rows, json_lines, multi_label_rows, write_rows

from tokenization.errors import InputError
from trainer_scripts import Predictor, finetune
from trainer_scripts.arrays import softmax
from trainer_scripts.tasks.shared.confidence import best_threshold
from trainer_scripts.tasks.shared.labels import first_misspelling

pytestmark = pytest.mark.usefixtures("one_fold")

STRANGE = [{"text": f"{n}{n}{n} ### {n * 7}", "label": "other"} for n in range(10)]


@pytest.mark.parametrize("several", [False, True])
def test_where_the_text_says_nothing_balanced_weights_give_even_odds_and_none_give_the_shares(base, tmp_path, several):
    rows = [{"text": "The old miller", "label": "rare" if n % 8 == 0 else "usual"} for n in range(64)]
    rows = [row | {"label": [row["label"]]} for row in rows] if several else rows
    settings = {"task": "classify", "train": rows, "eval": [rows[0] | {"text": "A baker"}], "multi_label": several}
    settings |= {"calibrate": False, "batch_size": 64, "epochs": 30, "learning_rate": 2e-3}
    for weights, wanted in [("balanced", 0.5), ("none", 1 / 8)]:
        out = finetune(base, **settings, class_weights=weights, out=tmp_path / weights).out
        [found] = Predictor(out).predict(["The old miller"], probabilities=True)
        assert found.probabilities["rare"] == pytest.approx(wanted, abs=0.05)
    again = finetune(tmp_path / "balanced", **settings, class_weights="balanced", out=tmp_path / "again").out
    [found] = Predictor(again).predict(["The old miller"], probabilities=True)
    assert found.probabilities["rare"] == pytest.approx(0.5, abs=0.05)  # It is not balanced twice.


def test_balancing_multiplies_the_odds_by_the_shares_and_shows_in_the_scores(base, tmp_path):
    rows = [row | {"label": "rare" if n % 8 == 0 else "usual"} for n, row in enumerate(classify_rows(64))]
    scored = [row | {"label": "rare" if n % 8 == 0 else "usual"} for n, row in enumerate(classify_rows(40, new=True))]
    odds, settings = {}, {"task": "classify", "train": rows, "eval": scored, "few_shot": True, "max_steps": 2}
    for weights in ("none", "balanced"):
        result = finetune(base, **settings, class_weights=weights, out=tmp_path / weights)
        assert result.evaluation.confusion == Predictor(result.out).evaluate(scored).confusion
        found = Predictor(result.out).predict(scored, probabilities=True)
        odds[weights] = np.array([x.probabilities["rare"] / x.probabilities["usual"] for x in found])
    assert odds["balanced"] == pytest.approx(odds["none"] * 57 / 9, rel=1e-3)


def test_the_baseline_gets_no_row_out_of_scope_right(tuned):
    rows = classify_rows(4, new=True)
    commonest = max(sum(x["label"] == row["label"] for x in rows) for row in rows)
    scores = Predictor(tuned("classify")[0]).evaluate(rows + STRANGE).scores
    assert scores["majority_baseline"] == pytest.approx(commonest / 14)


def test_a_table_of_texts_alone_is_said_to_have_no_labels(base, tmp_path):
    with pytest.raises(InputError, match="has texts and no labels"):
        finetune(base, task="classify", train=[{"text": row["text"]} for row in STRANGE], out=tmp_path)


def test_other_tasks_take_neither_weights_nor_a_threshold(base, tuned, tmp_path):
    with pytest.raises(InputError, match="`class_weights` is for the task classify"):
        finetune(base, task="regress", train=classify_rows(), class_weights="balanced", out=tmp_path)
    with pytest.raises(InputError, match="`threshold` has no meaning"):
        Predictor(tuned("regress")[0]).predict(["a"], threshold=0.5)
    with pytest.raises(InputError, match="from 0 to 1"):
        Predictor(tuned("classify")[0]).predict(["a"], threshold=60)


def test_evaluate_scores_what_predict_gives_under_a_threshold(cli, tuned, tmp_path):
    model, rows = tuned("classify")[0], classify_rows(30, new=True) + STRANGE
    file = write_rows(tmp_path / "rows.csv", rows)
    threshold = sorted(row["probability"] for row in json_lines(cli("predict", model, file)))[15]
    found = json_lines(cli("predict", model, file, "--threshold", threshold))
    assert all((row["predicted_label"] is None) == (row["probability"] < threshold) for row in found)
    outcome = cli("evaluate", model, file, "--threshold", threshold, "--json")
    assert "lacks 'other', so 10 row(s) count as out of scope" in outcome.err and outcome.json["out_of_scope"] == 10
    assert outcome.json["accuracy"] == np.mean([row["predicted_label"] == row["label"] for row in found[:30]]) < 1
    assert outcome.json["out_of_scope_rejected"] == np.mean([row["predicted_label"] is None for row in found[30:]])
    cli("predict", model, file, "--threshold", 1, "--out", tmp_path / "out.csv")
    assert {row["predicted_label"] for row in csv.DictReader((tmp_path / "out.csv").open())} == {""}


def test_without_a_threshold_a_label_that_the_model_lacks_is_a_mistake(tuned, caplog):
    predictor, rows = Predictor(tuned("classify")[0]), classify_rows(60, new=True)
    renamed = [row | {"label": row["label"].replace("moves", "go")} for row in rows]
    true, given = [row["label"] for row in renamed], [x.label for x in predictor.predict(rows)]
    scored = predictor.evaluate(renamed)
    assert scored.scores["accuracy"] == accuracy_score(true, given) < scored.accuracy_interval[1] < 0.8
    assert scored.scores["matthews"] == pytest.approx(matthews_corrcoef(true, given))
    assert "count as wrong answers" in caplog.text


def test_a_file_with_no_known_label_is_a_mistake_unless_it_is_to_try_a_threshold(tuned):
    predictor = Predictor(tuned("classify")[0])
    with pytest.raises(InputError, match="'other' is not among"):
        predictor.evaluate(STRANGE)
    assert predictor.evaluate(STRANGE, threshold=1).scores == {"out_of_scope_rejected": 1}


@pytest.mark.parametrize(
    ("name", "meant"),
    [("postive", "positive"), ("Card_arival", "card_arrival")]
    + [(name, None) for name in ("other", "long_intent_12", "uninformative_answer")],
)
def test_a_slip_is_told_from_another_label(name, meant):
    labels = ["positive", "card_arrival", "long_intent_1", "informative_answer"]
    assert first_misspelling([name], labels) == (meant and (name, meant))


def test_a_misspelt_label_is_neither_out_of_scope_nor_a_new_class(base, tmp_path):
    names = ["card_arrival", "exchange_rate"]
    rows = [{"text": f"The miller {n}", "label": names[n % 2]} for n in range(8)]
    with pytest.raises(InputError, match="`labels` has 'card_arival'"):
        finetune(base, task="classify", train=rows, labels=["card_arival", names[1]], out=tmp_path / "a")
    predictor = Predictor(finetune(base, task="classify", labels=names, out=tmp_path / "b").out)
    with pytest.raises(InputError, match="'card_arival' is nearly the model's 'card_arrival'"):
        predictor.evaluate([*rows, {"text": "A baker", "label": "card_arival"}])
    assert re.search(r"\(no label\)\ncard_arrival +0 +0 +4\n", str(predictor.evaluate(rows, threshold=1)))


def test_with_several_labels_the_threshold_takes_the_place_of_a_half(tuned):
    predictor, rows = Predictor(tuned("multi_label")[0]), multi_label_rows(20, new=True)
    assert all(len(found.label) == 3 for found in predictor.predict(rows, threshold=0))
    assert predictor.evaluate(rows, threshold=0).scores["f1"] < 0.8 < predictor.evaluate(rows).scores["f1"]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-1, 1)), min_size=1, max_size=20))
def test_no_threshold_gets_more_rows_right_than_the_best(rows):
    logits, true = np.array([[lead, 0.0] for lead, _ in rows]), np.array([label for _, label in rows])
    sure = softmax(logits).max(1)

    weight = max(1, sum(true >= 0) / 4 / max(sum(true < 0), 1))

    def right(threshold):
        return np.where(sure >= threshold, true == 0, weight * (true < 0)).sum()

    assert right(best_threshold(logits, true.tolist())) == pytest.approx(max(map(right, [*sure, 1.0])))


def test_one_row_out_of_scope_among_forty_outweighs_two_that_are_right():
    logits = np.array([[lead, 0.0] for lead in [1, 1, 2, *[9] * 37]])
    assert softmax(logits)[2, 0] < best_threshold(logits, [0, 0, -1, *[0] * 37]) < softmax(logits)[3, 0]


def test_the_mistakes_are_listed_surest_first_and_are_no_part_of_the_model(base, tuned, tmp_path):
    scored = [row | {"text": "=" + row["text"] + " again"} for row in classify_rows(40, seed=4)]
    wrong = random.Random(0).sample(range(40), 6)
    for number in wrong:
        scored[number]["label"] = "stays" if scored[number]["label"] != "stays" else "moves"
    settings = {"task": "classify", "train": classify_rows(), "max_steps": 1, "learning_rate": 0.0}
    result = finetune(
        tuned("classify")[0], **settings, eval=write_rows(tmp_path / "a.csv", scored), out=tmp_path / "out"
    )
    listed = list(csv.DictReader((tmp_path / result.mistakes).open()))
    assert len(listed) == round(40 * (1 - result.evaluation.scores["accuracy"]))
    assert {row["place"].rpartition(" ")[2] for row in listed} >= {str(number + 2) for number in wrong}
    sure = [float(row["probability"]) for row in listed]
    assert sure == sorted(sure, reverse=True) and all(row["text"].startswith("'=") for row in listed)
    assert "mistakes" not in (tmp_path / "out/_work/finetune.json").read_text().partition('"files"')[2]
    assert "river" not in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("kind", ["multi_label", "regress", "tag", "qa", "choice"])
def test_every_task_lists_its_mistakes(base, tuned, tmp_path, kind):
    task = kind.replace("multi_label", "classify")
    result = finetune(base, task=task, train=tuned(kind)[1], few_shot=False, max_steps=1, out=tmp_path)
    listed = list(csv.DictReader((tmp_path / result.mistakes).open()))
    assert listed and all(row["label"] != row["predicted"] and row["text"] for row in listed)
