"""Where new files are built. A file takes its final name only when it is whole."""

import errno
import fcntl
import os
import resource
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import lmdb

from captiondb.errors import CaptionDBError
from captiondb.fs import atomic
from captiondb.fs.atomic import PARTIAL
from captiondb.fs.local import LocalPath
from captiondb.fs.locks import is_at, lock_for_writing, try_lock, unlock
from captiondb.fs.path import AnyPath, PathLike
from captiondb.fs.urls import is_remote
from captiondb.runtime.text import size_text
from captiondb.store.manifest import is_shard
from captiondb.store.read.opening import is_dataset


class Staging:
    """The locked file at `partial`, which may hold what a stopped writer left."""

    def __init__(self, output: PathLike, *, replace: bool, name: str | None = None) -> None:
        """`name` is the user's output, if this file is only on its way there."""
        path = os.fsdecode(output)
        self.name, self._replace = name or path, replace
        if not path or path.endswith(os.sep):
            raise CaptionDBError(f"'{path}' is no file's name. Give one, such as train.lmdb.")
        # A link to a bigger disk stays a link.
        self._target = Path(os.path.realpath(path))
        self.check_target()
        self.partial = self._target.with_name(self._target.name + PARTIAL)
        try:
            self._target.parent.mkdir(parents=True, exist_ok=True)
            self.descriptor = self._lock()
        except OSError as error:
            raise write_failure(self.name, error) from None

    def check_target(self) -> None:
        if not os.path.lexists(self._target):
            return
        if self._target.is_dir() or not is_dataset(self._target):
            raise not_a_dataset(self.name, is_folder=self._target.is_dir())
        check_may_replace(LocalPath(self._target), self.name, self._replace)

    def _lock(self) -> int:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        return lock_for_writing(
            lambda: os.open(self.partial, flags, 0o666), self.partial, self.name, "pack"
        )

    def is_empty(self) -> bool:
        return os.fstat(self.descriptor).st_size == 0

    def empty(self) -> None:
        os.ftruncate(self.descriptor, 0)

    def publish(self) -> None:
        os.fsync(self.descriptor)
        self.check_target()  # Something may have appeared there in the hours since.
        atomic.publish(self.partial, self._target)
        self._unlock()

    def discard(self, *, keep: bool) -> None:
        if self.descriptor >= 0:
            if not keep and is_at(self.descriptor, self.partial):
                self.partial.unlink()
            self._unlock()

    def _unlock(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        unlock(descriptor)


def check_may_replace(file: AnyPath, name: str, replace: bool) -> None:
    """`file` is a dataset."""
    if is_shard(file):
        raise CaptionDBError(
            f"{name} is part of a sharded dataset, so it is never overwritten. Choose another "
            "name, or replace the whole folder with --shard-size."
        )
    if not replace:
        raise already_exists(name)


def already_exists(name: str) -> CaptionDBError:
    return CaptionDBError(
        f"{name} already exists. Choose another name, or replace it with --overwrite (for "
        "LmdbWriter, mode='w')."
    )


def not_a_dataset(name: str, *, is_folder: bool) -> CaptionDBError:
    if is_folder:
        return CaptionDBError(
            f"{name} already exists and is a folder, which a file never replaces. Choose another "
            "name, or write shards there with --shard-size."
        )
    return CaptionDBError(
        f"{name} already exists and is not a readable dataset, so it is never overwritten. Choose "
        "another name, or remove it yourself."
    )


@contextmanager
def writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise write_failure(name, error) from None


def write_failure(name: str, error: Exception) -> CaptionDBError:
    """LMDB reports a short write as an input/output error, whatever cut it short."""
    reason = str(getattr(error, "strerror", None) or error)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    disk = f"the disk of TMPDIR, {tempfile.gettempdir()}," if is_remote(name) else "the disk"

    def says(*codes: int) -> bool:  # LMDB's errors have the system's words, and not its numbers.
        return any(os.strerror(code) in reason for code in codes)

    if isinstance(error, lmdb.MemoryError):
        cause = "memory ran out. Free some, or raise `ulimit -v`"
    elif says(errno.EDQUOT):
        cause = f"your quota on {disk} is used up. Make room"
    elif isinstance(error, lmdb.MapFullError) or says(errno.ENOSPC):
        cause = f"{disk} is full, or the change too large. Make room"
    elif limit != resource.RLIM_INFINITY and says(errno.EFBIG, errno.EIO):
        cause = f"files are limited to {size_text(limit)}. Raise `ulimit -f`"
    elif says(errno.EIO):
        cause = f"a write was cut short, so {disk} is full, over its quota or failing. Make room"
    else:
        cause = f"{reason}. Check its folder and permissions"
    return CaptionDBError(f"{name} could not be written: {cause}, and run it again.")


def scratch_root() -> Path:
    """This user's folder in `TMPDIR`."""
    folder = Path(tempfile.gettempdir()) / f"captiondb-{os.getuid()}"
    with writing(str(folder)):
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise CaptionDBError(f"{folder} is another user's. Set TMPDIR to a folder of your own.")
    return folder


class Scratch:
    """A new folder in `parent`, locked while in use. Making one removes killed writers'."""

    def __init__(self, parent: Path) -> None:
        # A shared disk may keep each machine's locks apart.
        prefix = f"shards@{socket.gethostname()}@"
        parent.mkdir(parents=True, exist_ok=True)
        while True:
            self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            if (descriptor := _locked(self.path)) is not None:
                break  # Or else another writer is removing it just now.
        self._descriptor = descriptor
        if _take(self.path):  # This file system has no locks, so nothing tells what is in use.
            return
        for other in parent.iterdir():
            if other.name.startswith(prefix):
                with suppress(OSError):  # another user's
                    _take(other, remove=True)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        if self._descriptor >= 0:
            descriptor, self._descriptor = self._descriptor, -1
            unlock(descriptor)


def _locked(folder: Path) -> int | None:
    with suppress(FileNotFoundError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        if try_lock(descriptor, fcntl.LOCK_EX) and is_at(descriptor, folder):
            return descriptor
        os.close(descriptor)
    return None


def _take(folder: Path, *, remove: bool = False) -> bool:
    """Whether no writer holds it."""
    if (descriptor := _locked(folder)) is None:
        return False
    if remove:
        shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)
    return True
