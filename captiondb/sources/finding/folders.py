"""Folders of images, each listed once, in which a name is found however it is spelled.

Where no folder can be listed, a few images are asked for in each likely one instead.
"""

import re
from array import array
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, composed, is_junk
from captiondb.fs.retries import CannotList, Denied, Unreachable
from captiondb.fs.zips import unzipped
from captiondb.runtime.messages import logger
from captiondb.runtime.threads import map_in_order
from captiondb.sources.finding.names import bare, folded, is_picture

_SAMPLE = 8
_NAMES_FOR_A_PATTERN = 1000
_MOST_PATTERNS = 3  # One folder may hold COCO_train2014_*, COCO_val2014_* and COCO_test2014_*.
_NUMBERED = re.compile(r"(.*?)([0-9]{1,30})")
_PREFIXED = re.compile(r"([^_-]+[_-]).+")


class FoundImage(NamedTuple):
    """Where a name leads, whether or not a file is there."""

    name: str  # the relative path, which serves as an id
    folder: "Folder | None"
    file: str  # the name in that folder, or as written if there is no such file

    def image(self) -> AnyPath | str:
        return self.file if self.folder is None else self.folder.path / self.file


class Folder:
    """One folder's listing. A look-up forgives case, accents and a missing suffix."""

    def __init__(self, path: AnyPath, refusals: list[AnyPath]) -> None:
        self.path, self._refusals = path, refusals
        self.used = array("q")  # the hashes of the files that were found, in less memory than a set

    def unused(self) -> Iterator[str]:
        hashes = np.fromiter(map(hash, self.entries), np.int64, len(self.entries))
        used = np.sort(self.used)
        return compress(self.entries, used.take(used.searchsorted(hashes), mode="clip") != hashes)

    @cached_property
    def entries(self) -> dict[str, bool]:
        try:
            return self.path.listdir()
        except CannotList:  # It matters only if an image is not found elsewhere.
            self._refusals.append(self.path)
            return {}

    @cached_property
    def _by_bare_name(self) -> tuple[Any, list[str]]:
        """The names in the order of these hashes, which takes a tenth of a dict's memory."""
        hashes = np.fromiter(map(hash, map(bare, self.entries)), np.int64, len(self.entries))
        order = np.argsort(hashes)
        return hashes[order], np.fromiter(self.entries, object, len(order))[order].tolist()

    def _alike(self, key: str) -> list[str]:
        hashes, names = self._by_bare_name
        return names[hashes.searchsorted(hash(key)) : hashes.searchsorted(hash(key), "right")]

    def spelling(self, name: str, *, folder: bool) -> str | None:
        """None also for a spelling that fits several files."""
        if self.entries.get(name) is folder:
            return name
        loose = folded(name)
        same = [one for one in self._alike(bare(name)) if folded(one) == loose]
        for found in (
            [one for one in same if composed(one) == composed(name)],
            same,
            [one for one in self._alike(loose) if is_picture(one) and bare(one) == loose],
        ):
            if len(found) == 1 and self.entries[found[0]] is folder:
                return found[0]
        return None

    @cached_property
    def _patterns(self) -> list[tuple[str, int | None]]:
        """The prefix and the count of digits that nearly all pictures have, if there are such."""
        step = len(self.entries) // _NAMES_FOR_A_PATTERN + 1
        stems = [bare(name) for name in islice(self.entries, 0, None, step) if is_picture(name)]
        numbered = [match for stem in stems if (match := _NUMBERED.fullmatch(stem))]
        widths = {m[1]: len(m[2]) for m in numbered if m[2].startswith("0")}
        prefixed = [match for stem in stems if (match := _PREFIXED.fullmatch(stem))]
        patterns: list[tuple[str, int | None]] = []
        for matches in (numbered, prefixed):
            usual = Counter(match[1] for match in matches).most_common(_MOST_PATTERNS)
            if 10 * sum(count for _, count in usual) >= 9 * len(stems):
                patterns += [
                    (p, widths.get(p, 0) if matches is numbered else None) for p, _ in usual
                ]
        return patterns

    def spelling_of_id(self, name: str) -> str | None:
        """`COCO_val2014_000000000042.jpg` for `42`, if that is how the files are named."""
        stem, spellings = bare(name).removesuffix(".0"), set()  # pandas may have made it a float.
        for prefix, width in self._patterns:
            if width is None:
                spellings.add(prefix + stem)
            elif stem.isdecimal():
                spellings.add(prefix + (stem.lstrip("0") or "0").zfill(width))
        found = {self.spelling(one, folder=False) for one in spellings} - {None}
        return found.pop() if len(found) == 1 else None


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
            for name in folder.unused()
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

    def find(self, root: Folder, steps: tuple[str, ...], as_id: bool = False) -> FoundImage | None:
        folder = root
        for step in steps[:-1]:
            if (child := self._child(folder, step)) is None:
                return None
            folder = child
        file = folder.spelling(steps[-1], folder=False)
        file = folder.spelling_of_id(steps[-1]) if as_id and file is None else file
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
