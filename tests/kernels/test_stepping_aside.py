"""The compiled kernels take a call only when its shapes are right and nobody could tell."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.kernel_sets import calls_of, on_reference
from support.models import HEADS, inputs_for, our_model, padded_batch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from modeling_roberta_repro import layers
from modeling_roberta_repro.native import operators, training_operators
from modeling_roberta_repro.native.operators import Unsupported
from modeling_roberta_repro.native.whole_layers import as_kernel_layer
from roberta_kernels.library import PRECISIONS

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
LAYER_PARTS = [name for name, _ in our_model("Model").encoder.layer[0].named_modules() if "self.dropout" not in name]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assert_like_reference(model):
    batch = padded_batch()
    with on_reference():
        expected = model(**batch)[0]
    assert_close(model(**batch)[0], expected, **CLOSE)


@pytest.mark.parametrize("precision", [None, *PRECISIONS])
def test_the_encoder_is_one_call_under_every_head(native, precision):
    for head in HEADS:
        model = our_model(head)
        if precision:
            model.freeze_for_inference(precision)
        with calls_of(native.build, "encode") as encode:
            model(**inputs_for(head))
        assert encode.call_count == 1


def test_a_hook_on_any_part_of_a_layer_takes_effect(native):
    model = our_model("Model")
    for name in LAYER_PARTS:
        calls = []
        with model.encoder.layer[1].get_submodule(name).register_forward_hook(lambda *_, seen=calls: seen.append(1)):
            assert_like_reference(model)
        assert len(calls) == 2, name


class Doubled(nn.Linear):
    def forward(self, rows):
        return 2 * super().forward(rows)


CHANGES = {
    "subclass": lambda layer: setattr(layer.output, "dense", Doubled(48, 32)),
    "no bias": lambda layer: setattr(layer.output, "dense", nn.Linear(48, 32, bias=False)),
    "other norm": lambda layer: setattr(layer.output, "LayerNorm", nn.RMSNorm(32)),
    "bare norm": lambda layer: setattr(layer.output, "LayerNorm", nn.LayerNorm(32, elementwise_affine=False)),
    "activation": lambda layer: setattr(layer.intermediate, "intermediate_act_fn", nn.Tanh()),
    "function": lambda layer: vars(layer.output).update(dropout=layer.output._modules.pop("dropout") and torch.tanh),
    "transposed": lambda layer: setattr(layer.attention.self.key.weight, "data", torch.randn(32, 32).T),
    "parametrised": lambda layer: nn.utils.parametrizations.weight_norm(layer.output.dense),
    "narrower": lambda layer: [
        setattr(layer.intermediate, "dense", nn.Linear(32, 13)),
        setattr(layer.output, "dense", nn.Linear(13, 32)),
    ],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_runs_as_it_was_changed(native, change):
    model = our_model("Model")
    CHANGES[change](model.encoder.layer[1])
    assert_like_reference(model.eval())


def test_a_patched_class_takes_effect(native, monkeypatch):
    model, batch = our_model("Model"), padded_batch()
    before = model(**batch)[0]
    monkeypatch.setattr(layers.Intermediate, "forward", lambda self, hidden: self.dense(hidden).relu())
    assert_like_reference(model)
    assert not torch.allclose(model(**batch)[0], before)


def test_dropout_without_gradients_is_still_drawn(native):
    for field in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
        model, batch = our_model("Model", **{field: 0.3}).train(), padded_batch()
        model.embeddings.eval()
        assert not torch.allclose(model(**batch)[0], model(**batch)[0])


def test_tangents_and_counted_operations_are_not_lost(native):
    model, embeddings = our_model("Model", attn_implementation="eager"), torch.randn(1, 5, 32)
    with forward_ad.dual_level():
        output = model(inputs_embeds=forward_ad.make_dual(embeddings, torch.randn(1, 5, 32))).pooler_output
        assert forward_ad.unpack_dual(output).tangent.any()
    with FlopCounterMode(display=False) as counter:
        our_model("Model")(inputs_embeds=embeddings)
    assert counter.get_total_flops() >= 2 * 2 * 5 * (4 * 32 * 32 + 2 * 32 * 48)


BREAKAGES = {
    "weight": lambda layer: setattr(layer.output.dense.weight, "data", torch.zeros(32, 4096)),
    "bias": lambda layer: setattr(layer.intermediate.dense.bias, "data", torch.zeros(3)),
    "norm": lambda layer: setattr(layer.output.LayerNorm.weight, "data", torch.zeros(3)),
    "type": lambda layer: layer.output.dense.double(),
    "bf16": lambda layer: layer.output.dense.bfloat16(),
    "heads": lambda layer: setattr(layer.attention.self, "attention_head_size", 5),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_layer_raises_torchs_own_error(native, breakage):
    model = our_model("Model")
    BREAKAGES[breakage](model.encoder.layer[1])
    with pytest.raises(RuntimeError):
        model(**padded_batch())


@given(
    shape=st.lists(st.sampled_from([0, 1, 5, 32, 33]), max_size=3),
    lengths=st.lists(st.integers(-2, 6), max_size=3),
    rows=st.none() | st.lists(st.integers(-2, 7), max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.int8, torch.float64]),
)
def test_any_arguments_give_a_result_or_are_refused(native, shape, lengths, rows, dtype):
    layer = as_kernel_layer(native.build, our_model("Model").encoder.layer[0], torch.float32)
    x, linear = torch.ones(shape, dtype=dtype), partial(operators.linear, native.build, torch.float32, bias=None)
    read = None if rows is None else torch.tensor(rows, dtype=torch.long)
    mask = training_operators.DropoutMask(0.1, 0)
    for call in (
        lambda: operators.encode([layer], x, lengths, read),
        lambda: operators.encode([layer], torch.ones(5, 32), lengths, read),
        lambda: training_operators.attend(native.build, (x, x, x), lengths, mask)[0],
        lambda: training_operators.attend(native.build, (torch.ones(5, 1, 32), x, x), lengths, mask)[0],
        lambda: training_operators.attend_backward(native.build, [torch.ones(5, 1, 32)] * 4 + [x], x, lengths, mask)[0],
        lambda: training_operators.multiply(native.build, torch.float32, torch.ones(5, 32), x, torch.float32),
        lambda: training_operators.multiply(native.build, torch.float32, torch.ones(5, 1), torch.ones(1, 32), x),
        lambda: training_operators.drop(native.build, x, mask),
        lambda: training_operators.add_and_norm(native.build, x, torch.ones(5, 32), *torch.ones(2, 32), 0.1, mask)[0],
        lambda: training_operators.cross_entropy_(native.build, x, torch.tensor(lengths)),
        lambda: operators.project(linear(torch.ones(48, 32)), x, gelu=False),
        lambda: operators.project(linear(x), torch.ones(2, 32), gelu=False),
    ):
        try:
            assert call().isfinite().all()
        except Unsupported:
            continue


def test_tensors_without_memory_are_refused(native):
    freed = torch.ones(8, 8)
    freed.untyped_storage().resize_(0)
    shrunk = torch.ones(8, 8)
    shrunk.untyped_storage().resize_(16)
    for weight in (freed, shrunk, torch.ones(8, 8, device="meta"), torch.ones(8, 8).to_sparse()):
        with pytest.raises(Unsupported):
            operators.linear(native.build, torch.float32, weight, None)
