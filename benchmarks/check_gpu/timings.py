"""Ours against eager and compiled stock, in turns, on the same batches."""

import copy
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
import torch
from transformers import PreTrainedModel

from .models import DTYPES, Batch, autocast, random_batch, twins

Run = Callable[[Batch], object]
BATCHES = 8


def pretraining(device: torch.device, precision: str, size: str, rows: int, compiled: bool) -> dict[str, float]:
    """Blocks of whole sentences are nearly full, but not quite. A step has dropout, and ends with fused AdamW."""

    def stepper(model: PreTrainedModel, forward: Callable[..., object]) -> Run:
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)

        def step(batch: Batch) -> None:
            with autocast(device, precision):
                output = forward(**batch)
            output["loss"].backward()  # type: ignore[index]
            optimizer.step()
            optimizer.zero_grad()

        return step

    ours, stock = twins("ForMaskedLM", size, device)
    runs = {"ours": stepper(ours, ours), "stock": stepper(stock, stock)}
    if compiled:
        runs["stock, compiled"] = stepper(own := copy.deepcopy(stock), torch.compile(own, dynamic=False))
    lengths = np.random.default_rng(0).integers(480, 513, (BATCHES, rows - 1))
    return _tokens_a_second(runs, [random_batch("ForMaskedLM", [512, *row], device) for row in lengths], device)


def inference(device: torch.device, precision: str, size: str, rows: int, compiled: bool) -> dict[str, float]:
    """Lengths are log-normal, as those of sentences and short paragraphs are."""
    ours, stock = (model.eval().to(DTYPES[precision]) for model in twins("Model", size, device))
    models = {"ours": ours.freeze_for_inference("bf16") if precision == "bf16" else ours, "stock": stock}
    if compiled:
        models["stock, compiled"] = torch.compile(stock, dynamic=True)
    runs = {name: torch.no_grad()(lambda batch, model=model: model(**batch)) for name, model in models.items()}
    lengths = np.random.default_rng(0).lognormal(np.log(40), 0.7, (BATCHES, rows)).clip(3, 512).astype(int)
    return _tokens_a_second(runs, [random_batch("Model", row.tolist(), device) for row in lengths], device)


def _tokens_a_second(runs: Mapping[str, Run], batches: list[Batch], device: torch.device) -> dict[str, float]:
    """The median of five rounds, after one that warms up and compiles."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(6):
        for name in reversed(list(runs)) if number % 2 else runs:
            started = time.perf_counter()
            for batch in batches:
                runs[name](batch)
            if device.type != "cpu":
                torch.accelerator.synchronize()
            seconds[name].append(time.perf_counter() - started)
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
    return {name: tokens / statistics.median(times[1:]) for name, times in seconds.items()}
