"""The engine that runs our Transformers model, on any device that torch has."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from modeling_roberta_repro.freezing import DTYPES, check_can_freeze
from tokenization.errors import InputError

from ..arrays import Floats
from ..checkpoints.config import INT8_TYPE
from ..checkpoints.description import Description
from ..checkpoints.loading import load_model, load_widened
from ..hardware import choose_device
from ..isolation import quiet
from ..machine import warn_of_missing_kernels
from .engine import Integers, Output, batch_tokens


class TorchEngine:
    """Runs a model that is frozen for inference, or one that is being trained and is to be scored."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper has this.
        self.name, self.batch_tokens = self.model.name_or_path, batch_tokens(self.model.device.type)

    @classmethod
    def load(cls, stored: Description, head: str, device: str, precision: str) -> Self:
        """Load a model with this head, and freeze it."""
        warn_of_missing_kernels(device)
        name, config = stored.name, stored.config
        with quiet():
            if config.model_type == INT8_TYPE:
                model, precision = load_widened(name, config, head), "fp32"
            else:
                options = {"add_pooling_layer": False} if head == "Model" else {}
                model = load_model(name, head, dtype=DTYPES[precision], padding_free=True, **options)
        if precision == "int8":
            model.config.bos_token_id, model.config.eos_token_id = stored.end_tokens
        return cls(model.to(device).freeze_for_inference(precision))

    @torch.inference_mode()
    def run(
        self, sequences: Sequence[list[int]], token_types: Integers | None, rows: Integers | None, output: Output
    ) -> Floats:
        states = self.model.base_model.encode_sequences(sequences, token_types, rows)
        found: Tensor = states if output == "states" else self.model.logits_of(states)
        return found.float().cpu().numpy()


def device_for(name: str | None, precision: str) -> torch.device:
    """The device to load a model on. A precision that it cannot run is refused before any weight is read."""
    device = choose_device(name)
    try:
        check_can_freeze(precision, device)
    except ValueError as error:
        raise InputError(f"`precision` {error}") from None
    return device
