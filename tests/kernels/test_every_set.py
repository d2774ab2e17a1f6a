"""Every build of the `native` set against `reference`."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernel_sets import distance, on_reference
from support.models import HEADS, gradients, inputs_for, labels_for, our_model, padded_batch
from torch.testing import assert_close

from modeling_roberta_repro.configuration import SIZES

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
# The distance from fp32 that each precision may have.
LIMITS = {"fp32": 2e-6, "bf16": 0.02, "int16": 3e-4, "int8": 0.03}


def frozen(model, precision):
    return copy.deepcopy(model).freeze_for_inference(precision)


@settings(max_examples=12)
@given(
    head=st.sampled_from(HEADS[1:]),
    heads=st.integers(1, 3),
    head_width=st.sampled_from([3, 8, 24, 40, 72]),
    inner=st.sampled_from([8, 50, 72, 200]),
    lengths=st.lists(st.integers(1, 140), min_size=2, max_size=2).map(lambda pair: (*pair, 3, 1)),
    threads=st.integers(1, 5),
)
def test_outputs_and_gradients_on_random_shapes(native, head, heads, head_width, inner, lengths, threads):
    torch.manual_seed(0), torch.set_num_threads(threads)
    shape = {"hidden_size": heads * head_width, "num_attention_heads": heads, "intermediate_size": inner}
    model = our_model(head, **shape, max_position_embeddings=142, initializer_range=0.08)
    batch = inputs_for(head, lengths)
    labels = labels_for(head, batch)

    def outcome():
        with torch.no_grad():
            plain, layered = model.eval()(**batch)[0], model(**batch, output_hidden_states=True).hidden_states
        loss = model.train()(**batch, **labels).loss
        return plain, layered, loss, gradients(model, loss)

    with on_reference():
        expected = outcome()
    assert_close(outcome(), expected, **CLOSE)
    assert_close(frozen(model, "fp32")(**batch)[0], expected[0], **CLOSE)


@pytest.mark.parametrize("size", SIZES)
@torch.no_grad()
def test_every_named_size_in_every_precision(native, size):
    model = our_model("Model", **{**SIZES[size], "num_hidden_layers": 1}, initializer_range=0.02)
    batch = padded_batch((7, 1, 5))
    with on_reference():
        expected = model(**batch)[0]
    assert distance(model(**batch)[0], expected) < LIMITS["fp32"]
    for precision, limit in LIMITS.items():
        assert distance(frozen(model, precision)(**batch)[0], expected) < limit


@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize(("lengths", "threads"), [((1030, 1, 514), 2), ((250, 60, 255) * 9, 4), ((0, 513, 0), 3)])
@torch.no_grad()
def test_long_texts_and_many_chunks(native, precision, lengths, threads):
    torch.set_num_threads(threads)
    shape = {"hidden_size": 16, "num_attention_heads": 1, "intermediate_size": 16}
    model = our_model("Model", **shape, max_position_embeddings=1032, initializer_range=0.1)
    batch = padded_batch(lengths, "left")
    with on_reference():
        expected = model(**batch)[0]
    assert distance(frozen(model, precision)(**batch)[0], expected) < LIMITS[precision]


@pytest.mark.parametrize("precision", ["bf16", "int16", "int8"])
@pytest.mark.parametrize("head", HEADS)
@torch.no_grad()
def test_every_head_in_the_narrow_precisions(native, head, precision):
    model, batch = our_model(head, initializer_range=0.1), inputs_for(head, (9, 9, 9, 9))
    with on_reference():
        expected = model(**batch)[0]
    assert distance(frozen(model, precision)(**batch)[0], expected) < 2 * LIMITS[precision]


@torch.no_grad()
def test_bf16_weights_and_autocast(native):
    model, batch = our_model("ForMaskedLM", initializer_range=0.1), padded_batch()
    with on_reference():
        expected = model(**batch).logits
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = model(**batch).logits
    for logits in (under_autocast, model.bfloat16()(**batch).logits):
        assert logits.dtype == torch.bfloat16 and distance(logits, expected) < LIMITS["bf16"]
