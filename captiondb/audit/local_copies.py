"""The files of a dataset, each on a local disk for as long as it is looked at."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from captiondb.fs.path import AnyPath
from captiondb.fs.retries import Denied, Unreachable
from captiondb.fs.transfers import known_to_exist
from captiondb.fs.urls import is_web
from captiondb.store.manifest import SHARD_NAME, Manifest, read_manifest
from captiondb.store.write.shard import digest_of

_DOWNLOADS = 3


def manifest_at(location: AnyPath) -> Manifest | None:
    """None for a single file, and where there is nothing."""
    if location.is_remote and not is_web(location.full_name) and location.is_visible_file():
        return None
    with suppress(FileNotFoundError, NotADirectoryError, Denied):
        return read_manifest(location)
    return None


def shards_in(folder: AnyPath) -> list[str]:
    """By their names alone, which sort as their records do."""
    return sorted(filter(SHARD_NAME.fullmatch, folder.file_sizes()))


@contextmanager
def on_disk(file: AnyPath) -> Iterator[Path | None]:
    """None if it is missing. A file at a URL is downloaded afresh, and removed afterwards."""
    if local := file.local:
        yield local if local.exists() else None
        return
    with tempfile.TemporaryDirectory(prefix="captiondb-") as folder:
        copy = Path(folder, "dataset")
        yield copy if _download(file, copy) else None


def _download(file: AnyPath, copy: Path) -> bool:
    """A shard's name tells damage on the way, which another download does not repeat."""
    seen = {file.name.removesuffix(".lmdb").rpartition("-")[2]}
    for _ in range(_DOWNLOADS):
        try:
            if not file.is_file():
                return False
            file.copy_to(copy)
        except FileNotFoundError:
            return False
        if not SHARD_NAME.fullmatch(file.name) or (digest := digest_of(copy)) in seen:
            return True
        seen.add(digest)
    raise _unsteady(file)


def copies(file: AnyPath, copy: Path) -> Iterator[Path]:
    """`copy`, and for whoever finds fault with it, new downloads until two agree.

    Only the last one that was given is left on disk.
    """
    yield copy
    if file.local:
        return
    seen = [digest_of(copy)]
    while len(seen) < _DOWNLOADS:
        copy.unlink()
        fresh = copy.with_name(f"download-{len(seen)}")  # A checker knows a file by its name.
        with known_to_exist(file):
            file.copy_to(fresh)
        if (digest := digest_of(fresh)) == seen[-1]:
            fresh.rename(copy)
            return
        yield (copy := fresh)
        if digest in seen:
            return
        seen.append(digest)
    raise _unsteady(file)


def _unsteady(file: AnyPath) -> Unreachable:
    return Unreachable(
        f"{file} differed in each of {_DOWNLOADS} downloads. Check the server and the network, and "
        "run it again."
    )
