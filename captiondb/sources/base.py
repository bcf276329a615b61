"""What a user says about a source, and the items that come out of it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from captiondb.errors import UsageError
from captiondb.fs.urls import is_remote, local_path, shown
from captiondb.runtime.arguments import check_flag, check_int, check_storage_options

if TYPE_CHECKING:  # The command line reads the options' defaults, and starts without NumPy.
    from captiondb.store.base import ImageId

POSITION = "@position"  # the id column that numbers the records from 0
ALL = "all"  # the split that joins the others
PREVIEWED = 1000  # rows or records, by which a source is judged before it is packed

# The kinds of `Skip`.
LOST = "lost"  # It counts towards --max-skipped.
NO_RECORD = "no record"  # It is only listed, as a download is that the source marks as failed.
UNDECODED = "undecoded"  # It stops the pack, unless --max-skipped is given.
REMARK = "remark"  # It is only counted, and its reason is logged once with the count in its {}.

Row = tuple[str, Mapping[str, Any]]  # where it is, and its cells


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
    kind: str = LOST


class BadRow(Exception):
    """One row cannot be used. The message is the reason."""

    def __init__(self, reason: str, kind: str = LOST) -> None:
        super().__init__(reason)
        self.kind = kind

    def skip(self, where: str, image_id: ImageId | None = None) -> Skip:
        return Skip(image_id, where, str(self), self.kind)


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
    no_captions: bool = False
    dry_run: bool = False  # A table may then stop at `PREVIEWED` rows.
    keep_columns: bool = False  # arrays and second pictures
    masks: Path | str | None = field(default=None, repr=False)  # a folder, which may be at a URL

    def __post_init__(self) -> None:
        for name in ("caption_lines", "no_captions", "dry_run", "keep_columns"):
            check_flag(name, getattr(self, name))
        check_storage_options(self.storage_options)
        if self.no_captions and self.caption_column:
            raise UsageError("--no-captions and --caption-column contradict each other. Give one.")
        for name in ("images", "masks"):
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise TypeError(f"{name} must be a path or a URL, not {value!r}")
        if self.images is not None and not is_remote(self.images):
            object.__setattr__(self, "images", Path(local_path(self.images)))
        for name in ("split", "format", "image_column", "caption_column", "id_column", "encoding"):
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"{name} must be a str, not {value!r}")
        if self.split and self.split.strip().lower() == ALL:
            object.__setattr__(self, "split", ALL)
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
