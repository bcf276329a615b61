"""Where a dataset's files are: at a path or at a URL, with the same few operations on both."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from captiondb.fs.remote import Options, Remote
from captiondb.fs.urls import is_remote, local_path
from captiondb.runtime.arguments import check_storage_options
from captiondb.runtime.threads import map_in_order

PathLike = str | os.PathLike[str]
SUFFIX = ".captiondb-partial"  # of whatever is not finished
_REQUESTS = 16  # at once


@dataclass(frozen=True)
class Local:
    """As `Remote`, but a failure is an `OSError`."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "Local":
        return Local(self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "Local":
        return Local(self.path.parent)

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def listing(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    found[entry.name] = None if entry.is_dir() else entry.stat().st_size
        return found

    def read(self) -> bytes:
        return self.path.read_bytes()

    def write(self, data: bytes) -> None:
        partial = self.path.with_name(f".{self.name}{SUFFIX}")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data)
            self.take(partial)
        finally:
            partial.unlink(missing_ok=True)

    def take(self, source: Path) -> None:
        """`source` is on the same file system."""
        sync(source)
        source.replace(self.path)
        with suppress(OSError):  # Not every file system can sync a folder.
            sync(self.path.parent)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


Location = Local | Remote


def locate(name: PathLike, storage_options: Options = None) -> Location:
    check_storage_options(storage_options)
    if is_remote(name):
        return Remote(os.fsdecode(name), dict(storage_options or {}))
    return Local(Path(local_path(name)))


def beside(location: Location, suffix: str) -> Location:
    """The file whose name is this one's and then `suffix`."""
    if isinstance(location, Local) and location.name in ("", ".."):
        location = Local(location.path.resolve())
    if location.parent == location:  # a bucket
        return location / suffix.lstrip(".")
    return location.parent / (location.name + suffix)


def remove_all(files: Iterable[Location]) -> None:
    for _ in map_in_order(lambda file: file.remove(), files, _REQUESTS, _REQUESTS):
        pass


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
