"""One read-only LMDB environment per file and process, since py-lmdb refuses a second."""

import fcntl
import os
import stat
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import lmdb

from captiondb.errors import CaptionDBError
from captiondb.fs.locks import is_at, try_lock
from captiondb.runtime.text import size_text
from captiondb.store import tree
from captiondb.store.base import NotADataset, StaleFile
from captiondb.store.format import LMDB_MAGIC, TABLES
from captiondb.store.read.watch import Watch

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


def is_lmdb(start: bytes) -> bool:
    """By a file's first bytes."""
    return LMDB_MAGIC in (start[16:20], start[24:28])  # LMDB 0.9 and 1.0


def does_not_exist(name: str) -> CaptionDBError:
    return CaptionDBError(
        f"{name} does not exist. Check the path, or make it with `captiondb pack`."
    )


def cut_short(name: str, size: int, needed: int) -> CaptionDBError:
    return CaptionDBError(
        f"{name} is cut short: {size_text(size)} of {size_text(needed)}. Copy or download it again."
    )


def _overwritten(name: str) -> CaptionDBError:
    return CaptionDBError(
        f"{name} was overwritten while it was open. Make a new reader. To replace a dataset that "
        "is in use, copy to another name and then `mv` that over it."
    )


class Busy(CaptionDBError):
    """A writer holds the file."""


class _SharedEnvironment:
    """A file's environment and lock, which are closed when its last `Handle` goes."""

    def __init__(self, environment: lmdb.Environment, descriptor: int, watch: Watch) -> None:
        self.environment, self.descriptor, self.watch = environment, descriptor, watch
        self.opener = os.getpid()
        self.tables: dict[bytes, Any] = {}
        self.users = 0
        self.needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]


_open: dict[tuple[int, int], _SharedEnvironment] = {}
_lock = threading.RLock()
_listeners: list[Callable[[], None]] = []


def on_close(listener: Callable[[], None]) -> None:
    """Have it called, on any thread, whenever this process has let go of a file."""
    _listeners.append(listener)


def _after_fork() -> None:
    # Closing would wait for reads that the parent's other threads had under way, for ever.
    for shared in _open.values():
        shared.users += 1
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)


class Handle:
    """A share in an open file, which stays locked against edits until the last share is dropped."""

    def __init__(self, name: str) -> None:
        with _lock:
            while (shared := _acquire(name)) is None:
                pass  # The file was replaced just then.
            self.environment, self.descriptor = shared.environment, shared.descriptor
            self._shared, self.watch = shared, shared.watch
            release = weakref.finalize(self, _release, shared)
            release.atexit = False  # Daemon threads may still be reading.
        self._name, self.size = name, os.fstat(self.descriptor).st_size
        if self.size < shared.needed:
            release()
            raise cut_short(name, self.size, shared.needed)

    def check(self) -> None:
        """Raises unless the file is as it was opened."""
        if not self.watch.is_unchanged(self.descriptor):
            size, needed = os.fstat(self.descriptor).st_size, self._shared.needed
            if size < needed and size < tree.extent(lambda at, n: os.pread(self.descriptor, n, at)):
                raise cut_short(self._name, size, needed)
            raise _overwritten(self._name)

    def begin(self) -> Any:
        """A transaction. LMDB maps the file, and a page that is not there kills the process."""
        self.check()
        return self.environment.begin()

    def table(self, name: bytes) -> Any:
        with _lock:
            if name not in self._shared.tables:
                self._shared.tables[name] = self.environment.open_db(name, create=False)
            return self._shared.tables[name]


def _acquire(name: str) -> _SharedEnvironment | None:
    descriptor, kept = _open_lmdb_file(name), False
    try:
        status = os.fstat(descriptor)
        identity = status.st_dev, status.st_ino
        if shared := _open.get(identity):
            with suppress(StaleFile):  # A server gives a removed file's number to a later one.
                if shared.watch.is_unchanged(shared.descriptor):
                    shared.users += 1
                    return shared
            if shared.opener != os.getpid():  # It cannot be closed here, nor opened twice.
                raise CaptionDBError(
                    f"{name} was overwritten after this process's parent opened it. Start again."
                )
            _open.pop(identity).environment.close()
        if not try_lock(descriptor, fcntl.LOCK_SH):
            raise Busy(f"{name} is being written. Wait until that writer has finished.")
        watch, environment = Watch(name, descriptor), _open_environment(name)
        if not is_at(descriptor, name):
            environment.close()
            return None
        shared = _open[identity] = _SharedEnvironment(environment, descriptor, watch)
        shared.users, kept = 1, True
        return shared
    finally:
        if not kept:
            os.close(descriptor)


def _release(shared: _SharedEnvironment) -> None:
    with _lock:
        shared.users -= 1
        if shared.users == 0:
            for identity in [identity for identity, one in list(_open.items()) if one is shared]:
                del _open[identity]
            shared.environment.close()
            os.close(shared.descriptor)  # Never LOCK_UN: a forked process shares the lock.
    if shared.users == 0:
        for listener in _listeners:
            listener()


def _open_environment(name: str) -> lmdb.Environment:
    try:
        return lmdb.open(
            os.fsencode(name),
            subdir=False,
            readonly=True,
            lock=False,
            readahead=False,
            max_dbs=len(TABLES),
        )
    except lmdb.Error as error:
        if "already open" in str(error):
            problem = "is already open through lmdb.open in this process. Close that first."
        else:
            problem = f"is cut short or damaged ({error}). Copy or download it again."
        raise CaptionDBError(f"{name} {problem}") from None


def _open_lmdb_file(name: str) -> int:
    try:
        descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe would block.
    except FileNotFoundError:
        raise does_not_exist(name) from None
    except OSError as error:
        raise CaptionDBError(
            f"{name} cannot be opened: {error.strerror}. Check the path and its permissions."
        ) from None
    try:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISDIR(mode):
            holds_lmdb = (Path(name) / "data.mdb").exists()
            inside = ", with an LMDB file in it named data.mdb" if holds_lmdb else ""
            raise _not_a_dataset(name, f"a folder{inside}")
        if not stat.S_ISREG(mode):
            raise _not_a_dataset(name, "a pipe or a device")
        check_is_lmdb(name, os.pread(descriptor, 32, 0))
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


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
