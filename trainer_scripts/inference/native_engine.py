"""The engine that runs a checkpoint on NumPy and the compiled kernels, with neither torch nor Transformers."""

import functools
import itertools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import roberta_kernels
from roberta_kernels.int8 import quantized_layers
from roberta_kernels.layers import Layer, Linear
from roberta_kernels.model import Floats, Model, as_fp32

from ..checkpoints.config import INT8_TYPE, families
from ..checkpoints.description import Description, changed_model
from ..checkpoints.shapes import DECODER
from ..checkpoints.weights import StoredWeights
from ..machine import threads
from .engine import CPU_BATCH_TOKENS, Integers, Output

# A short batch runs a third faster on weights that are packed into the kernels' panels, and a long one does not.
# Packing takes as long as ten short batches, and ends the sharing of weights between processes. So it is done only
# once this many short batches have come in a row.
SHORT_BATCH_TOKENS, SHORT_BATCHES_BEFORE_PACKING = 256, 3
GELUS = ("gelu", "hidden_act")  # The kernels apply these within the product before them.
ACTIVATIONS: dict[str, Any] = {"tanh": np.tanh, "relu": functools.partial(np.maximum, 0)}


class NativeEngine:
    """Reads the weights where their file is mapped, unless they have to be rounded to another precision."""

    batch_tokens = CPU_BATCH_TOKENS

    def __init__(self, model: Description, stored: StoredWeights, head: str, precision: str) -> None:
        """`stored` holds the arrays that `checked_weights` gives."""
        self.name, self.stored, config = model.name, stored, model.config
        self.head = families.family_of(config).heads[head]
        self.model = Model(roberta_kernels.load(), stored.arrays, config, families.position_origin(config), threads)
        self.linear = functools.cache(functools.partial(_head_linear, self.model))
        self.is_packed, self._short_batches, self._packing = False, 0, threading.Lock()
        numbers = range(config.num_hidden_layers)
        if precision == "int8" and config.model_type != INT8_TYPE:
            rounded = quantized_layers(self.model, model.end_tokens, portable=False)
            self._pack(self.model.layer(number, weights) for number, weights in zip(numbers, rounded, strict=True))
        elif precision in ("bf16", "int16"):
            self._pack(self.model.layer(number, precision=precision) for number in numbers)
        else:
            self.layers = [self.model.layer(number) for number in numbers]

    def run(
        self, sequences: Sequence[list[int]], token_types: Integers | None, rows: Integers | None, output: Output
    ) -> Floats:
        self._check_files()
        hidden = self.model.embed(sequences, token_types)
        self._pack_if_it_pays(len(hidden))
        states = self.model.encode(self.layers, hidden, list(map(len, sequences)), rows)
        found = states if output == "states" else self._logits(states)
        self._check_files()
        return found

    def _check_files(self) -> None:
        if self.stored.is_overwritten():
            raise changed_model(self.name)

    def _logits(self, states: Floats) -> Floats:
        """The head, on the last states of the tokens that it reads."""
        rows = states
        for step, following in itertools.pairwise([*self.head, None]):
            assert step
            if step.kind == "linear":
                rows = self.model.project(
                    self.linear(step.name), rows, gelu=bool(following and following.name in GELUS)
                )
            elif step.kind == "norm":
                self.model.norm(step.name).apply_in_place(rows)
            elif step.kind == "activation" and step.name not in GELUS:
                rows = ACTIVATIONS[step.name](rows)
        return rows

    def _pack_if_it_pays(self, tokens: int) -> None:
        self._short_batches = self._short_batches + 1 if tokens < SHORT_BATCH_TOKENS else 0
        pays = self._short_batches >= SHORT_BATCHES_BEFORE_PACKING and not self.is_packed
        # One thread packs, and no other waits for it. In a forked process, that thread may be gone.
        if pays and self._packing.acquire(blocking=False):
            self._pack(self.layers)

    def _pack(self, layers: Iterable[Layer]) -> None:
        packed = []
        for layer in layers:
            packed.append(layer.packed(threads()))
            self.stored.release_pages()  # Or the weights would be in memory twice.
        self.layers, self.is_packed = packed, True


def _head_linear(model: Model, name: str) -> Linear:
    if name != DECODER:
        return model.linear(name)
    # The scores over the vocabulary are computed in fp32, also from a table that is stored in int8.
    bias = as_fp32(model.weights[f"{DECODER}.bias"])
    return Linear(model.build, model.rows_of(DECODER, slice(None)), bias)
