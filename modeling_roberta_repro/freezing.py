"""Turning a model into one that only runs, and runs faster."""

import itertools
import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from .families import position_origin
from .frozen_linear import FrozenLinear, refuse_frozen
from .inspection import is_exact_gelu, is_plain_linear
from .kernels import FORCED_SET, choose, lay_out
from .unpadding import Batch, Inputs

# The type of the hidden states.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int16": torch.float32, "int8": torch.float32}


def is_frozen(model: nn.Module) -> bool:
    return any(isinstance(module, FrozenLinear) for module in model.modules())


def check_can_freeze(precision: str, device: torch.device) -> None:
    if precision not in DTYPES:
        raise ValueError(f"precision is {precision!r}. Choose from: {', '.join(DTYPES)}.")
    if precision.startswith("int") and device.type != "cpu":
        raise ValueError(f"{precision} runs on a CPU alone, and the device is {device}. Use bf16, or the CPU.")
    if precision.startswith("int") and not choose(device).has_integer_products():
        remedy = f", or unset {FORCED_SET}" if os.environ.get(FORCED_SET) else ""
        raise ValueError(f"{precision} is not available here. It needs our compiled kernels. Use fp32{remedy}.")


@torch.no_grad()
def freeze(model: PreTrainedModel, precision: str) -> None:
    """Replace the encoder's linear layers. Every check comes first, so a refused model is left as it was."""
    if is_frozen(model):
        refuse_frozen("be frozen again")
    check_can_freeze(precision, model.device)
    encoder = model.base_model.encoder
    for name, module in encoder.named_modules():
        if name.endswith((".query", ".key", ".value", ".dense")) and not is_plain_linear(module):
            raise ValueError(
                f"encoder.{name} is wrapped, hooked or quantised, and freezing would drop that. Remove hooks, and "
                "merge adapters with merge_and_unload(), first."
            )
    model.eval().requires_grad_(False).to(DTYPES[precision])
    kernels = choose(model.device)
    samples: Iterator[tuple[Tensor | None, Tensor | None]] = itertools.repeat((None, None))
    if precision == "int8":
        samples = _layers_inputs(model.base_model, kernels.int8_sample(model.config))
    for layer, (for_attention, for_intermediate) in zip(encoder.layer, samples, strict=False):
        attention, intermediate = layer.attention.self, layer.intermediate
        projections = [attention.query, attention.key, attention.value]
        attention.joined = kernels.freeze(projections, precision, for_attention, gelu=False)
        del attention.query, attention.key, attention.value
        gelu = is_exact_gelu(intermediate.intermediate_act_fn)
        intermediate.dense = kernels.freeze([intermediate.dense], precision, for_intermediate, gelu)
        if gelu:
            intermediate.intermediate_act_fn = nn.Identity()
        for block in (layer.attention.output, layer.output):
            block.dense = kernels.freeze([block.dense], precision, None, gelu=False)
    model.eval()


def _layers_inputs(encoder: PreTrainedModel, sample: list[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each layer, its two inputs that are normalised states: attention's and the feed-forward's.

    A layer is run only when its turn has come, so that the fp32 weights need not all be in memory together.
    """
    padded = pad_sequence([torch.tensor(ids, device="cpu") for ids in sample], batch_first=True, padding_value=-1)
    ids, mask = padded.clamp(min=0), padded >= 0
    batch = Batch(Inputs(ids, mask, None, None, None), {}, position_origin(encoder.config), "flat")
    layout, read = lay_out(batch, forms_attention_maps=False), list[Tensor]()
    hidden = layout.tokens.gather(encoder.embeddings(ids))
    for layer in encoder.encoder.layer:
        with layer.intermediate.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
            before, hidden = hidden, layer(hidden, layout=layout)
        yield before, read.pop()
