"""Products in fp32 that are wide enough for Winograd's tile. What they claim holds for the plain tile too."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernel_sets import distance, on_reference
from support.models import gradients, our_model, padded_batch

from modeling_roberta_repro.native import operators, training_operators

WIDE = 256
ROUNDING = 2.0**-24


def by_linear(native, rows, weight):
    return operators.project(operators.linear(native.build, torch.float32, weight, None), rows, gelu=False)


def by_packed_linear(native, rows, weight):
    return operators.project(operators.linear(native.build, torch.float32, weight, None).packed(1), rows, gelu=False)


def as_in_forward(native, rows, weight):
    return training_operators.multiply(native.build, torch.float32, rows, weight.T, torch.float32)


def as_for_a_weights_gradient(native, rows, weight):
    left, right = rows.T.contiguous().T, weight.T.contiguous()
    return training_operators.multiply(native.build, torch.float32, left, right, torch.float32)


every_product = pytest.mark.parametrize(
    "product", [by_linear, by_packed_linear, as_in_forward, as_for_a_weights_gradient]
)


def sides(depth=WIDE + 8):
    torch.manual_seed(0)
    return torch.randn(WIDE + 1, depth), torch.randn(WIDE + 3, depth)


def roundings_off(output, rows, weight):
    """Each result's error, in roundings of the product of its row's and its column's lengths."""
    rows, weight = rows.double(), weight.double()
    return (output - rows @ weight.T).abs() / (rows.norm(dim=1)[:, None] * weight.norm(dim=1)) / ROUNDING


@every_product
def test_wide_products_take_winograds_tile_in_its_build(native, product):
    # A plain tile copies values exactly through an identity matrix.
    rows, _ = sides(WIDE)
    assert torch.equal(product(native, rows, torch.eye(WIDE)), rows) != native.build.name.endswith("winograd")
    narrow = rows[:, :64].contiguous()
    assert torch.equal(product(native, narrow, torch.eye(64)), narrow)


@every_product
def test_rows_and_columns_of_any_size_are_equally_exact(native, product):
    rows, weight = sides()
    rows *= torch.logspace(-30, 30, len(rows))[:, None]  # The squares of both ends are outside fp32's range.
    weight *= torch.logspace(-5, 5, len(weight))[:, None]
    assert roundings_off(product(native, rows, weight), rows, weight).max() < 8
    assert roundings_off(product(native, weight, rows), weight, rows).max() < 8


@every_product
@pytest.mark.parametrize("kind", ["outsized features", "large mean"])
def test_uneven_rows_are_about_as_exact_as_in_torch(native, product, kind):
    rows, weight = sides(776)
    if kind == "outsized features":
        rows[:, [77, 588]] *= 100
    else:
        rows += 10
    error, torchs = (roundings_off(x, rows, weight).mean() for x in (product(native, rows, weight), rows @ weight.T))
    assert error < 3 * torchs


@every_product
def test_sparse_rows_keep_to_the_same_bound(native, product):
    # A plain tile does better than that here, since adding a zero rounds nothing.
    rows, weight = sides(776)
    rows = (rows - 2).relu()
    assert roundings_off(product(native, rows, weight), rows, weight).max() < 8


@every_product
def test_a_row_or_a_column_of_zeros_gives_exact_zeros(native, product):
    # Adam would magnify any noise in a gradient that should be zero.
    rows, weight = sides()
    rows[5], weight[70] = 0, 0
    output = product(native, rows, weight)
    assert not output[5].any() and not output[:, 70].any()


@every_product
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_row_or_column_and_no_other(native, product, poison):
    rows, weight = sides(WIDE)
    clean = product(native, rows, weight)
    for number, place in enumerate([0, 1, 2, 3, 4, WIDE - 1]):  # Paired in each way, alone, and left over.
        rows[number, place], weight[number, place] = poison, -poison
    output = product(native, rows, weight)
    assert not output[:6].isfinite().any() and not output[:, :6].isfinite().any()
    assert torch.equal(output[6:, 6:], clean[6:, 6:])


@settings(max_examples=12)
@given(
    shape=st.tuples(st.sampled_from([1, 7, 259]), st.integers(WIDE, 270) | st.just(801), st.integers(WIDE, 270)),
    transposed=st.tuples(st.booleans(), st.booleans()),
    types=st.tuples(*[st.sampled_from([torch.float32, torch.bfloat16])] * 3),
    threads=st.integers(1, 5),
)
def test_wide_products_of_any_shape_order_and_type(native, shape, transposed, types, threads):
    torch.manual_seed(0), torch.set_num_threads(threads)
    # Small whole numbers, whose products and sums stay exact when they are scaled by powers of two.
    both = [torch.randint(-4, 5, size).to(dtype) for size, dtype in zip((shape[:2], shape[1:]), types, strict=False)]
    left, right = (x.T.contiguous().T if flip else x for x, flip in zip(both, transposed, strict=True))
    bias, sums = torch.randint(9, shape[2:]).float(), torch.zeros(shape[0])
    expected = left.float() @ right.float() * 2 + bias
    out = training_operators.multiply(native.build, torch.float32, left, right, types[2], bias, 2, left_sums=sums)
    assert torch.equal(out, expected.to(types[2])) and torch.equal(sums, left.float().sum(1) * 2)


@pytest.mark.parametrize("product", [by_linear, by_packed_linear, as_in_forward])
def test_a_row_gives_the_same_bits_in_any_batch(native, product):
    rows, weight = sides(1544)  # More than two stretches of a tile.
    rows = rows[:23]
    together = product(native, rows, weight)
    assert roundings_off(together, rows, weight).max() < 8
    for threads, count in enumerate([1, 2, 6, 7, 11], start=1):
        torch.set_num_threads(threads)
        assert torch.equal(product(native, rows[-count:], weight), together[-count:])


@pytest.mark.parametrize("inner", [64, 776])  # With 64, only attention's linear layers are wide.
def test_a_wide_model_gives_the_same_bits_frozen_or_not_and_in_any_batch(native, inner):
    model, batch = our_model("Model", hidden_size=WIDE, intermediate_size=inner), padded_batch((20, 7, 1))
    with torch.no_grad():
        with on_reference():
            expected = model(**batch)[0]
        together = model(**batch)[0]
    assert distance(together, expected) < 1e-5
    model.freeze_for_inference("fp32")
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert torch.equal(model(**batch)[0], together)
        assert torch.equal(model(batch["input_ids"][1:2, :7])[0][0], together[1, :7])


def test_a_wide_model_gets_the_references_gradients(native):
    model = our_model("Model", hidden_size=WIDE, intermediate_size=WIDE, num_hidden_layers=1)
    batch = padded_batch((60, 55, 50, 50, 45))
    direction = torch.randn(*batch["input_ids"].shape, WIDE)
    with on_reference():
        expected = gradients(model, (model(**batch)[0] * direction).mean())
    torch.testing.assert_close(gradients(model, (model(**batch)[0] * direction).mean()), expected, atol=1e-7, rtol=1e-4)
