"""Choosing torch's device and precision, and measuring its memory."""

import os

import psutil
import torch

import roberta_kernels
from modeling_roberta_repro.kernels import choose
from modeling_roberta_repro.native.processor import cpu_has_bf16
from tokenization.errors import InputError

from .machine import available_cores, memory_limits, why_no_compiled_kernels

MOST_LOADERS = 8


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
    why_no_compiled_kernels()  # It refuses a misspelt cap.
    try:
        choose(torch.device("cpu"))
    except ValueError as error:
        raise InputError(str(error)) from None


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bf16()


def gains_from_int16(device: torch.device) -> bool:
    return choose(device).has_integer_products() and roberta_kernels.gains_from_int16()


def loader_processes(device: torch.device) -> int:
    """How many make batches ahead for each training process. On a CPU, they would only take its cores."""
    cores = min(psutil.cpu_count(logical=False) or 1, available_cores()) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return 0 if device.type == "cpu" else min(max(cores - 1, 1), 2 if device.type == "mps" else MOST_LOADERS)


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
    """Wait until an accelerator has done all that it was given, so that it can be timed."""
    if device.type != "cpu":
        torch.accelerator.synchronize()


def usable_memory() -> int:
    """The machine's memory, or less if a container or a job scheduler has set a limit."""
    return min([int(psutil.virtual_memory().total), *memory_limits()])
