"""Splits that go by the image: by its folder, by its name, or by a list of names."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, split_name
from captiondb.fs.retries import Unreachable
from captiondb.sources import splits
from captiondb.sources.base import SourceOptions
from captiondb.sources.documents import loads, parsing
from captiondb.sources.finding.names import bare, is_picture
from captiondb.sources.text_file import TextFile

_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".json")
_MOST_LISTS = 50
_SEPARATOR = re.compile(r"[,;:|\t]")
_NAME_AND_SPLIT = re.compile(r"(.+?)[,;\s]+(\w+)")
_JSON_NAMES = re.compile(r'(?:\{\s*"(\w+)"\s*:\s*)?\[\s*["\d]')

Paths = Callable[[], Iterable[str]]  # It gives them anew on each call, as they may be many.


@dataclass(frozen=True)
class SplitClues:
    """What the files of a source, and those around them, say of its splits."""

    named: str | None = None  # the split that its files are named after
    lists: tuple[AnyPath, ...] = ()  # of the names in each split
    folder: AnyPath | None = None  # in which such lists are still to be looked for


def find_lists(folder: AnyPath, names: Iterable[str], options: SourceOptions) -> list[str]:
    """Those of the files that list the names in a split, as `train.txt` or `splits.json` do."""
    likely = (
        name
        for name in names
        if name.lower().endswith(_SUFFIXES)
        if "split" in (own := name.rpartition("/")[2]).lower() or splits.split_in(own)
    )
    found = []
    for name in islice(likely, _MOST_LISTS):
        try:
            if _is_list(TextFile(folder / name, options)):
                found.append(name)
        except Unreachable:
            raise
        except CaptionDBError:  # It is then named as a file that was not read.
            continue
    return found


def _is_list(file: TextFile) -> bool:
    own = splits.split_in(file.path.name)
    if file.head.startswith(("{", "[")):
        start = _JSON_NAMES.match(file.head)
        return bool(start and splits.is_split(start[1] or own))
    lines = [line.strip() for line in file.head.splitlines()[:20] if line.strip()]
    if own is None:
        return len(lines) > 1 and all(map(_name_and_split, lines[1:]))
    names = (
        not _SEPARATOR.search(line) and (is_picture(line) or " " not in line) for line in lines
    )
    return bool(lines) and all(names)


def _name_and_split(line: str) -> tuple[str, str] | None:
    pair = _NAME_AND_SPLIT.fullmatch(line.strip())
    fits = pair and splits.is_split(pair[2]) and not _SEPARATOR.search(pair[1])
    return (pair[1], pair[2].lower()) if pair and fits else None


def _entries(file: TextFile) -> Iterator[tuple[Any, str]]:
    """Each name, with its split."""
    own = splits.split_in(file.path.name)
    if file.head.startswith(("{", "[")):
        with parsing(file):
            value = loads(file.utf8())
        for split, names in value.items() if isinstance(value, dict) else [(own, value)]:
            if isinstance(names, list):
                yield from ((name, str(split).lower()) for name in names)
    elif own:
        yield from ((line.strip(), own) for line in file.lines())
    else:
        yield from filter(None, map(_name_and_split, file.lines()))


def _steps(name: object) -> tuple[str, ...]:
    """From the file upwards, without its suffix or the zeros that pad a number."""
    *folders, file = split_name(bare(str(name).strip('"'))) or ("",)
    return (file.lstrip("0") if file.isdecimal() else file), *reversed(folders)


def _by_lists(paths: Paths, files: list[TextFile]) -> list[frozenset[str]]:
    listed: dict[str, list[tuple[tuple[str, ...], str]]] = defaultdict(list)
    for name, split in (entry for file in files for entry in _entries(file)):
        listed[(steps := _steps(name))[0]].append((steps, split))
    known: dict[frozenset[str], frozenset[str]] = {}

    def splits_of(path: str) -> frozenset[str]:
        ours = _steps(path)
        found = frozenset(
            split
            for theirs, split in listed.get(ours[0], ())
            if ours[: len(theirs)] == theirs[: len(ours)]
        )
        return known.setdefault(found, found)

    return list(map(splits_of, paths())) if listed else []


def by_folder(paths: Paths, split: str | None) -> list[frozenset[str]]:
    """Each path's split. A few among many are only classes, such as `bullet_train`."""
    folders = splits.splits_of({path.rpartition("/")[0] for path in paths()}, split)
    if not any(folders.values()):
        return []
    known = {label: frozenset([label] if label else []) for label in folders.values()}
    found = [known[folders[path.rpartition("/")[0]]] for path in paths()]
    return found if split or 2 * sum(map(bool, found)) >= len(found) else []


def _by_file_name(paths: Paths, split: str | None) -> list[frozenset[str]]:
    """Only if every name has a split, as `COCO_val2014_1.jpg` has."""
    known: dict[str, frozenset[str]] = {}
    found = []
    for path in paths():
        if not (label := splits.split_in(path.rpartition("/")[2], split)):
            return []
        found.append(known.setdefault(label, frozenset([label])))
    return found


def _lists(clues: SplitClues, options: SourceOptions) -> list[TextFile]:
    files, folder = list(clues.lists), clues.folder
    if folder and (options.split or not folder.is_remote) and folder.can_list():
        texts = sorted(name for name in folder.listdir() if name.lower().endswith(_SUFFIXES))
        files += [folder / name for name in find_lists(folder, texts, options)]
    return [TextFile(file, options) for file in files]


def select_images(
    source: str, paths: Paths, options: SourceOptions, clues: SplitClues
) -> list[bool] | None:
    """Whether each image is of the wanted split. None if nothing here tells splits apart.

    The paths start below the source. Files that are named after a split are not divided again:
    Karpathy's training split has images in `val2014`.
    """
    if clues.named:
        return None
    split, labels = options.split, _by_lists(paths, _lists(clues, options))
    if not any(labels):
        labels = by_folder(paths, split) or _by_file_name(paths, split)
    if not any(labels):
        return None
    counts = Counter(label for found in labels for label in found or ["none"])
    wanted = splits.wanted_of(source, counts, split) if split else None
    if wanted is not None and not wanted:
        splits.refuse(source, split, sorted(counts.keys() - {"none"})[:20])
    splits.report(source, counts, wanted, "images")
    return [wanted is None or not wanted.isdisjoint(found) for found in labels]
