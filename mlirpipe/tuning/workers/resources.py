"""The cores and memory that this process may use: the machine's, or less in a container.

Neither a process's affinity nor /proc/meminfo shows the limits of its control groups.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePath

import psutil

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""For cgroup v2 and v1: the limit, the usage, and the part of that which is idle page cache."""


def cores() -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        match _words(group, "cpu.max") or _words(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # With no limit, it is "max" or "-1".
                counts.append(max(1, int(quota) // int(period)))
    return min(counts)


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    left = (limit - used for limit, used in _memory_limits())
    return min([psutil.virtual_memory().available, *left])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and the bytes of it that are in use."""
    for group in _groups("memory"):
        for limit_file, usage_file, idle_key in _MEMORY_FILES:
            match _words(group, limit_file, usage_file):
                case [limit, usage] if limit.isdigit():
                    words = _words(group, "memory.stat")
                    idle = words[words.index(idle_key) + 1] if idle_key in words else 0
                    yield int(limit), int(usage) - int(idle)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, whose limits all apply."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # v2 names none.
                root, path = _MOUNT / (controllers and controller), PurePath(name.lstrip("/"))
                yield from (root / each for each in (path, *path.parents))


def _words(group: Path, *files: str) -> list[str]:
    try:
        return [word for name in files for word in (group / name).read_text().split()]
    except OSError:
        return []
