"""An export is built in a hidden folder beside its place, and moved there only when it is whole."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from captiondb.errors import CaptionDBError
from captiondb.fs.atomic import partial_name, publish_new
from captiondb.fs.locks import lock_folder


class Destination(ABC):
    """Where an export goes. Nothing that is already there is ever replaced."""

    name: str  # without secrets
    leaf: str  # the last step of that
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
    def name_of(self, leaf: str, *, beside: bool) -> str:
        """Of a file in the output, or beside it."""

    def done(self, path: Path) -> None:  # noqa: B027
        """This file is whole, and is not the one that a reader opens first. It may now move."""

    def _taken(self, path: object) -> CaptionDBError:
        return CaptionDBError(
            f"{path} already exists, and an export never overwrites. Choose another name, or "
            "remove it yourself."
        )


class OnDisk(Destination):
    def __init__(self, name: str) -> None:
        self.name, self.leaf = name, Path(name).name
        self._path = Path(os.path.realpath(name))  # A link to a bigger disk stays a link.

    def name_of(self, leaf: str, *, beside: bool) -> str:
        return str((Path(self.name).parent if beside else Path(self.name)) / leaf)

    @contextmanager
    def file(self) -> Iterator[Path]:
        if os.path.lexists(self._path):
            raise self._taken(self.name)
        with self._workshop(self._path.parent) as workshop:
            yield workshop / self._path.name

    @contextmanager
    def folder(self) -> Iterator[Path]:
        if not self._path.is_dir():
            with self.file() as path:
                path.mkdir()
                yield path
            return
        # An empty folder is filled and not replaced: it may be a mount, or the current folder.
        if any(path != self._workshop_in(self._path) for path in self._path.iterdir()):
            raise self._taken(self.name)
        with self._workshop(self._path) as workshop:
            yield workshop

    @contextmanager
    def series(self, names: re.Pattern[str]) -> Iterator[Path]:
        folder = Path(self.name).parent
        for path in folder.iterdir() if folder.is_dir() else ():
            if names.fullmatch(path.name):
                raise self._taken(path)
        with self._workshop(folder) as workshop:
            yield workshop

    def _workshop_in(self, folder: Path) -> Path:
        return folder / partial_name(self._path.name)

    @contextmanager
    def _workshop(self, folder: Path) -> Iterator[Path]:
        workshop = self._workshop_in(folder)
        descriptor = lock_folder(workshop, self.name, "export", os.O_NOFOLLOW)
        try:
            for leftover in list(workshop.iterdir()):  # of an export that was killed
                _remove(leftover)
            yield workshop
            self.size = sum(path.stat().st_size for path in files_in(workshop))
            self._publish(workshop, folder)
        finally:
            shutil.rmtree(workshop, ignore_errors=True)
            os.close(descriptor)

    def _publish(self, workshop: Path, folder: Path) -> None:
        # What a reader opens first comes last: the annotations, the metadata, the first shard.
        parts = sorted(workshop.iterdir(), key=lambda path: (path.is_dir(), path), reverse=True)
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
