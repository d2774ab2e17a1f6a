"""Outputs and gradients, ours and stock's, each against stock's in fp64."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from modeling_roberta_repro.pretrained import AUTO_CLASSES

from .models import Batch, autocast, random_batch, twins

HEADS = [name.removeprefix("RobertaRepro") for name in AUTO_CLASSES.values()]
LENGTHS = (3, 140, 64, 1, 37, 200)
# We may be this many times as far off as stock is. Below the floor, the ratio of two errors is chance.
FACTOR, FLOORS = 3, {"fp32": 2e-5, "fp16": 3e-3, "bf16": 2e-2}


@dataclass(frozen=True)
class Agreement:
    what: str
    precision: str
    ours: float
    stock: float

    @property
    def holds(self) -> bool:
        return self.ours <= max(FACTOR * self.stock, FLOORS[self.precision])


def agreements(device: torch.device, precisions: list[str]) -> Iterator[Agreement]:
    for head in HEADS:
        # Large weights, so that attention is far from uniform.
        ours, stock = twins(head, "tiny", device, initializer_range=0.1, vocab_size=1000)
        batch = random_batch(head, LENGTHS, device)
        # On the CPU, since MPS has no fp64.
        exact = _outcome(copy.deepcopy(stock).cpu().double(), {name: x.cpu() for name, x in batch.items()}, "fp32")
        for precision in precisions:
            outcomes = zip(exact, *(_outcome(model, batch, precision) for model in (ours, stock)), strict=True)
            for what, (expected, *got) in zip(("outputs", "gradients"), outcomes, strict=True):
                distances = (float((x - expected).norm() / expected.norm()) for x in got)
                yield Agreement(f"{head}, {what}", precision, *distances)


def _outcome(model: PreTrainedModel, batch: Batch, precision: str) -> tuple[Tensor, Tensor]:
    """The outputs at real tokens, and the gradient of the loss or, where there is none, of those outputs."""
    model.eval().zero_grad()
    with autocast(model.device, precision):
        output = model(**batch)
    values, real = output[int("loss" in output)].cpu().double(), batch["attention_mask"].cpu().bool()
    values = values[real] if values.shape[:2] == real.shape else values
    (output.loss if "loss" in output else values.sin().mean() * 100).backward()
    gradients = [weight.grad.flatten() for _, weight in sorted(model.named_parameters()) if weight.grad is not None]
    return values.detach(), torch.cat(gradients).cpu().double()
