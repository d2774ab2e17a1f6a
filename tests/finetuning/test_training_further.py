"""Trained weights are kept: a head is known by its weights, and each label keeps its row."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.models import HEADS, SMALL
from support.task_files import classify_rows, regress_rows, tag_rows, write_rows

from tokenization.errors import InputError
from trainer_scripts import Predictor, export, finetune
from trainer_scripts.checkpoints.description import describe

pytestmark = pytest.mark.usefixtures("one_fold")

UNMOVED = {"max_steps": 1, "learning_rate": 0.0, "calibrate": False, "eval_steps": 1}
TEXTS = [row["text"] for row in classify_rows(9, seed=4)]


def rows_by_label(folder):
    weights, labels = load_file(f"{folder}/model.safetensors"), Predictor(folder).task.labels
    last = weights.get("classifier.out_proj.weight", weights.get("classifier.weight"))
    return {label.casefold(): row for label, row in zip(labels, last.tolist(), strict=True)}


@pytest.fixture
def stock(tokenizer, tmp_path):
    def save(head="ForSequenceClassification", architectures=(), **fields):
        model = getattr(transformers, f"Roberta{head}")(transformers.RobertaConfig(**SMALL, **fields))
        model.save_pretrained(folder := tmp_path / "stock")
        tokenizer.save_pretrained(folder)
        if architectures != ():
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | {"architectures": architectures}))
        return folder

    return save


@pytest.mark.parametrize("architectures", [None, ["RobertaForMaskedLM"]])
@pytest.mark.parametrize("head", HEADS)
def test_a_head_is_known_by_its_weights(stock, head, architectures):
    assert describe(str(stock(head, architectures))).head == head


def test_a_head_under_another_class_name_is_exported_and_one_of_another_make_is_refused(stock, tmp_path):
    model = stock(architectures=["RobertaForMultiLabelSequenceClassification"])
    assert rows_by_label(export(model, to="roberta", out=tmp_path / "out").out) == rows_by_label(model)
    save_file(load_file(model / "model.safetensors") | {"crf.transitions": torch.ones(2, 2)}, tmp_path / "more")
    shutil.move(tmp_path / "more", model / "model.safetensors")
    with pytest.raises(InputError, match="head of its own making, with weights such as crf.transitions"):
        export(model, to="roberta", out=tmp_path / "other")


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ({}, ("stays", "moves", "makes")),
        ({"moves": "MOVES", "stays": "Stays"}, ("Stays", "MOVES", "makes")),
        ({"stays": "rests"}, ("stays", "moves", "makes", "rests")),
    ],
)
def test_each_label_keeps_its_row_and_a_new_one_adds_a_row(stock, tmp_path, names, labels):
    model = stock(id2label=dict(enumerate(["stays", "moves", "makes"])))
    rows = [row | {"label": names.get(row["label"], row["label"])} for row in classify_rows(40)]
    out = finetune(model, task="classify", train=rows, out=tmp_path / "out", **UNMOVED).out
    assert Predictor(out).task.labels == labels and rows_by_label(model).items() <= rows_by_label(out).items()


def test_numbers_go_with_unnamed_labels_and_need_names_beside_named_ones(cli, stock, tmp_path):
    rows = [row | {"label": int(row["label"] == "moves")} for row in classify_rows(40)]
    out = finetune(stock(), task="classify", train=rows, out=tmp_path / "unnamed", **UNMOVED).out
    assert list(rows_by_label(out).values()) == list(rows_by_label(tmp_path / "stock").values())
    model = stock(id2label={0: "moves", 1: "other"})
    command = [
        "finetune",
        model,
        "--task",
        "classify",
        "--train",
        write_rows(tmp_path / "a.csv", rows),
        "--max_steps",
        1,
    ]
    cli(*command, "--out", tmp_path / "out").refused("--labels moves other")
    assert (
        cli(
            *command, "--out", tmp_path / "out", "--labels", "other", "moves", "--learning_rate", 0, "--no-calibrate"
        ).code
        == 0
    )
    assert rows_by_label(tmp_path / "out") == rows_by_label(model)


def test_a_head_for_none_of_the_labels_is_replaced_and_that_is_said(tuned, tmp_path, caplog):
    rows = [row | {"label": row["label"] + "!"} for row in classify_rows(40)]
    out = finetune(tuned("classify")[0], task="classify", train=rows, out=tmp_path, **UNMOVED).out
    assert list(rows_by_label(out)) == ["makes!", "moves!", "stays!"] and "A new one takes its place" in caplog.text


def test_a_tagger_keeps_the_tags_that_the_file_lacks(tuned, tmp_path):
    rows = [row | {"tags": [tag.replace("where", "place") for tag in row["tags"]]} for row in tag_rows(40)]
    out = finetune(tuned("tag")[0], task="tag", train=rows, out=tmp_path, **UNMOVED).out
    assert rows_by_label(tuned("tag")[0]).items() < rows_by_label(out).items() and "b-place" in rows_by_label(out)


@pytest.mark.parametrize("factor", [1, 0.001])
def test_a_regressor_keeps_its_numbers_also_in_other_units(tuned, tmp_path, factor):
    rows = [row | {"price": row["price"] * factor} for row in regress_rows()]
    out = finetune(tuned("regress")[0], task="regress", train=rows, out=tmp_path, **UNMOVED).out
    before, after = ([x.label for x in Predictor(model).predict(TEXTS)] for model in (tuned("regress")[0], out))
    assert after == pytest.approx([x * factor for x in before], rel=1e-4 if factor == 1 else 0.3)


@pytest.mark.parametrize("lora", [False, True])
def test_a_few_shot_model_keeps_its_answers_and_learns_a_new_label(base, tmp_path, lora):
    rows = classify_rows(120)
    two_classes = [row for row in rows if row["label"] != "stays"]
    first = finetune(
        base, task="classify", train=two_classes[:24], eval=two_classes[-4:], few_shot=True, out=tmp_path / "first"
    ).out
    same = finetune(
        first, task="classify", train=two_classes, out=tmp_path / "same", lora=lora, max_steps=1, eval_steps=1
    ).out
    assert [x.label for x in Predictor(same).predict(TEXTS)] == [x.label for x in Predictor(first).predict(TEXTS)]
    more = finetune(
        first,
        task="classify",
        train=rows,
        eval=classify_rows(4, seed=1, new=True),
        out=tmp_path / "more",
        lora=lora,
        epochs=60,
        calibrate=False,
    ).out
    assert rows_by_label(first).items() < rows_by_label(more).items()
    assert Predictor(more).evaluate(classify_rows(60, new=True)).scores["accuracy"] > 0.9
