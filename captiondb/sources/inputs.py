"""What a format is given to read, and what it says about itself."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from captiondb.fs.path import AnyPath
from captiondb.sources.base import Source, SourceOptions
from captiondb.sources.decoding import TextFile
from captiondb.sources.documents import read_document
from captiondb.sources.finding.names import mentions_picture

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

# A table may start with a bracket too, as in "[draft] captions" or "[1].jpg".
_JSON_START = re.compile(r'\{\s*["}]|\[\s*[\[\]{"]')


@dataclass
class InputFiles:
    """One file, the shards of one dataset, or a folder. What is read to detect it is kept."""

    name: str
    paths: list[AnyPath]
    options: SourceOptions
    with_images: bool = True
    folder: AnyPath | None = None  # where the files were found, if the user named a folder
    contents: list[str] = field(default_factory=list)  # every file below `folder`

    @cached_property
    def text(self) -> TextFile:
        return TextFile(self.paths[0], self.options)

    @cached_property
    def document(self) -> Any:
        """The JSON in the file, or None if neither its name nor its start says that it is JSON."""
        is_json = self.has_suffix(".json") or _JSON_START.match(self.text.head)
        return read_document(self.text) if is_json else None

    def has_suffix(self, *suffixes: str) -> bool:
        return self.paths[0].name.lower().removesuffix(".gz").endswith(suffixes)


@dataclass(frozen=True)
class InputFormat:
    """A format of files. `formats.registry` lists them all."""

    names: tuple[str, ...]  # for --format
    read: Callable[[InputFiles], Source]
    suffixes: tuple[str, ...] = ()  # of the files that a folder is searched for, in lower case
    claims: Callable[[InputFiles], bool] | None = None  # Without it, the suffix decides.
    sharded: bool = False  # whether several files are one dataset
    # Whether a file that was found in a folder holds captions, judged by its start alone.
    has_captions: Callable[[InputFiles], bool] = lambda inputs: True

    def is_format_of(self, inputs: InputFiles) -> bool:
        return self.claims(inputs) if self.claims else inputs.has_suffix(*self.suffixes)


def json_has_captions(inputs: InputFiles) -> bool:
    """`has_captions`, for every format of JSON."""
    marks = ('"image_id"', '"caption"', '"captions"', '"file_name"')
    return mentions_picture(head := inputs.text.head) or any(mark in head for mark in marks)
