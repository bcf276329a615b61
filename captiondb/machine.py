"""What this process may use of the machine."""

import os


def usable_cores() -> int:
    """A job on a cluster is often confined to a few of the host's cores."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
