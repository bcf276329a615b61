"""How much memory buffers may take. A container that passes its limit is killed without a word."""

from contextlib import suppress

from captiondb.runtime.cores import own_cgroups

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
