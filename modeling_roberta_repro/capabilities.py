"""What the processor can do, and when a fast path has to step aside."""

import functools
import os

import torch
from torch import Tensor, nn

FEW_ROWS = 256


def is_tracing() -> bool:
    """Whether torch is recording or transforming this call, so values cannot steer the code."""
    transforms_active = getattr(torch._C, "_are_functorch_transforms_active", bool)
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or bool(transforms_active())


def is_eager_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_tracing()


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


def is_plain_linear(module: nn.Module) -> bool:
    """False for LoRA wrappers, quantised or sharded weights, parametrisations and hooks."""
    return (
        type(module) is nn.Linear
        and type(module.weight) is nn.Parameter
        and module.bias is not None
        and not is_hooked(module)
    )


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matrix product of this CPU tensor runs."""
    if torch.is_autocast_enabled("cpu") and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype("cpu")
    return tensor.dtype


def cpu_has_bf16() -> bool:
    """Whether the processor multiplies bf16 natively. Emulating it is slower than fp32."""
    features = _cpu_features()
    native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return native and _onednn_is_unrestricted()


def cpu_has_amx() -> bool:
    return bool(_cpu_features().get("amx_bf16"))


def cpu_has_avx512() -> bool:
    return bool(_cpu_features().get("avx512_f")) and _onednn_is_unrestricted()


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def onednn_beats_blas(rows: int, transposed: bool) -> bool:
    """Whether oneDNN multiplies fp32 faster than torch's default, MKL, which is tuned for Intel's processors.

    On AMD's, MKL leaves AVX-512 unused. With AVX2 alone oneDNN wins clearly on few `rows`, unless it has to copy
    a `transposed` operand. On many it gains about a tenth, and rounds more than MKL does.
    """
    features = _cpu_features()
    if "AMD" not in str(features.get("cpu_name")):
        return False
    return cpu_has_avx512() or (rows <= FEW_ROWS and not transposed and bool(features.get("avx2")) and has_onednn())


@functools.cache
def _cpu_features() -> dict[str, object]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def _onednn_is_unrestricted() -> bool:
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or ""
    held_back = limit.upper().startswith(("SSE", "AVX2")) or limit.upper() == "AVX"
    return has_onednn() and not held_back
