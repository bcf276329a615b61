"""A new file is built beside its final name, and takes that name only when it is whole."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from captiondb.errors import CaptionDBError
from captiondb.store.handle import is_at, try_lock, unlock
from captiondb.store.opening import PathLike, is_dataset

SUFFIX = ".captiondb-partial"


class Staging:
    """The locked file at `partial`, which may hold what a stopped writer left."""

    def __init__(self, output: PathLike, *, replace: bool) -> None:
        self.name, self._replace = os.fsdecode(output), replace
        # A link to a bigger disk stays a link.
        self._target = Path(os.path.realpath(self.name))
        self._check_target()
        self.partial = self._target.with_name(self._target.name + SUFFIX)
        try:
            self._target.parent.mkdir(parents=True, exist_ok=True)
            self.descriptor = self._lock()
        except OSError as error:
            raise write_failure(self.name, error) from None

    def _check_target(self) -> None:
        if not os.path.lexists(self._target):
            return
        if not is_dataset(self._target):
            raise CaptionDBError(
                f"{self.name} already exists and is not a readable dataset, so it is never "
                "overwritten. Choose another name, or remove it yourself."
            )
        if not self._replace:
            raise CaptionDBError(
                f"{self.name} already exists. Choose another name, or replace it with "
                "--overwrite (for LmdbWriter, mode='w')."
            )

    def _lock(self) -> int:
        while True:
            descriptor = os.open(self.partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            if not try_lock(descriptor, fcntl.LOCK_EX):
                os.close(descriptor)
                raise CaptionDBError(
                    f"{self.name} is being written by another pack. Wait for it, or stop it."
                )
            if is_at(descriptor, self.partial):
                return descriptor
            os.close(descriptor)  # The other writer published it just then.

    def is_empty(self) -> bool:
        return os.fstat(self.descriptor).st_size == 0

    def empty(self) -> None:
        os.ftruncate(self.descriptor, 0)

    def publish(self) -> None:
        os.fsync(self.descriptor)
        self._check_target()  # Something may have appeared there in the hours since.
        self.partial.replace(self._target)
        self._unlock()
        with suppress(OSError):  # Not every file system can sync a folder.
            folder = os.open(self._target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def discard(self, *, keep: bool) -> None:
        if self.descriptor >= 0:
            if not keep and is_at(self.descriptor, self.partial):
                self.partial.unlink()
            self._unlock()

    def _unlock(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        unlock(descriptor)


def write_failure(name: str, error: Exception) -> CaptionDBError:
    cause = getattr(error, "strerror", None) or error
    return CaptionDBError(
        f"{name} could not be written: {cause}. Check its folder's free space and permissions, "
        "and run it again."
    )
