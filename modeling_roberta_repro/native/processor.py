"""What torch can do on this processor that the compiled kernels cannot."""

import functools
import os
import sys

import torch


@functools.cache
def cpu_features() -> dict[str, object]:
    return dict(getattr(torch.cpu, "get_capabilities", dict)())


def cpu_has_bf16() -> bool:
    """Whether the processor multiplies bf16 natively, and torch may use that. Emulating it is slower than fp32."""
    cap = _onednn_cap()
    is_allowed = _has_onednn() and not (cap.startswith(("SSE", "AVX2")) or cap == "AVX")
    return is_allowed and any(cpu_features().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def types_left_to_torch(instruction_set: str) -> set[torch.dtype]:
    """The types whose products torch runs on a matrix unit, and so faster than the kernels' vectors."""
    if sys.platform == "darwin":  # Through Accelerate.
        return {torch.float32}
    has_matrix_unit = (
        cpu_has_bf16() if instruction_set == "neon" else instruction_set.startswith("avx512") and _has_amx()
    )
    return {torch.bfloat16} if has_matrix_unit else set()


def _has_amx() -> bool:
    """Whether the processor has AMX, oneDNN is free to use it, and the system grants it."""
    cap = _onednn_cap()
    is_allowed = _has_onednn() and (cap in ("", "ALL", "DEFAULT") or "AMX" in cap)
    return bool(cpu_features().get("amx_bf16")) and is_allowed and bool(getattr(torch.cpu, "_init_amx", bool)())


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def _onednn_cap() -> str:
    return (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "").upper()
