"""A source on disk, as detection and the formats see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from captiondb.sources.base import Source, SourceOptions
from captiondb.sources.decoding import TextFile
from captiondb.sources.documents import read_document
from captiondb.sources.places import Place


@dataclass
class Given:
    """One file, the shards of one dataset, or a folder. What is read to detect it is kept."""

    name: str
    files: list[Place]
    options: SourceOptions
    with_images: bool = True
    folder: Place | None = None  # where the files were found, if the user named a folder
    contents: list[str] = field(default_factory=list)  # every file below `folder`

    @cached_property
    def text(self) -> TextFile:
        return TextFile(self.files[0], self.options)

    @cached_property
    def document(self) -> Any:
        """The JSON in the file, or None if it does not start as JSON does."""
        return read_document(self.text) if self.text.head.startswith(("{", "[")) else None

    def has_suffix(self, *suffixes: str) -> bool:
        return self.files[0].name.lower().removesuffix(".gz").endswith(suffixes)


class Format(NamedTuple):
    claims: Callable[[Given], bool]
    read: Callable[[Given], Source]
