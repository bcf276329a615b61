"""What every input format is turned into."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from captiondb.errors import UsageError
from captiondb.fs.urls import is_remote, local_path, shown
from captiondb.runtime.arguments import check_flag, check_int, check_storage_options

if TYPE_CHECKING:  # The command line reads the options' defaults, and starts without NumPy.
    from captiondb.store.base import ImageId

POSITION = "@position"  # the id column that numbers the records from 0
NO_CAPTIONS = "@none"  # the caption column of a table that is read for its other fields
PREVIEWED = 1000  # rows or records, by which a source is judged before it is packed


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
    images: Path | str | None = field(default=None, repr=False)  # a URL, which may hold a secret
    format: str | None = None
    image_column: str | None = None
    caption_column: str | None = None
    id_column: str | None = None
    encoding: str | None = None
    max_file_size: int = 1_000_000_000  # bytes of one image, or of a file beside it
    max_annotation_size: int = 8_000_000_000  # bytes of one annotation file, unpacked
    max_caption_length: int = 100_000  # characters
    max_nesting: int = 64  # levels of lists and objects in a record's other fields
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    caption_lines: bool = False  # whether each line is a caption
    dry_run: bool = False  # A table may then stop at `PREVIEWED` rows.
    keep_columns: bool = False  # arrays and second pictures
    masks: Path | str | None = field(default=None, repr=False)  # a folder, which may be at a URL

    def __post_init__(self) -> None:
        check_flag("keep_columns", self.keep_columns)
        if not isinstance(self.masks, str | os.PathLike | None):
            raise TypeError(f"masks must be a path or a URL, not {self.masks!r}")
        check_flag("caption_lines", self.caption_lines)
        check_flag("dry_run", self.dry_run)
        check_storage_options(self.storage_options)
        if not isinstance(self.images, str | os.PathLike | None):
            raise TypeError(f"images must be a path or a URL, not {self.images!r}")
        if self.images is not None and not is_remote(self.images):
            object.__setattr__(self, "images", Path(local_path(self.images)))
        for name in ("split", "format", "image_column", "caption_column", "id_column", "encoding"):
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"{name} must be a str, not {value!r}")
        for name in ("max_file_size", "max_annotation_size", "max_caption_length", "max_nesting"):
            most = 400 if name == "max_nesting" else 2**50  # Python's JSON code recurses.
            object.__setattr__(self, name, check_int(name, getattr(self, name), 1, most))
        try:
            b"\x80".decode(self.encoding or "utf-8", "replace")
        except (LookupError, ValueError):  # Python's codecs include some that are not for text.
            raise UsageError(
                f"encoding must be a name such as cp1251 or gbk, not {self.encoding!r}"
            ) from None

    @property
    def keeps_columns(self) -> bool:
        return (self.keep_columns or self.masks is not None) and not self.dry_run

    @property
    def description(self) -> dict[str, Any]:
        """The options that decide what is read, as plain values. It holds no secret."""
        others = "storage_options", "dry_run", "keep_columns", "masks"
        options = {name: value for name, value in vars(self).items() if name not in others}
        return options | {"images": self.images and shown(self.images)}


@dataclass
class Source:
    """A source that has been opened: what it is, and its items, which are read once."""

    name: str
    format: str
    items: Iterable[Item | Skip]  # read once, in the order of the output
    count: int | None = None  # of `items`, or a little more, where it is known beforehand
    metadata: dict[str, Any] = field(default_factory=dict)
    # Pictures that lie there and that the source does not name.
    unlisted: list[str] = field(default_factory=list)
    columns: str = ""  # which ones were taken for what, for the log
    within_limits: bool = False  # whether all captions and fields are known to be, and to be JSON
    other_texts: tuple[str, ...] = ()  # the columns that might have been the captions
    other_pictures: tuple[str, ...] = ()  # the columns that might have been the image
    array_types: dict[str, Any] = field(default_factory=dict)  # of its lists of numbers, as dtypes
    unread: list[str] | None = None  # files that may hold captions, if its format knows best
    split: str | None = None  # that was asked for, or that its files are named after
    # Slow work that sets `items`, `count` and `unlisted`. It waits until the choices are announced.
    index: Callable[[], None] | None = None

    @property
    def unlisted_files(self) -> int:
        return len(self.unlisted)
