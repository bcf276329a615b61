"""What a format is given to read, and what it says about itself."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from captiondb.fs.path import AnyPath
from captiondb.sources.base import Source, SourceOptions
from captiondb.sources.documents import children_of, parsing
from captiondb.sources.finding.names import mentions_picture
from captiondb.sources.image_splits import SplitClues
from captiondb.sources.text_file import TextFile

LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".ldjson", ".jl")
JSON_SUFFIXES = (".json", *LINES_SUFFIXES)

# A table may start with a bracket too, as in "[draft] captions" or "[1].jpg".
_JSON_START = re.compile(r'\{\s*["}]|\[\s*[\[\]{"]')
_JSON_MARKS = re.compile(r'"(image_id|captions?|file_name|conversations|messages)"|/9j/|iVBORw0K')
_ROW_MARKS = re.compile(r'"(images?|img|text|txt|prompt|response)"\s*:')  # Settings have them too.


@dataclass
class InputFiles:
    """One file, the shards of one dataset, or a folder. What is read to detect it is kept."""

    name: str
    paths: list[AnyPath]
    options: SourceOptions
    with_images: bool = True
    folder: AnyPath | None = None  # where the files were found, if the user named a folder
    contents: list[str] = field(default_factory=list)  # every file below `folder`
    clues: SplitClues = field(default_factory=SplitClues)
    unread: list[str] = field(default_factory=list)  # other files there, which may hold captions
    part: bytes | None = None  # the JSON to read, if that is only some of the file

    @cached_property
    def text(self) -> TextFile:
        return TextFile(self.paths[0], self.options)

    @cached_property
    def document(self) -> Any:
        """The JSON in the file, or None if neither its name nor its start says that it is JSON."""
        is_json = self.has_suffix(".json") or _JSON_START.match(self.text.head)
        with parsing(self.text):
            return children_of(msgspec.Raw(self.json())) if is_json else None

    def json(self) -> bytes:
        return self.text.utf8() if self.part is None else self.part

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
    last_resort: bool = False  # whether a folder's other captions come first
    # Whether a file that was found in a folder holds captions, judged by its start alone.
    has_captions: Callable[[InputFiles], bool] = lambda inputs: True

    def is_format_of(self, inputs: InputFiles) -> bool:
        return self.claims(inputs) if self.claims else inputs.has_suffix(*self.suffixes)


def json_has_captions(inputs: InputFiles) -> bool:
    """`has_captions`, for every format of JSON."""
    head = inputs.text.head
    is_row = inputs.has_suffix(*LINES_SUFFIXES) and _ROW_MARKS.search(head)
    return bool(is_row or mentions_picture(head) or _JSON_MARKS.search(head))
