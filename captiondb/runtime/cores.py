"""How many cores a process may use, under a cluster's scheduler or in a container."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Those that this process may run on, or fewer if its container has a quota."""
    return min(allowed_cores(), cpu_quota() or allowed_cores())


def allowed_cores() -> int:
    """A job on a cluster is often confined to a few of the host's cores."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_quota() -> int | None:
    """The cores' worth of time that all processes of the container share, rounded up."""
    quotas = [quota for folder in own_cgroups("cpu") if (quota := _quota_of(folder))]
    return math.ceil(min(quotas)) if quotas else None


def own_cgroups(controller: str) -> Iterator[Path]:
    """Any group above a process limits it too. A container may see its own group as the root."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                root = _CGROUPS / controller if controllers else _CGROUPS
                yield from (root / folder for folder in (group, *group.parents))


def _quota_of(folder: Path) -> float | None:
    """Version 2 has both numbers in one file. No limit is "max" there, and -1 in version 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            return quota / period if quota > 0 else None
    return None
