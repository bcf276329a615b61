"""From what a user typed to paths: a name, a URL, or a pattern that names many files."""

import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from captiondb.errors import CaptionDBError
from captiondb.fs.clients import Address
from captiondb.fs.local import LocalPath
from captiondb.fs.path import AnyPath, PathLike, StorageOptions, is_junk
from captiondb.fs.remote import CachedRemotePath, RemotePath
from captiondb.fs.urls import is_remote, local_path
from captiondb.runtime.arguments import check_storage_options

_MOST_SHARDS = 1_000_000


def as_path(name: PathLike, storage_options: StorageOptions = None) -> AnyPath:
    """The path for a name or a URL. Nothing is asked of a server until it is used."""
    check_storage_options(storage_options)
    if is_remote(name):
        return RemotePath(Address(os.fsdecode(name), dict(storage_options or {})))
    return LocalPath(local_path(name))


def expand(name: str, whole: AnyPath) -> list[AnyPath]:
    """Each file of a pattern such as `shard-{000..012}.tar` or `*.parquet`, once.

    All must be there. `whole` is the path of `name`, and if that exists the list is empty.
    """
    if isinstance(whole, RemotePath):
        return list(dict.fromkeys(_at_url(whole.cached())))
    if os.path.exists(str(whole)):  # noqa: PTH110
        return []
    files = (LocalPath(file) for one in _braces(local_path(name)) for file in _on_disk(one))
    return list(dict.fromkeys(files))


def _on_disk(name: str) -> list[str]:
    path = Path(name)
    if "*" in path.name:
        LocalPath(path.parent).check_finished()
    found = sorted(map(str, path.parent.glob(path.name))) if "*" in path.name else [name]
    found = [one for one in found if "*" not in name or not is_junk(Path(one).name)]
    if not found or not os.path.isfile(found[0]):  # noqa: PTH113
        raise CaptionDBError(f"{name} does not exist. Check the path.")
    return found


def _at_url(whole: CachedRemotePath) -> list[CachedRemotePath]:
    named = whole.with_spellings(_braces)
    if named == [whole] and "*" not in whole.name:
        if not (whole.is_dir() or whole.is_file()):
            raise _absent(whole)
        return []
    whole.prefetch_listings(list(dict.fromkeys(file.parent for file in named)))
    files = [file for one in named for file in (_matching(one) if "*" in one.name else [one])]
    for file, exists in zip(files, whole.map(CachedRemotePath.is_file, files), strict=True):
        if not exists:
            raise _absent(file)
    return files


def _matching(pattern: CachedRemotePath) -> list[CachedRemotePath]:
    pattern.parent.check_finished()
    names = sorted(name for name, is_folder in pattern.parent.listdir().items() if not is_folder)
    names = [name for name in names if fnmatchcase(name, pattern.name) and not is_junk(name)]
    if not names:
        raise _absent(pattern)
    return [pattern.parent / name for name in names]


def _absent(path: CachedRemotePath) -> CaptionDBError:
    return CaptionDBError(f"{path} does not exist. Check the URL.")


def _braces(pattern: str) -> list[str]:
    # The library spells out a whole range before it gives the first name.
    ranges = re.findall(r"(-?\d+)\.\.(-?\d+)", pattern)
    with suppress(ValueError):
        if all(abs(int(last) - int(first)) < _MOST_SHARDS for first, last in ranges):
            return list(islice(braceexpand(pattern, escape=False), _MOST_SHARDS))
    return [pattern]
