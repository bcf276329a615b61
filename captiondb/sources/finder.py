"""From an image's name, as an annotation file spells it, to its file.

One rule serves all names that start alike: a few folders to look in, and how many leading steps of
the name to drop. It is chosen by trying a sample. Guessing for each name alone would pair a missing
`train/1.jpg` with `val/1.jpg`.
"""

import os
import re
from array import array
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.path import AnyPath, composed, is_junk, split_name
from captiondb.fs.resolve import as_path
from captiondb.fs.retries import CannotList, Denied, Unreachable
from captiondb.fs.zips import is_zip, unzipped
from captiondb.runtime.messages import logger
from captiondb.runtime.threads import map_in_order
from captiondb.sources.base import SourceOptions
from captiondb.sources.names import bare, folded, is_picture, parsed, start_of
from captiondb.sources.splits import may_go_together
from captiondb.sources.spool import Spool, batched

_SAMPLE = 64
_MOST_FOLDERS = 2000
_MOST_LISTED = 200_000
_ALL_STEPS = 1 << 30
_ANNOTATION_FOLDER = re.compile(
    r"(^|[-_ .])(annotations?|anns?|captions?|labels?|text|meta|metadata|karpathy|splits?|"
    r"jsons?|csvs?|lists?)$"
)
_PROBED = 8
_NAMES_FOR_A_PATTERN = 1000
_MOST_PATTERNS = 3  # One folder may hold COCO_train2014_*, COCO_val2014_* and COCO_test2014_*.
_NUMBERED = re.compile(r"(.*?)([0-9]{1,30})")
_PREFIXED = re.compile(r"([^_-]+[_-]).+")


@dataclass
class Found(Sequence[tuple[str, int, str]]):
    """Where some names lead, whether or not files are there."""

    names: Sequence[str]  # their relative paths, which serve as ids
    folders: Sequence[int]  # by number, or 0 for a name whose file is not looked for
    files: Sequence[str]  # the names in those folders, or as written

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, at: Any) -> Any:
        return self.names[at], self.folders[at], self.files[at]


class _Hit(NamedTuple):
    """A file that is there."""

    name: str
    folder: "Folder"
    file: str

    def __str__(self) -> str:
        return str(self.folder.path / self.file)


class Folder:
    """One folder's listing. A look-up forgives case, accents and a missing suffix."""

    def __init__(self, path: AnyPath, number: int, refusals: list[AnyPath]) -> None:
        self.path, self.number, self._refusals = path, number, refusals
        self.used = array("q")  # the hashes of the files that were found, in less memory than a set

    def unused(self) -> Iterator[str]:
        hashes = np.fromiter(map(hash, self.entries), np.int64, len(self.entries))
        used, every = np.sort(self.used), np.sort(hashes)
        spare = every[used.take(used.searchsorted(every), mode="clip") != every]
        return compress(self.entries, np.isin(hashes, spare).tolist())

    @cached_property
    def entries(self) -> dict[str, bool]:
        try:
            return self.path.listdir()
        except CannotList:  # It matters only if an image is not found elsewhere.
            self._refusals.append(self.path)
            return {}

    @cached_property
    def _by_stem(self) -> tuple[Any, Any]:
        """The names in the order of these hashes, which takes a tenth of a dict's memory."""
        batches = (folded("/".join(names)).split("/") for names in batched(self.entries, 4096))
        stems = ([hash(name.rpartition(".")[0] or name) for name in names] for names in batches)
        hashes = np.fromiter(chain.from_iterable(stems), np.int64)
        order = np.argsort(hashes)
        return hashes[order], np.fromiter(self.entries, object, len(order))[order]

    def _alike(self, key: str) -> list[str]:
        hashes, names = self._by_stem
        return list(names[hashes.searchsorted(hash(key)) : hashes.searchsorted(hash(key), "right")])

    def spelling(self, name: str, *, folder: bool) -> str | None:
        """None also for a spelling that fits several files."""
        if self.entries.get(name) is folder:
            return name
        loose = folded(name)
        stem = loose.rpartition(".")[0] or loose
        same = [one for one in self._alike(stem) if folded(one) == loose]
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
        self.numbered: list[Folder] = []  # from 1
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
        return self._known.get(path.absolute()) or self._add(path.absolute(), path)

    def _add(self, key: AnyPath, path: AnyPath) -> Folder:
        self._known[key] = folder = Folder(path, len(self.numbered) + 1, self.refusals)
        self.numbered.append(folder)
        return folder

    def _child(self, folder: Folder, step: str) -> Folder | None:
        if (folder, step) not in self._children:
            child = None
            if name := folder.spelling(step, folder=True):
                child = self.at(folder.path / name)
            elif name := folder.spelling(f"{step}.zip", folder=False):
                child = self.unzipped(folder.path / name)
                child = self._child(child, step) or child
            self._children[folder, step] = child
        return self._children[folder, step]

    def unzipped(self, path: AnyPath) -> Folder:
        try:
            return self._known.get(path) or self._add(path, unzipped(path))
        except Unreachable:
            raise
        except CaptionDBError as error:
            logger.warning("{}", error)
            return self._add(path, path)

    def find(self, root: Folder, steps: tuple[str, ...], as_id: bool = False) -> _Hit | None:
        folder = root
        for step in steps[:-1]:
            if (child := self._child(folder, step)) is None:
                return None
            folder = child
        file = folder.spelling(steps[-1], folder=False)
        file = folder.spelling_of_id(steps[-1]) if as_id and file is None else file
        return None if file is None else _Hit(composed("/".join(steps)), folder, file)


class _Rule(NamedTuple):
    """The folders to look in, and how many leading steps of a name to drop."""

    roots: list["Folder"]
    dropped: int
    as_id: bool = False  # whether the files pad or prefix the names

    def shortened(self, steps: tuple[str, ...]) -> tuple[str, ...]:
        return steps[min(self.dropped, len(steps) - 1) :]


def images_folder(options: SourceOptions) -> AnyPath | None:
    """The folder or zip that --images names."""
    if options.images is None:
        return None
    path = as_path(options.images, options.storage_options).cached()
    if not (folder := unzipped(path)).is_dir():
        raise CaptionDBError(f"There is no image folder {path}. Check --images.")
    return folder


class ImageFinder:
    """Finds the files of one source's image names. A name that fits two files is refused."""

    def __init__(
        self,
        annotation: AnyPath | None,
        options: SourceOptions,
        names: Sequence[str],
        folders: Folders,
    ) -> None:
        """`annotation` is the file that gives the names, or None if Python objects do."""
        images = images_folder(options)
        self._annotation, self._names, self._told = annotation, names, images is not None
        self._base = annotation.parent if annotation else LocalPath()
        if annotation and self._base.name in ("", ".."):
            self._base = self._base.resolve()  # to have a name and a parent
        self.home, self._folders = images or self._base, folders
        # By the folders in a name: the one that they lead to, and how the ids there start.
        self._ways: dict[str, tuple[Folder, str]] = {}
        self._rules: dict[str, _Rule] = {}
        self._tiers: list[list[Folder]] = []
        self._more_tiers = self._search()
        self._blind = not self.home.can_list()

    def find_all(self, names: Sequence[str]) -> Found:
        """An image that is not there still gets a path, which then reads as a missing file."""
        text, inner = "\n".join(["", *names]), names[0][: names[0].rfind("/") + 1]
        # Most often they all lie in one folder, just as they are written.
        if inner in self._ways and text.isascii() and text.count(f"\n{inner}") == len(names):
            folder, prefix = self._ways[inner]
            files = [name[len(inner) :] for name in names] if inner else names
            if list(map(folder.entries.get, files)).count(False) == len(files):
                folder.used.fromlist(list(map(hash, files)))
                ids = [prefix + file for file in files] if prefix else files
                return Found(ids, [folder.number] * len(files), files)
        return Found(*zip(*map(self.find, names), strict=True))

    def file_of(self, name: str) -> AnyPath:
        _, folder, file = self.find(name)
        return self._folders.numbered[folder - 1].path / file

    def find(self, name: str) -> tuple[str, int, str]:
        """One entry of a `Found`."""
        inner, slash, file = name.rpartition("/")
        folder, prefix = self._ways.get(inner + slash, (None, ""))
        if folder and folder.entries.get(file) is False and file.isascii():
            folder.used.append(hash(file))
            return prefix + file, folder.number, file
        start, steps = parsed(name)
        if not steps:
            return name, 0, name
        hit = self._as_written(name) if start and not (self._told or self._blind) else None
        if hit:
            return self._taken(name, hit, is_the_way=True)
        if start not in self._rules:
            self._rules[start] = self._probe(start) if self._blind else self._choose(start)
        rule = self._rules[start]
        shortened = rule.shortened(steps)
        # Where folders are not listed, a name must be exact. Reading it tells the rest.
        if not self._blind:
            if hit := self._under(rule, shortened):
                return self._taken(name, hit, is_the_way=len(rule.roots) == 1)
            home = self._folders.at(self.home)  # The name as it stands is never a guess.
            if hit := self._as_written(name) if start else self._folders.find(home, steps):
                return self._taken(name, hit, is_the_way=False)
            if self._folders.refusals:
                raise CaptionDBError(
                    f"{self._annotation or 'The source'} names {name}, which may be in "
                    f"{self._folders.refusals[0]}, whose files cannot be listed. Name the "
                    "images' own folder with --images."
                )
        folder = rule.roots[0]
        if inner := "/".join(shortened[:-1]):
            folder = self._folders.at(folder.path / inner)
        return composed("/".join(shortened)), folder.number, shortened[-1]

    def _taken(self, name: str, hit: _Hit, *, is_the_way: bool) -> tuple[str, int, str]:
        """`is_the_way` if every name with the same folders is first looked for there."""
        cut = name.rfind("/") + 1
        if is_the_way and name[cut:] == hit.file and hit.name.endswith(hit.file):
            self._ways[name[:cut]] = hit.folder, hit.name.removesuffix(hit.file)
        hit.folder.used.append(hash(hit.file))
        return hit.name, hit.folder.number, hit.file

    def _probe(self, start: str) -> _Rule:
        home, own = self.home, self._annotation.name if self._annotation else ""
        beside = start == ".." or _ANNOTATION_FOLDER.search(home.name.lower())
        tops = [home, home.parent] if beside and not self._told else [home]
        folders = [folder for top in tops for folder in _likely_folders(top, own)]
        names = [name for name in self._names if start_of(name) == start and parsed(name)[1]]
        for dropped in range(min(len(parsed(names[0])[1]), 8)):
            rule = _Rule([], dropped)
            paths = ["/".join(rule.shortened(parsed(name)[1])) for name in names]
            if not _confuses(rule, names) and (best := _best_folder(folders, paths)):
                return _Rule([self._folders.at(best)], dropped)
        raise CaptionDBError(
            f"{home} cannot be listed, and {names[0]} is not in it or in a usual folder near it. "
            "Name the images' own folder with --images."
        )

    def require_folder(self) -> None:
        """Refuses a source for whose images not even a likely folder was found."""
        roots = [root.path for rule in self._rules.values() for root in rule.roots]
        if not (self._folders.are_used or self._told or self._blind) and roots == [self.home]:
            raise CaptionDBError(
                f"{self._annotation}: there is no image folder near it that holds "
                f"{next(iter(self._names))}. Name it with --images. If you have only the images' "
                "URLs, download them with img2dataset."
            )

    def close(self) -> None:
        """End the search, which would keep every listing alive."""
        self._more_tiers.close()

    def _under(self, rule: _Rule, steps: tuple[str, ...]) -> _Hit | None:
        if len(rule.roots) == 1:
            return self._folders.find(rule.roots[0], steps, rule.as_id)
        hits = [hit for root in rule.roots if (hit := self._folders.find(root, steps, rule.as_id))]
        if len(hits) > 1 and len({os.path.realpath(str(hit)) for hit in hits}) > 1:
            raise CaptionDBError(
                f"{self._annotation or 'The source'} names {hits[0].name}, which may be "
                f"{hits[0]} or {hits[1]}. Name the folder with --images."
            )
        return hits[0] if hits else None

    def _as_written(self, name: str) -> _Hit | None:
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
        return _Hit(composed(os.path.relpath(path, shared)), folder, file)

    def _above(self, top: AnyPath, steps: tuple[str, ...]) -> _Hit | None:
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
        return _Hit(composed("/".join([*inner, name])), folder, file)

    @cached_property
    def _top(self) -> str:
        """Ids are relative to this, so that they do not depend on the working directory."""
        folders = {str(Path(name).parent) for name in self._names if name.startswith("/")}
        if folders and self._annotation is None and not self._told:
            return os.path.commonpath(list(folders))
        return os.path.abspath(str(self.home))  # noqa: PTH100

    def _choose(self, start: str) -> _Rule:
        names = self._names
        if any(start_of(name) != start for name in _spread(names)):
            names = [name for name in names if start_of(name) == start]
        rule = self._best(names, names)
        if rule is None and len(names) > _SAMPLE:  # Perhaps only a few of the images are there.
            present = {folded(name) for name in self._listed()}
            some = [name for name in names if folded("".join(split_name(name)[-1:])) in present]
            rule = self._best(some, names)
        if rule is None and (rule := self._best(names, names, as_id=True)):
            hits = (self._under(rule, rule.shortened(parsed(name)[1])) for name in names if name)
            if found := next(filter(None, hits), None):
                logger.info("Taking {} for {}, and so on.", found, found.name)
        home = self._folders.at(self.home)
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
        sample = [steps for name in _spread(tried) if (steps := parsed(name)[1])]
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
        yield from self._downwards(self.home)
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
            opened = list(map(self._folders.unzipped, zips))
            yield opened
            tier += opened


class FoundFiles:
    """Where each of a source's names leads, in their order. It keeps no folder's listing."""

    def __init__(self, found: Iterable[Found], folders: Folders, top: AnyPath) -> None:
        self._found = Spool()
        places, files, names = array("i"), array("q"), array("q")
        for batch in found:
            self._found.add(batch)
            places.fromlist(list(batch.folders))
            files.fromlist(list(map(hash, batch.files)))
            names.fromlist(list(map(hash, batch.names)))
        self.name_hashes = np.asarray(names)
        # Both are equal for one file.
        self.keys = np.asarray(places), np.where(np.asarray(places) == 0, names, files)
        self._folders = [folder.path for folder in folders.numbered]
        self._prefixes = [os.path.relpath(str(path), str(top)) + "/" for path in self._folders]

    def name(self, number: int) -> str:
        return str(self._found[number][0])

    def image(self, number: int) -> AnyPath | str:
        _, place, file = self._found[number]
        return self._folders[place - 1] / file if place else str(file)

    def path(self, number: int) -> str:
        """The way to the file from `top`."""
        name, place, file = self._found[number]
        return str(self._prefixes[place - 1].removeprefix("./") + file if place else name)

    def paths(self) -> Iterator[str]:
        return map(self.path, range(len(self._found)))

    def folders(self) -> Counter[str]:
        """How many of the paths lie in each folder."""
        places = self.keys[0]
        unfound = np.flatnonzero(places == 0).tolist()
        counts = Counter(self.name(number).rpartition("/")[0] for number in unfound)
        for prefix, count in zip(self._prefixes, np.bincount(places)[1:].tolist(), strict=False):
            counts[prefix.removeprefix("./").removesuffix("/")] += count
        return +counts


def as_written(name: str) -> str:
    """The id of an image whose file is not looked for."""
    return composed("/".join(parsed(name)[1]))


def _spread(names: Sequence[str]) -> list[str]:
    return [names[at] for at in range(0, len(names), len(names) // _SAMPLE + 1)]


def _confuses(rule: _Rule, names: Sequence[str]) -> bool:
    """Whether dropping steps would give two images one name."""
    if not rule.dropped:
        return False
    keys = ((hash(steps), hash(rule.shortened(steps))) for _, steps in map(parsed, names) if steps)
    whole, short = np.fromiter(keys, np.dtype((np.int64, 2))).T
    return len(np.unique(short)) < len(np.unique(whole))


def _likely_folders(top: AnyPath, annotation: str) -> Iterator[AnyPath]:
    """As `captions_train2017.json` names `train2017`."""
    named = re.findall(r"(?:train|val|test)[a-z]*\d*", annotation)[-1:]
    yield top
    for name in (*named, "images", "Images", *(f"images/{name}" for name in named)):
        yield top / name


def _best_folder(folders: list[AnyPath], paths: list[str]) -> AnyPath | None:
    """The first that holds half of a sample, or else the one that holds most."""
    sample = paths[:: len(paths) // _PROBED + 1]
    best, most, refusal = None, 0, None
    for folder in folders:
        answers = list(map_in_order(is_there, (folder / p for p in sample), _PROBED, _PROBED))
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
