"""A file or folder on a disk."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal

from xxhash import xxh3_64_hexdigest

from captiondb.fs.path import PARTIAL, AnyPath, NotRegularFile, PathLike, stop_if_transient

_NEEDS_TIDYING = re.compile(r"(?:^|/)\.?(?:/|$)")  # an empty step, or a dot


class LocalPath(AnyPath):
    """It is spelled as pathlib spells it, and is the only kind that is `os.PathLike`.

    It holds text and not a `Path`, which would take longer to make for each image of a dataset.
    """

    def __init__(self, name: PathLike = "") -> None:
        self._text = str(Path(name))

    def __str__(self) -> str:
        return self._text

    __fspath__ = __str__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LocalPath) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __truediv__(self, relative: str) -> "LocalPath":
        if self._text in (".", "/", "//") or _NEEDS_TIDYING.search(relative):
            return LocalPath(self.local / relative)
        child = object.__new__(LocalPath)
        child._text = f"{self._text}/{relative}"
        return child

    @property
    def local(self) -> Path:
        return Path(self._text)

    @property
    def name(self) -> str:
        return self.local.name

    @property
    def parent(self) -> "LocalPath":
        return LocalPath(self.local.parent)

    def absolute(self) -> "LocalPath":
        return LocalPath(os.path.abspath(self))  # noqa: PTH100

    def resolve(self) -> "LocalPath":
        return LocalPath(os.path.realpath(self))

    def is_file(self) -> bool:
        return self.local.is_file()

    def is_dir(self) -> bool:
        return self.local.is_dir()

    def exists(self) -> bool:
        """A link that leads nowhere does too, since it is in a writer's way."""
        return os.path.lexists(self)

    def size(self) -> int:
        return os.stat(self).st_size  # noqa: PTH116

    def stamp(self) -> tuple[int, int] | None:
        return file_stamp(self._text)

    def listdir(self) -> dict[str, bool]:
        try:
            with os.scandir(self) as entries:
                return {entry.name: _is_folder(entry) for entry in entries}
        except (OSError, ValueError) as error:
            stop_if_transient(error, self)
            return {}

    def file_sizes(self) -> dict[str, int | None]:
        """Unlike `listdir`, it does not take a folder that cannot be read for an empty one."""
        found: dict[str, int | None] = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return found

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return open(self._text, mode)  # noqa: PTH123

    def read_limited(self, limit: int) -> bytes:
        if not stat.S_ISREG(os.stat(self).st_mode):  # noqa: PTH116
            raise NotRegularFile
        return super().read_limited(limit)

    def publish(self, source: Path) -> None:
        sync(source)
        source.replace(self.local)
        sync(self.local.parent)

    @contextmanager
    def writing(self) -> Iterator[IO[bytes]]:
        partial = self.local.with_name(partial_name(self.name))
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)  # what a killed writer left
            with partial.open("xb") as file:
                yield file
            self.publish(partial)
        except BaseException as error:
            with suppress(OSError):
                partial.unlink()
            if isinstance(error, OSError) and error.filename == str(partial):
                error.filename = self._text  # the name that the user knows
            raise

    def unlink(self) -> None:
        self.local.unlink(missing_ok=True)


def _is_folder(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError as error:  # a link to itself
        stop_if_transient(error, entry.path)
        return False


def file_stamp(name: PathLike) -> tuple[int, int] | None:
    """A regular file's size and time of change. None for anything else."""
    with suppress(OSError, ValueError):
        status = os.stat(name)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return status.st_size, status.st_mtime_ns
    return None


def is_readable(value: object) -> bool:
    """False only for a local path that this process cannot read."""
    try:
        return not isinstance(value, str | os.PathLike) or os.access(value, os.R_OK)
    except ValueError:  # a name with a NUL in it
        return False


def partial_name(name: str) -> str:
    """A hidden name to build `name` under. It is short, and a later run finds it again."""
    return f".{xxh3_64_hexdigest(os.fsencode(name))}{PARTIAL}"


def sync(path: Path) -> None:
    """Write a file, or a folder's list of names, through to the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Not every file system can sync a folder.
            raise
