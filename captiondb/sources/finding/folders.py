"""Folders of images, each listed once, in which a name is found however it is spelled.

Where no folder can be listed, a few images are asked for in each likely one instead.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from loguru import logger

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, composed, is_junk
from captiondb.fs.retries import CannotList, Denied, Unreachable
from captiondb.fs.zips import unzipped
from captiondb.runtime.threads import map_in_order
from captiondb.sources.finding.names import is_picture

_SAMPLE = 8


class FoundImage(NamedTuple):
    """Where a name leads, whether or not a file is there."""

    name: str  # the relative path, which serves as an id
    folder: "Folder | None"
    file: str  # the name in that folder, or as written if there is no such file

    def image(self) -> AnyPath | str:
        return self.file if self.folder is None else self.folder.path / self.file


def folded(name: str) -> str:
    return composed(name).casefold()


class Folder:
    """One folder's listing. A look-up forgives case, accents and a missing suffix."""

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
    """The folders seen so far, each listed once. A zip stands for the folder that it holds."""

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

    def find(self, root: Folder, steps: tuple[str, ...]) -> FoundImage | None:
        folder = root
        for step in steps[:-1]:
            if (child := self._child(folder, step)) is None:
                return None
            folder = child
        file = folder.spelling(steps[-1], folder=False)
        return None if file is None else FoundImage(composed("/".join(steps)), folder, file)


def likely_folders(top: AnyPath, annotation: str) -> Iterator[AnyPath]:
    """As `captions_train2017.json` names `train2017`."""
    named = re.findall(r"(?:train|val|test)[a-z]*\d*", annotation)[-1:]
    yield top
    for name in (*named, "images", "Images", *(f"images/{name}" for name in named)):
        yield top / name


def best_folder(folders: list[AnyPath], paths: list[str]) -> AnyPath | None:
    """The first that holds half of a sample, or else the one that holds most."""
    sample = paths[:: len(paths) // _SAMPLE + 1]
    best, most, refusal = None, 0, None
    for folder in folders:
        answers = list(map_in_order(is_there, (folder / p for p in sample), _SAMPLE, _SAMPLE))
        refusal = refusal or next((a for a in answers if isinstance(a, CaptionDBError)), None)
        if answers.count(True) > most:
            best, most = folder, answers.count(True)
            if 2 * most >= len(sample):
                break
    if best is None and refusal:
        raise refusal
    return best


def is_there(path: AnyPath) -> bool | Denied:
    try:
        return path.is_file()
    except Denied as error:  # S3's answer for a missing file, to those who may not list
        return error
