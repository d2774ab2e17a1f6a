"""What holds for the compiled kernels' results beyond being close to `reference`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.kernel_sets import distance
from support.models import our_model, padded_batch
from torch.nn import functional
from torch.testing import assert_close

from modeling_roberta_repro.native import operators, training_operators
from modeling_roberta_repro.native.frozen import NativeLinear
from modeling_roberta_repro.native.training_operators import DropoutMask
from roberta_kernels.library import PRECISIONS


@pytest.fixture(params=PRECISIONS)
def precision(request, native):
    return request.param


def test_a_text_gives_the_same_bits_with_any_neighbours_and_threads(precision):
    model, batch = our_model("Model").freeze_for_inference(precision), padded_batch((40, 27, 1, 64))
    together = model(**batch)[0]
    for threads in range(1, 6):
        torch.set_num_threads(threads)
        assert torch.equal(model(batch["input_ids"][1:2, :27])[0][0], together[1, :27])
        assert torch.equal(model(**batch)[0], together)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_fills_its_own_text_and_no_other(precision, poison):
    model = our_model("Model").freeze_for_inference(precision)
    embeddings = torch.randn(3, 30, 32, dtype=model.dtype)
    clean = model(inputs_embeds=embeddings)[0]
    embeddings[1, 17, 5] = poison
    output = model(inputs_embeds=embeddings)[0]
    assert output[1].isnan().all() and torch.equal(output[::2], clean[::2])


@pytest.mark.parametrize("name", ["attention.self.key", "attention.self.value", "intermediate.dense", "output.dense"])
def test_nan_in_a_weight_reaches_the_output(precision, name):
    model = our_model("Model")
    model.encoder.layer[1].get_submodule(name).weight.data[3, 4] = torch.nan
    assert model.freeze_for_inference(precision)(padded_batch()["input_ids"])[0].isnan().all()


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 140), st.floats(-6, 6), st.sampled_from([-1, 0, 1]))
def test_int8_product_is_off_by_no_more_than_its_rounding(native, rows, eights, outputs, exponent, sign):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 8 * eights) * 10**exponent, torch.randn(outputs, 8 * eights)
    if sign:  # Every level at its limit, where sums could overflow.
        x[0], weight[0] = 10**exponent, sign
    x[1:2] = 0
    x_step = ((x.amax(1).clamp(min=0) - x.amin(1).clamp(max=0)) / 254)[:, None].expand_as(x)
    weight_step = weight.abs().amax(1, keepdim=True).expand_as(weight) / (127 if native.build.has_vnni() else 31.5)
    limit = (x_step @ (weight.abs() + weight_step).T + x.abs() @ weight_step.T) / 2 + 1e-20
    output = NativeLinear(native.build, weight, torch.zeros(outputs), "int8", None, gelu=False)(x)
    assert ((output - x @ weight.T).abs() <= limit).all()


def test_gelu_is_as_exact_as_fp32_allows(native):
    x = torch.linspace(-12, 12, 8 * 3001).view(-1, 8)
    output = operators.project(operators.linear(native.build, torch.float32, torch.eye(8), None), x, gelu=True)
    assert_close(output.double(), functional.gelu(x.double()), atol=2e-7, rtol=2e-7)


@pytest.mark.parametrize("scale", [0, 1e-3, 1, 30])
def test_attention_copes_with_flat_and_with_sharp_scores(native, scale):
    query, key, value = torch.randn(3, 70, 2, 16)
    inputs = [x.double().transpose(0, 1) for x in (query * scale, key, value)]
    expected = functional.scaled_dot_product_attention(*inputs).transpose(0, 1).float()
    context, _ = training_operators.attend(native.build, (query * scale, key, value), [70], DropoutMask(0, 0))
    assert_close(context, expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize("scale", [0, 30])
def test_int8_attention_copes_with_them_too(native, scale):
    model, batch = our_model("Model", num_hidden_layers=1, initializer_range=0.1), padded_batch((60, 9))
    for parameter in model.encoder.layer[0].attention.self.query.parameters():
        parameter.data *= scale
    expected = model(**batch)[0]
    assert distance(model.freeze_for_inference("int8")(**batch)[0], expected) < 0.03


def test_python_threads_share_a_model(precision):
    torch.set_num_threads(2)
    model = our_model("Model").freeze_for_inference(precision)
    batches = [padded_batch((length, 3)) for length in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda batch: model(**batch)[0], batches))
    assert all(torch.equal(output, model(**batch)[0]) for output, batch in zip(outputs, batches, strict=True))
