"""The kernels through their NumPy interface, against plain NumPy in fp64. `make test-arm` runs this file too.

So it uses no fixture from elsewhere, and no library beyond the light install.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import roberta_kernels
from roberta_kernels.int8 import dequantized, quantized_layers
from roberta_kernels.layers import Linear, encode, quantize
from roberta_kernels.model import LINEARS, Model
from trainer_scripts import Predictor
from trainer_scripts.machine import why_no_compiled_kernels

STORED = Path(__file__).parents[1] / "stored"
# Hidden size, heads and inner size, on both sides of every instruction set's vectors and panels.
SIZES = [(8, 1, 8), (24, 4, 40), (72, 2, 136), (64, 1, 1000)]
LENGTHS = [1, 2, 7, 25, 67]


@pytest.fixture(params=[] if why_no_compiled_kernels() else roberta_kernels.supported())
def build(request):
    return roberta_kernels.load_build(request.param)


def random_model(build, width, heads, inner, threads=2):
    chance, weights = np.random.default_rng(width), {}

    def add(name, *shape, mean=0.0, spread=0.1):
        weights[f"{name}.weight"] = chance.normal(mean, spread, shape).astype(np.float32)
        weights[f"{name}.bias"] = chance.normal(0, 0.1, shape[0]).astype(np.float32)

    for table, rows in [("word", 50), ("position", 70), ("token_type", 1)]:
        add(f"embeddings.{table}_embeddings", rows, width)
    add("embeddings.LayerNorm", width, mean=1)
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        for name, shape in zip(LINEARS, [(width, width)] * 4 + [(inner, width), (width, inner)], strict=True):
            add(f"{layer}.{name}", *shape, spread=shape[1] ** -0.5)
        for name in ("attention.output", "output"):
            add(f"{layer}.{name}.LayerNorm", width, mean=1)
    config = SimpleNamespace(num_attention_heads=heads, num_hidden_layers=2, layer_norm_eps=1e-5, vocab_size=50)
    vars(config).update(max_position_embeddings=70, type_vocab_size=1)
    return Model(build, weights, config, 1, lambda: threads)


def sequences():
    return [np.random.default_rng(length).integers(2, 50, length).tolist() for length in LENGTHS]


def in_plain_numpy(weights, heads, ids):
    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return standard * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    tables = {"word": ids, "position": np.arange(len(ids)) + 2, "token_type": 0}
    x = norm(
        "embeddings", sum(weights[f"embeddings.{t}_embeddings.weight"][i].astype(float) for t, i in tables.items())
    )
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        q, k, v = (linear(f"{layer}.{name}", x).reshape(len(x), heads, -1).swapaxes(0, 1) for name in LINEARS[:3])
        scores = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(q.shape[2]))
        context = (scores / scores.sum(2, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = norm(f"{layer}.attention.output", x + linear(f"{layer}.attention.output.dense", context))
        wide = linear(f"{layer}.intermediate.dense", x)
        wide *= (1 + np.vectorize(math.erf)(wide / math.sqrt(2))) / 2
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", wide))
    return x


def layers_in(model, precision):
    if precision in ("int8", "portable"):
        return [
            model.layer(n, x) for n, x in enumerate(quantized_layers(model, (0, 2), portable=precision == "portable"))
        ]
    return [model.layer(number, precision=precision) for number in range(2)]


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize(
    ("precision", "limit"), [("fp32", 2e-6), ("bf16", 0.01), ("int16", 3e-4), ("int8", 0.04), ("portable", 0.04)]
)
def test_the_encoder_computes_roberta_packed_or_not_on_any_threads(build, sizes, precision, limit):
    model = random_model(build, *sizes)
    layers, hidden = layers_in(model, precision), model.embed(sequences(), None)
    found = model.encode(layers, hidden, LENGTHS, None)
    assert distance(found, np.concatenate([in_plain_numpy(model.weights, sizes[1], x) for x in sequences()])) < limit
    rows, on_three = np.array([0, 3, 34, 101]), random_model(build, *sizes, threads=3)
    assert np.array_equal(on_three.encode([x.packed(3) for x in layers], hidden, LENGTHS, rows), found[rows])


def test_widened_int8_weights_compute_what_the_first_ones_did(build):
    model = random_model(build, 24, 4, 40)
    model.weights["embeddings.LayerNorm.weight"][5] *= 9  # So that smoothing has work to do.
    rounded = model.weights | {
        key: x for layer in quantized_layers(model, (0, 2), portable=True) for key, x in layer.items()
    }
    assert rounded["encoder.layer.0.attention.self.key.smoothing"][0].min() < 0.5
    assert distance(*(in_plain_numpy(x, 4, sequences()[-1]) for x in (dequantized(rounded), model.weights))) < 0.05


@pytest.mark.parametrize("seed", range(20))
def test_portable_levels_cannot_overflow_sixteen_bits_and_are_no_coarser_than_needed(build, seed):
    chance = np.random.default_rng(seed)
    weight = chance.normal(chance.choice([-1, 0, 1]), 1, (5, 8 * chance.integers(1, 9))).astype(np.float32)
    levels, steps = quantize(build, 1, weight, True)
    fours = levels.astype(int).reshape(5, -1, 8)[:, :, [[0, 1, 4, 5], [2, 3, 6, 7]]]
    largest = np.maximum(fours.clip(min=0).sum(3), -fours.clip(max=0).sum(3)).max((1, 2))
    assert ((largest >= 124) & (largest <= 128)).all()
    assert (abs(levels * steps[0, :, None] - weight) <= steps[0, :, None] * 0.501).all()
    np.testing.assert_allclose(steps[1], steps[0] * levels.sum(1), rtol=1e-6)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int16", "int8"])
def test_nan_fills_its_own_text_and_no_other(build, precision):
    model = random_model(build, 24, 4, 40)
    hidden = model.embed(sequences(), None)
    hidden[12, 5] = np.nan
    is_nan = np.isnan(model.encode(layers_in(model, precision), hidden, LENGTHS, None))
    assert is_nan[10:35].all() and not is_nan[:10].any() and not is_nan[35:].any()


def test_the_compiled_code_refuses_every_shape_that_does_not_fit(build):
    model, wider = random_model(build, 24, 4, 40), random_model(build, 64, 1, 40)
    hidden, layer = model.embed(sequences(), None), model.layer(0)
    calls = [
        lambda: model.encode([layer, wider.layer(1)], hidden, LENGTHS, None),
        lambda: model.encode([layer, model.layer(1, precision="bf16")], hidden, LENGTHS, None),
        lambda: model.encode([layer], hidden, LENGTHS[1:], None),
        lambda: model.encode([layer], hidden, [2**62, 2**62, 2**62, 2**62, len(hidden)], None),
        lambda: model.encode([layer], hidden, LENGTHS, np.array([len(hidden)])),
        lambda: model.encode([layer], hidden, LENGTHS, np.array([4, 4])),
        lambda: encode(1, [layer], hidden, LENGTHS, None, hidden[1:]),
        lambda: wider.norm("embeddings.LayerNorm").apply_in_place(hidden),
        lambda: model.project(model.linear("encoder.layer.0.output.dense"), hidden),
        lambda: Linear(build, np.ones((8, 8), np.int8)),
    ]
    calls += [
        lambda key=key, array=array: random_with(key, array[:-1])
        for key, array in model.weights.items()
        if key.startswith("encoder.layer.0")
    ]

    def random_with(key, array):
        changed = Model(build, model.weights | {key: array}, model.config, 1, model.threads)
        changed.encode([changed.layer(0)], hidden, LENGTHS, None)

    for call in calls:
        with pytest.raises(ValueError, match="fit|add up|ascend"):
            call()


@pytest.mark.parametrize(("sample", "tolerance"), [("version-3", 1e-6), ("int8", 1e-3)])
def test_a_stored_model_gives_its_answers_on_this_processor(build, monkeypatch, sample, tolerance):
    monkeypatch.setattr(roberta_kernels, "load", lambda: build)
    expected = json.loads((STORED / sample / "expected.json").read_text())
    predictor = Predictor.from_pretrained(STORED / sample / "model", device="cpu")
    found = [prediction.probability for prediction in predictor.predict(expected["texts"])]
    assert predictor.engine.model.build is build and found == pytest.approx(expected["probabilities"], abs=tolerance)
