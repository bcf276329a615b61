"""What every input format is turned into."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from captiondb.store.base import ImageId


class Item(NamedTuple):
    """A record to pack. `image` is anything that `images.encode.encode` takes."""

    image_id: ImageId
    image: Any
    captions: list[str]
    extra: dict[str, Any] | None = None
    where: str = ""  # its file, row or number, for messages


class Skip(NamedTuple):
    """Something that the source names and that is not packed."""

    image_id: ImageId | None
    where: str
    reason: str


@dataclass(frozen=True)
class SourceOptions:
    """What the user said about a source, where its files do not say enough."""

    split: str | None = None
    images: Path | None = None


@dataclass
class Source:
    name: str
    format: str
    items: Iterable[Item | Skip]  # read once, in the order of the output
    count: int | None = None  # of `items`, where it is known beforehand
    metadata: dict[str, Any] = field(default_factory=dict)
    unlisted_files: int = 0  # pictures that lie there and that the source does not name
