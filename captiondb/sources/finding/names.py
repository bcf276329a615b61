"""An image's name, as an annotation file spells it, taken apart."""

import re
from urllib.parse import unquote

from captiondb.fs.path import split_name

PICTURES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp tif tiff bmp gif avif heic heif jp2 ppm pgm".split()  # noqa: SIM905
)
_PICTURE_IN_TEXT = re.compile("|".join(map(re.escape, PICTURES)), re.IGNORECASE)
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]|file://")


def start_of(name: str) -> str:
    if _ABSOLUTE.match(name):
        return "/"
    return ".." if ".." in name and ".." in split_name(name) else ""


def parsed(name: str) -> tuple[str, tuple[str, ...]]:
    """How a name starts (`/`, `..` or neither), and its steps from there down."""
    if "/" not in name and "\\" not in name:
        return "", (name,)
    start = start_of(name)
    if name.startswith("file://"):
        name = unquote(name[len("file://") :])
    steps: list[str] = []
    for step in split_name(name):
        if step != "..":
            steps.append(step)
        elif steps:
            steps.pop()
    return start, tuple(steps)


def is_picture(name: str) -> bool:
    return name.lower().endswith(PICTURES)


def mentions_picture(text: str) -> bool:
    return bool(_PICTURE_IN_TEXT.search(text))
