"""Where an export goes: a disk or a URL. It appears whole, and never replaces anything."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from captiondb.errors import CaptionDBError
from captiondb.fs.local import partial_name
from captiondb.fs.path import AnyPath
from captiondb.fs.staging import InTheWay, Shape, Stage, staged, unfinished_name


class Destination:
    """A format writes inside one of the three blocks, whose end publishes the output.

    Messages call it `name`, which has no secrets.
    """

    _stage: Stage

    def __init__(self, path: AnyPath, name: str) -> None:
        path.check_writable()
        self.name, self.basename, self._path = name, path.name, path
        self._target = path.resolve()  # A link to a bigger disk stays a link.

    @property
    def size(self) -> int:
        """In bytes, once it is published."""
        return self._stage.size

    def name_of(self, basename: str, *, beside: bool) -> str:
        """The name of a file in the output, or beside it."""
        return str((self._path.parent if beside else self._path) / basename)

    @contextmanager
    def file(self) -> Iterator[Path]:
        """A free path, whose file becomes the output."""
        self._target.check_file_name("train.parquet")
        if self._target.exists():
            raise _taken(self.name)
        with self._staged("file") as path:
            yield path

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """An empty folder, whose content becomes that of the output."""
        target, leftover = self._target, partial_name(self._target.name)
        if target.exists() and (not target.is_dir() or target.listdir().keys() - {leftover}):
            raise _taken(self.name)
        with self._staged("folder") as path:
            yield path

    @contextmanager
    def series(self, names: re.Pattern[str]) -> Iterator[Path]:
        """An empty folder for numbered files. Older ones would be read as part of the series."""
        for name in self._target.parent.listdir():
            if names.fullmatch(name) or name == unfinished_name(self.basename):
                raise _taken(self.name_of(name, beside=True))
        with self._staged("series") as path:
            yield path.parent

    def done(self, path: Path) -> None:
        """Say that a file is whole, and is not the one that a reader opens first. It may move."""
        self._stage.done(path)

    @contextmanager
    def _staged(self, shape: Shape) -> Iterator[Path]:
        self._stage = staged(self._target, shape, name=self.name, writer="export")
        with closing(self._stage):
            try:
                yield self._stage.path
                self._stage.publish_new()
            except InTheWay as error:
                raise _taken(str(error)) from None


def _taken(name: str) -> CaptionDBError:
    return CaptionDBError(
        f"{name} already exists, and an export never overwrites. Choose another name, or remove "
        "it yourself."
    )
