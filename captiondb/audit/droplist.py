"""The list of ids that `duplicates` writes and `subset --exclude` reads."""

import json
import os
from contextlib import suppress

from captiondb.errors import CaptionDBError
from captiondb.fs.path import Local, PathLike, locate
from captiondb.fs.places import Place, place_of, reading
from captiondb.store.base import ImageId
from captiondb.store.write.staging import writing


def check_replaceable(name: PathLike) -> None:
    """Only an earlier list is ever written over."""
    target = locate(name)
    if isinstance(target, Local):
        path = target.path.resolve()
        folder = next((parent for parent in path.parents if parent.exists()), path)
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise CaptionDBError(f"{target} cannot be written in {folder}. Choose another folder.")
    else:
        target.check_file_name("leaked.json")
    if target.exists():
        place = place_of(os.fspath(name), None)
        with reading(place):
            if not (place.is_file() and _is_list(place)):
                raise CaptionDBError(
                    f"{target} already exists and is not a JSON list of ids, so it is never "
                    "overwritten. Choose another name, or remove it yourself."
                )


def write_list(name: PathLike, image_ids: list[ImageId]) -> None:
    """The list is whole or absent: a part of one would leave duplicates in."""
    check_replaceable(name)
    target = locate(name)
    with writing(str(target)):
        if isinstance(target, Local):  # A link stays a link.
            target = Local(target.path.resolve())
        target.write(json.dumps(image_ids, indent=0).encode() + b"\n")


def _is_list(place: Place) -> bool:
    with suppress(ValueError, RecursionError), place.open("rb") as file:
        start = file.read(64)  # A dataset, or a file of annotations, is too large to read whole.
        if not start:  # as `mktemp` leaves it
            return True
        if b"".join(start.split())[:2] not in (b"[{", b"[[") and start.lstrip().startswith(b"["):
            return all(type(item) in (int, str) for item in json.loads(start + file.read()))
    return False
