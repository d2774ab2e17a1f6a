"""What the processor can do, and when a fast path has to step aside."""

import functools
import os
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
    """Whether looking at its values is free. An accelerator first has to finish all that it was given."""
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
    """False for LoRA wrappers, quantised or sharded weights, parametrisations and hooks."""
    return is_plain(module, nn.Linear) and type(module.weight) is nn.Parameter and module.bias is not None


def is_exact_gelu(activation: Any) -> bool:
    return is_plain(activation, GELUActivation) and activation.act is functional.gelu


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matrix product of this CPU tensor runs."""
    if torch.is_autocast_enabled("cpu") and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype("cpu")
    return tensor.dtype


def cpu_has_bf16() -> bool:
    """Whether the processor multiplies bf16 natively. Emulating it is slower than fp32."""
    features = cpu_features()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return native and _onednn_is_unrestricted()


def cpu_has_amx() -> bool:
    return bool(cpu_features().get("amx_bf16"))


def cpu_has_avx512() -> bool:
    return bool(cpu_features().get("avx512_f")) and _onednn_is_unrestricted()


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def onednn_beats_blas() -> bool:
    """Whether oneDNN multiplies fp32 faster than torch's default, MKL, which leaves AMD's AVX-512 unused."""
    return "AMD" in str(cpu_features().get("cpu_name")) and cpu_has_avx512()


@functools.cache
def cpu_features() -> dict[str, object]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def _onednn_is_unrestricted() -> bool:
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    held_back = limit.upper().startswith(("SSE", "AVX2")) or limit.upper() == "AVX"
    return has_onednn() and not held_back
