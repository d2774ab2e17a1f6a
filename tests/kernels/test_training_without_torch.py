"""The compiled code for training, against plain NumPy in fp64. `make test-arm` runs this file, as it needs no torch."""

import itertools

import numpy as np
import pytest

import roberta_kernels
from roberta_kernels import library
from roberta_kernels.layers import starts_of
from trainer_scripts.machine import why_no_compiled_kernels

THREADS, FP32, BF16 = 3, 0, 1
DROPOUT = 0.3, 5  # The probability and the seed.
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture(params=[] if why_no_compiled_kernels() else roberta_kernels.supported())
def build(request):
    return roberta_kernels.load_build(request.param)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def view(matrix):
    return library.View(matrix.ctypes.data, matrix.shape[1], False)


def factors(build, rows, width):
    ones = np.ones((rows, width), np.float32)
    build.drop(THREADS, *DROPOUT, rows, width, ones.ctypes.data, ones.ctypes.data)
    return ones


def assert_is_gradient(function, inputs, gradients):
    """Along a random direction for each input, `function` changes as its gradient says."""
    for number, (x, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        step = 1e-6 * np.random.default_rng(number).normal(size=x.shape)
        above, below = (function(*inputs[:number], x + sign * step, *inputs[number + 1 :]) for sign in (1, -1))
        assert (above - below) / 2 == pytest.approx((gradient * step).sum(), abs=1e-5 * np.linalg.norm(gradient * step))


def test_every_processor_draws_the_same_dropout(build):
    kept = factors(build, 200, 333)
    assert np.unique(kept).tolist() == pytest.approx([0, 1 / 0.7]) and kept.mean() == pytest.approx(1, abs=0.01)
    assert np.packbits(kept[7, :64] > 0).tobytes().hex() == "cbdfdbff7ffabe9b"


@pytest.mark.parametrize("precision", [FP32, BF16])
@pytest.mark.parametrize("shape", [(1, 1, 1), (67, 21, 35), (7, 1600, 18), (1100, 9, 5)])
@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=2)))
def test_products(build, precision, shape, transposed):
    left, right, bias = (np.round(normal(*size)) for size in (shape[:2], shape[1:], shape[2:]))
    stored = [np.ascontiguousarray(x.T) if flip else x for x, flip in zip((left, right), transposed, strict=True)]
    out, sums = np.empty(shape[::2], np.float32), np.zeros(shape[0], np.float32)
    job = library.Product(*map(view, [*stored, out]), *transposed, shape[0], shape[2], shape[1], bias.ctypes.data, 2)
    job.left_sums = sums.ctypes.data
    build.multiply(THREADS, precision, job)
    assert np.array_equal(out, left @ right * 2 + bias) and np.array_equal(sums, left.sum(1) * 2)


@pytest.mark.parametrize(("lengths", "width"), [([1, 30, 7], 3), ([70], 24)])
def test_attention_with_dropout(build, lengths, width):
    rows, heads = sum(lengths), 2
    query, key, value, grad, context, *grads = normal(8, rows, heads * width)
    softmax, starts = np.empty((heads, rows, 2), np.float32), starts_of(lengths, rows)
    views = (library.View * 8)(*map(view, [query, key, value, context, *grads, grad]))
    for backward in (False, True):
        sequences = library.span_of(starts, len(lengths))
        build.attend(THREADS, FP32, sequences, heads, width, views, backward, *DROPOUT, softmax.ctypes.data)
    kept = factors(build, heads * rows, max(lengths)).reshape(heads, rows, -1)

    def plain(*inputs):
        contexts = []
        for start, end in itertools.pairwise(starts):
            q, k, v = (x[start:end].astype(float).reshape(-1, heads, width).swapaxes(0, 1) for x in inputs)
            scores = np.exp(q @ k.swapaxes(1, 2) / width**0.5)
            weights = scores / scores.sum(2, keepdims=True) * kept[:, start:end, : end - start]
            contexts.append((weights @ v).swapaxes(0, 1).reshape(end - start, -1))
        return np.concatenate(contexts)

    np.testing.assert_allclose(context, plain(query, key, value), **CLOSE)
    assert_is_gradient(lambda *inputs: (plain(*inputs) * grad).sum(), [query, key, value], grads)


@pytest.mark.parametrize(("rows", "width"), [(1, 5), (50, 37)])
def test_dropout_with_the_residual_and_the_norm(build, rows, width):
    update, residual, grad, out, total, for_update, for_residual = normal(7, rows, width)
    (weight, bias), moments, shares = normal(2, width), normal(rows, 2), normal(3, 2, width)
    norm = library.Norm(weight.ctypes.data, bias.ctypes.data, 1e-5)
    job = library.AddAndNorm(norm, *DROPOUT, rows, width, total.ctypes.data, moments.ctypes.data)
    build.add_and_norm(THREADS, job, view(update), residual.ctypes.data, out.ctypes.data)
    results = view(for_update), for_residual.ctypes.data, len(shares), shares.ctypes.data
    build.add_and_norm_backward(THREADS, job, grad.ctypes.data, *results)

    def plain(update, residual, weight, bias):
        x = update.astype(float) * factors(build, rows, width) + residual
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * weight + bias

    inputs = [update, residual, weight, bias]
    np.testing.assert_allclose(out, plain(*inputs), **CLOSE)
    assert_is_gradient(lambda *x: (plain(*x) * grad).sum(), inputs, [for_update, for_residual, *shares.sum(0)])


def test_cross_entropy(build):
    logits, targets, losses = 3 * normal(3, 2051), np.array([0, 1024, 2050], np.int64), normal(3)
    shares = np.exp(logits.astype(float)) / np.exp(logits.astype(float)).sum(1, keepdims=True)
    build.cross_entropy(THREADS, view(logits), *logits.shape, targets.ctypes.data, losses.ctypes.data)
    np.testing.assert_allclose(losses, -np.log(shares[range(3), targets]), **CLOSE)
    np.testing.assert_allclose(logits, shares - np.eye(2051)[targets], atol=1e-6)


def test_a_call_without_memory_raises_and_the_next_one_runs(build):
    with pytest.raises(MemoryError):
        build.cross_entropy(1, library.View(), 1, 1 << 55, None, None)
    assert factors(build, 2, 9).any()
