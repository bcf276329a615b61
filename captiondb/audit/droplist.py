"""The list of ids that `duplicates` writes and `subset --exclude` reads."""

import json
import os
from contextlib import suppress
from pathlib import Path

from captiondb.errors import CaptionDBError
from captiondb.store.base import ImageId
from captiondb.store.locations import SUFFIX


def check_replaceable(path: Path) -> None:
    """Only an earlier list is ever written over."""
    if os.path.lexists(path) and not _is_list(path):
        raise CaptionDBError(
            f"{path} already exists and is not a JSON list of ids, so it is never overwritten. "
            "Choose another name, or remove it yourself."
        )
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise CaptionDBError(f"{path} cannot be written in {folder}. Choose another folder.")


def write_list(path: Path, image_ids: list[ImageId]) -> None:
    """The list is whole or absent: a part of one would leave duplicates in."""
    check_replaceable(path)
    target = path.resolve()
    partial = target.with_name(f"{target.name}.{os.getpid()}{SUFFIX}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w") as file:
            file.write(json.dumps(image_ids, indent=0) + "\n")
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise CaptionDBError(
            f"{path} could not be written: {error.strerror}. Make room, or choose another name."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _is_list(path: Path) -> bool:
    if not path.is_file():
        return False
    with suppress(ValueError, RecursionError), path.open("rb") as file:
        start = file.read(64)  # A dataset, or a file of annotations, is too large to read whole.
        if not start:  # as `mktemp` leaves it
            return True
        if b"".join(start.split())[:2] not in (b"[{", b"[[") and start.lstrip().startswith(b"["):
            return all(type(item) in (int, str) for item in json.loads(start + file.read()))
    return False
