"""Running a model on many sequences, in batches of a fixed number of tokens."""

from argparse import Namespace
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from modeling_roberta_repro.freezing import DTYPES, check_can_freeze
from tokenization.errors import InputError

from ..checkpoints.loading import load_model
from ..cli.allocator import forget_old_kernels, keep_freed_memory
from ..hardware import choose_device

# On a CPU, larger batches only fall out of the cache.
BATCH_TOKENS = {"cpu": 2048}
ACCELERATOR_BATCH_TOKENS = 32_768

Batch = dict[str, Tensor]


class NotFiniteError(InputError):
    pass


def load_for_inference(options: Namespace, head: str | None = None) -> PreTrainedModel:
    precision = options.precision or "fp32"
    device = choose_device(options.device or ("cpu" if precision == "int8" else None))
    forget_old_kernels()
    try:
        check_can_freeze(precision, device)
    except ValueError as error:
        raise InputError(f"--precision {error}") from None
    model = load_model(options.model, head, dtype=DTYPES[precision], padding_free=True)
    model.to(device).freeze_for_inference(precision)
    keep_freed_memory()
    return model


def batch_tokens(model: PreTrainedModel) -> int:
    return BATCH_TOKENS.get(model.device.type, ACCELERATOR_BATCH_TOKENS)


def padded(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows])


def as_batch(sequences: Sequence[Sequence[int]], pad_token_id: int, device: torch.device | None = None) -> Batch:
    mask = padded([[1] * len(ids) for ids in sequences], 0)
    return {"input_ids": padded(sequences, pad_token_id).to(device), "attention_mask": mask.to(device)}


def checked(outputs: Tensor, model: PreTrainedModel) -> Tensor:
    if not outputs.isfinite().all():
        raise NotFiniteError(
            f"{model.name_or_path} gives NaN or infinity, so its weights are damaged. Train or copy it again."
        )
    return outputs.float().cpu()


@torch.inference_mode()
def run_sequences(
    model: PreTrainedModel, sequences: Sequence[list[int]], forward: Callable[[PreTrainedModel, Batch], Tensor]
) -> list[Tensor]:
    """Each sequence's row of what `forward` returns. They run longest first, so that batches are even."""
    order = sorted(range(len(sequences)), key=lambda number: -len(sequences[number]))
    outputs, start = dict[int, Tensor](), 0
    while start < len(order):
        numbers = order[start : start + max(1, batch_tokens(model) // len(sequences[order[start]]))]
        batch = as_batch([sequences[number] for number in numbers], model.config.pad_token_id, model.device)
        outputs.update(zip(numbers, checked(forward(model, batch), model), strict=True))
        start += len(numbers)
    return [outputs[number] for number in range(len(sequences))]
