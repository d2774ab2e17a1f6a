"""Choosing the device, the kernels and the precision."""

import logging
import sys

import psutil
import torch

from modeling_roberta_repro.capabilities import cpu_has_bf16
from modeling_roberta_repro.kernels import choose
from modeling_roberta_repro.native import instruction_sets
from tokenization.errors import InputError

from .container import usable_memory

log = logging.getLogger(__name__)


def choose_device(name: str | None) -> torch.device:
    _check_kernel_settings()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    present = ["cpu"]
    if accelerator:
        present += [accelerator.type, *(f"{accelerator.type}:{n}" for n in range(torch.accelerator.device_count()))]
    if str(name) not in present:
        raise InputError(f"`device` {name} is not available to torch here. Choose from: {', '.join(present)}.")
    return torch.device(name)


def _check_kernel_settings() -> None:
    try:
        instruction_sets.allowed()
        choose(torch.device("cpu"))
    except (ValueError, instruction_sets.Unavailable) as error:
        raise InputError(str(error)) from None


def warn_of_missing_kernels(device: torch.device) -> None:
    """On a machine that could have run them."""
    is_wanted = device.type == "cpu" and sys.platform == "linux" and instruction_sets.supported()
    if is_wanted and (reason := why_no_compiled_kernels()):
        log.warning(f"this runs without the compiled kernels, and so more slowly. {reason}")


def why_no_compiled_kernels() -> str:
    """With the remedy. Empty if they are there."""
    try:
        instruction_sets.load()
    except instruction_sets.Unavailable as reason:
        return str(reason)
    return ""


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bf16()


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(torch.mps.recommended_max_memory()) if device.type == "mps" else usable_memory()


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return int(torch.mps.driver_allocated_memory())
    return int(psutil.Process().memory_info().rss)


def wait_for(device: torch.device) -> None:
    """Accelerators run behind the program, so timing has to wait for them."""
    if device.type != "cpu":
        torch.accelerator.synchronize()
