"""Our model and stock's as contenders. Ours is imported only when asked for: the peers' environment lacks it."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from .worker import OFFICIAL, Batch, Run


def encoder(device: str, precision: str, threads: int, ours: bool = False, frozen: bool = False, **config: int) -> Run:
    torch.set_num_threads(threads)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = _model_class("Model", ours).from_pretrained(OFFICIAL, add_pooling_layer=False, dtype=dtype, **config)
    model.to(device)
    if frozen:
        model.freeze_for_inference(precision)

    @torch.inference_mode()
    def run(batch: Batch) -> Tensor:
        states = model(**_tensors(batch, device)).last_hidden_state
        _wait_for(device)
        return states

    return run


class Step:
    """Forward with dropout, backward and fused AdamW."""

    def __init__(
        self,
        device: str,
        precision: str,
        threads: int,
        head: str,
        size: str,
        ours: bool = False,
        compiled: bool = False,
    ) -> None:
        torch.set_num_threads(threads)
        self.device, self.bf16 = torch.device(device), precision == "bf16"
        self.products: Callable[[], AbstractContextManager[None]] = nullcontext
        if ours and precision == "int16":  # Stock has none, and runs in fp32.
            self.products = importlib.import_module("modeling_roberta_repro.native").int16_products
        self.model = _starting_model(head, size, ours).to(device)
        # Blocks all have one shape, which compiles best as a constant. Padded pairs do not.
        self.forward = torch.compile(self.model, dynamic=head != "ForMaskedLM") if compiled else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def __call__(self, batch: Batch) -> None:
        self.model.train()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16), self.products():
            loss = self.forward(**_tensors(batch, self.device)).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        _wait_for(self.device)

    @torch.no_grad()
    def loss(self, batch: Batch) -> float:
        """In fp32, whatever the steps are in, so that it shows whether the weights agree."""
        return float(self.model.eval()(**_tensors(batch, self.device)).loss)


def _starting_model(head: str, size: str, ours: bool) -> PreTrainedModel:
    from modeling_roberta_repro.configuration import SIZES, RobertaReproConfig

    torch.manual_seed(0)
    if head == "ForMaskedLM":
        fields = {name: x for name, x in RobertaReproConfig(**SIZES[size]).to_dict().items() if name != "model_type"}
        stock = _model_class(head, False)(transformers.RobertaConfig(**fields))
    else:
        stock = _model_class(head, False).from_pretrained(OFFICIAL)
    if not ours:
        return stock
    model = _model_class(head, True)(RobertaReproConfig(**SIZES[size]))
    model.load_state_dict(stock.state_dict())
    return model


def _model_class(head: str, ours: bool) -> type[PreTrainedModel]:
    if ours:
        return getattr(importlib.import_module("modeling_roberta_repro"), f"RobertaRepro{head}")
    return getattr(transformers, f"Roberta{head}")


def _tensors(batch: Batch, device: str | torch.device) -> dict[str, Tensor]:
    """A mask that hides nothing is left out, which lets stock take its unmasked kernel."""
    used = {name: x for name, x in batch.items() if name != "attention_mask" or not x.all()}
    return {name: torch.from_numpy(x).to(device) for name, x in used.items()}


def _wait_for(device: str | torch.device) -> None:
    if torch.device(device).type != "cpu":
        torch.accelerator.synchronize()
