"""What this machine offers a process, found without torch: cores, memory limits, kernels and perhaps a GPU."""

import functools
import importlib.util
import logging
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import roberta_kernels
from tokenization.errors import InputError

log = logging.getLogger(__name__)

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# What torch has if it is built for a GPU of NVIDIA's or AMD's, and their drivers' device files on Linux.
GPU_LIBRARIES = ("*torch_cuda.*", "*torch_hip.*")
GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def threads() -> int:
    """The threads for one call of the kernels. In a process that has torch, its setting holds for both.

    torch knows nothing of a container's quota, so that caps it.
    """
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "get_num_threads"):
        return default_threads()
    return min([int(torch.get_num_threads()), *_first_quotas()])


def available_cores() -> int:
    """The cores that this process may use, within a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def memory_limits() -> list[int]:
    """Those that a container or a job scheduler has set, in bytes."""
    limits = [*_group_settings("memory.max"), *_group_settings("memory.limit_in_bytes")]
    return [int(limit) for limit in limits if limit.isdigit()]


def may_predict_on_gpu() -> bool:
    """False if torch would surely find no GPU, since importing it to ask takes seconds.

    Also false on a Mac, whose GPU would take longer to start than most jobs take on the kernels.
    """
    if sys.platform == "darwin" or not (torch := importlib.util.find_spec("torch")) or not torch.origin:
        return False
    libraries = Path(torch.origin).with_name("lib")
    if "torch" in sys.modules or any(libraries.glob("*torch_xpu.*")):  # Most desktops have a GPU of Intel's.
        return True
    is_built_for_one = any(any(libraries.glob(pattern)) for pattern in GPU_LIBRARIES)
    has_driver = sys.platform != "linux" or any(Path(file).exists() for file in GPU_DRIVERS)
    return is_built_for_one and has_driver and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def why_no_compiled_kernels() -> str:
    """Why the compiled kernels are missing, with the remedy. It is empty if they are there."""
    try:
        roberta_kernels.allowed()
    except roberta_kernels.Unavailable as misspelt:
        raise InputError(str(misspelt)) from None
    try:
        roberta_kernels.load()
    except roberta_kernels.Unavailable as reason:
        return str(reason)
    return ""


def warn_of_missing_kernels(device_type: str) -> None:
    if device_type == "cpu" and (reason := why_no_compiled_kernels()):
        log.warning(f"this runs without the compiled kernels, and so more slowly. {reason}")


@functools.cache
def default_threads() -> int:
    """As torch chooses: OpenMP's setting, or else one thread for each physical core."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()).isdecimal() and int(asked):
        return int(asked)
    return min(available_cores(), _physical_cores())


def _physical_cores() -> int:
    if sys.platform != "linux":
        import psutil  # It knows nothing of Linux's affinity, and is slow to import there.

        return int(psutil.cpu_count(logical=False) or available_cores())
    files = [Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") for n in os.sched_getaffinity(0)]
    return len({file.read_text() if file.exists() else file for file in files})


def _quotas() -> list[int]:
    """The limits on this process's time, in cores."""
    quotas = [text.split() for text in _group_settings("cpu.max")]
    quotas += map(list, zip(_group_settings("cpu.cfs_quota_us"), _group_settings("cpu.cfs_period_us"), strict=False))
    return [math.ceil(int(time) / int(period)) for time, period in quotas if time.isdigit()]


_first_quotas = functools.cache(_quotas)  # Each call of the kernels asks, and reading files would slow it.


def _group_settings(name: str) -> Iterator[str]:
    """A setting of this process's control group and of those above it, in either version of cgroups."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents):
            if (file := GROUPS / controllers / folder.relative_to("/") / name).exists():
                yield file.read_text().strip()
