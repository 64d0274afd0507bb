"""The cores and memory that this process may really use, inside a container or out."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, capped by affinity and by the cgroup's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if words and words[0].isdigit():
            # Rounded down: a thread that is throttled makes all the others wait for it.
            limits.append(max(1, math.floor(int(words[0]) / int(words[1]))))
    return min(limits)


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes of physical memory, capped by the cgroup's limit."""
    limits = [int(psutil.virtual_memory().total)]
    for group in _cgroups(root, "memory"):
        words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if words and words[0].isdigit():
            limits.append(int(words[0]))
    return min(limits)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and their ancestors, whose limits bind it too (cgroup v1 and v2)."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
