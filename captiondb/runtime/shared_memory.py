"""Memory that a process shares with its workers: small values, and large constant arrays."""

import ctypes
import os
import tempfile
import threading
import weakref
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any

import numpy as np
from numpy.typing import NDArray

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


_LEAST_BYTES = 1 << 18  # A smaller array is not worth the file descriptors.


class SharesArrays:
    """Its array attributes reach spawned workers as shared memory. Forked ones share them anyway.

    An array moves there when the first worker starts. Any other pickle holds the values.
    """

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_mapped"}
        if get_spawning_popen() is None:
            return state
        mapped: dict[str, _Mapped] = vars(self).setdefault("_mapped", {})
        for name, value in state.items():
            if name not in mapped and isinstance(value, np.ndarray) and value.nbytes > _LEAST_BYTES:
                mapped[name] = _Mapped(value)
                setattr(self, name, mapped[name].array)
        return state | mapped


class _Mapped:
    """A copy of an array in a mapping of its own, which unpickles as an array of that mapping.

    A `RawArray` would not do: its room is used again once its owner drops it, under any workers.
    """

    def __init__(self, values: NDArray[Any]) -> None:
        self._place = shared_block(values.nbytes), values.dtype, values.shape
        self.array = _array_in(*self._place)
        self.array[...] = values

    def __reduce__(self) -> tuple[Any, ...]:
        return _array_in, self._place


def _array_in(arena: Arena, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    return np.frombuffer(arena.buffer, dtype).reshape(shape)
