"""Folders of images, each listed once, in which a name is found however it is spelled."""

import os
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.fs import places
from captiondb.fs.listed import Unlistable
from captiondb.fs.places import Place, composed, is_litter, is_picture
from captiondb.fs.retries import Unreachable


class Found(NamedTuple):
    name: str  # the relative path, which serves as an id
    folder: "Folder | None"
    file: str  # the name in that folder, or as written if there is no such file

    def image(self) -> Place | str:
        return self.file if self.folder is None else self.folder.place / self.file


def folded(name: str) -> str:
    return composed(name).casefold()


class Folder:
    """It forgives case, accents and a missing suffix."""

    def __init__(self, place: Place, refusals: list[Place]) -> None:
        self.place, self._refusals = place, refusals
        self.used: set[str] = set()

    @cached_property
    def entries(self) -> dict[str, bool]:
        try:
            return places.listing(self.place)
        except Unlistable:  # It matters only if an image is not found elsewhere.
            self._refusals.append(self.place)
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
        self._known: dict[Place, Folder] = {}
        self._children: dict[tuple[Folder, str], Folder | None] = {}
        self.refusals: list[Place] = []  # folders that cannot be listed

    @property
    def are_used(self) -> bool:
        return any(folder.used for folder in self._known.values())

    def unlisted(self) -> list[str]:
        """The other pictures in the folders where some were found."""
        return sorted(
            f"{folder.place}/{name}"
            for folder in self._known.values()
            if folder.used
            for name in folder.entries.keys() - folder.used
            if is_picture(name) and not is_litter(name) and not folder.entries[name]
        )

    def at(self, place: Place) -> Folder:
        key = Path(os.path.abspath(place)) if isinstance(place, Path) else place  # noqa: PTH100
        if key not in self._known:
            self._known[key] = Folder(place, self.refusals)
        return self._known[key]

    def _child(self, folder: Folder, step: str) -> Folder | None:
        if (folder, step) not in self._children:
            child = None
            if name := folder.spelling(step, folder=True):
                child = self.at(folder.place / name)
            elif name := folder.spelling(f"{step}.zip", folder=False):
                child = self.unzipped(folder.place / name)
                child = child and (self._child(child, step) or child)
            self._children[folder, step] = child
        return self._children[folder, step]

    def unzipped(self, place: Place) -> Folder | None:
        try:
            if place not in self._known:
                self._known[place] = Folder(places.entered(place), self.refusals)
        except Unreachable:
            raise
        except CaptionDBError as error:
            logger.warning("{}", error)
            self._known[place] = Folder(place, self.refusals)
        return self._known[place]

    def find(self, root: Folder, steps: tuple[str, ...]) -> Found | None:
        folder = root
        for step in steps[:-1]:
            if (child := self._child(folder, step)) is None:
                return None
            folder = child
        file = folder.spelling(steps[-1], folder=False)
        return None if file is None else Found(composed("/".join(steps)), folder, file)
