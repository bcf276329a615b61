"""From an image's name, as an annotation file spells it, to its file.

One rule serves all names that start alike: a few folders to look in, and how many leading steps of
the name to drop. It is chosen by trying a sample. Guessing for each name alone would pair a missing
`train/1.jpg` with `val/1.jpg`.
"""

import os
import re
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.path import AnyPath, composed, is_junk, split_name
from captiondb.fs.resolve import as_path
from captiondb.fs.zips import is_zip, unzipped
from captiondb.runtime.messages import logger
from captiondb.sources.base import SourceOptions
from captiondb.sources.finding.folders import (
    Folder,
    Folders,
    FoundImage,
    best_folder,
    likely_folders,
)
from captiondb.sources.finding.names import folded, parsed, start_of
from captiondb.sources.splits import may_go_together

_SAMPLE = 64
_MOST_FOLDERS = 2000
_MOST_LISTED = 200_000
_ALL_STEPS = 1 << 30
_ANNOTATION_FOLDER = re.compile(
    r"(^|[-_ .])(annotations?|anns?|captions?|labels?|text|meta|metadata|karpathy|splits?|"
    r"jsons?|csvs?|lists?)$"
)


class _Rule(NamedTuple):
    """The folders to look in, and how many leading steps of a name to drop."""

    roots: list["Folder"]
    dropped: int
    as_id: bool = False  # whether the files pad or prefix the names

    def shortened(self, steps: tuple[str, ...]) -> tuple[str, ...]:
        return steps[min(self.dropped, len(steps) - 1) :]


class ImageFinder:
    """Finds the files of one source's image names. A name that fits two files is refused."""

    def __init__(
        self, annotation: AnyPath | None, options: SourceOptions, names: Sequence[str]
    ) -> None:
        """`annotation` is the file that gives the names, or None if Python objects do."""
        images = options.images and as_path(options.images, options.storage_options).cached()
        self._annotation, self._names, self._told = annotation, names, images is not None
        self._base = annotation.parent if annotation else LocalPath()
        if annotation and self._base.name in ("", ".."):
            self._base = self._base.resolve()  # to have a name and a parent
        self._home = unzipped(images) if images else self._base
        if images and not self._home.is_dir():
            raise CaptionDBError(f"There is no image folder {images}. Check --images.")
        self._folders = Folders()
        self._rules: dict[str, _Rule] = {}
        self._tiers: list[list[Folder]] = []
        self._more_tiers = self._search()
        self._blind = not self._home.can_list()

    def find(self, name: str) -> FoundImage:
        """An image that is not there still gets a path, which then reads as a missing file."""
        start, steps = parsed(name)
        if not steps:
            return FoundImage(name, None, name)
        if self._blind:
            return self._find_blind(start, steps)
        found = self._as_written(name) if start and not self._told else None
        if found is None:
            if start not in self._rules:
                self._rules[start] = self._choose(start)
            rule = self._rules[start]
            found = self._under(rule, rule.shortened(steps))
            if found is None:  # The name as it stands is never a guess.
                home = self._folders.at(self._home)
                found = self._as_written(name) if start else self._folders.find(home, steps)
            if found is None and self._folders.refusals:
                raise CaptionDBError(
                    f"{self._annotation or 'The source'} names {name}, which may be in "
                    f"{self._folders.refusals[0]}, whose files cannot be listed. Name the "
                    "images' own folder with --images."
                )
            if found is None:
                relative = "/".join(rule.shortened(steps))
                return FoundImage(composed(relative), rule.roots[0], relative)
        if found.folder is not None:
            found.folder.used.append(hash(found.file))
        return found

    def _find_blind(self, start: str, steps: tuple[str, ...]) -> FoundImage:
        """Where folders are not listed, a name must be exact. Reading it tells the rest."""
        if start not in self._rules:
            self._rules[start] = self._probe(start)
        rule = self._rules[start]
        relative = "/".join(rule.shortened(steps))
        return FoundImage(composed(relative), rule.roots[0], relative)

    def _probe(self, start: str) -> _Rule:
        home, own = self._home, self._annotation.name if self._annotation else ""
        beside = start == ".." or _ANNOTATION_FOLDER.search(home.name.lower())
        tops = [home, home.parent] if beside and not self._told else [home]
        folders = [folder for top in tops for folder in likely_folders(top, own)]
        names = [name for name in self._names if start_of(name) == start and parsed(name)[1]]
        for dropped in range(min(len(parsed(names[0])[1]), 8)):
            rule = _Rule([], dropped)
            paths = ["/".join(rule.shortened(parsed(name)[1])) for name in names]
            if not _confuses(rule, names) and (best := best_folder(folders, paths)):
                return _Rule([self._folders.at(best)], dropped)
        raise CaptionDBError(
            f"{home} cannot be listed, and {names[0]} is not in it or in a usual folder near it. "
            "Name the images' own folder with --images."
        )

    def require_folder(self) -> None:
        """Refuses a source for whose images not even a likely folder was found."""
        roots = [root.path for rule in self._rules.values() for root in rule.roots]
        if not (self._folders.are_used or self._told or self._blind) and roots == [self._home]:
            raise CaptionDBError(
                f"{self._annotation}: there is no image folder near it that holds "
                f"{next(iter(self._names))}. Name it with --images. If you have only the images' "
                "URLs, download them with img2dataset."
            )

    def unlisted(self) -> list[str]:
        """It ends the search, which would keep every listing alive."""
        self._more_tiers.close()
        return self._folders.unlisted()

    def prefix_of(self, folder: Folder | None) -> str:
        """The way to a folder from the annotations' own, or from --images."""
        return "" if folder is None else os.path.relpath(str(folder.path), str(self._home)) + "/"

    def _under(self, rule: _Rule, steps: tuple[str, ...]) -> FoundImage | None:
        if len(rule.roots) == 1:
            return self._folders.find(rule.roots[0], steps, rule.as_id)
        hits = [hit for root in rule.roots if (hit := self._folders.find(root, steps, rule.as_id))]
        if len(hits) > 1 and len({os.path.realpath(str(hit.image())) for hit in hits}) > 1:
            raise CaptionDBError(
                f"{self._annotation or 'The source'} names {hits[0].name}, which may be "
                f"{hits[0].image()} or {hits[1].image()}. Name the folder with --images."
            )
        return hits[0] if hits else None

    def _as_written(self, name: str) -> FoundImage | None:
        """A path that leads out of the annotation's folder, and that exists."""
        if (base := self._base.local) is None:
            if self._base.archive or start_of(name) != "..":
                return None
            return self._above(self._base, split_name(os.path.normpath(name.replace("\\", "/"))))
        name = unquote(name[len("file://") :]) if name.startswith("file://") else name
        path = Path(os.path.normpath(base.absolute() / name.replace("\\", "/")))
        folder = self._folders.at(LocalPath(path.parent))
        if (file := folder.spelling(path.name, folder=False)) is None:
            return None
        shared = os.path.commonpath([path.parent, self._top])
        return FoundImage(composed(os.path.relpath(path, shared)), folder, file)

    def _above(self, top: AnyPath, steps: tuple[str, ...]) -> FoundImage | None:
        """As on disk, the id starts where the path leaves the annotation's folder."""
        *inner, name = steps or ("",)
        passed: list[str] = []
        while inner[:1] == [".."]:
            passed, top, inner = [top.name, *passed], top.parent, inner[1:]
        folder = self._folders.at(top / "/".join(inner) if inner else top)
        if (file := folder.spelling(name, folder=False)) is None:
            return None
        while inner and inner[:1] == passed[:1]:
            inner, passed = inner[1:], passed[1:]
        return FoundImage(composed("/".join([*inner, name])), folder, file)

    @cached_property
    def _top(self) -> str:
        """Ids are relative to this, so that they do not depend on the working directory."""
        folders = {str(Path(name).parent) for name in self._names if name.startswith("/")}
        if folders and self._annotation is None and not self._told:
            return os.path.commonpath(list(folders))
        return os.path.abspath(str(self._home))  # noqa: PTH100

    def _choose(self, start: str) -> _Rule:
        names = self._names
        if any(start_of(name) != start for name in names):
            names = [name for name in names if start_of(name) == start]
        rule = self._best(names, names)
        if rule is None and len(names) > _SAMPLE:  # Perhaps only a few of the images are there.
            present = {folded(name) for name in self._listed()}
            some = [name for name in names if folded("".join(split_name(name)[-1:])) in present]
            rule = self._best(some, names)
        if rule is None and (rule := self._best(names, names, as_id=True)):
            hits = (self._under(rule, rule.shortened(parsed(name)[1])) for name in names if name)
            if found := next(filter(None, hits), None):
                logger.info("Taking {} for {}, and so on.", found.image(), found.name)
        home = self._folders.at(self._home)
        named = [
            folder for tier in self._tiers[1:] for folder in tier if self._is_named(folder.path)
        ]
        return rule or _Rule(named[:1] or [home], 0)

    def _listed(self) -> Iterator[str]:
        names = (name for tier in self._each_tier() for folder in tier for name in folder.entries)
        return islice(names, _MOST_LISTED)

    def _best(
        self, tried: Sequence[str], names: Sequence[str], as_id: bool = False
    ) -> _Rule | None:
        """The plainest rule that finds half of the sample, or else the one that finds most."""
        spread = [tried[at] for at in range(0, len(tried), len(tried) // _SAMPLE + 1)]
        sample = [steps for name in spread if (steps := parsed(name)[1])]
        longest = min(max(map(len, sample), default=0), 32)
        best, most = None, 0
        for dropped in [*range(longest - 1), _ALL_STEPS if longest > 1 else 0] if sample else []:
            shortened = [_Rule([], dropped).shortened(steps) for steps in sample]
            outside = self._outside() if longest > 1 and not dropped else []
            for tier in chain(self._each_tier(), outside):
                hits = {
                    root: sum(bool(self._folders.find(root, s, as_id)) for s in shortened)
                    for root in tier
                }
                roots = [root for root in tier if hits[root]]
                roots = [root for root in roots if self._is_named(root.path)] or roots
                count = sum(hits[root] for root in roots)
                rule = _Rule(roots, dropped, as_id)
                if count > most and not _confuses(rule, names):
                    best, most = rule, count
                    if len(roots) > 1:  # The sample may have missed some of the folders.
                        best = _Rule(tier, dropped, as_id)
                    if 2 * count >= len(sample):
                        return best
        return best

    def _is_named(self, folder: AnyPath) -> bool:
        """As `captions_train2017.json` names `train2017`."""
        name = folder.name.lower().removesuffix(".zip")
        own = self._annotation.name.lower() if self._annotation else ""
        return bool(name and re.search(rf"(^|[^a-z0-9]){re.escape(name)}([^a-z0-9]|$)", own))

    def _each_tier(self) -> Iterator[list[Folder]]:
        yield from list(self._tiers)
        for tier in self._more_tiers:
            self._tiers.append(tier)
            yield tier

    def _search(self) -> Generator[list[Folder], None, None]:
        """The folders that may hold the images, the likeliest first."""
        yield from self._downwards(self._home)
        if self._told or self._annotation is None:
            return
        base = self._base
        if _ANNOTATION_FOLDER.search(base.name.lower()):
            yield from self._downwards(base.parent)
        if base.archive:
            yield from self._downwards(base.archive.parent)

    def _outside(self) -> list[list[Folder]]:
        """Training scripts take paths from where they are run, which may be above the file."""
        if self._told or self._annotation is None:
            return []
        here = [] if self._base.is_remote else [LocalPath()]
        return [[self._folders.at(path)] for path in (self._base.parent, *here)]

    def _downwards(self, top: AnyPath) -> Iterator[list[Folder]]:
        tier = [self._folders.at(top)]
        yield tier
        own = self._annotation.name if self._annotation and not self._told else ""
        for _ in range(3):
            entries = [
                (folder.path / name, is_folder)
                for folder in tier
                for name, is_folder in sorted(
                    entry for entry in folder.entries.items() if entry[1] or is_zip(entry[0])
                )
                if not is_junk(name) and may_go_together(name, own)
            ][:_MOST_FOLDERS]
            tier = [self._folders.at(path) for path, is_folder in entries if is_folder]
            yield list(tier)
            # A zip that has been unpacked beside itself is not a second set of images.
            unpacked = {str(folder.path) for folder in tier}
            zips = [p for p, is_folder in entries if not is_folder and str(p)[:-4] not in unpacked]
            opened = [folder for path in zips if (folder := self._folders.unzipped(path))]
            yield opened
            tier += opened


class NameOnly:
    """Stands in for an `ImageFinder` where only the captions are wanted."""

    def find(self, name: str) -> FoundImage:
        plain = name if "/" not in name and "\\" not in name else "/".join(parsed(name)[1])
        return FoundImage(composed(plain), None, name)

    def unlisted(self) -> list[str]:
        return []

    def prefix_of(self, folder: Folder | None) -> str:
        return ""


def _confuses(rule: _Rule, names: Sequence[str]) -> bool:
    """Whether dropping steps would give two images one name."""
    if not rule.dropped:
        return False
    keys = ((hash(steps), hash(rule.shortened(steps))) for _, steps in map(parsed, names) if steps)
    whole, short = np.fromiter(keys, np.dtype((np.int64, 2))).T
    return len(np.unique(short)) < len(np.unique(whole))
