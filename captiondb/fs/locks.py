"""Advisory locks, by which readers and writers keep out of each other's way.

On some network disks a lock is refused, or holds on one machine only. A writer there takes a lease
as well, so that no two ever work on one output.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from captiondb.errors import CaptionDBError
from captiondb.fs.atomic import partial_name
from captiondb.fs.leases import Lease, Leased
from captiondb.runtime.log import logger

_MOUNTS = Path("/proc/self/mountinfo")
_LOCAL_LOCKS = {"localflock", "noflock", "nolock", "local_lock=all", "local_lock=flock"}
_leases: dict[int, Lease] = {}  # by the locked descriptor


def try_lock(descriptor: int, kind: int) -> bool:
    """False if another holder stands in the way. A file system without locks grants any."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def locks_reach_all(descriptor: int) -> bool:
    """Whether a lock on this open file or folder is seen by every machine that has the disk."""
    status = os.fstat(descriptor)
    device = f"{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    with suppress(OSError):
        for fields in map(str.split, _MOUNTS.read_text(errors="replace").splitlines()):
            if fields[2] == device:
                kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
                # NFS and FUSE keep the locks of folders to themselves.
                if stat.S_ISDIR(status.st_mode) and kind.startswith(("nfs", "fuse.")):
                    return False
                return _LOCAL_LOCKS.isdisjoint(options)
    return True


def is_lock_refused(descriptor: int) -> bool:
    """Of a descriptor that `try_lock` has been asked to lock exclusively."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    return False


def lease_if_needed(descriptor: int, path: Path, name: str) -> bool:
    """After an exclusive `try_lock`. True if that lock is not enough. `unlock` ends the lease."""
    refused = is_lock_refused(descriptor)
    if not refused and locks_reach_all(descriptor):
        return False
    real = path.resolve()
    try:
        file = real.with_name(partial_name(f"{real.name}.lease"))
        _leases[descriptor] = Lease(file, alone_here=not refused)
    except Leased as holder:
        raise CaptionDBError(
            f"{name} is being written by a process on {holder}. Wait for it, or stop it."
        ) from None
    except OSError as error:
        logger.warning(
            "{} has no lock that other machines see, and no file can be made beside it ({}). See "
            "that nothing else writes to it.",
            *(name, error.strerror),
        )
    return True


def is_being_written(path: str | os.PathLike[str]) -> bool:
    with Path(path).open("rb") as file:
        return not try_lock(file.fileno(), fcntl.LOCK_SH)


def unlock(descriptor: int) -> None:
    """Close a writer's descriptor. That alone is not enough while a forked child has it too."""
    if lease := _leases.pop(descriptor, None):
        lease.release()
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def is_at(descriptor: int, path: str | Path) -> bool:
    """Whether the path still names the open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), Path(path).stat())
    except OSError:
        return False


def lock_for_writing(open_it: Callable[[], int], path: Path, name: str, writer: str) -> int:
    """A locked descriptor of whatever is at `path`, which `open_it` makes if it has to."""
    while True:
        descriptor = open_it()
        if not try_lock(descriptor, fcntl.LOCK_EX):
            os.close(descriptor)
            raise CaptionDBError(
                f"{name} is being written by another {writer}. Wait for it, or stop it."
            )
        try:
            lease_if_needed(descriptor, path, name)
        except BaseException:
            unlock(descriptor)
            raise
        if is_at(descriptor, path):
            return descriptor
        unlock(descriptor)  # The other writer moved or removed it just then.


def lock_folder(folder: Path, name: str, writer: str, flags: int = 0) -> int:
    def open_it() -> int:
        folder.mkdir(parents=True, exist_ok=True)
        return os.open(folder, os.O_RDONLY | os.O_DIRECTORY | flags)

    return lock_for_writing(open_it, folder, name, writer)
