"""A source of files, as detection and the formats see it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from captiondb.fs.path import AnyPath
from captiondb.sources.base import Source, SourceOptions
from captiondb.sources.decoding import TextFile
from captiondb.sources.documents import read_document

# A table may start with a bracket too, as in "[draft] captions" or "[1].jpg".
_JSON_START = re.compile(r'\{\s*["}]|\[\s*[\[\]{"]')


@dataclass
class Given:
    """One file, the shards of one dataset, or a folder. What is read to detect it is kept."""

    name: str
    files: list[AnyPath]
    options: SourceOptions
    with_images: bool = True
    folder: AnyPath | None = None  # where the files were found, if the user named a folder
    contents: list[str] = field(default_factory=list)  # every file below `folder`

    @cached_property
    def text(self) -> TextFile:
        return TextFile(self.files[0], self.options)

    @cached_property
    def document(self) -> Any:
        """The JSON in the file, or None if neither its name nor its start says that it is JSON."""
        is_json = self.has_suffix(".json") or _JSON_START.match(self.text.head)
        return read_document(self.text) if is_json else None

    def has_suffix(self, *suffixes: str) -> bool:
        return self.files[0].name.lower().removesuffix(".gz").endswith(suffixes)


class Format(NamedTuple):
    claims: Callable[[Given], bool]
    read: Callable[[Given], Source]
