"""What a user does to a model takes effect, whichever kernels run it."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.models import gradients, labels_for, our_model, padded_batch, twins
from torch import nn
from torch.testing import assert_close

from modeling_roberta_repro.observers import choose_shapes

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def assert_trains_like(model, stock):
    batch = padded_batch()
    batch |= labels_for("ForMaskedLM", batch)
    mine, reference = model.train()(**batch).loss, stock(**batch).loss
    assert_close(mine, reference)
    assert_close(gradients(model, mine), gradients(stock, reference), **CLOSE)


def test_attention_dropout_matches_stock_when_nothing_is_dropped():
    assert_trains_like(*twins("ForMaskedLM", attention_probs_dropout_prob=1e-12))


@pytest.mark.parametrize(
    "name", ["roberta.encoder.layer.0.attention.self.key", "roberta.encoder.layer.1.output.dense", "lm_head.decoder"]
)
def test_hooks_on_linear_layers_take_effect(name):
    model, stock = twins("ForMaskedLM")
    for each in (model, stock):
        each.get_submodule(name).register_forward_hook(lambda _, __, output: output * 3)
    assert_trains_like(model, stock)


def test_a_hook_on_the_last_layer_sees_every_token():
    model, batch, shapes = our_model("ForSequenceClassification"), padded_batch(), []
    plain = model(**batch).logits
    model.roberta.encoder.layer[-1].register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    assert_close(model(**batch).logits, plain, **CLOSE)
    assert shapes == [(4, 9, 32)]


def test_a_replaced_head_sees_every_token():
    class MeanHead(nn.Module):
        def forward(self, features):
            return features.mean(1)[:, :2]

    model, stock = twins("ForSequenceClassification")
    model.classifier = stock.classifier = MeanHead()
    batch = padded_batch((5, 5))
    assert_close(model(**batch).logits, stock(**batch).logits, **CLOSE)


def test_edits_through_data_take_effect_after_a_call():
    model, stock = twins("ForMaskedLM")
    assert_trains_like(model, stock)
    for each in (model, stock):
        each.roberta.encoder.layer[0].attention.self.value.weight.data.mul_(-2)
        each.lm_head.bias.data[:100] += 1
    assert_trains_like(model, stock)


def test_copies_pickles_and_other_dtypes_give_the_same_result():
    model, batch = our_model("ForMaskedLM"), padded_batch()
    expected = model(**batch).logits
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).double()):
        assert_close(other(**batch).logits.float(), expected, **CLOSE)
        other.lm_head.dense.weight.data.zero_()
        assert not torch.allclose(other(**batch).logits.float(), expected)
    assert_close(copy.deepcopy(model).half()(**batch).logits.float(), expected, atol=0.05, rtol=0)
    assert torch.equal(model(**batch).logits, expected)


def test_calls_from_several_threads_do_not_mix():
    model = our_model("Model")
    batches = [padded_batch((length, 3)) for length in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda batch: model(**batch)[0], batches))
    assert_close(outputs, [model(**batch)[0] for batch in batches])


def test_compiles_to_one_graph_that_serves_other_padding():
    model = our_model("ForSequenceClassification", num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True)
    with torch.no_grad():
        for batch in (padded_batch((6, 2)), padded_batch((3, 6), "left")):
            assert_close(compiled(**batch).logits, model(**batch).logits, **CLOSE)


def test_compiling_does_not_make_our_own_modules_look_like_a_users():
    model = our_model("ForSequenceClassification")
    shapes = torch.compile(lambda x: (x + 1, choose_shapes(model, model.classifier)), backend="eager", fullgraph=True)
    assert shapes(torch.ones(1))[1] == "flat"


def test_compiled_training_matches_stock():
    model, stock = twins("ForMaskedLM")
    model.compile(backend="aot_eager")
    assert_trains_like(model, stock)


def test_function_transforms_work():
    model, batch = our_model("ForSequenceClassification"), padded_batch()
    batch |= labels_for("ForSequenceClassification", batch)
    transformed = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, (), batch).loss)
    assert_close(transformed(dict(model.named_parameters())), gradients(model, model(**batch).loss), **CLOSE)
