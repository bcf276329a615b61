"""An image's name, as an annotation file spells it, taken apart."""

import re
from urllib.parse import unquote

from captiondb.fs.path import composed, split_name

PICTURES = tuple(
    f".{suffix}"
    for suffix in (
        *("jpg", "jpeg", "jpe", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "avif"),
        *("heic", "heif", "jp2", "ppm", "pgm", "pbm", "pnm"),
    )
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


def folded(name: str) -> str:
    return composed(name).casefold()


def bare(name: str) -> str:
    """Without case, the spelling of accents, or a picture's suffix."""
    name = folded(name)
    return name.rpartition(".")[0] if name.endswith(PICTURES) else name


def mentions_picture(text: str) -> bool:
    return bool(_PICTURE_IN_TEXT.search(text))
