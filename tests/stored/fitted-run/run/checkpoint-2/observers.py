"""Finding a user's code inside the model. Such code expects stock's shapes, so the model keeps the padding for it."""

from types import MethodType

from torch import nn
from transformers import PreTrainedModel

from .frozen_linear import FrozenLinear
from .layers import (
    AddAndNorm,
    Attention,
    ClassificationHead,
    Embeddings,
    Encoder,
    EncoderLayer,
    Intermediate,
    LanguageModelHead,
    Pooler,
    SelfAttention,
)
from .stock_shapes import custom_attention
from .unpadding import Shapes

_OURS = (Embeddings, Encoder, EncoderLayer, Attention, SelfAttention, AddAndNorm, Intermediate, LanguageModelHead)
_TORCHS = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.Identity, nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
# The `forward` of each module that takes any shapes. As it was at import, so that a patched class is noticed too.
_KNOWN: dict[type, object] = {kind: kind.forward for kind in (*_OURS, *_TORCHS, *_CONTAINERS)}
_READ_FIRST_TOKEN = (Pooler.forward, ClassificationHead.forward)
_FEED_FORWARD = EncoderLayer.feed_forward_chunk
# The modules of these libraries treat each token by itself: activations, and LoRA.
_BY_TOKEN = ("transformers.activations", "peft.tuners.lora.layer")


def choose_shapes(model: PreTrainedModel, head: nn.Module | None = None) -> Shapes:
    """The fastest shapes that no hook or module in `model`, or in its classification `head`, would misread."""
    base, config = model.base_model, model.config
    if not getattr(config, "padding_free", True) or custom_attention(config) is not None:
        return "stock"
    if has_foreign_code(base.embeddings, base.encoder, getattr(model, "lm_head", None)):
        return "stock"
    # A user's own pooler or head may read every position, the padding too.
    readers = (head, getattr(base, "pooler", None))
    return "flat" if all(reader is None or reads_first_token(reader) for reader in readers) else "flat with padding"


def reads_first_token(reader: nn.Module) -> bool:
    """Whether this is our pooler or classification head, which read nothing but the first column."""
    reader = getattr(reader, "original_module", reader)  # PEFT wraps a head that it trains.
    forward = getattr(reader, "_old_forward", reader.forward)  # Accelerate wraps that of a module that it places.
    return _function_of(forward) in _READ_FIRST_TOKEN


def has_foreign_code(*parts: nn.Module | None) -> bool:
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
        if "forward" in own or (kind is EncoderLayer and has_other_feed_forward(module)):
            return True
        # Words are looked up before the padding is removed, so NEFTune's hook and the like cost nothing.
        if children := own["_modules"]:
            waiting += [child for name, child in children.items() if child is not None and name != "word_embeddings"]
    return False


def _treats_tokens_alone(module: nn.Module) -> bool:
    return isinstance(module, FrozenLinear) or type(module).__module__ in _BY_TOKEN


def has_other_feed_forward(layer: nn.Module) -> bool:
    return _function_of(layer.feed_forward_chunk) is not _FEED_FORWARD


def _function_of(method: object) -> object:
    # Under `torch.compile`, `getattr(method, "__func__", None)` is always None.
    return method.__func__ if isinstance(method, MethodType) else None
