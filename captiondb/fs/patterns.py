"""The files of a pattern such as `shard-{000..012}.tar` or `*.parquet`. All must be there."""

import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from captiondb.errors import CaptionDBError
from captiondb.fs.ahead import map_ahead
from captiondb.fs.listed import RemotePlace
from captiondb.fs.places import Place, is_litter, is_remote, listing, refuse_unfinished
from captiondb.fs.urls import local_path

_MOST_SHARDS = 1_000_000


def expanded(name: str, whole: Path | RemotePlace) -> list[Place]:
    """Each file once. Empty if `whole` is itself a file or a folder."""
    if isinstance(whole, RemotePlace):
        return list(dict.fromkeys(_at_url(whole)))
    if os.path.exists(whole):  # noqa: PTH110
        return []
    files = (Path(file) for one in _braces(local_path(name)) for file in _on_disk(one))
    return list(dict.fromkeys(files))


def _on_disk(name: str) -> list[str]:
    path = Path(name)
    if "*" in path.name:
        refuse_unfinished(path.parent)
    found = sorted(map(str, path.parent.glob(path.name))) if "*" in path.name else [name]
    found = [one for one in found if "*" not in name or not is_litter(Path(one).name)]
    if not found or not os.path.isfile(found[0]):  # noqa: PTH113
        raise CaptionDBError(f"{name} does not exist. Check the path.")
    return found


def _at_url(whole: RemotePlace) -> list[RemotePlace]:
    named = whole.respelt(_braces)
    if named == [whole] and "*" not in whole.name:
        if not (whole.is_dir() or whole.is_file()):
            raise _absent(whole)
        return []
    folders = list(dict.fromkeys(file.parent for file in named))
    list(map_ahead(RemotePlace.can_list, folders, is_remote))
    files = [file for one in named for file in (_matching(one) if "*" in one.name else [one])]
    for file, exists in zip(files, map_ahead(RemotePlace.is_file, files, is_remote), strict=True):
        if not exists:
            raise _absent(file)
    return files


def _matching(pattern: RemotePlace) -> list[RemotePlace]:
    refuse_unfinished(pattern.parent)
    names = sorted(name for name, is_folder in listing(pattern.parent).items() if not is_folder)
    names = [name for name in names if fnmatchcase(name, pattern.name) and not is_litter(name)]
    if not names:
        raise _absent(pattern)
    return [pattern.parent / name for name in names]


def _absent(place: RemotePlace) -> CaptionDBError:
    return CaptionDBError(f"{place} does not exist. Check the URL.")


def _braces(pattern: str) -> list[str]:
    # The library spells out a whole range before it gives the first name.
    ranges = re.findall(r"(-?\d+)\.\.(-?\d+)", pattern)
    with suppress(ValueError):
        if all(abs(int(last) - int(first)) < _MOST_SHARDS for first, last in ranges):
            return list(islice(braceexpand(pattern, escape=False), _MOST_SHARDS))
    return [pattern]
