"""A rejected annotation is not a label."""

import json

import pytest
from support import task_files
from support.task_files import classify_rows, json_lines, write_rows

from trainer_scripts import Predictor

PERSON, PLACE = {"start": 0, "end": 14, "label": "who"}, {"start": 27, "end": 41, "label": "where"}
TEXT = "The old miller wrote about a frozen river."


def judged(rows, verdict):
    return [row | {"answer": verdict} for row in rows]


@pytest.mark.parametrize("kind", ["classify", "multi_label", "regress", "tag", "qa", "choice"])
def test_every_task_scores_the_accepted_rows_alone(cli, tuned, tmp_path, kind):
    rows, flags = getattr(task_files, f"{kind}_rows")(30, new=True), ["--json"]
    if kind == "qa":
        rows, flags = [row | {"span": row["answer"]} for row in rows], ["--json", "--label", "span"]
    if kind == "choice":
        flags += ["--label", "label"]
    mixed = judged(rows[:20], "accept") + judged(rows[20:27], "reject") + judged(rows[27:], "ignore")
    found = cli("evaluate", tuned(kind)[0], write_rows(tmp_path / "mixed.jsonl", mixed), *flags)
    assert found.json == cli("evaluate", tuned(kind)[0], write_rows(tmp_path / "a.jsonl", rows[:20]), *flags).json
    assert (
        found.json["examples"] == 20
        and "10 row(s) are not accepted and are left out, the first at line 21" in found.err
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_rejected_class_is_not_learned_even_far_down_a_joined_file(cli, base, tmp_path, name):
    rows = classify_rows(80, new=True)
    wrong = [row | {"label": "flies", "answer": "Reject."} for row in rows[70:]]
    file = write_rows(tmp_path / name, (rows[:70] if name == "a.jsonl" else judged(rows[:70], "")) + wrong)
    flags = ["--task", "classify", "--no-few-shot", "--max_steps", 1, "--out", tmp_path / "out"]
    assert "10 row(s) are not accepted" in cli("finetune", base, "--train", file, *flags).err
    assert set(json.loads((tmp_path / "out/config.json").read_text())["label2id"]) == {"makes", "moves", "stays"}


def test_verdicts_that_are_the_labels_are_learned(cli, base, tmp_path):
    rows = [{"text": x["text"], "answer": "accept" if x["label"] == "moves" else "reject"} for x in classify_rows(40)]
    flags = ["--task", "classify", "--no-few-shot", "--max_steps", 1, "--out", tmp_path / "out"]
    assert cli("finetune", base, "--train", write_rows(tmp_path / "a.csv", rows), *flags).code == 0
    assert set(json.loads((tmp_path / "out/config.json").read_text())["label2id"]) == {"accept", "reject"}


def test_other_answers_are_no_verdicts_and_predict_keeps_every_row(cli, tuned, tmp_path):
    model, rows = tuned("classify")[0], classify_rows(9, new=True)
    replies = judged(rows[:1], "reject") + judged(rows[1:], "Thank you.")
    assert Predictor(model).evaluate(replies).as_json()["examples"] == 9
    rejected = write_rows(tmp_path / "a.jsonl", judged(rows, "reject"))
    assert len(json_lines(cli("predict", model, rejected))) == 9
    cli("evaluate", model, rejected).refused("a.jsonl: each row was rejected or ignored")


def test_an_unclear_verdict_is_refused(cli, tuned, tmp_path):
    rows = classify_rows(9, new=True)
    file = write_rows(tmp_path / "a.csv", judged(rows[:8], "reject") + judged(rows[8:], "maybe"))
    cli("evaluate", tuned("classify")[0], file).refused("a.csv, line 10: has 'maybe' in column 'answer'")


def test_a_rejected_span_is_no_entity(cli, tuned, tmp_path):
    def scored(*spans):
        rows = [{"text": TEXT, "spans": list(spans), "answer": "accept"}]
        return cli("evaluate", tuned("tag")[0], write_rows(tmp_path / "a.jsonl", rows), "--json")

    found = scored(PERSON | {"answer": "accept"}, PLACE | {"answer": "reject"})
    assert found.json == scored(PERSON).json != scored(PERSON, PLACE).json
    assert "1 span(s) are not accepted" in found.err


def test_an_annotation_that_label_studios_review_rejected_does_not_count(cli, tuned, tmp_path):
    def scored(*annotations):
        (tmp_path / "a.json").write_text(json.dumps([{"data": {"text": TEXT}, "annotations": annotations}]))
        return cli("evaluate", tuned("tag")[0], tmp_path / "a.json", "--json")

    good, bad = {"result": [{"value": PERSON}]}, {"result": [{"value": PLACE}], "last_action": "rejected"}
    assert scored(good, bad).json == scored(good).json
    scored(bad).refused("item 1: was rejected")
