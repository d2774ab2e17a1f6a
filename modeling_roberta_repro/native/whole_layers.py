"""Encoder layers as the kernels read them, unless someone could tell that their modules were not called."""

from typing import Any

import torch
from torch import Tensor, nn

from roberta_kernels.layers import Layer
from roberta_kernels.library import Build

from ..inspection import is_exact_gelu, is_hooked, is_plain
from ..layers import AddAndNorm, Attention, EncoderLayer, Intermediate, SelfAttention
from ..observers import has_other_feed_forward
from . import operators
from .frozen import NativeLinear
from .operators import Unsupported

_KINDS = (EncoderLayer, Attention, SelfAttention, AddAndNorm, Intermediate, NativeLinear)
# As they were at import, so that a patched class is noticed too.
_FORWARDS: dict[type, object] = {
    kind: kind.forward for kind in (*_KINDS, nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity)
}


def as_kernel_layer(build: Build, layer: nn.Module, dtype: torch.dtype) -> Any:
    """A layer's weights for the kernels. Raises `Unsupported` if its modules have to be called.

    `dtype` is for weights that are not frozen.
    """
    try:
        return _as_kernel_layer(build, layer, dtype)
    except KeyError as name:
        raise Unsupported(f"{name} is no longer a module.") from None


def _as_kernel_layer(build: Build, layer: Any, dtype: torch.dtype) -> Any:
    parts = _parts(layer, EncoderLayer)
    attention, intermediate = _parts(parts["attention"], Attention), _parts(parts["intermediate"], Intermediate)
    own, expansion, activation = attention["self"], intermediate["dense"], intermediate["intermediate_act_fn"]
    projections = _parts(own, SelfAttention)
    if own.training and projections["dropout"].p:
        raise Unsupported("Dropout is on.")
    if own.is_causal or own.extra_scaling() is not None or has_other_feed_forward(layer):
        raise Unsupported("The layer was changed.")
    gelu_is_fused = type(expansion) is NativeLinear and expansion.gelu
    if not (is_plain(activation, nn.Identity) if gelu_is_fused else is_exact_gelu(activation)):
        raise Unsupported("The activation is not GELU.")
    names = ("joined",) if "joined" in projections else ("query", "key", "value")
    weights = [_weights(build, projections[name], dtype) for name in names]
    return operators.call(
        Layer,
        sum(part.outputs for part in weights) // (3 * own.attention_head_size),
        weights,
        *_add_and_norm(build, attention["output"], dtype),
        _weights(build, expansion, dtype),
        *_add_and_norm(build, parts["output"], dtype),
    )


def check_is_plain(module: nn.Module, kind: type[nn.Module]) -> None:
    if not is_plain(module, kind) or kind.forward is not _FORWARDS[kind]:
        raise Unsupported(f"A {kind.__name__} is hooked, patched or replaced.")


def check_needs_no_gradient(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        raise Unsupported("A gradient is wanted.")


def _add_and_norm(build: Build, block: nn.Module, dtype: torch.dtype) -> tuple[Any, Any]:
    parts = _parts(block, AddAndNorm)
    weights, norm, dropout = _weights(build, parts["dense"], dtype), parts["LayerNorm"], parts["dropout"]
    check_is_plain(norm, nn.LayerNorm)
    check_is_plain(dropout, nn.Dropout)
    if dropout.training and dropout.p:
        raise Unsupported("Dropout is on.")
    check_needs_no_gradient(*norm._parameters.values())
    return weights, operators.norm(build, norm, weights.outputs)


def _weights(build: Build, linear: Any, dtype: torch.dtype) -> Any:
    if type(linear) is NativeLinear and not is_hooked(linear):
        return linear.weights
    check_is_plain(linear, nn.Linear)
    weight, bias = linear.weight, linear.bias
    check_needs_no_gradient(weight, bias)
    if weight.dtype != dtype and not torch.is_autocast_enabled("cpu"):
        raise Unsupported("The types differ, which is for torch to report.")
    return operators.linear(build, dtype, weight, bias)


def _parts(module: nn.Module, kind: type[nn.Module]) -> dict[str, Any]:
    """The children of a plain module. Reading them as attributes would take a twentieth of a short call."""
    check_is_plain(module, kind)
    return module._modules
