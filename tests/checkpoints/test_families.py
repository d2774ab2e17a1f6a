"""A checkpoint of another family gives stock's outputs everywhere, and what is trained from one is of its own type."""

import json
import string
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from support import task_files
from support.kernel_sets import on_torch
from support.models import HEADS, SMALL, auto_class, inputs_for
from support.text import prose
from torch.testing import assert_close
from transformers import AutoTokenizer, pipeline

import modeling_roberta_repro as ours
from modeling_roberta_repro.masking import Masker
from trainer_scripts import Embedder, InputError, MaskedLM, Predictor, export, finetune, pretrain, shrink, verify
from trainer_scripts.checkpoints.description import describe
from trainer_scripts.inference.loaded import LoadedModel
from trainer_scripts.settings import LoadSettings

pytestmark = pytest.mark.usefixtures("one_fold")

TEXTS = prose(0, 12)
SIZES = SMALL | {"type_vocab_size": 2, "max_position_embeddings": 66, "pad_token_id": 0}
DISTILLED = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "max_position_embeddings": 64}
CONFIGS = {
    "bert": partial(transformers.BertConfig, **SIZES),
    "distilbert": partial(transformers.DistilBertConfig, vocab_size=600, initializer_range=0.2, **DISTILLED),
    "electra": partial(transformers.ElectraConfig, embedding_size=32, **SIZES),
    "narrow electra": partial(transformers.ElectraConfig, embedding_size=16, **SIZES),
}
PRETRAINED = {"bert": "ForPreTraining", "narrow electra": "ForPreTraining"}  # The others are published as ForMaskedLM.
TRAINED = [family for family in CONFIGS if family not in ("bert", "electra")]  # Other tests cover these two.


@pytest.fixture
def bert(tmp_path):
    def save(head, family="bert", **fields):
        words = sorted({word.strip(".,").lower() for word in " ".join(TEXTS).split()})
        letters = [*string.ascii_lowercase, *string.digits, ".", ",", ":", "?"]
        pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *letters])
        pieces |= dict.fromkeys(f"##{letter}" for letter in letters)
        tokenizer = transformers.BertTokenizer({x: n for n, x in enumerate(pieces)}, model_max_length=64)
        tokenizer.save_pretrained(tmp_path / head)
        config = CONFIGS[family](**fields)
        model = getattr(transformers, type(config).__name__.replace("Config", head))(config).eval()
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_(std=0.1)
        model.save_pretrained(tmp_path / head)
        return tmp_path / head, model

    return save


def assert_is_stock(folder, head, family="bert"):
    name = CONFIGS[family].func.__name__.replace("Config", head)
    model, info = auto_class(head).from_pretrained(folder, output_loading_info=True)
    assert type(model) is getattr(transformers, name) and model.config.architectures == [name]
    assert not any(info.values()) and not list(folder.glob("*.py")) and "encoder_family" not in model.config.to_dict()
    return model


@torch.no_grad()
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", CONFIGS)
def test_every_head_loads_runs_verifies_and_saves_as_stock_does(bert, cli, tmp_path, family, head):
    folder, stock = bert(head, family)
    batch = inputs_for(head, (64, 64, 64, 64))
    batch["token_type_ids"] = batch["input_ids"] % 2
    model, info = getattr(ours, f"RobertaRepro{head}").from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()) and describe(str(folder)).head == head
    assert_close(model(**batch).to_tuple(), stock(**batch).to_tuple(), atol=2e-5, rtol=1e-4)
    model.save_pretrained(tmp_path / "again")
    assert_close(assert_is_stock(tmp_path / "again", head, family).state_dict(), stock.state_dict())
    assert cli("verify", folder).code == 0

    ids, types = (batch[name].view(4, 64) for name in ("input_ids", "token_type_ids"))
    run = ids.tolist(), types.flatten().numpy(), None, "states" if head == "Model" else "logits"
    with on_torch():
        wanted = LoadedModel(LoadSettings(folder)).engine.run(*run)
    np.testing.assert_allclose(LoadedModel(LoadSettings(folder)).engine.run(*run), wanted, atol=2e-5)
    states = model.base_model.encode_sequences(*run[:2])
    assert_close(states, stock.base_model(ids, token_type_ids=types)[0].flatten(0, 1), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("bert", kind) for kind in ("classify", "regress", "tag", "qa", "choice", "few-shot", "lora")),
        *((family, kind) for family in TRAINED for kind in ("classify", "tag", "qa", "choice", "lora")),
    ],
)
def test_fine_tuning_gives_a_stock_model_with_the_same_answers(bert, tmp_path, family, kind):
    task = "classify" if kind in ("few-shot", "lora") else kind
    rows, (folder, source) = (
        getattr(task_files, f"{task}_rows")()[:24],
        bert(PRETRAINED.get(family, "ForMaskedLM"), family),
    )
    options = {"few_shot": True} if kind == "few-shot" else {"few_shot": False, "lora": kind == "lora", "max_steps": 2}
    finetune(folder, task=task, train=rows, eval_strategy="no", out=(out := tmp_path / "out"), **options)
    predictor = Predictor(out)
    stock = assert_is_stock(out, predictor.task.head, family)
    assert len(predictor.predict(rows)) == len(rows) and "modeling_roberta_repro" not in (out / "README.md").read_text()
    if task == "classify":
        wanted = [x["score"] for x in pipeline("text-classification", str(out))(TEXTS[:3], truncation=True)]
        small = Predictor(export(out, to="int8", out=tmp_path / "int8").out)
        assert [x.probability for x in predictor.predict(TEXTS[:3])] == pytest.approx(wanted, abs=1e-5)
        assert [x.probability for x in small.predict(TEXTS[:3])] == pytest.approx(wanted, abs=0.05)
    if (family, kind) == ("bert", "classify"):  # The pooler is pretrained, and goes on from there.
        assert_close(stock.bert.pooler.dense.weight, source.bert.pooler.dense.weight, atol=0.01, rtol=0)


def test_the_first_checkpoints_have_tensorflows_names(bert):
    folder, stock = bert("ForPreTraining")
    weights = load_file(file := folder / "model.safetensors")
    older = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weights[key].clone()
        for key in weights
    }
    save_file(older, file, {"format": "pt"})
    wanted = stock(torch.tensor([[2, 4, 3]])).prediction_logits[0, 1].softmax(0).max().item()
    for engine in (nullcontext, on_torch):
        with engine():
            assert MaskedLM(folder).fill("[MASK]").masks[0][0].probability == pytest.approx(wanted, abs=1e-5)


def test_trainer_resumes_from_the_names_in_a_saved_file(bert):
    folder, stock = bert("ForSequenceClassification")
    model = ours.RobertaReproForSequenceClassification(ours.RobertaReproConfig.from_pretrained(folder))
    model.load_state_dict(stock.state_dict())
    assert_close(model.classifier.dense.weight, stock.bert.pooler.dense.weight)


@pytest.mark.parametrize("family", PRETRAINED)
def test_it_is_pretrained_further_shrunk_and_exported(bert, corpus, cli, served, tmp_path, family):
    folder, _ = bert("ForMaskedLM", family)
    pretrain(corpus, start_from=folder, out=(adapted := tmp_path / "adapted"), steps=2, masking="word")
    shrink(adapted, prose(1, 300), out=(small := tmp_path / "small"), steps=2, trim_vocabulary=True)
    for model in (adapted, small):
        assert_is_stock(model, "ForMaskedLM", family)
        [wanted, *_] = pipeline("fill-mask", str(model))("the [MASK] sang.")
        [[found, *_]] = MaskedLM(model).fill("the <mask> sang.").masks
        assert (found.id, found.probability) == (wanted["token"], pytest.approx(wanted["score"], abs=1e-5))
    [filled] = served(small).get("/", {"inputs": "the [MASK] sang.", "parameters": {"targets": ["miller"]}})
    assert filled["sequence"] == "the miller sang."
    assert export(adapted, to="onnx", out=tmp_path / "onnx").inputs.count("token_type_ids") == (family != "distilbert")
    flags = ["--from", folder, "--out", tmp_path / "no", "--save-as", "roberta-repro"]
    cli("pretrain", corpus, *flags).refused(f"plain {family.split()[-1]}", "--save-as")


def test_whole_words_of_wordpiece_are_masked_together(bert):
    tokenizer = AutoTokenizer.from_pretrained(bert("Model")[0])
    encoding = tokenizer("the xylophone sang quixotic old zithers " * 2).encodings[0]
    for seed in range(10):
        _, labels = Masker(tokenizer, 0.3, "word")(encoding.ids, np.random.default_rng(seed))
        fates = {(word, label >= 0) for word, label in zip(encoding.word_ids, labels, strict=True)}
        assert len(fates) == len(set(encoding.word_ids)) and (labels >= 0).any()


def test_a_head_without_a_class_name_is_told_by_its_pooler(bert):
    for head in ("ForSequenceClassification", "ForTokenClassification"):
        config = bert(head)[0] / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": None}))
        assert describe(str(config.parent)).head == head


@pytest.mark.parametrize("family", TRAINED)
def test_an_interrupted_run_of_another_family_resumes(bert, corpus, tmp_path, family):
    folder, _ = bert("ForMaskedLM", family)
    settings = {"start_from": folder, "steps": 4, "save_every": 2, "batch_size": 2, "out": tmp_path / "out"}
    pretrain(corpus, **settings)
    whole = load_file(file := tmp_path / "out/model.safetensors")
    (tmp_path / "out/checkpoint-4").rename(tmp_path / "lost")
    file.rename(tmp_path / "whole")
    pretrain(corpus, **settings)
    assert_close(load_file(file), whole, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["distilbert", "narrow electra"])
def test_few_shot_is_refused_where_the_head_has_no_tanh(bert, tmp_path, family):
    folder, _ = bert("ForMaskedLM", family)
    with pytest.raises(InputError, match="cannot set the head of a model of type"):
        finetune(folder, task="classify", labels=["river", "chapel"], out=tmp_path / "few")


@pytest.mark.parametrize("family", TRAINED)
def test_an_untied_language_head_loads(bert, family):
    folder, _ = bert("ForMaskedLM", family, tie_word_embeddings=False)
    assert verify(folder).passed


def test_a_setting_that_is_not_computed_is_refused_by_name(bert):
    with pytest.raises(InputError, match="summary_type='last'"):
        Predictor(bert("ForMultipleChoice", "electra", summary_type="last")[0])


def test_distilberts_sentiment_model_gives_its_pipelines_answers(download):
    name = download("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    texts = ["A fine film.", "Not bad, though slow.", TEXTS[0], "Ünïcödé [SEP] 東京"]
    wanted = [(x["label"], pytest.approx(x["score"], abs=1e-5)) for x in pipeline("text-classification", name)(texts)]
    for engine in (nullcontext, on_torch):
        with engine():
            assert [(x.label, x.probability) for x in Predictor(name).predict(texts)] == wanted


def test_all_minilm_gives_its_librarys_vectors(download):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, " ".join(TEXTS * 3), " Ünïcödé 東京\t!"]
    wanted = SentenceTransformer(download(name)).encode(texts)
    np.testing.assert_allclose(Embedder(name).embed(texts), wanted, atol=1e-5)
    assert (Embedder(name, precision="int8").embed(texts) * wanted).sum(1).min() > 0.99
