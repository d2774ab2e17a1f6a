"""Choosing the device, the kernels and the precision."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

import roberta_kernels
from modeling_roberta_repro.cpu.features import cpu_features, cpu_has_bf16
from modeling_roberta_repro.kernels import choose
from tokenization.errors import InputError

log = logging.getLogger(__name__)

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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
        roberta_kernels.allowed()
        choose(torch.device("cpu"))
    except (ValueError, roberta_kernels.Unavailable) as error:
        raise InputError(str(error)) from None


def warn_of_missing_kernels(device: torch.device) -> None:
    """Warn if the compiled kernels are missing on a machine that could run them."""
    is_wanted = device.type == "cpu" and sys.platform == "linux" and roberta_kernels.supported(cpu_features())
    if is_wanted and (reason := why_no_compiled_kernels()):
        log.warning(f"this runs without the compiled kernels, and so more slowly. {reason}")


def why_no_compiled_kernels() -> str:
    """Why the compiled kernels are missing, with the remedy. It is empty if they are there."""
    try:
        roberta_kernels.load(cpu_features())
    except roberta_kernels.Unavailable as reason:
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
    """Wait until an accelerator has done all that it was given, so that it can be timed."""
    if device.type != "cpu":
        torch.accelerator.synchronize()


def usable_memory() -> int:
    """The machine's memory, or less if a container or a job scheduler has set a limit."""
    return min([int(psutil.virtual_memory().total), *_memory_limits()])


def _memory_limits() -> Iterator[int]:
    """The limits of this process's control group and of those above it, in either version of cgroups."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            file = GROUPS / controllers / folder.relative_to("/") / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)


def available_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    import joblib

    return int(joblib.cpu_count())
