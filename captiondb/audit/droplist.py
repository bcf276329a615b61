"""The list of ids that `duplicates` writes and `subset --exclude` reads."""

import json
import os
from contextlib import suppress

from captiondb.errors import CaptionDBError
from captiondb.fs.path import AnyPath, PathLike, reading
from captiondb.fs.resolve import as_path
from captiondb.store.base import ImageId
from captiondb.store.write.staging import writing


def check_replaceable(name: PathLike) -> None:
    """Only an earlier list is ever written over."""
    target = as_path(name)
    if path := target.resolve().local:
        folder = next((parent for parent in path.parents if parent.exists()), path)
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise CaptionDBError(f"{target} cannot be written in {folder}. Choose another folder.")
    else:
        target.check_file_name("leaked.json")
    if target.exists():
        file = target.cached()
        with reading(file):
            if not (file.is_file() and _is_list(file)):
                raise CaptionDBError(
                    f"{target} already exists and is not a JSON list of ids, so it is never "
                    "overwritten. Choose another name, or remove it yourself."
                )


def write_list(name: PathLike, image_ids: list[ImageId]) -> None:
    """The list is whole or absent: a part of one would leave duplicates in."""
    check_replaceable(name)
    target = as_path(name)
    with writing(str(target)):
        # A link stays a link.
        target.resolve().write_bytes(json.dumps(image_ids, indent=0).encode() + b"\n")


def _is_list(path: AnyPath) -> bool:
    with suppress(ValueError, RecursionError), path.open("rb") as file:
        start = file.read(64)  # A dataset, or a file of annotations, is too large to read whole.
        if not start:  # as `mktemp` leaves it
            return True
        if b"".join(start.split())[:2] not in (b"[{", b"[[") and start.lstrip().startswith(b"["):
            return all(type(item) in (int, str) for item in json.loads(start + file.read()))
    return False
