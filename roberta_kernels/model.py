"""RoBERTa on NumPy arrays and the compiled kernels. The weights are read where they lie, and are never written to.

Shapes: T = tokens laid end to end, R = rows that are read, D = hidden size, I = input width, O = output width.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .layers import INPUT_MULTIPLE, MOST_INPUTS, Layer, Linear, Norm, encode, round_to_bf16
from .library import Build

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]
# By a checkpoint's names, without "roberta.". NumPy has no bf16, so that is held as uint16. int8.py describes int8.
Weights = dict[str, NDArray[Any]]

WORDS = "embeddings.word_embeddings"
PROJECTION = "embeddings.projection"  # Only embeddings that are narrower than the layers have it.
PROJECTIONS = ("attention.self.query", "attention.self.key", "attention.self.value")
LINEARS = (*PROJECTIONS, "attention.output.dense", "intermediate.dense", "output.dense")  # Those of one layer.


class Model:
    """The parts of a model, each made from its weights by name.

    Args:
        build: The kernels of one instruction set.
        weights: Those of the encoder and the head.
        config: An object with the fields of a RoBERTa config.
        origin: The number before the first position. A token that has this id takes no position.
        threads: Gives the number of threads for a call.
    """

    def __init__(self, build: Build, weights: Weights, config: Any, origin: int, threads: Callable[[], int]) -> None:
        self.build, self.weights, self.config, self.origin, self.threads = build, weights, config, origin, threads

    def embed(self, sequences: Sequence[Sequence[int]], token_types: Integers | None) -> Floats:
        """[T, D]: the sum of word, token-type and position vectors, normalised."""
        ids = np.fromiter(itertools.chain.from_iterable(sequences), np.int64)
        lengths, is_counted = np.array(list(map(len, sequences))), ids != self.origin
        counts = is_counted.cumsum()
        before_sequence = np.append(0, counts)[lengths.cumsum() - lengths].repeat(lengths)
        positions = (counts - before_sequence) * is_counted + self.origin
        hidden = self.rows_of(WORDS, ids)
        if self.config.type_vocab_size:
            hidden += self.rows_of("embeddings.token_type_embeddings", [0] if token_types is None else token_types)
        hidden += self.rows_of("embeddings.position_embeddings", positions)
        self.norm("embeddings.LayerNorm").apply_in_place(hidden)
        return self.project(self.linear(PROJECTION), hidden) if f"{PROJECTION}.weight" in self.weights else hidden

    def encode(self, layers: list[Layer], hidden: Floats, lengths: list[int], rows: Integers | None) -> Floats:
        """[T, D] through the layers, to [R, D]. Without `rows`, all are read."""
        out = np.empty((len(hidden if rows is None else rows), hidden.shape[1]), np.float32)
        encode(self.threads(), layers, hidden, lengths, rows, out)
        return out

    def project(self, linear: Linear, rows: Floats, gelu: bool = False) -> Floats:
        """[R, I] -> [R, O]. NumPy's own product would wake a second pool of threads."""
        out = np.empty((len(rows), linear.outputs), np.float32)
        linear.apply(self.threads(), rows, out, gelu)
        return out

    def layer(self, number: int, weights: Weights | None = None, precision: str = "fp32") -> Layer:
        """An encoder layer, from other `weights` if they are given."""
        prefix = f"encoder.layer.{number}"
        *projections, attention, intermediate, output = (
            self.linear(f"{prefix}.{name}", weights, precision) for name in LINEARS
        )
        norms = [self.norm(f"{prefix}.{name}.LayerNorm") for name in ("attention.output", "output")]
        heads = self.config.num_attention_heads
        return Layer(heads, projections, attention, norms[0], intermediate, output, norms[1])

    def linear(self, name: str, weights: Weights | None = None, precision: str = "fp32") -> Linear:
        """A linear layer in fp32, bf16 or int16, or in int8 if its weight is."""
        weights = weights or self.weights
        weight = weights[f"{name}.weight"]
        if weight.dtype != np.int8:
            weight = self._as_bf16(weight) if precision == "bf16" else as_fp32(weight)
        others = (weights.get(f"{name}.{part}") for part in ("bias", "steps", "smoothing"))
        bias, steps, smoothing = (None if array is None else as_fp32(array) for array in others)
        return Linear(self.build, weight, bias, steps, smoothing, in_int16=precision == "int16")

    def norm(self, name: str) -> Norm:
        weight, bias = (as_fp32(self.weights[f"{name}.{part}"]) for part in ("weight", "bias"))
        return Norm(self.build, weight, bias, self.config.layer_norm_eps)

    def rows_of(self, table: str, index: Any) -> Floats:
        """Some rows of an embedding table, in fp32."""
        rows = as_fp32(self.weights[f"{table}.weight"][index])
        if (steps := self.weights.get(f"{table}.steps")) is not None:
            rows *= steps[0, index, None]
        return rows

    def _as_bf16(self, weight: NDArray[Any]) -> NDArray[np.uint16]:
        if weight.dtype == np.uint16:
            return weight
        return round_to_bf16(self.build, self.threads(), as_fp32(weight))


def why_unfit(config: Any, embedding_size: int) -> str:
    """Why the kernels cannot run a model with this config. It is empty if they can."""
    widths = embedding_size, config.hidden_size, config.intermediate_size
    if config.hidden_act not in ("gelu", "gelu_python"):
        return f"its activation is {config.hidden_act}, and not GELU"
    if any(width % INPUT_MULTIPLE for width in widths):
        return f"its widths are not multiples of {INPUT_MULTIPLE}"
    if max(widths) > MOST_INPUTS:
        return f"it is wider than {MOST_INPUTS:,}"
    return "" if config.num_hidden_layers else "it has no layers"


def as_fp32(array: NDArray[Any]) -> Floats:
    """The array itself if it is in fp32, and otherwise a copy."""
    if array.dtype == np.uint16:
        return np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32, copy=False)
