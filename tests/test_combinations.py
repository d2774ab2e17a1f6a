"""Every kind of model that we write or take, under every command that reads a model.

A cell of the table is either refused, with its true cause, or keeps what must be kept.
"""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import elsewhere
from support.task_files import classify_rows, regress_rows, tag_rows
from support.text import prose
from transformers import AutoConfig, AutoModel, AutoTokenizer, pipeline

from trainer_scripts import (
    Embedder,
    InputError,
    MaskedLM,
    Predictor,
    export,
    finetune,
    pretrain,
    review,
    shrink,
    verify,
)

pytestmark = pytest.mark.usefixtures("one_fold")

ROWS, NEW_ROWS = classify_rows(24), classify_rows(36, new=True)
TEXTS = [row["text"] for row in NEW_ROWS[:4]]
UNLABELLED = [row["text"] for row in NEW_ROWS[20:]]
# With capitals, outer spaces, a control token, and more tokens than any of the models reads at once.
AWKWARD = [TEXTS[0], f" {TEXTS[1].upper()}\n", f"{TEXTS[2]} [SEP] </s> #river", " ".join(UNLABELLED)]
STILL = {"max_steps": 1, "learning_rate": 1e-12, "precision": "fp32"}
TAGS = ["O", "B-who", "I-who", "B-where", "I-where"]

PRETRAINED = {"pretrained", "fitted"}
CLASSIFIERS = {"plain", "template", "pooled", "windowed", "cut student", "pretrained student", "int8"}
FINE_TUNED = CLASSIFIERS | {"reranker", "tagger"}
MODELS = sorted(PRETRAINED | FINE_TUNED | {"embedder"})
NOT_FINE_TUNED = dict.fromkeys(set(MODELS) - FINE_TUNED, "is not fine-tuned for a task")
NO_LANGUAGE_HEAD = dict.fromkeys(set(MODELS) - PRETRAINED, "has no language-model head")
INT8 = {"int8": "is an int8 export"}


@pytest.fixture(scope="module")
def models(base, corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")

    def classifier(start, **settings):
        settings |= {"task": "classify", "train": ROWS, "eval": NEW_ROWS[4:12], "max_steps": 2}
        return lambda out: finetune(made(start), out=out, **settings)

    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    makers = {
        "fitted": lambda out: pretrain(corpus, start_from=base, fit_vocabulary=True, steps=1, batch_size=2, out=out),
        "plain": classifier("pretrained"),
        "template": classifier("pretrained", few_shot=True),
        "pooled": classifier("embedder"),
        "windowed": classifier("embedder", windows=True, max_length=32),
        "cut student": lambda out: shrink(made("pooled"), UNLABELLED, steps=1, out=out),
        "pretrained student": lambda out: shrink(
            made("template"), UNLABELLED, student=made("pooled"), steps=1, out=out
        ),
        "int8": lambda out: export(made("pooled"), to="int8", out=out),
        "embedder": lambda out: elsewhere.embedder(out, lower_case=False, settings={"do_lower_case": True}, **prompts),
        "reranker": lambda out: elsewhere.cross_encoder(out, ["score"], max_length=48, **prompts),
        "tagger": lambda out: elsewhere.bert(out, "ForTokenClassification", id2label=dict(enumerate(TAGS))),
    }

    @functools.cache
    def made(kind):
        if kind == "pretrained":
            return base
        makers[kind](root / kind)
        return root / kind

    return made


def inputs_of(kind, texts):
    return [(TEXTS[3], text) for text in texts] if kind == "reranker" else texts


def labelled_rows(kind, model, new):
    if kind == "tagger":
        return tag_rows(12, new=new)
    rows = NEW_ROWS[4:20] if new else ROWS
    if kind != "reranker":
        return rows
    pairs = inputs_of(kind, [row["text"] for row in rows])
    scores = (x.label for x in Predictor(model).predict(pairs))  # Its own, so that its scale stays.
    return [{"query": query, "text": text, "score": x} for (query, text), x in zip(pairs, scores, strict=True)]


def answers(kind, model, texts=AWKWARD):
    """What the model says, and its numbers."""
    if kind not in FINE_TUNED:
        return [], Embedder(model).embed(texts)
    found = Predictor(model).predict(inputs_of(kind, texts))
    if kind == "tagger":
        entities = [x for row in found for x in row.entities]
        return [(x.label, x.start, x.end) for x in entities], [x.probability for x in entities]
    return (
        ([], [x.label for x in found])
        if kind == "reranker"
        else ([x.label for x in found], [x.probability for x in found])
    )


def assert_same(got, wanted, tolerance=1e-4):
    assert got[0] == wanted[0]
    np.testing.assert_allclose(got[1], wanted[1], atol=tolerance)


def stocks_answers(kind, model):
    """For `TEXTS`, from the library that a user would load this model with."""
    if kind == "embedder":
        return [], SentenceTransformer(str(model)).encode(TEXTS)
    if kind == "reranker":
        return [], CrossEncoder(str(model)).predict(inputs_of(kind, TEXTS), activation_fn=torch.nn.Identity())
    if kind == "tagger":
        found = pipeline("token-classification", str(model), aggregation_strategy="first")(TEXTS)
        entities = [x for row in found for x in row]
        return [(x["entity_group"], x["start"], x["end"]) for x in entities], [x["score"] for x in entities]
    if kind in PRETRAINED:
        return [], stocks_mean_states(model)
    found = pipeline("text-classification", str(model), truncation=True)(TEXTS)
    return [x["label"] for x in found], [x["score"] for x in found]


@torch.no_grad()
def stocks_mean_states(model, prompt=""):
    tokenizer, encoder = AutoTokenizer.from_pretrained(model), AutoModel.from_pretrained(model)
    inputs = (tokenizer(prompt + text, truncation=True, return_tensors="pt") for text in TEXTS)
    return [encoder(**one).last_hidden_state[0].mean(0).numpy() for one in inputs]


def depth(model):
    """The layers whose attention has queries. One that only pools has none."""
    return sum(
        bool(layer.attention.self.query.weight.any()) for layer in AutoModel.from_pretrained(model).encoder.layer
    )


def check_predict(kind, model, out, models, **_):
    Predictor(model)
    if kind == "int8":
        assert_same(answers(kind, model, TEXTS), answers(kind, models("pooled"), TEXTS), tolerance=0.1)
    else:
        assert_same(answers(kind, model, TEXTS), stocks_answers(kind, model))


def check_evaluate(kind, model, **_):
    """It scores no row that the model, or one that it was made from, has trained on."""
    if kind in PRETRAINED:
        assert 0 < MaskedLM(model).evaluate(TEXTS).bits_per_character < 8
        return
    predictor, old, new = Predictor(model), labelled_rows(kind, model, new=False), labelled_rows(kind, model, new=True)
    scored = predictor.evaluate(old + new)
    assert (scored.examples, scored.left_out) == (
        (len(new), len(old)) if kind in CLASSIFIERS else (len(old + new), None)
    )


def check_embed(kind, model, models, **_):
    """A pooling of the user's own keeps the model's length, its lower case and its prompt."""
    if kind == "embedder":
        wanted = SentenceTransformer(str(model)).encode(AWKWARD)
        for embedder in (Embedder(model), Embedder(model, pooling="mean")):
            np.testing.assert_allclose(embedder.embed(AWKWARD), wanted, atol=1e-4)
        return
    wanted = stocks_mean_states(models("pooled") if kind == "int8" else model, "query: " if kind == "reranker" else "")
    np.testing.assert_allclose(
        Embedder(model, pooling="mean").embed(TEXTS), wanted, atol=0.1 if kind == "int8" else 1e-4
    )


def check_review(model, out, **_):
    """Whatever embeds can review. Every row is kept, with its label."""
    rows, sheet = [*ROWS, *({"text": text, "label": None} for text in UNLABELLED)], out.with_suffix(".jsonl")
    assert review(model, rows, count=5, out=sheet).to_label == 5
    written = sorted(map(json.loads, sheet.read_text().splitlines()), key=lambda row: row["row"])
    assert [{"text": row["text"], "label": row["label"]} for row in written] == rows


def check_fill_mask(model, **_):
    [[ours]] = MaskedLM(model).fill("The old <mask> sang.", top=1).masks
    [theirs] = pipeline("fill-mask", str(model))("The old <mask> sang.", top_k=1)
    assert (ours.id, ours.probability) == (theirs["token"], pytest.approx(theirs["score"], abs=1e-4))


def check_score(model, **_):
    known, shuffled = MaskedLM(model).score(["The old miller sang.", "sang miller .old The"])
    assert known.pseudo_log_likelihood > shuffled.pseudo_log_likelihood


def check_serve(kind, model, served, **_):
    server, wanted = served(model), answers(kind, model)
    if kind == "tagger":
        entities = [x for row in server.get("/", {"inputs": AWKWARD}) for x in row]
        got = [(x["entity_group"], x["start"], x["end"]) for x in entities], [x["score"] for x in entities]
    elif kind in FINE_TUNED:
        inputs = [[*x] if kind == "reranker" else [x] for x in inputs_of(kind, AWKWARD)]
        best = [x[0] for x in server.get("/predict", {"inputs": inputs, "raw_scores": kind == "reranker"})]
        got = [x["label"] for x in best if kind != "reranker"], [x["score"] for x in best]
    else:
        got = [], server.get("/embed", {"inputs": AWKWARD, "normalize": False})
    assert_same(got, wanted)


def check_finetune_further(kind, model, out, **_):
    """At a rate near zero, no answer changes. A model without a task starts a classifier that stock runs."""
    task = {"reranker": "regress", "tagger": "tag"}.get(kind, "classify")
    rows = {"train": labelled_rows(kind, model, new=False), "eval": labelled_rows(kind, model, new=True)}
    result = finetune(model, task=task, **rows, calibrate=False, out=out, **STILL)
    if kind not in FINE_TUNED:
        assert_same(answers("plain", out, TEXTS), stocks_answers("plain", out))
        return
    assert_same(answers(kind, out), answers(kind, model))
    [(name, before)] = result.scores_before.items()
    assert result.evaluation.scores[name] == pytest.approx(before, abs=1e-4) and depth(out) == depth(model)


def check_finetune_a_tagger(model, out, **_):
    """Its tokens keep states of their own, and it reads a text as the model did."""
    finetune(model, task="tag", train=tag_rows(20), out=out, **STILL)
    assert AutoConfig.from_pretrained(out).num_hidden_layers == depth(out) == depth(model)
    assert Predictor(out).encoder.unknown not in Predictor(out).encoder.encode("The Old Miller").ids


def check_pretrain_further(kind, model, out, corpus, **_):
    pretrain(corpus, start_from=model, steps=1, batch_size=2, learning_rate=1e-12, out=out)
    assert_same(answers(kind, out, TEXTS), answers(kind, model, TEXTS))


def check_shrink(kind, model, out, **_):
    texts = prose(1, 120) if kind in PRETRAINED else inputs_of(kind, UNLABELLED)
    result = shrink(model, texts, steps=1, out=out)
    assert depth(out) == result.student.layers == depth(model) // 2 and result.teacher.layers == depth(model)
    assert_same(answers(kind, out, TEXTS), stocks_answers(kind, out))
    windows = (
        json.loads(Path(x, "config.json").read_text()).get("finetuning", {}).get("windows") for x in (model, out)
    )
    assert len(set(windows)) == 1


def check_teach_a_student(kind, model, out, models, **_):
    """The student has an ordinary head, which further training trains."""
    shrink(model, inputs_of(kind, UNLABELLED), student=models("embedder"), steps=1, out=out / "student")
    assert_same(answers(kind, out / "student", TEXTS), stocks_answers(kind, out / "student"))
    assert not Predictor(out / "student").description.provenance.has_fixed_head
    assert Predictor(out / "student").encoder.unknown not in Predictor(out / "student").encoder.encode("The Old").ids


def check_be_a_student(model, out, models, **_):
    shrink(models("plain"), UNLABELLED, student=model, steps=1, out=out)
    assert AutoConfig.from_pretrained(out).num_hidden_layers == depth(out) == depth(model)
    assert_same(answers("plain", out, TEXTS), stocks_answers("plain", out))


def check_export(kind, model, out, **_):
    export(model, to="roberta", out=out)
    assert_same(answers(kind, out), answers(kind, model), tolerance=1e-6)
    assert_same(stocks_answers(kind, out), answers(kind, model, TEXTS))
    before, after = (Embedder(x).description for x in (model, out))
    assert (after.provenance, after.training_rows) == (before.provenance, before.training_rows)


def check_export_in_int8(kind, model, out, **_):
    export(model, to="int8", out=out)
    exact, rounded = (Embedder(x) for x in (model, out))
    assert [rounded.encode([text]).sequences for text in AWKWARD] == [
        exact.encode([text]).sequences for text in AWKWARD
    ]
    assert all(torch.cosine_similarity(*(torch.tensor(x.embed(AWKWARD)) for x in (exact, rounded))) > 0.99)
    assert rounded.description.training_rows == exact.description.training_rows


def check_verify(model, **_):
    assert verify(model).passed


# For each column, the models that it refuses, and the cause that it has to give.
REFUSED = {
    check_predict: NOT_FINE_TUNED,
    check_evaluate: {"embedder": r"not fine-tuned for a task. Fine-tune it, or use it to embed\."},
    check_embed: {},
    check_review: {},
    check_fill_mask: NO_LANGUAGE_HEAD,
    check_score: NO_LANGUAGE_HEAD,
    check_serve: {},
    check_finetune_further: INT8,
    check_finetune_a_tagger: INT8 | {"template": "puts a few-shot template around its texts"},
    check_pretrain_further: NO_LANGUAGE_HEAD | INT8,
    check_shrink: INT8,
    check_teach_a_student: INT8
    | dict.fromkeys([*PRETRAINED, "embedder", "tagger"], "`student` is for the tasks classify and regress")
    | {"windowed": "reads windows"},
    check_be_a_student: INT8 | {"template": "puts a few-shot template around its texts"},
    check_export: INT8,
    check_export_in_int8: INT8,
    check_verify: INT8,
}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("check", REFUSED, ids=lambda check: check.__name__.removeprefix("check_"))
def test_a_command_keeps_what_must_be_kept_or_names_why_it_cannot(models, served, corpus, tmp_path, check, kind):
    given = {"kind": kind, "model": models(kind), "out": tmp_path / "out", "models": models}
    if kind not in REFUSED[check]:
        check(**given, served=served, corpus=corpus)
        return
    with pytest.raises(InputError, match=REFUSED[check][kind]):
        check(**given, served=served, corpus=corpus)
    assert not (tmp_path / "out").exists()


def test_a_new_head_keeps_nothing_of_a_few_shot_one(models, tmp_path):
    finetune(models("pooled"), task="regress", train=regress_rows(20), out=tmp_path, **STILL)
    assert AutoModel.from_pretrained(tmp_path).pooler.dense.weight.all()
