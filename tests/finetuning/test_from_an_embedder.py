"""Few-shot training of a real sentence embedder, from the labels' names up."""

import json

import numpy as np
import pytest
import torch
from support.processes import WITHOUT_US, run_python
from support.task_files import write_rows

from tokenization.errors import InputError
from trainer_scripts import Embedder, Predictor, export, finetune
from trainer_scripts.checkpoints.loading import load_weights
from trainer_scripts.finetuning.few_shot.embedder import add_pooling_layer

pytestmark = pytest.mark.usefixtures("one_fold")

TEXTS = {
    "weather": ["Will it rain tomorrow?", "Heavy snow and wind are expected.", "It was hot and sunny all day."],
    "cooking": ["Fry the onions in butter.", "How long should I bake the bread?", "Add salt to the soup."],
    "football_match": ["He scored a goal in extra time.", "The referee gave a penalty.", "United won the cup final."],
}
ROWS = [{"text": text, "label": label} for label, texts in TEXTS.items() for text in texts]
STOCK = """
import json, transformers
print(json.dumps(transformers.pipeline("text-classification", "model")(sys.argv[1:])))
"""


@pytest.fixture(scope="module")
def minilm(download):
    return download("sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def named(cli, minilm, tmp_path_factory):
    out = tmp_path_factory.mktemp("named") / "model"
    return out, cli("finetune", minilm, "--task", "classify", "--labels", *TEXTS, "--out", out, "--json")


@torch.no_grad()
def test_the_pooling_layer_puts_the_embedders_vector_at_the_first_token(minilm):
    embedder, texts = Embedder(minilm), [row["text"] for row in ROWS]
    model = load_weights(minilm, "ForSequenceClassification")[0].eval()
    add_pooling_layer(model)
    firsts = torch.stack([model.base_model.encode_sequences(embedder.encode([text]).sequences)[0] for text in texts])
    vectors = torch.from_numpy(embedder.embed(texts))
    assert torch.cosine_similarity(firsts, vectors - vectors.mean(1, keepdim=True)).min() > 0.9999


def test_names_alone_give_a_classifier_that_stock_runs_from_raw_text(named):
    (out, outcome), texts = named, [row["text"] for row in ROWS]
    assert outcome.json["train_examples"] == 0 and "accuracy" not in outcome.json and "no estimate" in outcome.err
    found = Predictor(out).predict(texts)
    assert [x.label for x in found] == [row["label"] for row in ROWS]
    wanted = [{"label": x.label, "score": pytest.approx(x.probability, abs=1e-4)} for x in found]
    assert json.loads(run_python(WITHOUT_US + STOCK, *texts, cwd=out.parent).stdout) == wanted


def test_it_keeps_its_answers_in_int8(named, tmp_path):
    small = export(named[0], to="int8", out=tmp_path).out
    exact, rounded = ([x.probability for x in Predictor(model).predict(ROWS)] for model in (named[0], small))
    assert np.abs(np.subtract(exact, rounded)).max() < 0.05


def test_a_few_rows_choose_few_shot_and_a_class_may_have_only_a_description(cli, minilm, tmp_path, every_fold):
    rows = write_rows(tmp_path / "rows.csv", ROWS[:6])
    flags = ["--train", rows, "--labels", "weather", "cooking", "c", "--epochs", 1, "--out", tmp_path / "out", "--json"]
    cli("finetune", minilm, "--task", "classify", *flags).refused("what 'c' stands for", "--label-words")
    result = cli("finetune", minilm, "--task", "classify", *flags, "--label-words", "c=a game of football").json
    assert result["few_shot"] and result["cross_validated"] and (result["examples"], result["accuracy"]) == (6, 1)
    assert Predictor(tmp_path / "out").predict(ROWS[6:7])[0].label == "c"


def test_it_takes_several_labels_a_row(minilm, tmp_path):
    both = [
        {"text": f"{a['text']} {b['text']}", "labels": [a["label"], b["label"]]}
        for a, b in zip(ROWS, ROWS[3:6], strict=False)
    ]
    rows = [{"text": row["text"], "labels": [row["label"]]} for row in ROWS] + both
    result = finetune(minilm, task="classify", train=rows, out=tmp_path)
    found = Predictor(tmp_path).predict(["A storm is coming, so boil the pasta now.", "The keeper saved the shot."])
    assert result.few_shot and [x.label for x in found] == [["cooking", "weather"], ["football_match"]]


def test_trained_further_it_keeps_its_head_and_learns_a_new_label(named, tmp_path):
    music = [{"text": x, "label": "music"} for x in ("She plays the violin.", "A loud rock song.", "The choir sang.")]
    finetune(
        named[0],
        task="classify",
        train=ROWS + music,
        eval=[{"text": "Fog", "label": "weather"}],
        epochs=2,
        out=tmp_path,
    )
    found = Predictor(tmp_path).predict(["He sang and played the guitar.", "Cold rain is coming."])
    assert [x.label for x in found] == ["music", "weather"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "Give labelled rows"),
        ({"labels": ["a,b,c"]}, "two or more different names"),
        ({"labels": ["Yes", "yes "]}, "two or more different names"),
        ({"labels": ["0", "1"]}, "its name is no word"),
        ({"labels": TEXTS, "few_shot": False}, "Leave one out"),
        ({"labels": TEXTS, "multi_label": True}, "how many labels"),
        ({"labels": TEXTS, "task": "tag"}, "is for the task classify"),
        ({"train": ROWS, "template": "<mask>"}, "is an embedder"),
        ({"train": [row | {"text_pair": "b"} for row in ROWS], "few_shot": True}, "reads pairs"),
    ],
)
def test_what_it_cannot_do_is_refused(minilm, tmp_path, keywords, message):
    keywords = keywords | ({"labels": list(keywords["labels"])} if "labels" in keywords else {})
    with pytest.raises(InputError, match=message):
        finetune(minilm, **{"task": "classify", "out": tmp_path / "out", **keywords})
    assert not (tmp_path / "out").exists()
