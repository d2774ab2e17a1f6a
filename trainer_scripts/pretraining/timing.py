"""How long a step takes here, for `minutes` and `dry_run`."""

import statistics
import time
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from ..hardware import memory_in_use, wait_for
from ..runs.division import Division
from ..runs.processes import Processes
from .data import MaskedBlocks, RowPadder

FEWEST_TRIALS, MOST_TRIALS, ENOUGH_SECONDS = 3, 40, 4.0


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    memory_bytes: int


def time_step(
    model: PreTrainedModel,
    items: MaskedBlocks,
    pad: RowPadder,
    division: Division,
    dtype: torch.dtype,
    processes: Processes,
) -> Timing:
    """Time single micro-batches and updates, since one whole step of 8,192 sequences can take hours.

    The learning rate is zero, so the weights stay as they are.
    """
    device = model.device
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)
    passes: list[float] = []
    updates: list[float] = []
    memory = 0
    for trial in range(MOST_TRIALS):
        started = time.perf_counter()
        rows = [items[trial * division.micro_batch + row] for row in range(division.micro_batch)]
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(**{name: x.to(device) for name, x in pad(rows).items()}).loss
        memory = max(memory, memory_in_use(device))
        loss.backward()
        wait_for(device)
        passes.append(time.perf_counter() - started)

        for parameter in model.parameters():
            if processes.count > 1 and parameter.grad is not None:
                torch.distributed.all_reduce(parameter.grad)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        memory = max(memory, memory_in_use(device))
        optimizer.zero_grad(set_to_none=division.accumulation == 1)
        wait_for(device)
        updates.append(time.perf_counter() - started - passes[-1])
        if processes.sum([len(passes) >= FEWEST_TRIALS and sum(passes) > ENOUGH_SECONDS])[0]:
            break
    optimizer.zero_grad()
    # The first trial also pays for warming up.
    seconds = division.accumulation * statistics.median(passes[1:]) + statistics.median(updates[1:])
    return processes.on_first(lambda: Timing(seconds, memory))
