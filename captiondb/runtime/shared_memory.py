"""Small values in memory that a process shares with its DataLoader workers."""

import ctypes
import os
import tempfile
import threading
import weakref
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any

_PAGE_INTEGERS = 1 << 14
_MFD_CLOEXEC = 1


def shared_block(size: int) -> Arena:
    """Zeros that forked and spawned workers share. It needs no /dev/shm."""
    descriptor = _nameless_file()
    os.ftruncate(descriptor, size)
    block = Arena(size, descriptor)
    weakref.finalize(block, os.close, descriptor).atexit = False
    return block


def _nameless_file() -> int:
    """In memory where the system allows it, and otherwise in TMPDIR."""
    # Many builds of Python, such as uv's, lack `os.memfd_create` on a system that has it.
    with suppress(AttributeError):
        if (descriptor := int(ctypes.CDLL(None).memfd_create(b"captiondb", _MFD_CLOEXEC))) >= 0:
            return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class SharedIntegers:
    """A few integers of 64 bits in a shared page. It pickles only for a worker being started."""

    def __init__(self, page: Arena, start: int, count: int) -> None:
        self._place = page, start, count
        self.values = memoryview(page.buffer).cast("q")[start : start + count]

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedIntegers, self._place


class _Pages:
    """Hands out parts of a few shared pages, since each mapping costs a file descriptor.

    None is ever taken back: a worker may outlive the reader that its part was made for.
    """

    def __init__(self) -> None:
        self.pages: list[Arena] = []
        self.start_anew()

    def start_anew(self) -> None:
        """A forked child must not hand out the rest of its parent's page."""
        self.lock, self.used = threading.Lock(), _PAGE_INTEGERS

    def take(self, count: int) -> SharedIntegers:
        with self.lock:
            if self.used + count > _PAGE_INTEGERS:
                self.pages.append(shared_block(8 * _PAGE_INTEGERS))
                self.used = 0
            self.used += count
            return SharedIntegers(self.pages[-1], self.used - count, count)


_pages = _Pages()
shared_integers = _pages.take
os.register_at_fork(after_in_child=_pages.start_anew)


class Once:
    """Tells the first asker from the rest, among a process and its workers."""

    def __init__(self, asked: SharedIntegers | None = None) -> None:
        self._asked = asked or shared_integers(1)

    def first(self) -> bool:
        flag = self._asked.values
        if flag[0]:
            return False
        with _pages.lock:
            asked, flag[0] = flag[0], 1
        return not asked

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, (None if get_spawning_popen() is None else self._asked,)
