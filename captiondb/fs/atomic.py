"""Giving a finished file its name, so that a crash leaves either all of it or none."""

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

PARTIAL = ".captiondb-partial"  # ends the name of whatever is not finished


def partial_name(name: str) -> str:
    """A hidden name to build `name` under. It is short, and a later run finds it again."""
    return f".{xxh3_64_hexdigest(os.fsencode(name))}{PARTIAL}"


def publish(source: Path, target: Path) -> None:
    """Move a file over `target`, which is on the same file system."""
    _sync(source)
    source.replace(target)
    _sync_folder(target.parent)


def publish_new(sources: Sequence[Path], folder: Path) -> None:
    """Move files and folders into `folder`, in order, or else leave them all where they were.

    Nothing is replaced: `FileExistsError` names what is in the way.
    """
    for source in filter(Path.is_file, sources):
        _sync(source)
    moved = []
    try:
        for source in sources:
            _move_new(source, folder / source.name)
            moved.append(source)
    except BaseException as error:
        for source in moved:
            with suppress(OSError):
                (folder / source.name).rename(source)
        if isinstance(error, OSError) and error.errno in (errno.EEXIST, errno.ENOTEMPTY):
            raise _in_the_way(folder / sources[len(moved)].name) from None
        raise
    _sync_folder(folder)


def _move_new(source: Path, target: Path) -> None:
    """Renaming would replace a file that has appeared since the start; linking refuses to."""
    try:
        os.link(source, target)
    except OSError:  # It is taken, it is a folder, or the file system has no links.
        if os.path.lexists(target):
            raise _in_the_way(target) from None
        source.rename(target)
    else:
        source.unlink()


def _in_the_way(target: Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Not every file system can sync a folder.
        _sync(folder)
