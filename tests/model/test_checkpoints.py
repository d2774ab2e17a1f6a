import json
import logging

import pytest
import torch
import transformers
from support.models import HEADS, SMALL, auto_class, inputs_for, our_model, padded_batch
from torch.testing import assert_close
from transformers.dynamic_module_utils import get_relative_imports

from modeling_roberta_repro import RobertaReproForMaskedLM, RobertaReproModel


@pytest.fixture
def warnings_logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"):
        yield caplog


@pytest.mark.parametrize("head", HEADS)
def test_round_trip_through_the_auto_class(head, tmp_path, warnings_logged):
    model, batch = our_model(head), inputs_for(head)
    model.save_pretrained(tmp_path)
    loaded = auto_class(head).from_pretrained(tmp_path)
    assert type(loaded) is type(model) and not warnings_logged.text
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert_close(loaded(**batch)[0], model(**batch)[0])


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", [590, 610])
def test_resized_embeddings_round_trip(tied, size, tmp_path):
    model, batch = our_model("ForMaskedLM", tie_word_embeddings=tied), padded_batch()
    before = model(**batch).logits
    model.resize_token_embeddings(size)
    assert_close(model(**batch).logits[..., :590], before[..., :590])
    model.lm_head.decoder.bias.data[-1] = 5
    model.save_pretrained(tmp_path)
    loaded = RobertaReproForMaskedLM.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert (loaded.lm_head.decoder.weight is loaded.get_input_embeddings().weight) == tied


def test_a_random_pooler_is_reported(tmp_path, warnings_logged):
    our_model("ForMaskedLM").save_pretrained(tmp_path)
    assert RobertaReproModel.from_pretrained(tmp_path, add_pooling_layer=False).pooler is None
    assert not warnings_logged.text
    transformers.AutoModel.from_pretrained(tmp_path)
    assert "pooler_output is random" in warnings_logged.text


def test_a_new_head_starts_from_the_usual_values(tmp_path):
    our_model("Model", initializer_range=0.02).save_pretrained(tmp_path)
    head = RobertaReproForMaskedLM.from_pretrained(tmp_path).lm_head
    assert not head.bias.any() and (head.layer_norm.weight == 1).all()
    assert head.dense.weight.std().item() == pytest.approx(0.02, rel=0.15)


@pytest.mark.parametrize("family", ["Roberta", "XLMRoberta", "Camembert"])
def test_relatives_load_without_a_warning(family, tmp_path, warnings_logged):
    stock = getattr(transformers, f"{family}ForMaskedLM")(getattr(transformers, f"{family}Config")(**SMALL)).eval()
    stock.save_pretrained(tmp_path)
    batch = padded_batch((6, 6))
    assert_close(RobertaReproForMaskedLM.from_pretrained(tmp_path)(**batch).logits, stock(**batch).logits)
    assert not warnings_logged.text


def test_roberta_base_gives_its_known_outputs(download, warnings_logged):
    name = download("FacebookAI/roberta-base")
    model = RobertaReproForMaskedLM.from_pretrained(name)
    assert not [record for record in warnings_logged.records if record.name.startswith("transformers")]
    with torch.no_grad():
        output = model(
            torch.tensor([[0, 31414, 232, 328, 740, 1140, 12695, 69, 46078, 1588, 2]]), output_hidden_states=True
        )
    logits = [[33.8802, -4.3103, 22.7761], [4.6539, -2.8098, 13.6253], [1.8228, -3.6898, 8.8600]]
    hidden = [[-0.0231, 0.0782, 0.0074], [-0.1854, 0.0540, -0.0175], [0.0548, 0.0799, 0.1687]]
    assert_close(output.logits[0, :3, :3], torch.tensor(logits), atol=1e-3, rtol=0)
    assert_close(output.hidden_states[-1][0, :3, :3], torch.tensor(hidden), atol=1e-4, rtol=0)


class Subclass(RobertaReproForMaskedLM):
    pass


@pytest.mark.parametrize("registered", [False, True])
def test_a_saved_subclass_names_only_code_that_is_there(registered, tmp_path, monkeypatch):
    our_model("ForMaskedLM").save_pretrained(tmp_path / "start")
    monkeypatch.setattr(Subclass, "_auto_class", "AutoModelForMaskedLM" if registered else None)
    Subclass.from_pretrained(tmp_path / "start").save_pretrained(tmp_path / "out")
    named = json.loads((tmp_path / "out/config.json").read_text())["auto_map"]
    assert named["AutoModelForMaskedLM"].endswith(".Subclass" if registered else ".RobertaReproForMaskedLM")
    for module, name in (code.split(".") for code in named.values()):
        assert f"class {name}(" in (tmp_path / f"out/{module}.py").read_text()


def test_the_models_file_names_every_file_that_travels(tmp_path):
    """Transformers 5.8 and older fetch no others."""
    our_model("Model").save_pretrained(tmp_path)
    travelling = {file.stem for file in tmp_path.glob("*.py")}
    assert set(get_relative_imports(tmp_path / "modeling.py")) == travelling - {"modeling"}
