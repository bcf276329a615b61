"""Small values in memory that a process shares with its DataLoader workers."""

import ctypes
import os
import tempfile
import threading
import weakref
from array import array
from contextlib import suppress
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from typing import Any

from captiondb.runtime.arguments import check_seed

_SHUFFLE_SEED, _EPOCH, _HAS_EPOCH, _GENERATION = range(4)
_FIELDS = 4
_SLOTS_PER_PAGE = 1024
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


class _SharedIntegers:
    """A page of them, of 64 bits each. It pickles only for a worker that is being started."""

    def __init__(self, block: Arena) -> None:
        self._block, self.values = block, memoryview(block.buffer).cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedIntegers, (self._block,)


class _SlotAllocator:
    """Hands out slots of a few shared pages, since each mapping costs a file descriptor.

    None is ever taken back: a worker may outlive the reader that its slot was made for.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pages: list[_SharedIntegers] = []
        self.used = _SLOTS_PER_PAGE

    def take(self) -> tuple[_SharedIntegers, int]:
        with self.lock:
            if self.used == _SLOTS_PER_PAGE:
                self.pages.append(_SharedIntegers(shared_block(8 * _SLOTS_PER_PAGE * _FIELDS)))
                self.used = 0
            self.used += 1
            return self.pages[-1], (self.used - 1) * _FIELDS


class SharedEpoch:
    """Processes started with this object see its owner's changes. Other copies are their own.

    A process that changes it, or starts workers, first becomes the owner of a copy. Ranks that
    were started with one reader therefore cannot change each other's order.
    """

    def __init__(self, values: tuple[int, ...] = (0,) * _FIELDS) -> None:
        self._own(values)
        _living.add(self)

    def _own(self, values: Any) -> None:
        page, at = _slots.take()
        page.values[at : at + _FIELDS] = array("q", values)
        self._page, self._at, self._owner = page, at, os.getpid()

    def _values(self) -> tuple[int, ...]:
        return tuple(self._page.values[self._at : self._at + _FIELDS])

    def _adopt(self) -> None:
        if self._owner != os.getpid():
            self._own(self._values())

    def _set(self, field: int, value: int) -> None:
        self._adopt()
        self._page.values[self._at + field] = value

    @property
    def shuffle_seed(self) -> int:
        return int(self._page.values[self._at + _SHUFFLE_SEED])

    @shuffle_seed.setter
    def shuffle_seed(self, seed: int) -> None:
        self._set(_SHUFFLE_SEED, seed)

    @property
    def epoch(self) -> int | None:
        return (
            int(self._page.values[self._at + _EPOCH])
            if self._page.values[self._at + _HAS_EPOCH]
            else None
        )

    def set_epoch(self, epoch: int) -> None:
        for field, value in ((_SHUFFLE_SEED, epoch), (_EPOCH, epoch), (_HAS_EPOCH, 1)):
            self._set(field, value)

    @property
    def generation(self) -> int:
        """Counts the changes that workers cannot see, so that they can tell they are stale."""
        return int(self._page.values[self._at + _GENERATION])

    def next_generation(self) -> int:
        self._set(_GENERATION, self.generation + 1)
        return self.generation

    def copy(self) -> "SharedEpoch":
        return SharedEpoch(self._values())

    def __reduce__(self) -> tuple[Any, ...]:
        if get_spawning_popen() is None:
            return SharedEpoch, (self._values(),)
        self._adopt()
        return _attach, (self._page, self._at, self._owner)


def _attach(page: _SharedIntegers, at: int, owner: int) -> SharedEpoch:
    shared = SharedEpoch.__new__(SharedEpoch)
    shared._page, shared._at, shared._owner = page, at, owner
    _living.add(shared)
    return shared


class HasEpoch:
    """What a reader and a mix have in common. A copy has an epoch of its own."""

    _shared: SharedEpoch

    def set_shuffle_seed(self, seed: int) -> None:
        """Change the order only. Running DataLoader workers see it."""
        self._shared.shuffle_seed = check_seed("shuffle_seed", seed)

    def set_epoch(self, epoch: int) -> None:
        """Set the shuffle seed, and key augmentation by it. Running DataLoader workers see it."""
        self._shared.set_epoch(check_seed("epoch", epoch))

    def __captiondb_epoch__(self) -> SharedEpoch:
        """For training. A dunder, as it is no part of a reader's public interface."""
        return self._shared

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _shared=self._shared.copy())
        return twin


class Once:
    """Tells the first asker from the rest, among a process and its workers."""

    def __init__(self, slot: tuple[_SharedIntegers, int] | None = None) -> None:
        self._slot = slot or _slots.take()

    def first(self) -> bool:
        page, at = self._slot
        if page.values[at]:
            return False
        with _slots.lock:
            asked, page.values[at] = page.values[at], 1
        return not asked

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, (None if get_spawning_popen() is None else self._slot,)


_slots = _SlotAllocator()
_living: "weakref.WeakSet[SharedEpoch]" = weakref.WeakSet()


def _before_fork() -> None:
    for shared in list(_living):
        shared._adopt()


def _in_child() -> None:
    _slots.lock, _slots.used = threading.Lock(), _SLOTS_PER_PAGE


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
