"""COCO Captions: a root folder with splits, or one captions file."""

import re
from array import array
from collections.abc import Iterator
from itertools import compress, count, pairwise, repeat
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from numpy.typing import NDArray

from captiondb.errors import CaptionDBError
from captiondb.fs.local import LocalPath
from captiondb.fs.path import AnyPath
from captiondb.fs.zips import is_zip, unzipped
from captiondb.sources import splits
from captiondb.sources.base import POSITION, Item, Skip, Source, SourceOptions
from captiondb.sources.documents import (
    children_of,
    decoded_as,
    first_of,
    is_flat,
    parsing,
    value_of,
    values_of,
)
from captiondb.sources.finding.finder import ImageFinder
from captiondb.sources.finding.folders import FoundImage, is_there
from captiondb.sources.image_splits import SplitClues, select_images
from captiondb.sources.inputs import JSON_SUFFIXES, InputFiles, InputFormat, json_has_captions
from captiondb.sources.spool import ClaimedIds
from captiondb.sources.tables import fields
from captiondb.sources.tables.columns import is_known
from captiondb.sources.tables.nested import reach, shared_steps
from captiondb.store.base import ImageId

_YEARS = ("", "2017", "2014")
_CAPTIONS_FILE = re.compile(r"captions_(.+)\.json(\.gz)?")
_USUAL_NESTING = 3  # the fields, their list of captions, and each caption's fields
_NAMES = ("file_name", "filename", "file_path", "path", "image")
_NUMBER = re.compile(r"\s*([0-9]{1,40})(\.0)?\s*")
_NO_IMAGE = -1
_BATCH = 64  # images


class _CocoCaption(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """An annotation with COCO's three fields and no other, which decodes at full speed."""

    image_id: int | str
    caption: str
    id: int | str | UnsetType = UNSET


class _AnyCaption(msgspec.Struct, gc=False):
    """One caption of any other annotation, with its further fields."""

    image_id: ImageId
    caption: str
    note: dict[str, Any]


class _CocoAnnotations:
    """The file's `annotations`, sorted by image. Those of no image become `skips`.

    They are held as a few long arrays. An object for each would double the time and the memory.
    """

    def __init__(self, inputs: InputFiles, raw: Any, images: list[ImageId]) -> None:
        self._inputs = inputs
        self.skips: list[Skip] = []
        entries = None if inputs.options.caption_column else decoded_as(raw, list[_CocoCaption])
        self.usual = entries is not None  # whether they have COCO's three fields and no other
        entries = list(self._unusual(raw)) if entries is None else entries

        owners = self._owners(_column(entries, "image_id"), dict(zip(images, count())))
        # A stable argsort, several times quicker than NumPy's own.
        order = np.sort(owners.astype(np.int64) << 32 | np.arange(len(owners))) & 0xFFFFFFFF
        self._starts = np.searchsorted(owners[order], np.arange(len(images) + 1))
        captions = np.fromiter(map(attrgetter("caption"), entries), object, len(entries))
        self.longest = max(map(len, captions), default=0)
        self._captions = captions[order]
        self._notes = _column(entries, "id" if self.usual else "note")[order]

    def __iter__(self) -> Iterator[tuple[list[str], list[dict[str, Any]]]]:
        """Each image's captions, and each caption's other fields."""
        for first in range(0, len(self._starts), _BATCH):
            starts = self._starts[first : first + _BATCH + 1]
            batch = slice(starts[0], starts[-1])
            captions, notes = self._captions[batch].tolist(), self._notes[batch].tolist()
            self._captions[batch] = None  # They are freed while they are still in the cache.
            if self.usual:
                notes = [{} if value is UNSET else {"id": value} for value in notes]
            for start, stop in pairwise((starts - starts[0]).tolist()):
                yield captions[start:stop], notes[start:stop]

    def _owners(self, column: NDArray[Any], images: dict[ImageId, int]) -> NDArray[np.int32]:
        """An annotation may say `"042"` where its image says `42`, or the other way round."""
        if column.dtype == object:
            owners = np.fromiter(map(images.get, column, repeat(_NO_IMAGE)), np.int32)
        else:  # Each id is looked up once.
            distinct, which = np.unique(column, return_inverse=True)
            owners = np.fromiter(map(images.get, distinct.tolist(), repeat(_NO_IMAGE)), np.int32)
            owners = owners[which]
        strays = np.flatnonzero(owners == _NO_IMAGE)
        ids = column[strays].tolist()
        spellings: dict[ImageId, int] = {}
        for image_id, number in images.items() if ids else ():
            spellings[_number(image_id)] = _NO_IMAGE if _number(image_id) in spellings else number
        owners[strays] = [spellings.get(_number(image_id), _NO_IMAGE) for image_id in ids]
        for image_id in dict.fromkeys(column[owners == _NO_IMAGE].tolist()):
            reason = "it has captions, but no entry in 'images'"
            self.skips.append(Skip(image_id, self._inputs.name, reason))
        return owners

    def _unusual(self, raw: Any) -> Iterator[_AnyCaption]:
        name, column = self._inputs.name, self._inputs.options.caption_column or "caption"
        entries = children_of(raw) or []
        if not isinstance(entries, list):
            raise CaptionDBError(f"{name}: its 'annotations' are not a list. Fix the file.")
        sample = [entry for entry in map(value_of, entries[:100]) if isinstance(entry, dict)]
        if sample and all(reach(value_of(entry), column) is None for entry in entries):
            raise CaptionDBError(
                f"{name} has annotations without a {column} (their fields: "
                f"{list(sample[0])!s:.300}). Give COCO's captions_*.json, not instances_*.json or "
                "person_keypoints_*.json, or name the field with --caption-column."
            )
        for number, entry in enumerate(map(value_of, entries), 1):
            image_id, rest = None, entry if isinstance(entry, dict) else {}
            try:
                if (image_id := fields.id_of(rest.pop("image_id", None))) is None:
                    raise fields.BadRow("it has no 'image_id'")
                value = rest.pop(column) if column in rest else reach(rest, column)
                if fields.is_absent(value):
                    raise fields.BadRow(f"it has no {column!r}")
                for caption, note in zip(*fields.captions_of(value), strict=True):
                    yield _AnyCaption(image_id, caption, rest | note)
            except fields.BadRow as error:
                self.skips.append(Skip(image_id, f"{name}, annotation {number}", str(error)))


def _as_array(values: list[Any]) -> NDArray[Any]:
    """Of integers, if they all are, or else of objects."""
    try:
        return np.asarray(array("q", values))
    except (TypeError, OverflowError):
        return np.fromiter(values, object, len(values))


def _column(entries: list[Any], name: str) -> NDArray[Any]:
    return _as_array(list(map(attrgetter(name), entries)))


def _number(image_id: ImageId) -> ImageId:
    match = _NUMBER.fullmatch(image_id) if isinstance(image_id, str) else None
    return int(match[1]) if match else image_id


class _CocoImage(msgspec.Struct, gc=False):
    """An entry of `images` as COCO writes it, which decodes at full speed."""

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
    stems = [] if split is None else [split, splits.canonical(split)]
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
    source = _read(
        InputFiles(str(file), [file], SourceOptions(images=images), clues=SplitClues(file.name))
    )
    source.items = map(_on_disk, source.items)
    return source


def _on_disk(item: Item | Skip) -> Item | Skip:
    if isinstance(item, Item) and isinstance(item.image, AnyPath) and item.image.archive:
        raise CaptionDBError(
            f"{item.image.archive} is a zip. Unzip it, or pack it with `captiondb pack`."
        )
    return item


def _claims(inputs: InputFiles) -> bool:
    document = inputs.document
    if not isinstance(document, dict) or "images" not in document:
        return False
    if shared_steps(inputs.options.image_column, inputs.options.caption_column):
        return False  # The flags name a list of rows.
    if "annotations" in document:
        return True
    with parsing(inputs.text):  # COCO's test sets have images and no annotations.
        first = first_of(document["images"])
    known = {name for name in first if is_known(name, inputs.options)}
    return known == {"id", "file_name"} and not inputs.options.caption_column


def _read(inputs: InputFiles) -> Source:
    document, options = inputs.document, inputs.options
    with parsing(inputs.text):
        images = _CocoImages(inputs, document.get("images") if isinstance(document, dict) else None)
        ids = images.sort()
        annotations = _CocoAnnotations(inputs, document.get("annotations", []), images.keys)
        metadata = {n: value_of(document[n]) for n in ("info", "licenses") if n in document}

    skips = images.skips + annotations.skips
    source = Source(inputs.name, "coco", [])
    source.metadata = {name: value for name, value in metadata.items() if value is not None}
    source.within_limits = (
        annotations.usual
        and annotations.longest <= options.max_caption_length
        and is_flat(document["images"], len(images.entries))
        and options.max_nesting >= _USUAL_NESTING
    )
    found = None
    if inputs.with_images:
        finder = ImageFinder(inputs.paths[0], options, images.names)
        found = list(map(finder.find, images.names))
        finder.require_folder()
        source.unlisted = finder.unlisted()
    wanted = _wanted(inputs, images) or [True] * len(ids)
    source.count = sum(wanted) + len(skips)

    def items() -> Iterator[Item | Skip]:
        with parsing(inputs.text):
            pictures = map(FoundImage.image, found) if found else images.names
            parts = zip(ids, pictures, values_of(images.entries), annotations, strict=True)
            for image_id, image, extra, (captions, notes) in compress(parts, wanted):
                for name in ("id", "height", "width"):  # The record has its own.
                    extra.pop(name, None)
                if any(notes):
                    extra["captions"] = notes
                yield Item(image_id, image, captions, fields.merge_extra(extra), str(image))
        yield from skips

    source.items = items()
    return source


def _wanted(inputs: InputFiles, images: "_CocoImages") -> list[bool] | None:
    """Whether each image is of the split, by a field of its own or by its name."""
    name, split = inputs.name, inputs.options.split
    with parsing(inputs.text):
        first = value_of(images.entries[0]) if images.entries else {}
        if (field := splits.field_of(first)) in first:
            rows = splits.SplitFilter(name, split)
            by_field = [rows.keeps(entry.get(field)) for entry in values_of(images.entries)]
            rows.finish()
            return by_field
    wanted = select_images(name, lambda: images.names, inputs.options, inputs.clues)
    if wanted is None:
        splits.require_named(name, split)
    return wanted


class _CocoImages:
    """The file's `images`, without repeats. Each entry stays undecoded until its turn."""

    def __init__(self, inputs: InputFiles, raw: Any) -> None:
        entries = children_of(raw)
        if not isinstance(entries, list):
            raise CaptionDBError(
                f"{inputs.name} is not a COCO captions file: it has no list of 'images'. Give one "
                "like captions_train2017.json."
            )
        self._inputs, self.entries = inputs, entries
        self.skips: list[Skip] = []
        # Some files have no names at all, since COCO's images are named after their ids.
        self._by_id = not inputs.options.image_column and first_of(entries).keys().isdisjoint(
            _NAMES
        )
        usual = [] if inputs.options.image_column else decoded_as(raw, list[_CocoImage]) or []
        self.keys: list[ImageId] = [image.id for image in usual]  # what annotations call them
        self.names: list[str] = [image.file_name for image in usual]
        if len(set(self.keys)) < len(entries):
            self.keys, self.names, self.entries = [], [], []
            numbers: dict[ImageId, int] = {}
            for number, entry in enumerate(entries, 1):
                try:
                    self._add(entry, numbers)
                except fields.BadRow as error:
                    self.skips.append(Skip(None, f"{inputs.name}, image {number}", str(error)))

    def _add(self, entry: Any, numbers: dict[ImageId, int]) -> None:
        value, told = value_of(entry), self._inputs.options.image_column
        if not isinstance(value, dict) or (image_id := fields.id_of(value.get("id"))) is None:
            raise fields.BadRow("it has no 'id'")
        name = reach(value, told) if told else next((value[n] for n in _NAMES if n in value), None)
        name = str(image_id) if name is None and self._by_id else name
        name = str(name) if told and type(name) is int else name
        if not isinstance(name, str):
            raise fields.BadRow(f"it has no {told or 'file_name'!r}; see --image-column")
        number = numbers.setdefault(image_id, len(self.names))
        if number == len(self.names):
            self.keys.append(image_id)
            self.names.append(name)
            self.entries.append(entry)
        elif self.names[number] != name:
            raise CaptionDBError(
                f"{self._inputs.name}: two images have the duplicate id {image_id!r}: "
                f"{self.names[number]} and {name}. Give each its own, and its annotations too."
            )
        elif value_of(self.entries[number]) != value:
            raise fields.BadRow(f"it repeats {name}, with other fields")

    def sort(self) -> list[ImageId]:
        """Puts the images in the order of their records' ids, and returns those."""
        ids = _as_array(self._ids())
        order = np.argsort(ids)
        self.keys, self.names, self.entries = (
            _as_array(values)[order].tolist() for values in (self.keys, self.names, self.entries)
        )
        return list(ids[order].tolist())

    def _ids(self) -> list[ImageId]:
        name, told = self._inputs.name, self._inputs.options.id_column
        ids: list[Any] = self.keys
        if told in (None, "id", POSITION):
            if len(set(map(type, ids))) < 2:
                return ids
        else:
            try:
                ids = [fields.id_of(reach(value_of(entry), told)) for entry in self.entries]
            except fields.BadRow:
                ids = [None]
        if None in ids:
            raise CaptionDBError(f"{name}: not every image has a {told!r}. Check --id-column.")
        if len(set(map(type, ids))) > 1:
            fields.warn_of_mixed_ids(name, next(one for one in ids if isinstance(one, str)))
            ids = list(map(str, ids))
        if len(set(ids)) < len(ids):
            claimed = ClaimedIds(name)
            for image_id, file in zip(ids, self.names, strict=True):
                claimed.claim(image_id, file)
        return ids


FORMAT = InputFormat(("coco",), _read, JSON_SUFFIXES, _claims, has_captions=json_has_captions)
