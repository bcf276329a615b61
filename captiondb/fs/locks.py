"""Advisory locks, by which readers and writers keep out of each other's way."""

import errno
import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from captiondb.errors import CaptionDBError


def try_lock(descriptor: int, kind: int) -> bool:
    """False if another holder stands in the way. A file system without locks grants any."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def is_being_written(path: str | os.PathLike[str]) -> bool:
    with Path(path).open("rb") as file:
        return not try_lock(file.fileno(), fcntl.LOCK_SH)


def unlock(descriptor: int) -> None:
    """Close a writer's descriptor. That alone is not enough while a forked child has it too."""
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
        if is_at(descriptor, path):
            return descriptor
        os.close(descriptor)  # The other writer moved or removed it just then.


def lock_folder(folder: Path, name: str, writer: str, flags: int = 0) -> int:
    def open_it() -> int:
        folder.mkdir(parents=True, exist_ok=True)
        return os.open(folder, os.O_RDONLY | os.O_DIRECTORY | flags)

    return lock_for_writing(open_it, folder, name, writer)
