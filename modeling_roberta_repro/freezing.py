"""Turning a model into one that only runs, and runs faster.

Shapes: T = tokens, I = a layer's input width.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .capabilities import cpu_has_bf16, has_onednn, is_hooked, is_plain_linear
from .configuration import longest_sequence
from .frozen_linear import FrozenLinear, PackedLinear, refuse_frozen
from .int8_linear import Int8Linear, largest_int8_weight

# The type of the hidden states.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.float32}
SAMPLE_LENGTHS = (16, 48, 192)

Evenings = dict[nn.Module, tuple[Tensor, Tensor]]


def is_frozen(model: nn.Module) -> bool:
    return any(isinstance(module, FrozenLinear) for module in model.modules())


def check_can_freeze(precision: str, device: torch.device) -> None:
    if precision not in DTYPES:
        raise ValueError(f"precision is {precision!r}. Choose from: {', '.join(DTYPES)}.")
    if precision == "int8" and device.type != "cpu":
        raise ValueError(f"int8 runs on a CPU alone, and the device is {device}. Use bf16, or the CPU.")
    if precision == "int8" and not (has_onednn() and largest_int8_weight()):
        raise ValueError("int8 needs torch's oneDNN, which is switched off or does not work here. Use fp32.")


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
    evenings = _evenings(model.base_model) if precision == "int8" else None
    for layer in encoder.layer:
        attention, intermediate = layer.attention.self, layer.intermediate
        attention.joined = _frozen([attention.query, attention.key, attention.value], evenings)
        del attention.query, attention.key, attention.value
        gelu = model.config.hidden_act == "gelu" and not is_hooked(intermediate.intermediate_act_fn)
        intermediate.dense = _frozen([intermediate.dense], evenings, gelu)
        if gelu:
            intermediate.intermediate_act_fn = nn.Identity()
        for block in (layer.attention.output, layer.output):
            block.dense = _frozen([block.dense], evenings)
    model.eval()


def _frozen(linears: Sequence[nn.Linear], evenings: Evenings | None, gelu: bool = False) -> FrozenLinear:
    weight, bias = torch.cat([each.weight for each in linears]), torch.cat([each.bias for each in linears])
    if evenings is None:
        return PackedLinear(weight, bias, gelu)
    # Attention, which reads the joined layer, is twice as fast in native bf16, and that rounds far less than int8.
    dtype = torch.bfloat16 if len(linears) > 1 and cpu_has_bf16() else torch.float32
    return Int8Linear(weight, bias, evenings.get(linears[0]), gelu, dtype)


def _evenings(encoder: PreTrainedModel) -> Evenings:
    """For each layer that reads normalised states: its features' centres, and how much to shrink each."""
    found: Evenings = {}

    def measure(linear: nn.Module, inputs: tuple[Any, ...]) -> None:
        rows = inputs[0].float()  # [T, I]
        centre = rows.mean(0)
        reach = (rows - centre).abs().amax(0)
        # The root shares a large feature evenly between the input and the weights.
        found[linear] = centre, (reach / reach.median()).nan_to_num(1.0, 1.0).clamp(min=1).sqrt()

    readers = [x for layer in encoder.encoder.layer for x in (layer.attention.self.query, layer.intermediate.dense)]
    hooks = [reader.register_forward_pre_hook(measure) for reader in readers]
    try:
        encoder(*_sample(encoder))
    finally:
        for hook in hooks:
            hook.remove()
    return found


def _sample(encoder: PreTrainedModel) -> tuple[Tensor, Tensor]:
    """Ids and a mask. The large features belong to the weights, not to the text, so random tokens show them."""
    config, generator = encoder.config, torch.Generator().manual_seed(0)
    lengths = torch.tensor(SAMPLE_LENGTHS, device="cpu").clamp(max=longest_sequence(config))
    mask = torch.arange(int(lengths.max()), device="cpu") < lengths[:, None]
    # Low ids are the frequent tokens, so this is close to Zipf's law.
    ids = (torch.rand(mask.shape, generator=generator, device="cpu") * math.log(config.vocab_size / 4)).exp() * 4
    ids = ids.long().clamp(max=config.vocab_size - 1)
    ids[:, 0], ids[range(len(ids)), lengths - 1] = config.bos_token_id or 0, config.eos_token_id or 0
    return ids, mask
