"""Questions that a fast path asks first: is this call being traced, and is this module hooked or replaced?"""

from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn import functional
from transformers.activations import GELUActivation

Module = TypeVar("Module", bound=nn.Module)


def is_tracing() -> bool:
    """Whether torch is recording or transforming this call, so values cannot steer the code."""
    transforms_active = getattr(torch._C, "_are_functorch_transforms_active", bool)
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or bool(transforms_active())


def has_values(tensor: Tensor) -> bool:
    """Whether the program may look at this tensor's values."""
    if is_tracing() or tensor.is_meta or isinstance(tensor, FakeTensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def is_on_host(tensor: Tensor) -> bool:
    """Whether looking at a tensor's values is free. An accelerator would first have to finish all its work."""
    return tensor.is_cpu


def is_hooked(module: nn.Module) -> bool:
    """Whether someone would notice if `module` were not called, or were called on fewer rows."""
    everywhere = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
        or "forward" in vars(module)  # How Accelerate attaches offloading.
    )


def is_plain(module: nn.Module, kind: type[Module]) -> TypeGuard[Module]:
    """Whether a kernel may stand in for `module`: it is no subclass of `kind`, no wrapper, and is not hooked."""
    return type(module) is kind and not is_hooked(module)


def is_plain_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether this is a bare `nn.Linear`: no LoRA wrapper, quantised or sharded weight, parametrisation or hook."""
    return is_plain(module, nn.Linear) and type(module.weight) is nn.Parameter and module.bias is not None


def is_exact_gelu(activation: Any) -> bool:
    return is_plain(activation, GELUActivation) and activation.act is functional.gelu
