"""`Trainer`, with our held-out measure and a count of the tokens that it trains on."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..runs.trainer import GuardedTrainer
from .validation import HeldOut


class PretrainingTrainer(GuardedTrainer):
    def __init__(self, held_out: HeldOut, **options: Any) -> None:
        super().__init__(eval_dataset=held_out.rows, **options)
        self.held_out = held_out
        self.tokens: Tensor | int = 0
        self.seconds = 0.0

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        self.step_started = time.perf_counter()
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        self.tokens += inputs["attention_mask"].sum()  # Reading it now would make a GPU wait.
        return super().training_step(model, inputs, num_items_in_batch)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.seconds += time.perf_counter() - self.step_started
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self.step_started = time.perf_counter()

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        masked_loss = self.held_out.masked_loss(self.model, self.args.per_device_eval_batch_size, self.processes)
        metrics = {
            "eval_loss": masked_loss,
            "eval_masked_loss": masked_loss,
            "eval_unigram_loss": self.held_out.unigram_loss,
        }
        if self.seconds:
            metrics["tokens_per_second"] = self.processes.sum([int(self.tokens)])[0] / self.seconds
        return self.report(metrics)
