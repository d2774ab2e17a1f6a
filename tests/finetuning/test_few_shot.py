import json
import random
from dataclasses import replace

import onnxruntime
import pytest
import torch
from sklearn.linear_model import Ridge
from support.processes import WITHOUT_US, run_python
from support.task_files import classify_rows, multi_label_rows, qa_rows, write_rows
from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

from tokenization.errors import InputError
from trainer_scripts import Predictor, export, finetune
from trainer_scripts.finetuning import trainer
from trainer_scripts.finetuning.few_shot.masked_lm import FromMaskedLM
from trainer_scripts.finetuning.few_shot.readout import RIDGE, LabelledStates, ridge_regression
from trainer_scripts.finetuning.few_shot.template import Template, give_first_token_the_position
from trainer_scripts.finetuning.holding_out import folds_of
from trainer_scripts.finetuning.recipes import RECIPES
from trainer_scripts.tasks.shared.examples import Example
from trainer_scripts.tasks.shared.label_words import given_words

pytestmark = pytest.mark.usefixtures("one_fold")

ROWS, NEW_ROWS = classify_rows(48), classify_rows(40, new=True)
TEXTS = [row["text"] for row in NEW_ROWS[:6]]
STOCK = """
import json, transformers
print(json.dumps(transformers.pipeline("text-classification", "plain")(sys.argv[1:], truncation=True)))
"""


@pytest.fixture(scope="module")
def few_shot(cli, base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("few-shot")
    flags = ["--task", "classify", "--train", write_rows(folder / "rows.csv", ROWS), "--few-shot", "--json"]
    return folder / "model", cli(
        "finetune", base, *flags, "--out", folder / "model", "--learning_rate", 1e-3, "--epochs", 30
    )


def test_on_few_rows_it_trains_on_them_all_and_says_how(few_shot):
    model, outcome = few_shot
    assert outcome.json["train_examples"] == 48 and outcome.json["cross_validated"]
    assert repr(outcome.json["template"]) in outcome.err
    assert Predictor.from_pretrained(model).evaluate(NEW_ROWS).scores["accuracy"] >= 0.9


def test_the_head_alone_classifies_before_any_layer_is_trained(base, tmp_path):
    rows = classify_rows(375, new=True)
    settings = {"train": rows[:275], "eval": rows[275:], "max_steps": 1, "learning_rate": 0.0}
    assert finetune(base, task="classify", few_shot=True, out=tmp_path, **settings).evaluation.scores["accuracy"] > 0.9


@pytest.mark.parametrize("rows", [9, 40])
def test_the_regression_is_ridges_for_fewer_rows_than_features_and_for_more(rows):
    states, classes = torch.randn(rows, 16), torch.arange(rows) % 3
    labelled = LabelledStates(states, torch.ones(rows, dtype=torch.long), torch.eye(3)[classes], classes, True)
    ridge = Ridge(RIDGE * float(states.var(0, correction=0).sum())).fit(states, torch.eye(3)[classes])
    torch.testing.assert_close(ridge_regression(labelled)[0], torch.tensor(ridge.coef_).float())


def test_the_cross_validated_score_of_random_labels_is_chance_although_each_row_has_copies(base, tmp_path, every_fold):
    def scored(seed):
        chance = random.Random(seed)
        texts = ["".join(chance.choices("abcdefg ", k=20)) for _ in range(60)]
        rows = [{"text": text + end, "label": n % 2} for n, text in enumerate(texts) for end in ("", ".", "!")]
        return finetune(base, task="classify", train=rows, few_shot=True, max_steps=1, out=tmp_path / str(seed))

    # A 95% interval misses for some draws, and more often as the folds share their rows. So the median decides.
    middle = sorted(map(scored, range(7)), key=lambda result: result.evaluation.scores["accuracy"])[3]
    assert middle.cross_validated and middle.accuracy_interval[0] < 0.5 and "no more than chance" in middle.doubts()[0]


def test_each_fold_takes_alike_from_every_class(tuned):
    examples = [Example("", [f"Text {n}"], n % 7) for n in range(35)]
    folds = folds_of(Predictor(tuned("classify")[0]).task, examples, 10)
    assert (
        len({(fold, example.target) for fold, example in zip(folds, examples, strict=True)}) == 35 and max(folds) == 4
    )


def test_a_masked_lm_model_takes_names_alone_and_several_labels_a_row(base, tmp_path):
    finetune(base, task="classify", labels=["sailor", "river"], out=tmp_path / "a")
    assert [x.label for x in Predictor(tmp_path / "a").predict(["sailor", "river"])] == ["sailor", "river"]
    # From 40 rows, the score hangs on the seed that this small model was pretrained with.
    rows, settings = multi_label_rows(300), {"few_shot": True, "template": "{text} <mask>"}
    assert finetune(base, task="classify", train=rows[:160], **settings, out=tmp_path / "b").few_shot
    assert Predictor(tmp_path / "b").evaluate(rows[160:]).scores["f1"] > 0.85


def test_uncalibrated_it_is_as_sure_with_rows_to_score_as_without(base, tmp_path):
    settings = {"task": "classify", "labels": ["sailor", "river"], "calibrate": False}
    rows = [{"text": f"The {word} {n}", "label": word} for word in settings["labels"] for n in range(3)]
    result = finetune(base, **settings, eval=rows, out=tmp_path / "scored")
    finetune(base, **settings, out=tmp_path / "unscored")
    assert Predictor(tmp_path / "scored").predict(TEXTS) == Predictor(tmp_path / "unscored").predict(TEXTS)
    again = Predictor(tmp_path / "scored").evaluate(rows)
    assert result.evaluation.scores["calibration_error"] == pytest.approx(again.scores["calibration_error"], abs=1e-5)


def test_asked_for_on_a_classifier_it_names_the_true_cause(cli, few_shot, tmp_path):
    flags = ["--task", "classify", "--train", write_rows(tmp_path / "rows.csv", ROWS), "--few-shot"]
    outcome = cli("finetune", few_shot[0], *flags, "--out", tmp_path / "out")
    outcome.refused("needs a sentence embedder or a masked-LM head")
    assert "for another task" not in outcome.err


@pytest.fixture
def as_if_base(monkeypatch):
    monkeypatch.setitem(RECIPES, "tiny", replace(RECIPES["tiny"], gains_from_templates=True))


def test_it_is_chosen_for_a_large_model_and_says_so(cli, base, tmp_path, as_if_base, every_fold):
    flags = ["--task", "classify", "--train", write_rows(tmp_path / "rows.csv", ROWS), "--max_steps", 1, "--json"]
    outcome = cli("finetune", base, *flags, "--out", tmp_path / "out")
    assert outcome.json["few_shot"] and "--no-few-shot turns that off" in outcome.err
    assert outcome.json["train_examples"] == outcome.json["examples"] == 48


def test_it_is_not_chosen_for_a_small_model_from_pretrain(base, tmp_path):
    result = finetune(base, task="classify", train=ROWS, max_steps=1, out=tmp_path)
    assert not result.few_shot and result.cross_validated and result.train_examples == 48


@pytest.mark.parametrize(
    ("text", "is_english"),
    [
        ("Why has my card not arrived yet", True),
        ("O pai de Sancha recebeu-me em desalinho e triste, no jardim da casa", False),
        ("Het eten was koud en de bediening bleek erg traag in dit restaurant", False),
        ("今天的天气很好", False),
    ],
)
def test_only_english_text_gets_an_english_template(base, tmp_path, text, is_english):
    rows = [{"text": f"{text} {n}", "label": n % 2} for n in range(8)]
    result = finetune(base, task="classify", train=rows[2:], eval=rows[:2], few_shot=True, max_steps=1, out=tmp_path)
    assert (result.template != "<mask>: {text}") == is_english and (is_english or not result.label_words)


@pytest.mark.parametrize(
    "keywords",
    [
        {"train": classify_rows(200)},
        {"few_shot": False},
        {"lora": True},
        {"metric_for_best_model": "f1"},
        {"max_length": 16},
    ],
)
def test_it_is_not_chosen_for_many_rows_or_against_another_setting(base, tmp_path, as_if_base, keywords):
    result = finetune(base, **{"task": "classify", "train": ROWS, "max_steps": 1, "out": tmp_path, **keywords})
    assert not result.few_shot and not result.template


def test_one_row_a_class_is_enough_and_a_classifier_is_told_what_it_lacks(base, tuned, tmp_path):
    rows = [{"text": f"Note {n}", "label": f"topic {n}"} for n in range(30)]
    assert (
        finetune(base, task="classify", train=rows, few_shot=True, out=tmp_path / "a", max_steps=1).train_examples == 30
    )
    with pytest.raises(InputError, match="or a masked-LM head, and .* has neither"):
        finetune(tuned("classify")[0], task="classify", train=rows, few_shot=True, out=tmp_path / "b")


def test_pipelines_stock_and_onnx_give_its_predictions_from_raw_text(few_shot, tmp_path):
    found = Predictor.from_pretrained(few_shot[0]).predict(TEXTS)
    wanted = [{"label": x.label, "score": pytest.approx(x.probability, abs=1e-4)} for x in found]
    assert pipeline("text-classification", str(few_shot[0]))(TEXTS, batch_size=3, truncation=True) == wanted
    export(few_shot[0], to="roberta", out=tmp_path / "plain")
    assert json.loads(run_python(WITHOUT_US + STOCK, *TEXTS, cwd=tmp_path).stdout) == wanted
    graph = onnxruntime.InferenceSession(export(few_shot[0], to="onnx", out=tmp_path / "onnx").out)
    inputs = AutoTokenizer.from_pretrained(tmp_path / "onnx")(TEXTS, padding=True, truncation=True, return_tensors="np")
    [logits] = graph.run(None, dict(inputs))
    assert torch.tensor(logits).softmax(1).amax(1).tolist() == [x["score"] for x in wanted]


@torch.no_grad()
def test_a_mask_that_is_moved_to_the_front_keeps_its_state(base):
    model, tokenizer = AutoModelForMaskedLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    template = Template.parsed("The <mask> wrote: {text}.")
    in_order = tokenizer("The <mask> wrote: our garden.", return_tensors="pt")
    wanted = model(**in_order).logits[in_order["input_ids"] == tokenizer.mask_token_id]
    give_first_token_the_position(model, template.mask_place(tokenizer))
    moved = template.built_into(tokenizer)("our garden", return_tensors="pt")
    torch.testing.assert_close(model(**moved).logits[:, 0], wanted)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("It is <mask>.", "It is <mask>. {text}"),
        ("{text} It is <mask>.", "It is <mask>. {text}"),
        ("Review: {} It is <mask>.", "It is <mask>. Review: {text}"),
        ("<mask>: {text} or {text_pair}?", "<mask>: {text} or{text_pair}?"),
    ],
)
def test_a_templates_mask_comes_before_the_text(typed, meant):
    assert Template.parsed(typed).as_text("pair" in typed) == meant and Template.parsed(meant) == Template.parsed(typed)


def test_names_become_words_unless_they_mean_nothing():
    labels = ["card_arrival", "TopUp", "0", "LABEL_1", "B", "no"]
    assert given_words(["0=bad", "0=poor"], labels) == [["card arrival"], ["top up"], ["bad", "poor"], [], [], ["no"]]
    assert given_words(None, ["cat", "cats", "cat_1", "Class B", "types"]) == [["cat"], ["cats"], [], [], ["types"]]
    words = ["rent", "loan", "card", "bill", "fee", "tax", "wage", "debt", "cash"]
    assert given_words(None, ["w2", *words])[0] == ["w2"] and given_words(None, ["w2", "w4", *words])[0] == []


def test_pairs_with_numbers_for_labels_get_a_score_and_its_spread(base, tmp_path):
    def pairs(count):
        rows = enumerate(qa_rows(count))
        return [{"text": x["question"], "text_pair": f"{x['answer']} {n}", "label": n % 2} for n, x in rows]

    result = finetune(base, task="classify", train=pairs(16), eval=pairs(60)[20:], out=tmp_path, few_shot=True)
    low, high = result.accuracy_interval
    assert 0.7 < low < result.evaluation.scores["accuracy"] <= high <= 1 and "{text_pair}" in result.template
    [ours] = Predictor.from_pretrained(tmp_path).predict([("Who?", "a chapel")])
    theirs = pipeline("text-classification", str(tmp_path))({"text": "Who?", "text_pair": "a chapel"})
    assert theirs == {"label": ours.label, "score": pytest.approx(ours.probability, abs=1e-4)}


def test_a_resumed_run_keeps_what_it_chose_and_ends_as_an_unbroken_one(base, tmp_path, monkeypatch):
    settings = {"task": "classify", "train": ROWS, "few_shot": True, "epochs": 2, "template": "{text} So <mask>."}
    settings |= {"label_words": {"moves": "walked"}, "save_steps": 2, "save_total_limit": 2, "eval": NEW_ROWS}
    whole = finetune(base, out=tmp_path / "whole", **settings)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "restored", lambda *_: 1 / 0)
        finetune(base, out=tmp_path / "broken", **settings)
    (tmp_path / "broken/checkpoint-8").rename(tmp_path / "lost")
    monkeypatch.setattr(FromMaskedLM, "_best_candidate", None)
    assert finetune(base, out=tmp_path / "broken", **settings).template == whole.template == "So <mask>. {text}"
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "broken")}) == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"template": "No mask."}, "needs one <mask>"),
        ({"template": "<mask> {title}"}, "needs one <mask>"),
        ({"template": "<mask> " + "word " * 20}, "over half"),
        ({"label_words": {"runs": "fast"}}, "for the labels 'makes'"),
        ({"task": "regress"}, "for the task classify"),
        ({"lora": True}, "Leave out `lora`"),
        ({"few_shot": False, "template": "<mask>"}, "is for few-shot training"),
    ],
)
def test_what_it_cannot_do_is_refused(base, tmp_path, keywords, message):
    with pytest.raises(InputError, match=message):
        finetune(base, **{"task": "classify", "train": ROWS, "few_shot": True, "out": tmp_path / "out", **keywords})
    assert not (tmp_path / "out").exists()
