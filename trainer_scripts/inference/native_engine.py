"""The engine that runs a checkpoint on NumPy and the compiled kernels, with neither torch nor Transformers."""

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import roberta_kernels
from roberta_kernels.int8 import quantized_layers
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


class NativeEngine:
    """Reads the weights where their file is mapped, unless they have to be rounded to another precision."""

    batch_tokens = CPU_BATCH_TOKENS

    def __init__(self, model: Description, stored: StoredWeights, head: str, precision: str) -> None:
        """`stored` holds the arrays that `checked_weights` gives."""
        self.name, self.head, self.stored, config = model.name, head, stored, model.config
        self.model = Model(roberta_kernels.load(), stored.arrays, config, families.position_origin(config), threads)
        self.linear = functools.cache(self.model.linear)
        self.is_packed, self._short_batches, self._packing = False, 0, threading.Lock()
        numbers = range(config.num_hidden_layers)
        if precision == "int8" and config.model_type != INT8_TYPE:
            rounded = quantized_layers(self.model, model.end_tokens, portable=False)
            self._pack(self.model.layer(number, weights) for number, weights in zip(numbers, rounded, strict=True))
        elif precision == "bf16":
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

        def through(name: str, rows: Floats, gelu: bool = False) -> Floats:
            return self.model.project(self.linear(name), rows, gelu)

        match self.head:
            case "ForSequenceClassification":
                return through("classifier.out_proj", np.tanh(through("classifier.dense", states)))
            case "ForMultipleChoice":
                return through("classifier", np.tanh(through("pooler.dense", states)))
            case "ForTokenClassification":
                return through("classifier", states)
            case "ForQuestionAnswering":
                return through("qa_outputs", states)
        transformed = through("lm_head.dense", states, gelu=True)
        self.model.norm("lm_head.layer_norm").apply_in_place(transformed)
        return self.model.project(self._decoder, transformed)

    @functools.cached_property
    def _decoder(self) -> Any:
        """The scores over the vocabulary are computed in fp32, also from a table that is stored in int8."""
        bias = as_fp32(self.model.weights[f"{DECODER}.bias"])
        return self.model.build.Linear(self.model.rows_of(DECODER, slice(None)), bias)

    def _pack_if_it_pays(self, tokens: int) -> None:
        self._short_batches = self._short_batches + 1 if tokens < SHORT_BATCH_TOKENS else 0
        pays = self._short_batches >= SHORT_BATCHES_BEFORE_PACKING and not self.is_packed
        # One thread packs, and no other waits for it. In a forked process, that thread may be gone.
        if pays and self._packing.acquire(blocking=False):
            self._pack(self.layers)

    def _pack(self, layers: Iterable[Any]) -> None:
        packed = []
        for layer in layers:
            packed.append(layer.packed(threads()))
            self.stored.release_pages()  # Or the weights would be in memory twice.
        self.layers, self.is_packed = packed, True
