"""The limit on memory that a container or a job scheduler has set, and that psutil does not see."""

from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_memory() -> int:
    return min([int(psutil.virtual_memory().total), *_memory_limits()])


def _memory_limits() -> Iterator[int]:
    """Those of this process's control group and of the groups above it, in either version of the interface."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            file = GROUPS / controllers / folder.relative_to("/") / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                yield int(limit)
