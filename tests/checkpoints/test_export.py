import json

import onnxruntime
import pytest
import torch
from support.models import HEADS, auto_class, inputs_for, our_model
from torch.testing import assert_close

from trainer_scripts.checkpoints import onnx_graph


@pytest.fixture
def saved(tokenizer, tmp_path):
    def save(head, **fields):
        model = our_model(head, **fields)
        model.save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        return model

    return save


@pytest.mark.parametrize(("head", "tied"), [*((head, True) for head in HEADS), ("ForMaskedLM", False)])
def test_a_plain_export_is_stock_roberta(cli, saved, tmp_path, head, tied):
    model = saved(head, tie_word_embeddings=tied, id2label={0: "no", 1: "yes"})
    assert cli("export", tmp_path / "model", "--to", "roberta", "--out", tmp_path / "out").code == 0
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["model_type"], config["architectures"]) == ("roberta", [f"Roberta{head}"])
    assert "auto_map" not in config and not list((tmp_path / "out").glob("*.py"))
    stock, info = auto_class(head).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert type(stock).__module__.startswith("transformers.") and not any(info.values())
    batch = inputs_for(head, (6, 6))
    assert_close(stock(**batch)[0], model(**batch)[0])
    assert stock.config.id2label[1] == "yes"


@pytest.mark.parametrize("head", HEADS)
def test_the_onnx_graph_takes_any_batch_length_and_padding(cli, saved, tmp_path, head):
    model = saved(head, num_hidden_layers=1)
    report = cli("export", tmp_path / "model", "--to", "onnx", "--out", tmp_path / "out", "--json").json
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == [f"Roberta{head}"]
    written = b"".join(file.read_bytes() for file in (tmp_path / "out").iterdir())
    assert b"site-packages" not in written and b"modeling.py" not in written and bytes(tmp_path) not in written
    session = onnxruntime.InferenceSession(report["out"])
    for lengths in [(11, 4, 2, 7), (1, 1)] + [(64,)] * (head != "ForMultipleChoice"):
        batch = {name: x.flip(-1) for name, x in inputs_for(head, lengths).items()}
        outputs = session.run(None, {name: x.numpy() for name, x in batch.items()})
        assert_close([torch.from_numpy(x) for x in outputs], model(**batch, return_dict=False), atol=2e-5, rtol=1e-4)


def test_a_graph_that_fails_its_check_is_not_kept(cli, saved, tmp_path, monkeypatch):
    saved("Model", num_hidden_layers=1)
    monkeypatch.setattr(onnx_graph, "LIMIT", -1)
    cli("export", tmp_path / "model", "--to", "onnx", "--out", tmp_path / "out").refused("nothing was written")
    assert not (tmp_path / "out").exists()


def test_the_encoder_is_exported_alone_and_large_weights_go_where_optimum_looks(cli, saved, tmp_path, monkeypatch):
    saved("ForMaskedLM", num_hidden_layers=1)
    monkeypatch.setattr(onnx_graph, "LARGEST_SINGLE_FILE", 0)
    report = cli("export", tmp_path / "model", "--to", "onnx-encoder", "--out", tmp_path / "out", "--json").json
    assert report["outputs"] == ["last_hidden_state"] and (tmp_path / "out/model.onnx_data").stat().st_size > 50_000
