"""Which items a step trains on, and how they are split among processes and micro-batches.

The order depends on the seed alone, so a resumed run starts at its step without reading the earlier ones.
"""

import functools
import hashlib
import itertools
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tokenization.errors import InputError

from ..hardware import total_memory
from ..tasks.shared.encoding import token_types

TrainingRow = dict[str, Any]

# A CPU gains nothing from more tokens at once.
MOST_TOKENS = {"cpu": 4096}
MOST_ACCELERATOR_TOKENS = 65_536
MEMORY_SHARE = 0.6
# Weights, gradients, Adam's two moments and a working copy, all in fp32.
BYTES_PER_PARAMETER = 20
# For each attention score. Without a fused kernel for training, as on MPS, torch keeps the softmax, the dropout's
# mask and their product.
SCORE_BYTES = {"cpu": 1, "cuda": 1}
STORED_SCORE_BYTES = 12


class Items(Protocol):
    def __getitem__(self, item: int) -> TrainingRow | None: ...


class Epochs:
    """`rows` again and again, each time in a new order. An epoch is filled up to `length` from its own start."""

    def __init__(self, rows: list[TrainingRow], length: int, seed: int) -> None:
        self.rows, self.length, self.seed = rows, length, seed

    def __getitem__(self, item: int) -> TrainingRow:
        epoch, place = divmod(item, self.length)
        return self.rows[shuffled(place % len(self.rows), len(self.rows), f"{self.seed} {epoch}")]


class TrainingSteps(torch.utils.data.Dataset[TrainingRow | None]):
    """Endless `items` as `Trainer` reads them: `slots` items a step, in order, from `first_step` on.

    A batch need not divide among processes and micro-batches. The slots left over are empty.
    """

    def __init__(self, items: Items, batch_size: int, slots: int, steps: int, first_step: int) -> None:
        self.items, self.batch_size, self.slots = items, batch_size, slots
        self.steps, self.first_step = steps, first_step

    def __len__(self) -> int:
        return self.steps * self.slots

    def __getitem__(self, index: int) -> TrainingRow | None:
        if os.name == "posix" and torch.utils.data.get_worker_info():
            _outlast_a_stop()  # `Trainer` owns `worker_init_fn`.
        step, slot = divmod(index, self.slots)
        return self.items[(self.first_step + step) * self.batch_size + slot] if slot < self.batch_size else None


@functools.cache
def _outlast_a_stop() -> None:
    """Keep this loader process alive while the run saves, after Ctrl-C or a SIGTERM that is sent to every process."""
    os.setpgid(0, 0)
    if sys.platform == "linux" and (run := multiprocessing.parent_process()):

        def end_when_the_run_says_so() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != run.pid:
                pass
            os._exit(0)

        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=end_when_the_run_says_so, daemon=True).start()


def shuffled(place: int, count: int, key: str) -> int:
    """The element at `place` in a permutation of range(count) that depends on `key`.

    A Feistel network needs no table, which at 160 GB of text would cost every process 640 MB.
    """
    half = max(2, ((count - 1).bit_length() + 1) // 2)
    while True:
        left, right = divmod(place, 1 << half)
        for turn in range(6):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(noise) % (1 << half)
        place = left << half | right
        if place < count:
            return place


@dataclass(frozen=True)
class BatchSplit:
    """How one step's batch is shared out. Each process runs `accumulation` micro-batches."""

    processes: int
    accumulation: int
    micro_batch: int

    @property
    def slots(self) -> int:
        return self.processes * self.accumulation * self.micro_batch


def split_batch(batch_size: int, processes: int, most_rows: int, accumulation: int | None = None) -> BatchSplit:
    """The fewest, most even micro-batches of at most `most_rows`, unless their number is given."""
    share = math.ceil(batch_size / processes)
    accumulation = accumulation or math.ceil(share / most_rows)
    return BatchSplit(processes, accumulation, math.ceil(share / accumulation))


def split_evenly(batch_size: int, processes: int, most_rows: int, accumulation: int | None) -> BatchSplit:
    """Equal micro-batches, without which the question-answering loss would not be the batch's mean."""
    if batch_size % (processes * (accumulation or 1)):
        raise InputError(
            f"`batch_size` {batch_size} cannot be split evenly over {processes} process(es) and {accumulation or 1} "
            f"accumulation step(s). Make it a multiple of {processes * (accumulation or 1)}."
        )
    share = batch_size // processes
    accumulation = accumulation or next(n for n in range(math.ceil(share / most_rows), share + 1) if share % n == 0)
    return BatchSplit(processes, accumulation, share // accumulation)


def rows_that_fit(model: PreTrainedModel, max_length: int, device: torch.device) -> int:
    """The largest micro-batch. It follows from total memory, not free memory, so a machine always splits alike."""
    config = model.config
    memory = MEMORY_SHARE * total_memory(device)
    if device.type == "cpu":
        memory /= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    scores = config.num_attention_heads * max_length * SCORE_BYTES.get(device.type, STORED_SCORE_BYTES)
    layer_bytes = 4 * (12 * config.hidden_size + 2 * config.intermediate_size) + scores
    # The masked 15% of the tokens have logits, of 4 bytes each, and the loss and its gradient take up to 4 copies.
    logit_bytes = 0.15 * 4 * 4 * config.vocab_size
    tokens = (memory - BYTES_PER_PARAMETER * model.num_parameters()) / (
        config.num_hidden_layers * layer_bytes + logit_bytes
    )
    return max(1, int(min(tokens, MOST_TOKENS.get(device.type, MOST_ACCELERATOR_TOKENS)) // max_length))


class Sequences:
    """The token ids of a micro-batch. They are never padded, as the model lays them end to end.

    It is no list, since `Trainer` would search all of that for tensors.
    """

    def __init__(self, ids: list[list[int]], has_token_types: bool) -> None:
        self.ids, self.has_token_types = ids, has_token_types
        self.lengths = list(map(len, ids))

    def as_batch(self) -> dict[str, Any]:
        """`Trainer` counts tokens by `input_ids`."""
        return {"sequences": self, "input_ids": torch.tensor(list(itertools.chain.from_iterable(self.ids)))}

    def starts(self) -> list[int]:
        """Where each sequence starts among all the tokens."""
        return list(itertools.accumulate(self.lengths[:-1], initial=0))

    def states(self, model: PreTrainedModel, rows: list[int] | None = None) -> Tensor:
        """The model's last hidden states [tokens, hidden], of the tokens in `rows` or of all."""
        types = [kind for ids in self.ids for kind in token_types(ids)] if self.has_token_types else None
        states: Tensor = model.base_model.encode_sequences(self.ids, types, rows)
        return states


def let_forward_take_sequences(model: nn.Module, compute: Callable[..., Any]) -> None:
    """Have `forward` hand a batch with `sequences` to `compute`. Autocast and DDP wrap that method and no other."""
    plain = model.forward

    def forward(*args: Any, **inputs: Any) -> Any:
        return compute(**inputs) if "sequences" in inputs else plain(*args, **inputs)

    model.forward = forward
