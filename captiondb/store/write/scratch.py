"""Room on a local disk for files that are built and then moved."""

import fcntl
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from captiondb.errors import CaptionDBError
from captiondb.fs.locks import is_at, try_lock, unlock
from captiondb.store.write.staging import writing


def workplace() -> Path:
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
