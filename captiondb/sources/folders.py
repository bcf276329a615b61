"""Folders of images, each listed once, in which a name is found however it is spelled."""

from functools import cached_property
from typing import NamedTuple

from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, composed, is_junk
from captiondb.fs.retries import CannotList, Unreachable
from captiondb.fs.zips import unzipped
from captiondb.sources.names import is_picture


class Found(NamedTuple):
    name: str  # the relative path, which serves as an id
    folder: "Folder | None"
    file: str  # the name in that folder, or as written if there is no such file

    def image(self) -> AnyPath | str:
        return self.file if self.folder is None else self.folder.path / self.file


def folded(name: str) -> str:
    return composed(name).casefold()


class Folder:
    """It forgives case, accents and a missing suffix."""

    def __init__(self, path: AnyPath, refusals: list[AnyPath]) -> None:
        self.path, self._refusals = path, refusals
        self.used: set[str] = set()

    @cached_property
    def entries(self) -> dict[str, bool]:
        try:
            return self.path.listdir()
        except CannotList:  # It matters only if an image is not found elsewhere.
            self._refusals.append(self.path)
            return {}

    @cached_property
    def _loose(self) -> dict[str, str | None]:
        """None stands for a spelling that fits several files."""
        loose: dict[str, str | None] = {}
        for name in self.entries:
            spellings = {"=" + composed(name), "~" + folded(name)}
            if is_picture(name):
                spellings.add("." + folded(name).rpartition(".")[0])
            for spelling in spellings:
                loose[spelling] = None if spelling in loose else name
        return loose

    def spelling(self, name: str, *, folder: bool) -> str | None:
        if self.entries.get(name) is folder:
            return name
        for key in ("=" + composed(name), "~" + folded(name), "." + folded(name)):
            if (found := self._loose.get(key)) and self.entries[found] is folder:
                return found
        return None


class Folders:
    """A zip stands for the folder that it holds."""

    def __init__(self) -> None:
        self._known: dict[AnyPath, Folder] = {}
        self._children: dict[tuple[Folder, str], Folder | None] = {}
        self.refusals: list[AnyPath] = []  # folders that cannot be listed

    @property
    def are_used(self) -> bool:
        return any(folder.used for folder in self._known.values())

    def unlisted(self) -> list[str]:
        """The other pictures in the folders where some were found."""
        return sorted(
            f"{folder.path}/{name}"
            for folder in self._known.values()
            if folder.used
            for name in folder.entries.keys() - folder.used
            if is_picture(name) and not is_junk(name) and not folder.entries[name]
        )

    def at(self, path: AnyPath) -> Folder:
        key = path.absolute()
        if key not in self._known:
            self._known[key] = Folder(path, self.refusals)
        return self._known[key]

    def _child(self, folder: Folder, step: str) -> Folder | None:
        if (folder, step) not in self._children:
            child = None
            if name := folder.spelling(step, folder=True):
                child = self.at(folder.path / name)
            elif name := folder.spelling(f"{step}.zip", folder=False):
                child = self.unzipped(folder.path / name)
                child = child and (self._child(child, step) or child)
            self._children[folder, step] = child
        return self._children[folder, step]

    def unzipped(self, path: AnyPath) -> Folder | None:
        try:
            if path not in self._known:
                self._known[path] = Folder(unzipped(path), self.refusals)
        except Unreachable:
            raise
        except CaptionDBError as error:
            logger.warning("{}", error)
            self._known[path] = Folder(path, self.refusals)
        return self._known[path]

    def find(self, root: Folder, steps: tuple[str, ...]) -> Found | None:
        folder = root
        for step in steps[:-1]:
            if (child := self._child(folder, step)) is None:
                return None
            folder = child
        file = folder.spelling(steps[-1], folder=False)
        return None if file is None else Found(composed("/".join(steps)), folder, file)
