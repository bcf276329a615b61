"""COCO Captions: a root folder with splits, or one captions file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.path import AnyPath
from captiondb.fs.zips import is_zip, unzipped
from captiondb.sources import fields, splits
from captiondb.sources.annotations import Annotations, as_array
from captiondb.sources.base import POSITION, Item, Skip, Source, SourceOptions
from captiondb.sources.columns import is_known
from captiondb.sources.documents import (
    decoded_as,
    first_of,
    is_flat,
    parsing,
    pieces_of,
    value_of,
    values_of,
)
from captiondb.sources.finder import Finder
from captiondb.sources.folders import Found
from captiondb.sources.given import Format, Given
from captiondb.sources.probing import is_there
from captiondb.store.base import ImageId

_YEARS = ("", "2017", "2014")
_CAPTIONS_FILE = re.compile(r"captions_(.+)\.json(\.gz)?")
_USUAL_NESTING = 3  # the fields, their list of captions, and each caption's fields
_NAMES = ("file_name", "filename", "file_path", "path", "image")


class _Image(msgspec.Struct, gc=False):
    id: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | str
    file_name: str


def split_files(root: AnyPath) -> dict[str, AnyPath]:
    """The captions files of a COCO root, by split, from its folder or else from COCO's zips."""
    if not root.can_list():
        usual = (f"{split}{year}" for split in ("train", "val") for year in _YEARS[1:])
        asked = {name: root / f"annotations/captions_{name}.json" for name in usual}
        return {name: file for name, file in asked.items() if is_there(file) is True}
    tops = [root] + [
        unzipped(root / name)
        for name in sorted(root.listdir())
        if is_zip(name) and name.startswith(("annotations_", "captions_"))
        if not (root / "annotations").is_dir()
    ]
    found: dict[str, AnyPath] = {}
    for top in tops:
        for name in sorted((top / "annotations").listdir()):
            if match := _CAPTIONS_FILE.fullmatch(name):
                found.setdefault(match[1], top / "annotations" / name)
    return found


def split_file(root: AnyPath, found: dict[str, AnyPath], split: str | None) -> AnyPath:
    """`split` is `train` or `val`, or has its year too, as `train2014`."""
    if split is None and len(found) == 1:
        return next(iter(found.values()))
    stems = [] if split is None else [split, splits.split_in(split) if split.isalpha() else split]
    for name in (f"{stem}{year}" for stem in stems for year in _YEARS):
        if name in found:
            return found[name]
    splits.refuse(root, split, sorted(found))


def read_split(root: Path, split: str | None, images: Path | None = None) -> Source:
    """A root whose images are files on disk: every item's image is a `LocalPath`."""
    if not (found := split_files(folder := LocalPath(root))):
        raise CaptionDBError(
            f"{root} has no annotations/captions_*.json. Give the folder into which COCO's "
            "annotations and images were unzipped."
        )
    file = split_file(folder, found, split)
    source = _read(Given(str(file), [file], SourceOptions(images=images)))
    source.items = map(_on_disk, source.items)
    return source


def _on_disk(item: Item | Skip) -> Item | Skip:
    if isinstance(item, Item) and isinstance(item.image, AnyPath) and item.image.archive:
        raise CaptionDBError(
            f"{item.image.archive} is a zip. Unzip it, or pack it with `captiondb pack`."
        )
    return item


def _claims(given: Given) -> bool:
    document = given.document
    if not isinstance(document, dict) or "images" not in document:
        return False
    if "annotations" in document:
        return True
    with parsing(given.text):  # COCO's test sets have images and no annotations.
        first = first_of(document["images"])
    known = {name for name in first if is_known(name, given.options)}
    return known == {"id", "file_name"} and not given.options.caption_column


def _read(given: Given) -> Source:
    document, options = given.document, given.options
    with parsing(given.text):
        images = _Images(given, document.get("images") if isinstance(document, dict) else None)
        ids = images.sort()
        annotations = Annotations(given, document.get("annotations", []), images.keys)
        metadata = {n: value_of(document[n]) for n in ("info", "licenses") if n in document}
    if options.split and not splits.names_split(given.name, options.split):
        splits.refuse(given.name, options.split, ())

    skips = images.skips + annotations.skips
    source = Source(given.name, "coco", [], len(ids) + len(skips))
    source.metadata = {name: value for name, value in metadata.items() if value is not None}
    source.within_limits = (
        annotations.usual
        and annotations.longest <= options.max_caption_length
        and is_flat(document["images"], len(images.entries))
        and options.max_nesting >= _USUAL_NESTING
    )
    found = None
    if given.with_images:
        finder = Finder(given.files[0], options, images.names)
        found = list(map(finder.find, images.names))
        finder.require_folder()
        source.unlisted = finder.unlisted()

    def items() -> Iterator[Item | Skip]:
        with parsing(given.text):
            pictures = map(Found.image, found) if found else images.names
            parts = zip(ids, pictures, values_of(images.entries), annotations, strict=True)
            for image_id, image, extra, (captions, notes) in parts:
                for name in ("id", "height", "width"):  # The record has its own.
                    extra.pop(name, None)
                if any(notes):
                    extra["captions"] = notes
                yield Item(image_id, image, captions, fields.merge_extra(extra), str(image))
        yield from skips

    source.items = items()
    return source


class _Images:
    """The file's `images`, without repeats. Each entry stays undecoded until its turn."""

    def __init__(self, given: Given, piece: Any) -> None:
        entries = pieces_of(piece)
        if not isinstance(entries, list):
            raise CaptionDBError(
                f"{given.name} is not a COCO captions file: it has no list of 'images'. Give one "
                "like captions_train2017.json."
            )
        self._given, self.entries = given, entries
        self.skips: list[Skip] = []
        usual = [] if given.options.image_column else decoded_as(piece, list[_Image]) or []
        self.keys: list[ImageId] = [image.id for image in usual]  # what annotations call them
        self.names: list[str] = [image.file_name for image in usual]
        if len(set(self.keys)) < len(entries):
            self.keys, self.names, self.entries = [], [], []
            numbers: dict[ImageId, int] = {}
            for number, entry in enumerate(entries, 1):
                try:
                    self._add(entry, numbers)
                except fields.BadRow as error:
                    self.skips.append(Skip(None, f"{given.name}, image {number}", str(error)))

    def _add(self, entry: Any, numbers: dict[ImageId, int]) -> None:
        value, told = value_of(entry), self._given.options.image_column
        if not isinstance(value, dict) or (image_id := fields.id_of(value.get("id"))) is None:
            raise fields.BadRow("it has no 'id'")
        name = next((value[key] for key in ([told] if told else _NAMES) if key in value), None)
        if not isinstance(name, str):
            raise fields.BadRow(f"it has no {told or 'file_name'!r}; see --image-column")
        number = numbers.setdefault(image_id, len(self.names))
        if number == len(self.names):
            self.keys.append(image_id)
            self.names.append(name)
            self.entries.append(entry)
        elif self.names[number] != name:
            raise CaptionDBError(
                f"{self._given.name}: two images have the duplicate id {image_id!r}: "
                f"{self.names[number]} and {name}. Give each its own, and its annotations too."
            )
        elif value_of(self.entries[number]) != value:
            raise fields.BadRow(f"it repeats {name}, with other fields")

    def sort(self) -> list[ImageId]:
        """Puts the images in the order of their records' ids, and returns those."""
        ids = as_array(self._ids())
        order = np.argsort(ids)
        self.keys, self.names, self.entries = (
            as_array(values)[order].tolist() for values in (self.keys, self.names, self.entries)
        )
        return list(ids[order].tolist())

    def _ids(self) -> list[ImageId]:
        name, told = self._given.name, self._given.options.id_column
        ids: list[Any] = self.keys
        if told in (None, "id", POSITION):
            if len(set(map(type, ids))) < 2:
                return ids
        else:
            try:
                ids = [fields.id_of(value_of(entry).get(told)) for entry in self.entries]
            except fields.BadRow:
                ids = [None]
        if None in ids:
            raise CaptionDBError(f"{name}: not every image has a {told!r}. Check --id-column.")
        ids = fields.of_one_type(name, ids)
        if len(set(ids)) < len(ids):
            fields.require_unique(name, zip(ids, self.names, strict=True))
        return ids


FORMAT = Format(_claims, _read)
