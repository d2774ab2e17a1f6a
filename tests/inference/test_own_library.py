"""A model made elsewhere answers awkward texts as its own library does, through every way of running it."""

import json
import random
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.models import SMALL
from support.task_files import json_lines, write_rows
from support.text import prose
from tokenizers import Tokenizer
from transformers import AutoTokenizer, pipeline

from tokenization.errors import InputError
from trainer_scripts import Embedder, Predictor, export, finetune, prepare, shrink

pytestmark = pytest.mark.usefixtures("one_fold")

WORDS = " ".join(prose(0, 9)).split()
SPACES = ["", "", " ", "\n", "    ", "\t", " \n\n"]
TOKENIZERS = ["plain", "markers", "keeps the end", "wordpiece", "wordpiece with types"]


def awkward(seed):
    """With outer whitespace, added tokens, and lengths on both sides of the limit."""
    chance = random.Random(seed)
    words = [chance.choice([*WORDS[:20], "<e1>", "</e1>", "[NEW]"]) for _ in range(chance.choice([1, 3, 6, 40, 900]))]
    return chance.choice(SPACES) + " ".join(words) + chance.choice(SPACES)


TEXTS = [awkward(seed) for seed in range(24)]
PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))


@pytest.fixture(params=TOKENIZERS)
def made_elsewhere(request, tokenizer_folder, tmp_path):
    def save(head, **fields):
        side = "left" if request.param == "keeps the end" else "right"
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder, model_max_length=32, truncation_side=side)
        if request.param.startswith("wordpiece"):
            pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *sorted(set(WORDS)), "a", "b"]
            names = ["input_ids", "attention_mask", *(["token_type_ids"] if "types" in request.param else [])]
            vocabulary = {piece: number for number, piece in enumerate(pieces)}
            tokenizer = transformers.BertTokenizer(
                vocabulary, do_lower_case=False, model_max_length=32, model_input_names=names
            )
        if request.param != "plain":
            tokenizer.add_tokens(["<e1>", "</e1>"], special_tokens=True)
            tokenizer.add_tokens(["[NEW]"])
        config = transformers.RobertaConfig(**SMALL | {"type_vocab_size": 2}, **fields)
        getattr(transformers, f"Roberta{head}")(config).save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return save


def as_pipeline_rows(pairs):
    return [{"text": text, "text_pair": pair} for text, pair in pairs]


def test_a_classifier_gives_the_pipelines_probabilities(made_elsewhere, cli, served, tmp_path):
    model = made_elsewhere("ForSequenceClassification", num_labels=3)
    classify = pipeline("text-classification", str(model), truncation=True)
    for rows in ([{"text": text} for text in TEXTS], as_pipeline_rows(PAIRS)):
        wanted = [(x["label"], pytest.approx(x["score"], abs=1e-5)) for x in classify(rows)]
        assert [(x.label, x.probability) for x in Predictor(model).predict(rows)] == wanted
        printed = json_lines(cli("predict", model, write_rows(tmp_path / "rows.jsonl", rows)))
        assert [(x["label"], x["probability"]) for x in printed] == wanted
        for path, inputs in [("/predict", [list(row.values()) for row in rows]), ("/", rows)]:
            assert [(x[0]["label"], x[0]["score"]) for x in served(model).get(path, {"inputs": inputs})] == wanted
        lengths = [len(classify.tokenizer(*row.values())["input_ids"]) for row in rows]
        assert [x["truncated"] for x in printed] == [length > 32 for length in lengths]


@pytest.mark.parametrize("saved_by_its_library", [False, True])
def test_a_reranker_gives_cross_encoders_scores(made_elsewhere, served, saved_by_its_library):
    model = made_elsewhere("ForSequenceClassification", num_labels=1)
    if saved_by_its_library:
        CrossEncoder(str(model), max_length=21, prompts={"q": "The old "}, default_prompt_name="q").save(str(model))
    pairs = [(TEXTS[0], text) for text in TEXTS]
    wanted = CrossEncoder(str(model)).predict(pairs)
    assert [x.score for x in Predictor(model).predict(pairs)] == pytest.approx(wanted, abs=1e-5)
    for is_raw, scores in [(False, wanted), (True, torch.logit(torch.tensor(wanted)).tolist())]:
        ranks = served(model).get("/rerank", {"query": TEXTS[0], "texts": TEXTS, "raw_scores": is_raw})
        assert [x["score"] for x in sorted(ranks, key=lambda x: x["index"])] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"processing_kwargs": {"text": {"max_length": 11}}}, {"do_lower_case": True}])
def test_an_embedder_gives_sentence_transformers_vectors(made_elsewhere, cli, served, tmp_path, settings):
    encoder = modules.Transformer(str(made_elsewhere("Model")), **settings)
    SentenceTransformer(modules=[encoder, modules.Pooling(32)]).save(str(model := tmp_path / "embedder"))
    assert_close = partial(np.testing.assert_allclose, desired=SentenceTransformer(str(model)).encode(TEXTS), atol=2e-5)
    assert_close(Embedder(model).embed(TEXTS))
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in TEXTS])
    cut = cli("embed", model, rows, "--out", tmp_path / "out.npy", "--json").json["truncated_rows"]
    assert_close(np.load(tmp_path / "out.npy"))
    assert_close(served(model).get("/embed", {"inputs": TEXTS, "normalize": False}))
    assert {n for n, text in enumerate(TEXTS) if len(text.split()) >= 40} <= set(cut) != set(range(len(TEXTS)))


def test_a_tagger_gives_each_word_the_pipelines_tag_for_its_first_token(made_elsewhere):
    model = made_elsewhere("ForTokenClassification", id2label={0: "noun", 1: "verb", 2: "other"})
    tag, texts = pipeline("token-classification", str(model)), [text for text in TEXTS if len(text.split()) <= 3]
    for text, found in zip(texts, Predictor(model).predict(texts), strict=True):
        tokens = tag(text)
        firsts = [next(token for token in tokens if token["end"] > word.start) for word in found.entities]
        assert [(x.label, x.probability) for x in found.entities] == [
            (x["entity"], pytest.approx(x["score"], abs=1e-5)) for x in firsts
        ]


def test_what_is_made_from_it_here_agrees_with_transformers_and_onnx(made_elsewhere, tmp_path):
    pairs = [(text.strip(), pair.strip()) for text, pair in PAIRS]
    rows = [row | {"label": n % 2} for n, row in enumerate(as_pipeline_rows(pairs))]
    tuned = finetune(made_elsewhere("ForMaskedLM"), task="classify", train=rows, out=tmp_path / "tuned", max_steps=2)
    model = shrink(tuned.out, pairs, out=tmp_path / "student", steps=2).out
    wanted = pytest.approx([x.probability for x in Predictor(model).predict(PAIRS)], abs=1e-5)  # Ours strip.
    assert [
        x["score"] for x in pipeline("text-classification", model, truncation=True)(as_pipeline_rows(pairs))
    ] == wanted
    exported = export(model, to="onnx", out=tmp_path / "onnx")
    graph, tokenizer = (
        onnxruntime.InferenceSession(exported.out),
        Tokenizer.from_file(f"{tmp_path}/onnx/tokenizer.json"),
    )
    inputs = (
        zip(exported.inputs, ([x.ids], [x.attention_mask], [x.type_ids]), strict=False)
        for x in tokenizer.encode_batch(pairs)
    )
    assert [float(torch.tensor(graph.run(None, dict(x))[0]).softmax(1).max()) for x in inputs] == wanted


def test_a_marker_in_a_corpus_is_one_token_and_a_control_token_is_text(tokenizer_folder, tmp_path):
    (tokenizer := AutoTokenizer.from_pretrained(tokenizer_folder)).add_tokens(["<e1>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "marked")
    prepare([f"{text} <e1> <mask>" for text in prose(0, 40)], tokenizer=tmp_path / "marked", out=tmp_path / "out")
    counts = np.load(tmp_path / "out/token_counts.npy")
    assert counts[tokenizer.convert_tokens_to_ids("<e1>")] > 30 and not counts[tokenizer.mask_token_id]


def test_our_own_pretrained_model_strips_also_once_it_is_exported(base, tmp_path):
    for model in (base, export(base, to="roberta", out=tmp_path / "plain").out):
        assert np.array_equal(*Embedder(model).embed(["The miller", "  The miller\n"]))


def test_settings_for_the_tokenizer_that_cannot_be_followed_are_refused(base, tmp_path):
    plain = export(base, to="roberta", out=tmp_path / "plain").out
    SentenceTransformer(modules=[modules.Transformer(plain), modules.Pooling(128)]).save(
        str(model := tmp_path / "model")
    )
    (model / "sentence_bert_config.json").write_text(
        json.dumps({"processing_kwargs": {"text": {"add_special_tokens": False}}})
    )
    with pytest.raises(InputError, match="add_special_tokens"):
        Embedder(model)
    (model / "1_Pooling/config.json").unlink()
    with pytest.raises(InputError, match="lacks 1_Pooling/config.json"):
        Embedder(model)
