"""Other people's embedders and cross-encoders give what their own library gives."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.task_files import json_lines, write_rows
from support.text import prose
from transformers import AutoTokenizer, RobertaForSequenceClassification

TEXTS = ["The Old Miller", *prose(3, 4)]
LAYOUTS = {
    "normalised": lambda width: [modules.Pooling(width), modules.Normalize()],
    "first": lambda width: [modules.Pooling(width, "cls"), modules.Dense(width, 7)],
    "every pooling": lambda width: [modules.Pooling(width, modules.Pooling.POOLING_MODES[::-1])],
    "deep": lambda width: [
        modules.Pooling(width, "max"),
        modules.Dense(width, 9, False, torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(9),
    ],
}


@pytest.fixture(scope="module")
def plain(cli, pretrained, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    assert cli("export", pretrained[0], "--to", "roberta", "--out", out).code == 0
    return str(out)


@pytest.fixture
def embed(cli, tmp_path):
    def run(model, *flags):
        rows, out = write_rows(tmp_path / "in.jsonl", [{"text": text} for text in TEXTS]), tmp_path / "out.npy"
        out.unlink(missing_ok=True)
        outcome = cli("embed", model, rows, "--out", out, *flags)
        return np.load(out) if outcome.code == 0 else outcome

    return run


def saved(plain, folder, layout, **options):
    encoder = modules.Transformer(plain, max_seq_length=20)
    SentenceTransformer(modules=[encoder, *LAYOUTS[layout](encoder.get_embedding_dimension())], **options).save(
        str(folder)
    )
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_embed_and_export_keep_a_models_modules(cli, plain, embed, tmp_path, layout):
    options = {"prompts": {"query": "Find: "}, "default_prompt_name": "query", "truncate_dim": 5}
    model = saved(plain, tmp_path / "model", layout, **(options if layout == "deep" else {}))
    expected = SentenceTransformer(str(model)).encode(TEXTS)
    np.testing.assert_allclose(embed(model), expected, atol=2e-5, rtol=1e-4)
    assert cli("export", model, "--to", "roberta", "--out", tmp_path / "copy").code == 0
    np.testing.assert_allclose(SentenceTransformer(str(tmp_path / "copy")).encode(TEXTS), expected, atol=1e-6)


def test_settings_in_the_older_layout(plain, embed, tmp_path):
    model = saved(plain, tmp_path / "model", "normalised")
    pooling = {"word_embedding_dimension": 1, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (model / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (model / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 9, "do_lower_case": True}))
    np.testing.assert_allclose(embed(model), SentenceTransformer(str(model)).encode(TEXTS), atol=1e-5)


def test_an_unknown_module_is_refused_by_name_unless_a_flag_sets_it_aside(plain, embed, tmp_path):
    listed = saved(plain, tmp_path / "model", "first") / "modules.json"
    listed.write_text(listed.read_text().replace('.Dense"', '.Router"'))
    embed(listed.parent).refused("Router", "--pooling")
    np.testing.assert_allclose(embed(listed.parent, "--pooling", "mean")[0], embed(plain)[0], atol=1e-5)


@pytest.mark.parametrize("activation", [None, torch.nn.Tanh()], ids=["default", "named"])
def test_a_cross_encoder_gets_its_librarys_score(cli, plain, tmp_path, activation):
    CrossEncoder(plain, num_labels=1, activation_fn=activation).save_pretrained(folder := str(tmp_path / "model"))
    rows = write_rows(tmp_path / "pairs.csv", [{"sentence1": TEXTS[0], "sentence2": text} for text in TEXTS])
    expected = CrossEncoder(folder).predict([(TEXTS[0], text) for text in TEXTS])
    results = json_lines(cli("predict", folder, rows))
    assert [row["score"] for row in results] == pytest.approx(expected, abs=1e-5) and "label" in results[0]


def test_a_copy_of_a_model_with_one_logit_keeps_its_score(cli, plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    RobertaForSequenceClassification.from_pretrained(plain, num_labels=1).save_pretrained(name := "old")
    AutoTokenizer.from_pretrained(plain).save_pretrained(name)
    rows = write_rows(tmp_path / "pairs.csv", [{"sentence1": TEXTS[0], "sentence2": text} for text in prose(4, 12)])
    assert cli("export", name, "--to", "roberta", "--out", "exported").code == 0
    assert cli("shrink", name, rows, "--layers", 2, "--trim-vocabulary", "--out", "shrunk").code == 0
    wanted, *copies = ([x["score"] for x in json_lines(cli("predict", y, rows))] for y in (name, "exported", "shrunk"))
    assert copies == [wanted, wanted]
