"""Where an export goes: a disk or a URL. It appears whole, and never replaces anything."""

import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from captiondb.errors import CaptionDBError
from captiondb.fs.atomic import partial_name, publish_new
from captiondb.fs.locks import lock_folder
from captiondb.fs.path import UNFINISHED, AnyPath
from captiondb.fs.transfers import IN_FLIGHT, unlink_all
from captiondb.runtime.threads import Threads

_WAITING_BYTES = 256 << 20  # of files that are finished and not yet uploaded, beyond the newest


class Destination(ABC):
    """Where an export goes. Nothing that is already there is ever replaced."""

    name: str  # without secrets
    basename: str  # the last step of that
    size = 0  # bytes, once it is published

    @abstractmethod
    def file(self) -> AbstractContextManager[Path]:
        """A free path, whose file becomes the output."""

    @abstractmethod
    def folder(self) -> AbstractContextManager[Path]:
        """An empty folder, whose content becomes that of the output."""

    @abstractmethod
    def series(self, names: re.Pattern[str]) -> AbstractContextManager[Path]:
        """An empty folder for numbered files. Older ones would be read as part of the series."""

    @abstractmethod
    def name_of(self, basename: str, *, beside: bool) -> str:
        """Of a file in the output, or beside it."""

    def done(self, path: Path) -> None:  # noqa: B027
        """This file is whole, and is not the one that a reader opens first. It may now move."""

    def _taken(self, path: object) -> CaptionDBError:
        return CaptionDBError(
            f"{path} already exists, and an export never overwrites. Choose another name, or "
            "remove it yourself."
        )


class OnDisk(Destination):
    """An export is built in a hidden folder beside its place, and moved there when it is whole."""

    def __init__(self, name: str) -> None:
        self.name, self.basename = name, Path(name).name
        self._path = Path(os.path.realpath(name))  # A link to a bigger disk stays a link.

    def name_of(self, basename: str, *, beside: bool) -> str:
        return str((Path(self.name).parent if beside else Path(self.name)) / basename)

    @contextmanager
    def file(self) -> Iterator[Path]:
        if os.path.lexists(self._path):
            raise self._taken(self.name)
        with self._staging(self._path.parent) as staging:
            yield staging / self._path.name

    @contextmanager
    def folder(self) -> Iterator[Path]:
        if not self._path.is_dir():
            with self.file() as path:
                path.mkdir()
                yield path
            return
        # An empty folder is filled and not replaced: it may be a mount, or the current folder.
        if any(path != self._staging_in(self._path) for path in self._path.iterdir()):
            raise self._taken(self.name)
        with self._staging(self._path) as staging:
            yield staging

    @contextmanager
    def series(self, names: re.Pattern[str]) -> Iterator[Path]:
        folder = Path(self.name).parent
        for path in folder.iterdir() if folder.is_dir() else ():
            if names.fullmatch(path.name):
                raise self._taken(path)
        with self._staging(folder) as staging:
            yield staging

    def _staging_in(self, folder: Path) -> Path:
        return folder / partial_name(self._path.name)

    @contextmanager
    def _staging(self, folder: Path) -> Iterator[Path]:
        staging = self._staging_in(folder)
        descriptor = lock_folder(staging, self.name, "export", os.O_NOFOLLOW)
        try:
            for leftover in list(staging.iterdir()):  # of an export that was killed
                _remove(leftover)
            yield staging
            self.size = sum(path.stat().st_size for path in files_in(staging))
            self._publish(staging, folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            os.close(descriptor)

    def _publish(self, staging: Path, folder: Path) -> None:
        # What a reader opens first comes last: the annotations, the metadata, the first shard.
        parts = sorted(staging.iterdir(), key=lambda path: (path.is_dir(), path), reverse=True)
        try:
            publish_new(parts, folder)
        except FileExistsError as error:
            raise self._taken(error.filename) from None


def files_in(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        for entry in entries:
            yield from files_in(Path(entry)) if entry.is_dir() else [Path(entry)]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


class AtUrl(Destination):
    """Files go up as they are finished, and last the one that a reader opens first.

    An export that fails takes back what it has sent.
    """

    def __init__(self, target: AnyPath) -> None:
        target.check_writable()
        self._target = self._folder = target
        self.name, self.basename = str(target), target.name
        self._staging = Path()
        self._pool = Threads(IN_FLIGHT)
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self._sent: list[AnyPath] = []

    def name_of(self, basename: str, *, beside: bool) -> str:
        return str((self._target.parent if beside else self._target) / basename)

    @contextmanager
    def file(self) -> Iterator[Path]:
        self._target.check_file_name("train.parquet")
        self._require_free()
        with self._uploading(self._target.parent, marked=False) as staging:
            yield staging / self.basename

    @contextmanager
    def folder(self) -> Iterator[Path]:
        self._require_free()
        with self._uploading(self._target, marked=True) as staging:
            yield staging

    @contextmanager
    def series(self, names: re.Pattern[str]) -> Iterator[Path]:
        folder = self._target.parent
        for name in folder.file_sizes():
            if names.fullmatch(name) or name == self._mark:
                raise self._taken(folder / name)
        with self._uploading(folder, marked=True) as staging:
            yield staging

    def done(self, path: Path) -> None:
        size = path.stat().st_size
        while self._waiting and (
            len(self._waiting) >= 2 * IN_FLIGHT
            or sum(waiting for _, waiting in self._waiting) > _WAITING_BYTES
        ):
            self._waiting.popleft()[0].result()
        # Asking after every picture would double the requests, in a folder that was empty.
        look_first = path.parent == self._staging
        self._waiting.append((self._pool.submit(self._send, path, look_first), size))
        self.size += size

    @property
    def _mark(self) -> str:
        return f".{xxh3_64_hexdigest(self.basename.encode(errors='replace'))}{UNFINISHED}"

    def _require_free(self) -> None:
        if self._target.exists():
            raise self._taken(self.name)

    def _send(self, path: Path, look_first: bool) -> None:
        target = self._folder / path.relative_to(self._staging).as_posix()
        if look_first and target.is_file():
            raise self._taken(target)
        self._sent.append(target)  # An upload that fails may still have arrived.
        target.publish(path)

    @contextmanager
    def _uploading(self, folder: AnyPath, *, marked: bool) -> Iterator[Path]:
        """The mark stays if an export is killed, or cannot clear up."""
        mark = folder / self._mark
        with tempfile.TemporaryDirectory(prefix="captiondb-") as scratch:
            self._folder, self._staging = folder, Path(scratch)
            if marked:
                mark.write_bytes(b"An export to this folder has not finished.\n")
            try:
                yield self._staging
                while self._waiting:
                    self._waiting.popleft()[0].result()
                for path in list(files_in(self._staging)):
                    self.size += path.stat().st_size
                    self._send(path, True)
            except BaseException:
                self._pool.stop()
                with suppress(CaptionDBError):
                    unlink_all(reversed(self._sent))
                    if marked:
                        mark.unlink()
                raise
            self._pool.stop()
            if marked:
                mark.unlink()
