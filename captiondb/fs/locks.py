"""Advisory locks, by which readers and writers keep out of each other's way.

On some network disks a lock is refused, or holds on one machine only. A writer there takes a lease
as well: a small file, which only one can make, and which it touches every few seconds. A file that
stops changing is a dead writer's. No two clocks are compared.
"""

import errno
import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from captiondb.errors import CaptionDBError
from captiondb.fs.local import partial_name
from captiondb.runtime.messages import logger

if TYPE_CHECKING:
    from filelock import SoftFileLease

LEASE_SECONDS = 20.0  # A lease is renewed ten times in this time.
MOUNTS = Path("/proc/self/mountinfo")
_LOCAL_LOCKS = {"localflock", "noflock", "nolock", "local_lock=all", "local_lock=flock"}


class Locked(Exception):
    """Another process or descriptor has the lock."""


class WriteLock:
    """A writer's exclusive hold on a file, until `release` or the death of its process.

    Args:
        path: The file to lock. Raises `Locked` if another has it.
        name: What messages call the output.
        flags: More flags for `os.open`, such as `os.O_CREAT`.
    """

    def __init__(self, path: Path, name: str, flags: int = 0) -> None:
        self._path, self._owner = path, os.getpid()
        self._lease: SoftFileLease | None = None
        self._descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o666)
        try:
            if not try_lock(self._descriptor, fcntl.LOCK_EX):
                raise Locked
            self.is_refused = is_lock_refused(self._descriptor)
            self.reaches_all = not self.is_refused and locks_reach_all(self._descriptor)
            if not self.reaches_all:
                self._lease = _take_lease(path, name, alone_here=not self.is_refused)
        except BaseException:
            self.release()
            raise

    @property
    def is_held(self) -> bool:
        """False once the file is replaced or removed, or the lease lost, and in a forked child."""
        if self._owner != os.getpid() or not is_at(self._descriptor, self._path):
            return False
        return self._lease is None or self._lease.is_lock_held_by_us

    def release(self) -> None:
        """End the lock and its lease. A second call does nothing, nor does a forked child's."""
        if self._descriptor < 0 or self._owner != os.getpid():
            return
        descriptor, self._descriptor = self._descriptor, -1
        try:
            if self._lease is not None:
                with suppress(OSError):  # A lease that stays behind runs out.
                    self._lease.release()
        finally:
            unlock(descriptor)


def _take_lease(path: Path, name: str, *, alone_here: bool) -> "SoftFileLease | None":
    """`alone_here` says that a lock proves this to be the machine's only writer."""
    import filelock  # It is slow to load, and few disks need it.

    file = path.with_name(partial_name(f"{path.name}.lease"))
    lease = filelock.SoftFileLease(
        file,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / 10,
        thread_local=False,
    )
    try:
        while True:
            with suppress(filelock.Timeout):
                lease.acquire(blocking=False)
                return lease
            # filelock's own wait would refuse a second writer only after a whole lease. And it
            # takes over a dead one's by exchanging two names, which NFS cannot do.
            if (alone_here and _holder_of(lease) == socket.gethostname()) or not _changes(file):
                lease.force_break()
            elif holder := _holder_of(lease):
                raise CaptionDBError(
                    f"{name} is being written by a process on {holder}. Wait for it, or stop it."
                )
    except OSError as error:
        logger.warning(
            "{} has no lock that other machines see, and no file can be made beside it ({}). See "
            "that nothing else writes to it.",
            *(name, error.strerror),
        )
        return None


def _holder_of(lease: "SoftFileLease") -> str | None:
    owner = lease.owner
    return owner.hostname.partition("?")[0] if owner else None  # A container's mark may follow.


def _changes(file: Path) -> bool:
    """Watch a lease until it is renewed or released, or has run out."""
    # Of several that watch a dead writer's lease, one ends first, and the others see its own.
    end = time.monotonic() + LEASE_SECONDS * (1 + os.urandom(1)[0] / 512)
    seen = _time_of(file)
    while seen is not None and _time_of(file) == seen:
        if time.monotonic() > end:
            return False
        time.sleep(LEASE_SECONDS / 200)
    return True


def _time_of(file: Path) -> int | None:
    """NFS shows another machine's change only to whoever opens the file anew."""
    with suppress(FileNotFoundError), file.open("rb") as opened:
        return os.fstat(opened.fileno()).st_mtime_ns
    return None


def try_lock(descriptor: int, kind: int) -> bool:
    """False if another holder stands in the way. A file system without locks grants any."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def locks_reach_all(descriptor: int) -> bool:
    """Whether a lock on this open file is seen by every machine that has the disk."""
    status = os.fstat(descriptor)
    device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    with suppress(OSError):
        for fields in map(str.split, MOUNTS.read_text(errors="replace").splitlines()):
            if fields[2] == device:
                return _LOCAL_LOCKS.isdisjoint(fields[-1].split(","))
    return True


def is_lock_refused(descriptor: int) -> bool:
    """Of a descriptor that `try_lock` has been asked to lock exclusively."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def is_being_written(path: str | os.PathLike[str]) -> bool:
    with Path(path).open("rb") as file:
        return not try_lock(file.fileno(), fcntl.LOCK_SH)


def unlock(descriptor: int) -> None:
    """Close a locked descriptor. That alone is not enough while a forked child has it too."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def is_at(descriptor: int, path: str | Path) -> bool:
    """Whether the path still names the open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), Path(path).stat())
    except OSError:
        return False
