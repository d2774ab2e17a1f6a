import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.kernel_sets import needs_kernels
from support.models import HEADS, inputs_for, our_model, padded_batch, twins
from torch.testing import assert_close
from transformers import AutoTokenizer, pipeline

from modeling_roberta_repro import RobertaReproForMaskedLM, RobertaReproModel, freezing
from modeling_roberta_repro.kernels import FORCED_SET

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
PRECISIONS = ["fp32", "bf16", pytest.param("int8", marks=needs_kernels)]


def relative_error(output, expected):
    return ((output.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("head", HEADS)
def test_frozen_fp32_gives_the_same_outputs(head):
    model, batch = our_model(head), inputs_for(head)
    expected = model(**batch, output_hidden_states=True, output_attentions=True)
    assert model.freeze_for_inference() is model
    assert_close(dict(model(**batch, output_hidden_states=True, output_attentions=True)), dict(expected), **CLOSE)
    assert_close(model(**batch)[0], expected[0], **CLOSE)


@pytest.mark.parametrize("kernel_set", ["reference", pytest.param("native", marks=needs_kernels)])
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_a_frozen_model_matches_stock(monkeypatch, kernel_set, activation):
    monkeypatch.setenv(FORCED_SET, kernel_set)
    (model, stock), batch = twins("ForSequenceClassification", hidden_act=activation), padded_batch()
    assert_close(model.freeze_for_inference()(**batch).logits, stock(**batch).logits, **CLOSE)


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_narrow_precisions_stay_close(precision):
    model, batch = our_model("Model", initializer_range=0.1), padded_batch()
    expected = model(**batch)[0]
    assert 1e-4 < relative_error(model.freeze_for_inference(precision)(**batch)[0], expected) < 0.03


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_frozen_model_takes_a_batch_of_padding_alone(precision):
    batch, model = padded_batch(), our_model("Model").freeze_for_inference(precision)
    expected = model(**batch)[0]
    batch["attention_mask"][1:] = 0
    assert_close(model(**batch)[0][0], expected[0])
    batch["attention_mask"] *= 0
    assert not model(**batch)[0].any()


def test_backward_on_a_frozen_model_names_the_cause():
    model = our_model("ForSequenceClassification").freeze_for_inference()
    with pytest.raises(RuntimeError, match="frozen for inference"):
        model(**padded_batch((3, 2)), labels=torch.tensor([0, 1])).loss.backward()


@needs_kernels
def test_int8_result_of_a_text_does_not_depend_on_its_batch_or_on_the_seed():
    model, batch = our_model("Model"), padded_batch((9, 5))
    other, state = copy.deepcopy(model), torch.get_rng_state()
    together = model.freeze_for_inference("int8")(**batch)[0]
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    assert_close(other.freeze_for_inference("int8")(batch["input_ids"][1:, :5])[0][0], together[1, :5], **CLOSE)


@needs_kernels
def test_int8_copes_with_the_official_weights_large_features(download, monkeypatch):
    name = download("FacebookAI/roberta-base")
    model, tokenizer = (
        RobertaReproModel.from_pretrained(name, add_pooling_layer=False),
        AutoTokenizer.from_pretrained(name),
    )
    batch = tokenizer(
        "The committee met on Tuesday, and after a long debate it approved the plan.", return_tensors="pt"
    )
    expected = model(**batch)[0].detach()
    error = relative_error(copy.deepcopy(model).freeze_for_inference("int8")(**batch)[0], expected)
    monkeypatch.setattr(freezing, "_layers_inputs", lambda *_: itertools.repeat((None, None)))
    assert error < min(0.1, 0.75 * relative_error(model.freeze_for_inference("int8")(**batch)[0], expected))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_frozen_model_refuses_what_would_go_stale_or_be_lost(precision, tmp_path):
    model, batch = our_model("ForMaskedLM"), padded_batch()
    weights, value = copy.deepcopy(model.state_dict()), model.roberta.encoder.layer[0].output.dense
    expected = model.freeze_for_inference(precision)(**batch).logits
    embeddings = torch.zeros(1, 3, 32, dtype=model.dtype, requires_grad=True)
    for refused in (
        model.train,
        model.roberta.train,
        model.state_dict,
        model.double,
        model.freeze_for_inference,
        lambda: model.to("meta"),
        lambda: model.save_pretrained(tmp_path / "out"),
        lambda: model.load_state_dict({name: weight + 1 for name, weight in weights.items()}),
        lambda: copy.deepcopy(model),
        lambda: pickle.dumps(model),
        lambda: model(inputs_embeds=embeddings),
    ):
        with pytest.raises(RuntimeError, match="frozen for inference"):
            refused()
    value.weight.data.zero_()
    value.bias.data.zero_()
    assert not (tmp_path / "out").exists()
    assert torch.equal(model.to("cpu").eval()(**batch).logits, expected)


def test_a_model_that_cannot_be_frozen_is_left_as_it_was(monkeypatch):
    model = our_model("Model").train()
    with pytest.raises(ValueError, match="fp32, bf16, int16, int8"):
        model.freeze_for_inference("fp8")
    monkeypatch.setenv(FORCED_SET, "reference")
    with pytest.raises(ValueError, match="int8 is not available here"):
        model.freeze_for_inference("int8")
    model.encoder.layer[1].output.dense.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"layer\.1\.output\.dense is wrapped, hooked"):
        model.freeze_for_inference("bf16")
    assert model.training and model.dtype == torch.float32 and not freezing.is_frozen(model)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_frozen_model_serves_pipelines_and_threads(precision, pretrained):
    model, tokenizer = (
        RobertaReproForMaskedLM.from_pretrained(pretrained[0]),
        AutoTokenizer.from_pretrained(pretrained[0]),
    )
    (expected,) = pipeline("fill-mask", model=model, tokenizer=tokenizer)("The <mask> ran.", top_k=1)
    fill = pipeline("fill-mask", model=model.freeze_for_inference(precision), tokenizer=tokenizer)
    assert fill("The <mask> ran.")[0]["score"] == pytest.approx(expected["score"], rel=0.1)
    batches = [padded_batch((length, 3)) for length in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda batch: model(**batch)[0], batches))
    assert_close(outputs, [model(**batch)[0] for batch in batches])
