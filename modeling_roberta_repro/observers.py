"""Finding code of the user's inside the model. It expects stock's shapes, and would misread any others."""

from torch import nn

from .frozen_linear import FrozenLinear
from .layers import (
    AddAndNorm,
    Attention,
    Embeddings,
    Encoder,
    EncoderLayer,
    Intermediate,
    LanguageModelHead,
    SelfAttention,
)

_OURS = (Embeddings, Encoder, EncoderLayer, Attention, SelfAttention, AddAndNorm, Intermediate, LanguageModelHead)
_TORCHS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.Identity, nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
# The `forward` of each module that takes any shapes. As it was at import, so that a patched class is noticed too.
_KNOWN: dict[type, object] = {kind: kind.forward for kind in (*_OURS, *_TORCHS, *_CONTAINERS)}
_FEED_FORWARD = EncoderLayer.feed_forward_chunk
# The modules of these libraries treat each token by itself: activations, and LoRA.
_BY_TOKEN = ("transformers.activations", "peft.tuners.lora.layer")


def could_see_shapes(*parts: nn.Module | None) -> bool:
    """Whether any of these modules, or any inside them, is hooked, patched or of a kind that is not known here.

    This runs for each call of a model, so it reads the modules' dictionaries directly.
    """
    everywhere = nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    if everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks:
        return True
    waiting = [part for part in parts if part is not None]
    for module in waiting:
        own, kind = module.__dict__, type(module)
        if _KNOWN.get(kind) is not kind.forward and not _treats_tokens_alone(module):
            return True
        if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
            return True
        if "forward" in own or (kind is EncoderLayer and _has_other_feed_forward(module)):
            return True
        # Words are looked up before the padding is removed, so NEFTune's hook and the like cost nothing.
        if children := own["_modules"]:
            waiting += [child for name, child in children.items() if child is not None and name != "word_embeddings"]
    return False


def _treats_tokens_alone(module: nn.Module) -> bool:
    return isinstance(module, FrozenLinear) or type(module).__module__ in _BY_TOKEN


def _has_other_feed_forward(layer: nn.Module) -> bool:
    return getattr(layer.feed_forward_chunk, "__func__", None) is not _FEED_FORWARD
