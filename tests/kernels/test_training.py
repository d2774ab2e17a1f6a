"""Training on the compiled kernels: dropout, and what wraps a training step."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernel_sets import calls_of, distance, on_reference
from support.models import gradients, inputs_for, labels_for, our_model
from torch.nn import functional
from torch.testing import assert_close

from modeling_roberta_repro.native import training_operators as compiled
from modeling_roberta_repro.native.differentiable import AddAndNorm, Attend
from modeling_roberta_repro.native.training_operators import DropoutMask

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}
TYPES = st.sampled_from([torch.float32, torch.bfloat16])


def step(model, seed=0):
    torch.manual_seed(0)
    batch = inputs_for("ForMaskedLM", (40, 27, 1, 9))
    labels = labels_for("ForMaskedLM", batch)
    torch.manual_seed(seed)
    model.zero_grad()
    loss = model.train()(**batch, **labels).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def factors(native, mask, *shape):
    return compiled.drop(native.build, torch.ones(shape), mask)


def test_every_part_of_a_step_is_compiled(native):
    for function, calls in {"attend": 4, "add_and_norm_backward": 4, "drop": 2, "cross_entropy": 1}.items():
        with calls_of(native.build, function) as spy:
            step(our_model("ForMaskedLM", **DROPOUT))
        assert spy.call_count == calls, function


def test_a_step_depends_on_the_seed_and_not_on_the_threads(native):
    model = our_model("ForMaskedLM", **DROPOUT)
    expected = step(model)
    assert step(model, seed=1)["loss"] != expected["loss"]
    for threads in (1, 3, 5):
        torch.set_num_threads(threads)
        assert_close(step(model), expected, atol=1e-6, rtol=1e-5)  # torch's own sums do depend on them.


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5])
def test_dropout_is_fair_and_independent(native, probability):
    kept, other = (factors(native, DropoutMask(probability, seed), 1000, 1000) for seed in (7, 8))
    assert_close(kept.unique(), torch.tensor([0, 1 / (1 - probability)]))
    x, y = (((m == 0).double() - probability) / math.sqrt(probability * (1 - probability)) for m in (kept, other))
    neighbours = [x.roll(gap, dimension) for gap in (1, 2, 8, 16, 256) for dimension in (0, 1)]
    # Each sum is of a million terms with variance 1, and the limits are 4.5 standard deviations.
    assert all(abs((x * second).sum()) < 4500 for second in (1, y, x.roll((1, 1), (0, 1)), *neighbours))
    for dimension in (0, 1):
        chi_squared = x.sum(dimension).square().sum() / 1000
        assert abs(chi_squared - 1000) < 4.5 * math.sqrt(2000)


def test_dropout_of_none_and_of_all(native):
    assert factors(native, DropoutMask(0, 1), 9, 9).eq(1).all() and factors(native, DropoutMask(1, 1), 9, 9).eq(0).all()


@settings(max_examples=15)
@given(st.lists(st.integers(1, 90), min_size=1, max_size=3), st.sampled_from([3, 16, 40]), TYPES)
def test_attention_with_dropout_is_torchs_with_the_same_mask(native, lengths, width, dtype):
    torch.manual_seed(0)
    *inputs, grad = (torch.randn(sum(lengths), 2, width).to(dtype).requires_grad_() for _ in range(4))
    mask, expected = DropoutMask(0.3, 5), []
    kept = factors(native, mask, 2 * sum(lengths), max(lengths)).view(2, sum(lengths), -1).split(lengths, 1)
    for q, k, v, m in zip(*(x.double().transpose(0, 1).split(lengths, 1) for x in inputs), kept, strict=True):
        expected.append(((q @ k.mT / width**0.5).softmax(-1) * m[..., : q.shape[1]]) @ v)
    outputs = Attend.apply(native.build, lengths, mask, *inputs), torch.cat(expected, 1).transpose(0, 1).to(dtype)
    mine, reference = ((x, *torch.autograd.grad(x, inputs, grad)) for x in outputs)
    assert_close(mine, reference, **(CLOSE if dtype == torch.float32 else {"atol": 0.05, "rtol": 0.02}))


@given(st.integers(1, 150), st.integers(4, 70))
def test_add_and_norm_with_dropout_is_torchs_with_the_same_mask(native, rows, width):
    torch.manual_seed(0)
    shapes = [(rows, width), (rows, width), (width,), (width,)]
    update, residual, weight, bias = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    mask, grad = DropoutMask(0.3, 5), torch.randn(rows, width)
    expected = functional.layer_norm(update * factors(native, mask, rows, width) + residual, (width,), weight, bias)
    outputs = AddAndNorm.apply(native.build, mask, 1e-5, *inputs)[0], expected
    assert_close(*((x, *torch.autograd.grad(x, inputs, grad)) for x in outputs), **CLOSE)


@settings(max_examples=25)
@given(
    shape=st.tuples(*[st.integers(1, 70)] * 3) | st.sampled_from([(1100, 9, 5), (7, 1600, 18), (5, 3, 300)]),
    transposed=st.tuples(st.booleans(), st.booleans()),
    types=st.tuples(TYPES, TYPES, TYPES),
    threads=st.integers(1, 5),
)
def test_products_of_any_shape_order_and_type(native, shape, transposed, types, threads):
    torch.manual_seed(0), torch.set_num_threads(threads)
    # Small whole numbers, whose products and sums are exact in every type.
    sides = [torch.randint(-4, 5, size).to(dtype) for size, dtype in zip((shape[:2], shape[1:]), types, strict=False)]
    left, right = (x.T.contiguous().T if flip else x for x, flip in zip(sides, transposed, strict=True))
    bias, sums = torch.randint(9, shape[2:]).float(), torch.zeros(shape[0])
    expected = left.float() @ right.float() * 2 + bias
    out = compiled.multiply(native.build, types[2], left, right, types[0], bias, scale=2, left_sums=sums)
    assert torch.equal(out, expected.to(types[0])) and torch.equal(sums, left.float().sum(1) * 2)
    added = compiled.multiply(native.build, types[2], left, right, torch.ones_like(expected), bias, scale=2)
    assert torch.equal(added, expected + 1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_again(native, reentrant):
    model = our_model("ForMaskedLM", **DROPOUT)
    expected = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(step(model), expected, **CLOSE)


def test_gradients_under_autocast_are_as_close_as_the_references(native):
    model = our_model("ForMaskedLM", initializer_range=0.1)

    def flat(autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return torch.cat([x.flatten() for x in step(model).values()])

    with on_reference():
        exact, rough = flat(False), flat(True)
    assert distance(flat(True), exact) < 1.2 * distance(rough, exact)


def test_products_that_are_left_to_torch_leave_the_rest_of_a_step_compiled(native, monkeypatch):
    model = our_model("ForMaskedLM", initializer_range=0.1)
    expected = torch.cat([x.flatten() for x in step(model).values()])
    monkeypatch.setattr(native, "product_types", {torch.float32})
    with calls_of(native.build, "multiply") as multiply, calls_of(native.build, "attend") as attend:  # noqa: SIM117
        with torch.autocast("cpu", torch.bfloat16):
            found = torch.cat([x.flatten() for x in step(model).values()])
    assert (multiply.call_count, attend.call_count) == (0, 4) and distance(found, expected) < 0.02


def test_lora_gets_the_references_gradients(native):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    model = peft.get_peft_model(our_model("ForMaskedLM"), adapters)
    with on_reference():
        expected = step(model)
    assert_close(step(model), expected, **CLOSE)


def test_a_frozen_layer_keeps_no_input_and_still_has_second_derivatives(native):
    linear, x, kept = torch.nn.Linear(8, 3).requires_grad_(False), torch.randn(50, 8, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved) or saved, lambda saved: saved):
        outputs = native.project(linear, x), linear(x)
    assert all(saved is None or saved.untyped_storage().nbytes() < x.nbytes for saved in kept)
    firsts = (torch.autograd.grad(y.pow(3).sum(), x, create_graph=True)[0] for y in outputs)
    assert_close(*(torch.autograd.grad(first.square().sum(), x) for first in firsts), **CLOSE)


def test_the_loss_copes_with_huge_and_with_banned_logits(native):
    decoder, rows, targets = torch.nn.Linear(8, 3001), 100 * torch.randn(4, 8), torch.tensor([0, 7, 1024, 3000])
    decoder.bias.data[8:1000] = -torch.inf
    losses = native.vocabulary_loss(decoder, rows, targets), functional.cross_entropy(decoder(rows), targets) * 4
    assert_close(*((loss, gradients(decoder, loss)) for loss in losses), atol=1e-2, rtol=1e-4)


def test_second_derivatives_are_those_of_eager_attention(native):
    def curvature(model):
        torch.manual_seed(0)
        batch = inputs_for("ForMaskedLM")
        loss = model.train()(**batch, **labels_for("ForMaskedLM", batch)).loss
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return gradients(model, sum(x.square().sum() for x in first))

    model = our_model("ForMaskedLM", initializer_range=0.1)
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    with on_reference():
        expected = curvature(eager)
    assert_close(curvature(model), expected, atol=1e-4, rtol=1e-3)


def test_batched_and_differentiable_gradients_keep_the_dropout(native):
    model, embeddings = our_model("Model", **DROPOUT).train(), torch.randn(2, 5, 32, requires_grad=True)
    output, grads = model(inputs_embeds=embeddings)[0], torch.randn(3, 2, 5, 32)
    expected = torch.stack([torch.autograd.grad(output, embeddings, x, retain_graph=True)[0] for x in grads])
    assert_close(torch.autograd.grad(output, embeddings, grads[0], create_graph=True)[0], expected[0], **CLOSE)
    assert_close(torch.autograd.grad(output, embeddings, grads, is_grads_batched=True)[0], expected, **CLOSE)
