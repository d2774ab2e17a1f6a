"""What the processor can do, and what torch is allowed to use of it."""

import functools
import os

import torch
from torch import Tensor


@functools.cache
def cpu_features() -> dict[str, object]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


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
    """Whether AMX can be used: the processor has it, the system grants it, and oneDNN is free to use it."""
    cap = _onednn_cap()
    is_allowed = has_onednn() and (cap in ("", "ALL", "DEFAULT") or "AMX" in cap)
    return bool(cpu_features().get("amx_bf16")) and is_allowed and _system_grants_amx()


@functools.cache
def _system_grants_amx() -> bool:
    return bool(getattr(torch.cpu, "_init_amx", bool)())


def cpu_has_avx512() -> bool:
    return bool(cpu_features().get("avx512_f")) and _onednn_is_unrestricted()


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def onednn_beats_blas() -> bool:
    """Whether oneDNN multiplies fp32 faster than torch's default, MKL, which leaves AMD's AVX-512 unused."""
    return "AMD" in str(cpu_features().get("cpu_name")) and cpu_has_avx512()


def _onednn_is_unrestricted() -> bool:
    cap = _onednn_cap()
    return has_onednn() and not (cap.startswith(("SSE", "AVX2")) or cap == "AVX")


def _onednn_cap() -> str:
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "").upper()
