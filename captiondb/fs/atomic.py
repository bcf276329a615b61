"""Giving a finished file its name, so that a crash leaves either all of it or none."""

import os
from pathlib import Path

from xxhash import xxh3_64_hexdigest

PARTIAL = ".captiondb-partial"  # ends the name of whatever is not finished


def partial_name(name: str) -> str:
    """A hidden name to build `name` under. It is short, and a later run finds it again."""
    return f".{xxh3_64_hexdigest(os.fsencode(name))}{PARTIAL}"


def publish(source: Path, target: Path) -> None:
    """Move a file over `target`, which is on the same file system."""
    sync(source)
    source.replace(target)
    sync(target.parent)


def sync(path: Path) -> None:
    """Write a file, or a folder's list of names, through to the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Not every file system can sync a folder.
            raise
