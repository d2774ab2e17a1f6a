"""Products in int16: their error's bound, their limits, and training on them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernel_sets import calls_of, distance
from support.models import gradients, inputs_for, labels_for, our_model
from torch.nn import functional

from modeling_roberta_repro.native import int16_products, operators, training_operators
from roberta_kernels.library import PRECISIONS

BLOCK = 128


def by_linear(native, rows, weight):
    return operators.project(operators.linear(native.build, torch.float32, weight, None, True), rows, gelu=False)


def by_packed_linear(native, rows, weight):
    packed = operators.linear(native.build, torch.float32, weight, None, True).packed(2)
    return operators.project(packed, rows, gelu=False)


def as_in_forward(native, rows, weight):
    return training_operators.multiply(native.build, torch.int16, rows, weight.T, torch.float32)


def as_for_a_weights_gradient(native, rows, weight):
    left, right = rows.T.contiguous().T, weight.T.contiguous()
    return training_operators.multiply(native.build, torch.int16, left, right, torch.float32)


every_product = pytest.mark.parametrize(
    "product", [by_linear, by_packed_linear, as_in_forward, as_for_a_weights_gradient]
)


def half_steps(matrix):
    """The most that each value is rounded by. Its block's length has 46,000 levels, and no value over 32,760."""
    blocks = functional.pad(matrix.double(), (0, -matrix.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    steps = torch.maximum(blocks.norm(dim=2) / 46_000, blocks.abs().amax(2) / 32_760)
    return 0.51 * steps.repeat_interleave(BLOCK, 1)[:, : matrix.shape[1]]


def assert_within_rounding(output, rows, weight):
    of_rows, of_weight = half_steps(rows), half_steps(weight)
    limit = of_rows @ (weight.abs() + of_weight).T + rows.double().abs() @ of_weight.T
    assert ((output - rows.double() @ weight.double().T).abs() <= limit + 1e-30).all()


@every_product
@settings(max_examples=15)
@given(st.integers(1, 30), st.sampled_from([8, 120, 128, 136, 392, 1672]), st.integers(1, 70), st.floats(-12, 12))
def test_a_product_is_off_by_no_more_than_its_rounding(native, product, count, depth, outputs, exponent):
    torch.manual_seed(0)
    rows, weight = torch.randn(count, depth) * 10**exponent, torch.randn(outputs, depth)
    rows[:, 5] *= 300  # As RoBERTa's outsized features are.
    assert_within_rounding(product(native, rows, weight), rows, weight)


@every_product
def test_no_sum_overflows_where_a_row_meets_itself(native, product):
    rows = torch.cat([torch.ones(1, 264), -torch.ones(1, 264), torch.eye(264)[:3], torch.randn(9, 264)])
    rows[3, 0] = 1  # Two equal values, which share a word.
    assert_within_rounding(product(native, rows, rows), rows, rows)


@every_product
def test_an_outsized_value_coarsens_only_its_own_block(native, product):
    rows, weight = torch.randn(5, 3 * BLOCK), torch.randn(7, 3 * BLOCK)
    rows[:, 0], weight[:, :BLOCK] = 1e6, 0
    assert distance(product(native, rows, weight), rows @ weight.T) < 2e-4


@every_product
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_zeros_stay_zeros_and_what_is_not_finite_spoils_only_its_row_or_column(native, product, poison):
    rows, weight = torch.randn(9, 264), torch.randn(20, 264)
    rows[8], weight[19] = 0, 0
    clean = product(native, rows, weight)
    rows[0, 200], weight[0, 3] = poison, poison
    output = product(native, rows, weight)
    assert output[0].isnan().all() and output[:, 0].isnan().all() and torch.equal(output[1:, 1:], clean[1:, 1:])
    assert not clean[8].any() and not clean[:, 19].any()


@pytest.mark.parametrize("shape", [(1, 1, 1), (67, 131, 35), (7, 3201, 18), (1100, 9, 5)])
def test_training_products_of_any_shape_have_exact_sums_and_the_same_bits_on_any_threads(native, shape):
    rows, weight, found = torch.randn(shape[:2]), torch.randn(shape[2], shape[1]), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        sums, left = torch.zeros(len(rows)), rows.T.contiguous().T
        found.append(
            training_operators.multiply(native.build, torch.int16, left, weight.T, torch.float32, left_sums=sums)
        )
        torch.testing.assert_close(sums, rows.sum(1), atol=2e-4, rtol=0)
    assert torch.equal(*found)
    assert_within_rounding(found[0], rows, weight)


@pytest.mark.parametrize(("width", "precision"), [(256, "int16"), (32, "fp32")])
def test_a_step_takes_int16_for_wide_layers_and_keeps_its_gradients(native, width, precision):
    shape = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "initializer_range": 0.05}
    model, batch = our_model("ForMaskedLM", **shape).train(), inputs_for("ForMaskedLM", (40, 27, 1, 9))
    batch |= labels_for("ForMaskedLM", batch)

    def flat_gradients(enabled):
        with int16_products(enabled):
            loss = model(**batch).loss
        return torch.cat([x.flatten() for x in gradients(model, loss).values()])

    expected = flat_gradients(False)
    with calls_of(native.build, "multiply") as multiply:
        assert distance(flat_gradients(True), expected) < 1e-3
    assert {PRECISIONS[call.args[1]] for call in multiply.call_args_list} == {precision}
