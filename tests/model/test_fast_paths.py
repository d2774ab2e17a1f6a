"""The `cpu` set's routes."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import gradients, labels_for, our_model, padded_batch, twins
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from modeling_roberta_repro import cpu as cpu_kernels
from modeling_roberta_repro import kernels
from modeling_roberta_repro.cpu import attention, products
from modeling_roberta_repro.cpu import attention as block_attention
from modeling_roberta_repro.cpu import features as capabilities
from modeling_roberta_repro.observers import choose_shapes

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def every_fast_path(monkeypatch):
    """Small inputs on any processor take the routes that large ones take on the best."""
    monkeypatch.setenv(kernels.FORCED_SET, "cpu")
    monkeypatch.setattr(products, "onednn_beats_blas", lambda: True)
    monkeypatch.setattr(products, "ONEDNN_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(cpu_kernels, "JOIN_MIN_ROWS", 1)
    monkeypatch.setattr(block_attention, "BLOCK_SCORES", 1)
    monkeypatch.setattr(attention, "CALL_SCORES", 0)


def assert_trains_like(model, stock):
    batch = padded_batch()
    batch |= labels_for("ForMaskedLM", batch)
    mine, reference = model.train()(**batch).loss, stock(**batch).loss
    assert_close(mine, reference)
    assert_close(gradients(model, mine), gradients(stock, reference), **CLOSE)


@needs_onednn
def test_onednn_route_is_taken_and_matches_stock():
    output = products.product(torch.randn(3, 4, requires_grad=True), torch.randn(5, 4))
    assert "OneDnn" in type(output.grad_fn).__name__
    assert_trains_like(*twins("ForMaskedLM"))


def test_a_broken_private_operator_is_dropped(monkeypatch):
    def broken(*_):
        raise RuntimeError("gone in this release")

    monkeypatch.setattr(products, "onednn_linear", broken)
    monkeypatch.setattr(products, "_onednn_works", products._onednn_works.__wrapped__)
    assert_trains_like(*twins("ForMaskedLM"))


@pytest.mark.parametrize(
    ("features", "limit", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_f": True, "avx512_bf16": True}, "", (True, True)),
        ({"cpu_name": "AMD EPYC", "avx2": True, "avx512_f": True, "avx512_bf16": True}, "avx2", (False, False)),
        ({"cpu_name": "AMD EPYC", "avx2": True}, "", (False, False)),
        ({"cpu_name": "Intel Xeon", "avx2": True, "avx512_f": True, "amx_bf16": True}, "", (False, True)),
    ],
)
@needs_onednn
def test_kernel_and_precision_follow_the_processor(monkeypatch, features, limit, expected):
    monkeypatch.setattr(capabilities, "cpu_features", lambda: features)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)

    def choices():
        return capabilities.onednn_beats_blas(), capabilities.cpu_has_bf16()

    assert choices() == expected
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert choices() == (False, False)


@pytest.mark.parametrize(("dropout", "lengths"), [(0.1, (9, 5, 7)), (0.0, (9, 2, 2)), (0.0, (9, 8, 8))])
def test_native_bf16_route_gives_the_gradients_of_the_widened_one(monkeypatch, dropout, lengths):
    monkeypatch.setattr(block_attention, "BF16_MIN_SCORES", 1)
    model = our_model("ForMaskedLM", initializer_range=0.05, attention_probs_dropout_prob=dropout).train()
    batch = padded_batch(lengths)
    batch |= labels_for("ForMaskedLM", batch)
    outcomes = []
    for native in (False, True):
        for module in (products, attention):
            monkeypatch.setattr(module, "cpu_has_bf16", lambda native=native: native)
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch).loss
        outcomes.append(torch.cat([g.flatten() for g in gradients(model, loss).values()]))
    assert (outcomes[0] - outcomes[1]).norm() < 0.02 * outcomes[0].norm()  # bf16 keeps 8 bits.


@pytest.mark.parametrize("probability", [0.1, 0.5, 1.0])
def test_dropout_drops_its_share_and_keeps_the_mean(probability):
    layer, ones, drop = nn.Dropout(probability), torch.ones(999, 401), kernels.SETS["cpu"].drop
    output = drop(layer, ones)
    assert (output == 0).float().mean() == pytest.approx(probability, abs=0.003)
    assert all(abs((output.flatten()[lane::4] == 0).float().mean() - probability) < 0.006 for lane in range(4))
    if probability < 1:
        assert output.mean() == pytest.approx(1, abs=0.01)
        assert not torch.equal(output, drop(layer, ones))
    assert drop(layer.eval(), ones) is ones


def test_attention_with_dropout_has_the_gradient_of_what_it_computes():
    def attend(*inputs):
        torch.manual_seed(0)
        return attention._attend_in_runs(*inputs, [3, 0, 1, 2, 2], 0.3)

    assert torch.autograd.gradcheck(attend, [torch.randn(8, 3, 2).double().requires_grad_() for _ in range(3)])


def test_attention_with_dropout_averages_to_attention_without():
    inputs, lengths = torch.randn(3, 8, 3, 2), [3, 1, 4]
    mean = sum(attention._attend_in_runs(*inputs, lengths, 0.2) for _ in range(1000)) / 1000
    assert_close(mean, attention._attend_in_runs(*inputs, lengths, 0.0), atol=0.1, rtol=0)


@given(st.tuples(*[st.integers(1, 5)] * 4), st.integers(1, 400))
def test_any_division_into_blocks_gives_the_fused_kernels_output_and_gradients(shape, scores):
    inputs, grad = [torch.randn(shape, requires_grad=True) for _ in range(3)], torch.randn(shape)
    with patch.object(block_attention, "BLOCK_SCORES", scores):
        outputs = block_attention.BlockAttention.apply(*inputs, None, 0.0), scaled_dot_product_attention(*inputs)
        mine, reference = ((output, *torch.autograd.grad(output, inputs, grad)) for output in outputs)
    assert_close(mine, reference, **CLOSE)


@pytest.mark.parametrize("call_scores", [0, 10**9])
def test_both_routes_for_attention_dropout_match_stock_when_nothing_is_dropped(monkeypatch, call_scores):
    monkeypatch.setattr(attention, "CALL_SCORES", call_scores)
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
