"""A BERT checkpoint gives stock BERT's outputs everywhere, and what is trained from one is a stock BERT."""

import json
import string
from contextlib import nullcontext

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
from trainer_scripts import Embedder, MaskedLM, Predictor, export, finetune, pretrain, shrink
from trainer_scripts.checkpoints.description import describe
from trainer_scripts.inference.loaded import LoadedModel
from trainer_scripts.settings import LoadSettings

TEXTS = prose(0, 12)


@pytest.fixture
def bert(tmp_path):
    def save(head, **fields):
        words = sorted({word.strip(".,").lower() for word in " ".join(TEXTS).split()})
        letters = [*string.ascii_lowercase, *string.digits, ".", ",", ":", "?"]
        pieces = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *letters])
        pieces |= dict.fromkeys(f"##{letter}" for letter in letters)
        tokenizer = transformers.BertTokenizer({x: n for n, x in enumerate(pieces)}, model_max_length=64)
        tokenizer.save_pretrained(tmp_path / head)
        config = transformers.BertConfig(**SMALL | {"type_vocab_size": 2, "max_position_embeddings": 64} | fields)
        model = getattr(transformers, f"Bert{head}")(config).eval()
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_(std=0.1)
        model.save_pretrained(tmp_path / head)
        return tmp_path / head, model

    return save


def assert_is_stock_bert(folder, head):
    model, info = auto_class(head).from_pretrained(folder, output_loading_info=True)
    assert type(model) is getattr(transformers, f"Bert{head}") and model.config.architectures == [f"Bert{head}"]
    assert not any(info.values()) and not list(folder.glob("*.py")) and "encoder_family" not in model.config.to_dict()
    return model


@torch.no_grad()
@pytest.mark.parametrize("head", HEADS)
def test_every_head_loads_runs_verifies_and_saves_as_stock_does(bert, cli, tmp_path, head):
    folder, stock = bert(head)
    batch = inputs_for(head, (64, 64, 64, 64))
    batch["token_type_ids"] = batch["input_ids"] % 2
    model, info = getattr(ours, f"RobertaRepro{head}").from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()) and describe(str(folder)).head == head
    assert_close(model(**batch).to_tuple(), stock(**batch).to_tuple(), atol=2e-5, rtol=1e-4)
    model.save_pretrained(tmp_path / "again")
    assert_close(assert_is_stock_bert(tmp_path / "again", head).state_dict(), stock.state_dict())
    assert cli("verify", folder).code == 0

    ids, types = (batch[name].view(4, 64) for name in ("input_ids", "token_type_ids"))
    run = ids.tolist(), types.flatten().numpy(), None, "states" if head == "Model" else "logits"
    with on_torch():
        wanted = LoadedModel(LoadSettings(folder)).engine.run(*run)
    np.testing.assert_allclose(LoadedModel(LoadSettings(folder)).engine.run(*run), wanted, atol=2e-5)
    states = model.base_model.encode_sequences(*run[:2])
    assert_close(states, stock.base_model(ids, token_type_ids=types)[0].flatten(0, 1), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["classify", "regress", "tag", "qa", "choice", "few-shot", "lora"])
def test_fine_tuning_gives_a_stock_bert_with_the_same_answers(bert, tmp_path, kind):
    task = "classify" if kind in ("few-shot", "lora") else kind
    rows, (folder, source) = getattr(task_files, f"{task}_rows")()[:24], bert("ForPreTraining")
    options = {"few_shot": True} if kind == "few-shot" else {"few_shot": False, "lora": kind == "lora", "max_steps": 2}
    finetune(folder, task=task, train=rows, out=(out := tmp_path / "out"), **options)
    predictor = Predictor(out)
    stock = assert_is_stock_bert(out, predictor.task.head)
    assert len(predictor.predict(rows)) == len(rows) and "modeling_roberta_repro" not in (out / "README.md").read_text()
    if task == "classify":
        wanted = [x["score"] for x in pipeline("text-classification", str(out))(TEXTS[:3], truncation=True)]
        small = Predictor(export(out, to="int8", out=tmp_path / "int8").out)
        assert [x.probability for x in predictor.predict(TEXTS[:3])] == pytest.approx(wanted, abs=1e-5)
        assert [x.probability for x in small.predict(TEXTS[:3])] == pytest.approx(wanted, abs=0.05)
    if kind == "classify":  # The pooler is pretrained, and goes on from there.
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


def test_it_is_pretrained_further_shrunk_and_exported(bert, corpus, cli, served, tmp_path):
    folder, _ = bert("ForMaskedLM")
    pretrain(corpus, start_from=folder, out=(adapted := tmp_path / "adapted"), steps=2, masking="word")
    shrink(adapted, prose(1, 300), out=(small := tmp_path / "small"), steps=2, trim_vocabulary=True)
    for model in (adapted, small):
        assert_is_stock_bert(model, "ForMaskedLM")
        [wanted, *_] = pipeline("fill-mask", str(model))("the [MASK] sang.")
        [[found, *_]] = MaskedLM(model).fill("the <mask> sang.").masks
        assert (found.id, found.probability) == (wanted["token"], pytest.approx(wanted["score"], abs=1e-5))
    [filled] = served(small).get("/", {"inputs": "the [MASK] sang.", "parameters": {"targets": ["miller"]}})
    assert filled["sequence"] == "the miller sang."
    assert export(adapted, to="onnx", out=tmp_path / "onnx").inputs[-1] == "token_type_ids"
    flags = ["--from", folder, "--out", tmp_path / "no", "--save-as", "roberta-repro"]
    cli("pretrain", corpus, *flags).refused("plain bert", "--save-as")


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


def test_all_minilm_gives_its_librarys_vectors(download):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, " ".join(TEXTS * 3), " Ünïcödé 東京\t!"]
    wanted = SentenceTransformer(download(name)).encode(texts)
    np.testing.assert_allclose(Embedder(name).embed(texts), wanted, atol=1e-5)
    assert (Embedder(name, precision="int8").embed(texts) * wanted).sum(1).min() > 0.99
