"""A local file while it is read: open, locked against edits, and watched for being overwritten.

No lock stops `cp new.lmdb train.lmdb`, and the new file's values pass their checksums.
"""

import fcntl
import os
import stat
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_intdigest

from captiondb.errors import CaptionDBError
from captiondb.fs.locks import try_lock
from captiondb.runtime.messages import size_text
from captiondb.store.base import NotADataset, read_failure
from captiondb.store.tree import LocalTree, is_lmdb

_START = 1 << 17  # bytes: LMDB's commits, and the first values
_TICK = 50_000_000  # nanoseconds, within which two writes may leave the same time

_OTHER_FILES = {
    b"\xff\xd8\xff": "a JPEG image",
    b"\x89PNG": "a PNG image",
    b"PK": "a zip archive",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1": "a Parquet file",
    b"SQLite": "an SQLite database",
    b"version https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` fetches",
    b"{": "JSON",
    b"[": "JSON",
    b"<": "an HTML or XML page",
}


class Busy(CaptionDBError):
    """A writer holds the file."""


class Watch:
    """Tells whether a file still has the content that it had. Any thread may ask.

    A file's times change before its bytes do, so asking after a read vouches for that read. They
    also change for `touch`, `chmod` or a rename, and then the content decides: its size, its
    fingerprint, and its start, which a copy writes first.
    """

    def __init__(self, descriptor: int, fingerprint: str | None = None) -> None:
        """`fingerprint` is None if the file has none, and may be set once it is known."""
        status = os.fstat(descriptor)
        self.size, self.fingerprint = status.st_size, fingerprint
        self._start, self._stamp = _start_of(descriptor), _settled(status)
        self._overwritten = False

    def is_unchanged(self, descriptor: int) -> bool:
        """Once it is False, it stays so. Raises `OSError`."""
        status = os.fstat(descriptor)
        if self._stamp != (status.st_size, status.st_mtime_ns, status.st_ctime_ns):
            stamp = _settled(status)
            if status.st_size != self.size or not self._has_content(descriptor):
                self._overwritten = True
            self._stamp = stamp
        return not self._overwritten

    def _has_content(self, descriptor: int) -> bool:
        if _start_of(descriptor) != self._start:
            return False
        if self.fingerprint is None:
            return True
        header = LocalTree(descriptor).header() or {}
        return header.get("fingerprint") == self.fingerprint


def _start_of(descriptor: int) -> int:
    return xxh3_64_intdigest(os.pread(descriptor, _START, 0))


def _settled(status: os.stat_result) -> tuple[int, int, int] | None:
    """None while another write might leave it as it is."""
    if abs(time.time_ns() - status.st_ctime_ns) < _TICK:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _LockedFile:
    """A descriptor that all of a process's readers of one file share. It closes with the last."""

    def __init__(self, name: str, descriptor: int) -> None:
        if not try_lock(descriptor, fcntl.LOCK_SH):
            raise Busy(f"{name} is being written. Wait until that writer has finished.")
        self.watch = Watch(descriptor)
        self.descriptor = os.dup(descriptor)
        release = weakref.finalize(self, _release, self.descriptor, os.getpid())
        release.atexit = False  # Daemon threads may still be reading.


_locked: "weakref.WeakValueDictionary[tuple[int, int], _LockedFile]" = weakref.WeakValueDictionary()
_listeners: list[Callable[[], None]] = []


def on_close(listener: Callable[[], None]) -> None:
    """Have it called, on any thread, whenever this process has let go of a file that it opened."""
    _listeners.append(listener)


def _release(descriptor: int, opener: int) -> None:
    os.close(descriptor)  # Never LOCK_UN: a forked process shares the lock.
    if opener == os.getpid():
        for listener in _listeners:
            listener()


def _lock(name: str) -> _LockedFile:
    descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe would block.
    try:
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            holds_lmdb = (Path(name) / "data.mdb").exists()
            inside = ", with an LMDB file in it named data.mdb" if holds_lmdb else ""
            raise _not_a_dataset(name, f"a folder{inside}")
        if not stat.S_ISREG(status.st_mode):
            raise _not_a_dataset(name, "a pipe or a device")
        check_is_lmdb(name, os.pread(descriptor, 32, 0))
        identity = status.st_dev, status.st_ino
        file = _locked.get(identity)
        with suppress(OSError):  # A server gives a removed file's number to a later one.
            if file and file.watch.is_unchanged(file.descriptor):
                return file
        file = _locked[identity] = _LockedFile(name, descriptor)
        return file
    finally:
        os.close(descriptor)


class Handle:
    """An open LMDB file, which cannot be edited until its last handle is dropped."""

    def __init__(self, name: str) -> None:
        try:
            self._file = _lock(name)
        except FileNotFoundError:
            raise does_not_exist(name) from None
        except OSError as error:
            raise CaptionDBError(
                f"{name} cannot be opened: {error.strerror}. Check the path and its permissions."
            ) from None
        self.name, self.descriptor, self.watch = name, self._file.descriptor, self._file.watch
        self.size, self.tree = self.watch.size, LocalTree(self.descriptor)

    def check(self) -> None:
        """Raises unless the file is as it was opened."""
        try:
            if self.watch.is_unchanged(self.descriptor):
                return
            size = os.fstat(self.descriptor).st_size
        except OSError as error:
            raise read_failure(self.name, error) from None
        if size < min(self.tree.extent, LocalTree(self.descriptor).extent):
            raise cut_short(self.name, size, self.tree.extent)
        raise CaptionDBError(
            f"{self.name} was overwritten while it was open. Make a new reader. To replace a "
            "dataset that is in use, copy to another name and then `mv` that over it."
        )


def check_is_lmdb(name: str, start: bytes) -> None:
    """Say what the file is instead, by its first bytes."""
    if not is_lmdb(start):
        kinds = (kind for signature, kind in _OTHER_FILES.items() if start.startswith(signature))
        unknown = f"not an LMDB file, and starts with {start!r}" if start else "an empty file"
        raise _not_a_dataset(name, next(kinds, unknown))


def _not_a_dataset(name: str, found: str) -> CaptionDBError:
    return NotADataset(
        f"{name} is not a packed dataset: it is {found}. Give a file made by `captiondb pack`."
    )


def does_not_exist(name: str) -> CaptionDBError:
    return CaptionDBError(
        f"{name} does not exist. Check the path, or make it with `captiondb pack`."
    )


def cut_short(name: str, size: int, needed: int) -> CaptionDBError:
    return CaptionDBError(
        f"{name} is cut short: {size_text(size)} of {size_text(needed)}. Copy or download it again."
    )
