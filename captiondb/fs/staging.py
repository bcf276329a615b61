"""Output that is whole or absent: it is built in a locked folder, and then moved into place.

Datasets, shards and exports are all written through `staged`. The folder lies beside a target on a
disk, so that publishing is a rename, and in `TMPDIR` for a target at a URL.
"""

import errno
import os
import resource
import shutil
import socket
import stat
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from xxhash import xxh3_64_hexdigest

from captiondb.errors import CaptionDBError
from captiondb.fs.local import partial_name, sync
from captiondb.fs.locks import Locked, WriteLock, is_being_written
from captiondb.fs.path import IN_FLIGHT, PARTIAL, UNFINISHED, AnyPath
from captiondb.fs.transfers import unlink_all
from captiondb.fs.urls import is_remote
from captiondb.runtime.messages import size_text
from captiondb.runtime.threads import Threads

Shape = Literal["file", "folder", "series"]

# They are hidden, so that a stage inside a folder of images is not read as part of that source.
_LOCK, _BUILT = ".lock", ".new"
_WAITING_BYTES = 256 << 20  # of files that are finished and not yet uploaded, beyond the newest


class InTheWay(Exception):
    """The file of this name exists, and is not to be replaced."""


def staged(
    target: AnyPath,
    shape: Shape = "file",
    *,
    name: str,
    writer: str = "pack",
    resumable: bool = False,
) -> "Stage":
    """Lock a place in which to build `target`. Build it at `path`, publish it, and always `close`.

    Args:
        target: Where the output is to appear.
        shape: A `file`, a `folder`, or a `series` of files in the target's parent.
        name: What messages call the output.
        writer: What they call this writer, when they refuse a second one.
        resumable: Whether the same target gets the same stage again, with what was kept in it.
    """
    kind = _DiskStage if target.local else _UrlStage
    with writing(name):
        return kind(target, shape, name, writer, resumable)


class Stage(ABC):
    """A locked folder, `root`, in which the target is built at `path`.

    `had_leftover` says whether a stopped writer had left it. `size` counts the bytes that
    `publish_new` has published.
    """

    def __init__(
        self, target: AnyPath, shape: Shape, name: str, writer: str, resumable: bool
    ) -> None:
        self._target, self._shape, self.name = target, shape, name
        self.root, self._folder = self._places(resumable)
        self._built = self.root / _BUILT  # Whatever is made in it goes into `_folder`.
        self.path = self._built if self._folder == target else self._built / target.name
        self.size = 0
        try:
            was_file = self._remove_file_in_the_way()
            self._lock = self._take_lock()
        except Locked:
            raise CaptionDBError(
                f"{name} is being written by another {writer}. Wait for it, or stop it."
            ) from None
        self.had_leftover = was_file or self._built.exists()
        try:
            if not resumable:
                self._clear()
            (self.path if shape == "folder" else self._built).mkdir(parents=True, exist_ok=True)
            self._begin()
        except BaseException:
            self.close(keep=resumable and self.had_leftover)
            raise

    @abstractmethod
    def _places(self, resumable: bool) -> tuple[Path, AnyPath]:
        """The stage's own folder, and the folder that what is built goes into."""

    def _begin(self) -> None:  # noqa: B027
        """The lock has been taken."""

    def _remove_file_in_the_way(self) -> bool:
        """A file of the stage's name is a stopped writer's, unless it is locked or is a link."""
        with suppress(FileNotFoundError):
            if not stat.S_ISDIR(self.root.lstat().st_mode):
                WriteLock(self.root, self.name).release()
                self.root.unlink()
                return True
        return False

    def _take_lock(self) -> WriteLock:
        """It is that of a file, since NFS shares no lock of a folder."""
        while True:  # Another writer may be removing its stage just now.
            self.root.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                lock = WriteLock(self.root / _LOCK, self.name, os.O_CREAT)
                if lock.is_held:
                    return lock
                lock.release()

    def _clear(self) -> None:
        """All of a writer's own folders are hidden."""
        for folder in filter(Path.is_dir, list(self.root.glob(".*"))):
            shutil.rmtree(folder)

    @property
    def is_open(self) -> bool:
        """Whether this process still holds the stage."""
        return self._lock.is_held

    def check_open(self) -> None:
        """Stop a writer that has lost its stage, before it harms the one that has it now."""
        if not self.is_open:
            raise CaptionDBError(
                f"{self.name} was not written, as {self.root} was removed or taken over by "
                "another writer. Run it again."
            )

    def publish(self, target: AnyPath | None = None) -> None:
        """Move the file at `path` over the target, or over another file on the same storage."""
        self.check_open()
        (target or self._target).publish(self.path)

    def done(self, file: Path) -> None:  # noqa: B027
        """Say that a file is whole, and is not the one that a reader opens first. It may move."""

    @abstractmethod
    def publish_new(self) -> None:
        """Move all that is built into place, or else none of it.

        Nothing is replaced: `InTheWay` names what is in the way.
        """

    def close(self, *, keep: bool = False) -> None:
        """Release the lock and remove the stage, unless a later run is to find it.

        A second call does nothing, nor does a forked child's.
        """
        removes = not keep and self.is_open
        try:
            if removes:
                with suppress(OSError):  # The next writer removes what is left.
                    self._clear()
                    (self.root / _LOCK).unlink()
        finally:
            self._lock.release()
        if removes:
            with suppress(OSError):  # The next writer may have moved in already.
                self.root.rmdir()


class _DiskStage(Stage):
    """Everything moves at the end."""

    def _places(self, resumable: bool) -> tuple[Path, AnyPath]:
        target = self._target
        # A folder that is there is filled and not replaced: it may be a mount, or the current one.
        folder = target if self._shape == "folder" and target.is_dir() else target.parent
        # What may stay for long is not hidden, so that its owner can find it and remove it.
        name = target.name + PARTIAL if resumable else partial_name(target.name)
        return Path(str(folder), name), folder

    def publish_new(self) -> None:
        self.check_open()
        self.size = sum(file.stat().st_size for file in _files_in(self._built))
        # What a reader opens first comes last: the annotations, the metadata, the first shard.
        parts = sorted(self._built.iterdir(), key=lambda path: (path.is_dir(), path), reverse=True)
        for file in filter(Path.is_file, parts):
            sync(file)
        folder, moved = self.root.parent, []
        try:
            for part in parts:
                _move_new(part, folder / part.name)
                moved.append(part)
        except BaseException:
            for part in moved:
                with suppress(OSError):
                    (folder / part.name).rename(part)
            raise
        sync(folder)


def _move_new(source: Path, target: Path) -> None:
    """Renaming would replace a file that has appeared since the start; linking refuses to."""
    try:
        os.link(source, target)
    except OSError:  # It is taken, it is a folder, or the file system has no links.
        if os.path.lexists(target):
            raise InTheWay(target) from None
        source.rename(target)
    else:
        source.unlink()


class _UrlStage(Stage):
    """Files go up as they are `done`. Unless all are published, those are taken back.

    A folder or a series has a mark beside its files meanwhile, which stays if that fails too.
    """

    def __init__(
        self, target: AnyPath, shape: Shape, name: str, writer: str, resumable: bool
    ) -> None:
        self._uploads = Threads(IN_FLIGHT)
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._sent: list[AnyPath] = []
        self._mark: AnyPath | None = None
        super().__init__(target, shape, name, writer, resumable)

    def _places(self, resumable: bool) -> tuple[Path, AnyPath]:
        if resumable:
            digest = xxh3_64_hexdigest(os.fsencode(str(self._target)))
            name = digest + Path(self._target.name).suffix + PARTIAL
        else:
            name = _own_prefix() + uuid.uuid4().hex
        folder = self._target if self._shape == "folder" else self._target.parent
        return _scratch_folder() / name, folder

    def _begin(self) -> None:
        if not self._lock.is_refused:  # Or else nothing tells which stages are in use.
            _remove_abandoned(self.root.parent)
        if self._shape != "file":
            self._mark = self._folder / unfinished_name(self._target.name)
            self._mark.write_bytes(b"An export to this folder has not finished.\n")

    def done(self, file: Path) -> None:
        size = file.stat().st_size
        while self._waiting and (
            len(self._waiting) >= 2 * IN_FLIGHT
            or sum(waiting for _, waiting in self._waiting) > _WAITING_BYTES
        ):
            self._waiting.popleft()[0].result()
        # Asking after every picture would double the requests, in a folder that was empty.
        look_first = file.parent == self._built
        self._waiting.append((self._uploads.submit(self._send, file, look_first), size))
        self.size += size

    def _send(self, file: Path, look_first: bool) -> None:
        target = self._folder / file.relative_to(self._built).as_posix()
        if look_first and target.is_file():
            raise InTheWay(target)
        self._sent.append(target)  # An upload that fails may still have arrived.
        target.publish(file)

    def publish_new(self) -> None:
        self.check_open()
        while self._waiting:
            self._waiting.popleft()[0].result()
        for file in list(_files_in(self._built)):
            self.size += file.stat().st_size
            self._send(file, look_first=True)
        mark, self._mark, self._sent = self._mark, None, []
        if mark:
            mark.unlink()

    def close(self, *, keep: bool = False) -> None:
        try:
            if self.is_open:
                self._take_back()
        finally:
            super().close(keep=keep)

    def _take_back(self) -> None:
        self._uploads.stop()
        with suppress(CaptionDBError):
            unlink_all(reversed(self._sent))
            if self._mark:
                self._mark.unlink()


def unfinished_name(name: str) -> str:
    """The name of the mark that shows an upload of this folder or series to be under way."""
    return f".{xxh3_64_hexdigest(name.encode(errors='replace'))}{UNFINISHED}"


def _scratch_folder() -> Path:
    """This user's folder in `TMPDIR`."""
    folder = Path(tempfile.gettempdir()) / f"captiondb-{os.getuid()}"
    with writing(str(folder)):
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise CaptionDBError(f"{folder} is another user's. Set TMPDIR to a folder of your own.")
    return folder


def _own_prefix() -> str:
    """Of the stages that no later run looks for. A shared disk may keep machines' locks apart."""
    return f"{socket.gethostname()}@"


def _remove_abandoned(folder: Path) -> None:
    for root in folder.iterdir():
        with suppress(OSError):  # Its writer has just removed it.
            # A stage that has nothing built yet may be about to be locked.
            is_begun = root.name.startswith(_own_prefix()) and (root / _BUILT).exists()
            if is_begun and not is_being_written(root / _LOCK):
                shutil.rmtree(root)


def _files_in(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        for entry in entries:
            yield from _files_in(Path(entry)) if entry.is_dir() else [Path(entry)]


@contextmanager
def writing(name: str) -> Iterator[None]:
    """Turn a failure to write into an error that names the output."""
    try:
        yield
    except OSError as error:
        raise write_failure(name, error) from None


def write_failure(name: str, error: Exception) -> CaptionDBError:
    """Explain an error of the system's or of LMDB's, which calls any short write an I/O error."""
    reason = str(getattr(error, "strerror", None) or error)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    disk = f"the disk of TMPDIR, {tempfile.gettempdir()}," if is_remote(name) else "the disk"

    def says(*codes: int) -> bool:  # LMDB's errors have the system's words, and not its numbers.
        return any(os.strerror(code) in reason for code in codes)

    if says(errno.ENOMEM):
        cause = "memory ran out. Free some, or raise `ulimit -v`"
    elif says(errno.EDQUOT):
        cause = f"your quota on {disk} is used up. Make room"
    elif says(errno.ENOSPC) or "MDB_MAP_FULL" in reason:
        cause = f"{disk} is full, or the change too large. Make room"
    elif limit != resource.RLIM_INFINITY and says(errno.EFBIG, errno.EIO):
        cause = f"files are limited to {size_text(limit)}. Raise `ulimit -f`"
    elif says(errno.EIO):
        cause = f"a write was cut short, so {disk} is full, over its quota or failing. Make room"
    else:
        cause = f"{reason}. Check its folder and permissions"
    return CaptionDBError(f"{name} could not be written: {cause}, and run it again.")
