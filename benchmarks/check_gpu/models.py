"""Our model and stock's with the same random weights, and random batches for them."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

import modeling_roberta_repro
from modeling_roberta_repro.configuration import SIZES

Batch = dict[str, Tensor]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PAD = 1


def twins(head: str, size: str, device: torch.device, **fields: Any) -> tuple[PreTrainedModel, PreTrainedModel]:
    torch.manual_seed(0)
    config = modeling_roberta_repro.RobertaReproConfig(**SIZES[size], **fields)
    shared = {name: value for name, value in config.to_dict().items() if name != "model_type"}
    with device:
        ours = getattr(modeling_roberta_repro, f"RobertaRepro{head}")(config)
        stock = getattr(transformers, f"Roberta{head}")(transformers.RobertaConfig(**shared))
    stock.load_state_dict(ours.state_dict())
    return ours, stock


def random_batch(head: str, lengths: Sequence[int], device: torch.device) -> Batch:
    """With the labels that `head` takes."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(4, 1000, real.shape).masked_fill(~real, PAD)
    batch = {"input_ids": ids, "attention_mask": real.long()}
    if head == "ForMultipleChoice":
        batch = {name: x.unflatten(0, (-1, 2)) for name, x in batch.items()}
    if head == "ForMaskedLM":
        batch["labels"] = ids.masked_fill(~real | (torch.rand(real.shape) > 0.15), -100)
    elif head == "ForTokenClassification":
        batch["labels"] = (ids % 2).masked_fill(~real, -100)
    elif head in ("ForSequenceClassification", "ForMultipleChoice"):
        batch["labels"] = torch.arange(len(batch["input_ids"])) % 2
    return {name: x.to(device) for name, x in batch.items()}


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32")
