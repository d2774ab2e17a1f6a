"""Dividing a batch among processes and micro-batches."""

import math
import os
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from tokenization.errors import InputError

from ..hardware import total_memory

# A CPU gains nothing from more tokens at once.
MOST_TOKENS = {"cpu": 4096}
MOST_ACCELERATOR_TOKENS = 65_536
MEMORY_SHARE = 0.6
# Weights, gradients, Adam's two moments and a working copy, all in fp32.
BYTES_A_PARAMETER = 20
# For each attention score. Without a fused kernel for training, as on MPS, torch keeps the softmax, the dropout's
# mask and their product.
SCORE_BYTES = {"cpu": 1, "cuda": 1}
STORED_SCORE_BYTES = 12


@dataclass(frozen=True)
class Division:
    processes: int
    accumulation: int
    micro_batch: int

    @property
    def slots(self) -> int:
        return self.processes * self.accumulation * self.micro_batch


def divide(batch_size: int, processes: int, most_rows: int, accumulation: int | None = None) -> Division:
    """The fewest, most even micro-batches of at most `most_rows`, unless their number is given."""
    share = math.ceil(batch_size / processes)
    accumulation = accumulation or math.ceil(share / most_rows)
    return Division(processes, accumulation, math.ceil(share / accumulation))


def divide_evenly(batch_size: int, processes: int, most_rows: int, accumulation: int | None) -> Division:
    """Equal micro-batches, without which the question-answering loss would not be the batch's mean."""
    if batch_size % (processes * (accumulation or 1)):
        raise InputError(
            f"`batch_size` {batch_size} cannot be split evenly over {processes} process(es) and {accumulation or 1} "
            f"accumulation step(s). Make it a multiple of {processes * (accumulation or 1)}."
        )
    share = batch_size // processes
    accumulation = accumulation or next(n for n in range(math.ceil(share / most_rows), share + 1) if share % n == 0)
    return Division(processes, accumulation, share // accumulation)


def rows_that_fit(model: PreTrainedModel, max_length: int, device: torch.device) -> int:
    """From total memory, not free memory, so that the same machine always divides a batch the same way."""
    config = model.config
    memory = MEMORY_SHARE * total_memory(device)
    if device.type == "cpu":
        memory /= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    scores = config.num_attention_heads * max_length * SCORE_BYTES.get(device.type, STORED_SCORE_BYTES)
    layer_bytes = 4 * (12 * config.hidden_size + 2 * config.intermediate_size) + scores
    logit_bytes = 0.15 * 4 * 4 * config.vocab_size
    tokens = (memory - BYTES_A_PARAMETER * model.num_parameters()) / (
        config.num_hidden_layers * layer_bytes + logit_bytes
    )
    return max(1, int(min(tokens, MOST_TOKENS.get(device.type, MOST_ACCELERATOR_TOKENS)) // max_length))
