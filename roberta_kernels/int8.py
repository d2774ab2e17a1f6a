"""Rounding a model to int8, and back. A linear layer NAME then has these arrays, which an export stores as they are:

    NAME.weight      int8 [O, I]   levels
    NAME.steps       fp32 [2, O]   each row's step, and that times the sum of its levels
    NAME.bias        fp32 [O]
    NAME.smoothing   fp32 [2, I]   what to multiply the input by, and then to add. Not every layer has it

A few of RoBERTa's features are far larger than the rest, and would take up a token's whole range. So smoothing first
centres and shrinks them, and the weight and the bias make up for that (Xiao et al., 2023, SmoothQuant).
"""

import math
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .layers import Linear, encode, quantize
from .library import Build
from .model import LINEARS, PROJECTIONS, Floats, Model, Weights, as_fp32

SMOOTHED = (*PROJECTIONS, "intermediate.dense")  # These read normalised states.
SAMPLE_LENGTHS = (16, 48, 192)


class Smoothing(NamedTuple):
    """For each feature of a layer's input, what is taken off it, and what it is then divided by."""

    centre: Floats
    shrink: Floats

    def factors(self) -> Floats:
        return np.stack([1 / self.shrink, -self.centre / self.shrink])


def quantized_layers(model: Model, end_tokens: tuple[int, int], portable: bool) -> Iterator[Weights]:
    """The linear layers of each encoder layer in turn. `portable` levels are coarser, and run on every processor."""
    sample = calibration_sample(model.config, model.origin, end_tokens)
    hidden, lengths = model.embed(sample, None), list(map(len, sample))
    for number in range(model.config.num_hidden_layers):
        after, halfway = np.empty_like(hidden), np.empty_like(hidden)
        encode(model.threads(), [model.layer(number)], hidden, lengths, None, after, halfway)
        inputs = dict.fromkeys(PROJECTIONS, smoothing_for(hidden))
        inputs["intermediate.dense"] = smoothing_for(halfway)
        layer: Weights = {}
        for name in LINEARS:
            path = f"encoder.layer.{number}.{name}"
            weight, bias = (as_fp32(model.weights[f"{path}.{part}"]) for part in ("weight", "bias"))
            arrays = quantized_linear(model.build, model.threads(), weight, bias, inputs.get(name), portable)
            layer |= {f"{path}.{part}": array for part, array in arrays.items()}
        yield layer
        hidden = after


@np.errstate(invalid="ignore")  # NaN shows in the steps.
def quantized_table(model: Model, name: str) -> Weights:
    """An embedding table, with a step for each row. It enters no product of bytes, so it has all 8 bits."""
    table = as_fp32(model.weights[f"{name}.weight"])
    steps = np.maximum(np.maximum(table.max(1), -table.min(1)), 1e-20) / 127
    levels = np.empty(table.shape, np.int8)
    for start in range(0, len(table), 4096):  # A copy of the whole table in floats could take a gigabyte.
        part = slice(start, start + 4096)
        levels[part] = np.rint(table[part] / steps[part, None])
    return {f"{name}.weight": levels, f"{name}.steps": steps[None]}


def dequantized(weights: Weights) -> Weights:
    """Ordinary weights in fp32 that compute what these do, for a machine without the kernels."""
    plain = {key: as_fp32(array) for key, array in weights.items() if not key.endswith((".steps", ".smoothing"))}
    for name in (key.removesuffix(".steps") for key in weights if key.endswith(".steps")):
        weight = plain[f"{name}.weight"] * weights[f"{name}.steps"][0, :, None]
        if (smoothing := weights.get(f"{name}.smoothing")) is not None:
            plain[f"{name}.bias"] = plain[f"{name}.bias"] + weight @ smoothing[1]
            weight *= smoothing[0]
        plain[f"{name}.weight"] = weight
    return plain


def quantized_linear(
    build: Build, threads: int, weight: Floats, bias: Floats, smoothing: Smoothing | None, portable: bool
) -> Weights:
    """One linear layer's arrays, by the ends of their names."""
    arrays: Weights = {"bias": bias}
    if smoothing is not None:
        at_centre = np.empty((1, len(weight)), np.float32)
        Linear(build, weight, bias).apply(threads, smoothing.centre[None], at_centre, False)
        weight, arrays = weight * smoothing.shrink, {"bias": at_centre[0], "smoothing": smoothing.factors()}
    levels, steps = quantize(build, threads, weight, portable)
    return {"weight": levels, "steps": steps, **arrays}


@np.errstate(all="ignore")  # Damaged weights are reported when the model runs.
def smoothing_for(rows: Floats) -> Smoothing:
    """For a layer that reads these rows of the `calibration_sample`."""
    centre = rows.mean(0)
    reach = np.abs(rows - centre).max(0)
    typical = np.sort(reach)[(len(reach) - 1) // 2]
    # The root shares a large feature evenly between the input and the weights.
    return Smoothing(centre, np.sqrt(np.nan_to_num(reach / typical, nan=1.0, posinf=1.0).clip(min=1)))


def calibration_sample(config: Any, origin: int, ends: tuple[int, int]) -> list[list[int]]:
    """Sequences to measure on. The large features belong to the weights, not to the text, so any tokens do."""
    chance = random.Random(0)
    longest = config.max_position_embeddings - origin - 1

    def token() -> int:  # Low ids are the frequent tokens, so this is close to Zipf's law.
        return min(int(4 * math.exp(chance.random() * math.log(config.vocab_size / 4))), config.vocab_size - 1)

    return [[ends[0], *(token() for _ in range(length - 2)), ends[1]][:longest] for length in SAMPLE_LENGTHS]
