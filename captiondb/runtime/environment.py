"""What this machine offers: cores, memory and optional packages.

A cluster's scheduler or a container may allow fewer cores than the host has, and a container that
passes its limit of memory is killed without a word.
"""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from captiondb.errors import CaptionDBError

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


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
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                root = CGROUPS / controller if controllers else CGROUPS
                yield from (root / folder for folder in (group, *group.parents))


def _quota_of(folder: Path) -> float | None:
    """Version 2 has both numbers in one file. No limit is "max" there, and -1 in version 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            return quota / period if quota > 0 else None
    return None


THREAD_BYTES = 128 << 20  # about what a thread needs for a large photograph, and those in its queue

_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # of version 2, and of 1
_SHARE = 4  # One kind of buffer may take this part. The rest is the program's.


def memory_limit() -> int | None:
    """In bytes, of the container or the scheduler's job."""
    limits = []
    for folder in own_cgroups("memory"):
        for name in _LIMITS:
            with suppress(OSError, ValueError):  # No limit is "max".
                limits.append(int((folder / name).read_text()))
    return min(limits, default=None)


def fitting(count: int, size: int) -> int:
    """How many of `count` buffers or threads, of `size` bytes each, to use. At least one."""
    limit = memory_limit()
    return count if limit is None else min(count, max(limit // _SHARE // size, 1))


def require(module: str, extra: str) -> Any:
    """The module, or an error that gives the command which installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise CaptionDBError(
            f"{module.partition('.')[0]} is needed here and cannot be imported ({error}). "
            f'In a clone of captiondb, run: pip install ".[{extra}]"'
        ) from None


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause the garbage collector while many objects are made that hold no cycles.

    It would otherwise take them for old ones, and walk the whole heap again and again.
    """
    if was_enabled := gc.isenabled():  # Otherwise another thread may be about to start it again.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
