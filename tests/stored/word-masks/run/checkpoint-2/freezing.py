"""Turning a model into one that only runs, and runs faster."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .batch import Batch, Inputs
from .capabilities import is_exact_gelu, is_plain_linear
from .configuration import longest_sequence
from .frozen_linear import Evening, FrozenLinear, refuse_frozen
from .kernels import choose
from .shapes import lay_out

# The type of the hidden states.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.float32}
SAMPLE_LENGTHS = (16, 48, 192)


def is_frozen(model: nn.Module) -> bool:
    return any(isinstance(module, FrozenLinear) for module in model.modules())


def check_can_freeze(precision: str, device: torch.device) -> None:
    if precision not in DTYPES:
        raise ValueError(f"precision is {precision!r}. Choose from: {', '.join(DTYPES)}.")
    if precision == "int8" and device.type != "cpu":
        raise ValueError(f"int8 runs on a CPU alone, and the device is {device}. Use bf16, or the CPU.")
    if precision == "int8" and not choose(device).has_int8():
        raise ValueError("int8 has no path on this processor: it needs x86-64, with our kernels or oneDNN. Use fp32.")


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
    evenings = _evenings(model.base_model) if precision == "int8" else itertools.repeat((None, None))
    for layer, (for_attention, for_intermediate) in zip(encoder.layer, evenings, strict=False):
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


def _evenings(encoder: PreTrainedModel) -> Iterator[tuple[Evening, Evening]]:
    """For the two parts of each layer that read normalised states.

    A layer is run only when its turn has come, so that the fp32 weights need not all be in memory together.
    """
    ids, mask = _sample(encoder)
    batch = Batch(Inputs(ids, mask, None, None, None), {}, encoder.config.pad_token_id)
    layout, read = lay_out(batch, explicit=False), list[Tensor]()
    hidden = layout.tokens.gather(encoder.embeddings(ids))
    for layer in encoder.encoder.layer:
        with layer.intermediate.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
            before, hidden = hidden, layer(hidden, layout)
        yield Evening.of(before), Evening.of(read.pop())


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
