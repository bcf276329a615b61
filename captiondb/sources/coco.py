"""COCO Captions: a root folder with splits, or one captions file."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET

from captiondb.errors import CaptionDBError
from captiondb.sources import fields, places, splits
from captiondb.sources.base import POSITION, Item, Skip, Source, SourceOptions
from captiondb.sources.columns import is_known
from captiondb.sources.documents import first_of, parsing, pieces_of, value_of
from captiondb.sources.finder import Finder, Found, NameOnly
from captiondb.sources.given import Format, Given
from captiondb.sources.places import Place
from captiondb.store.base import ImageId

_YEARS = ("", "2017", "2014")
_CAPTIONS_FILE = re.compile(r"captions_(.+)\.json(\.gz)?")
_NUMBER = re.compile(r"\s*([0-9]{1,40})(\.0)?\s*")
_NAMES = ("file_name", "filename", "file_path", "path", "image")


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str


class _Annotation(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """COCO's own fields decode straight into this. Others take the slower way to `others`."""

    image_id: int | str
    caption: str
    id: Any = UNSET
    others: dict[str, Any] | None = msgspec.field(default=None, name="(others)")


def split_files(root: Place) -> dict[str, Place]:
    """The captions files of a COCO root, by split, from its folder or else from COCO's zips."""
    tops = [root] + [
        places.entered(root / name)
        for name in sorted(places.listing(root))
        if places.is_zip(name) and name.startswith(("annotations_", "captions_"))
        if not (root / "annotations").is_dir()
    ]
    found: dict[str, Place] = {}
    for top in tops:
        for name in sorted(places.listing(top / "annotations")):
            if match := _CAPTIONS_FILE.fullmatch(name):
                found.setdefault(match[1], top / "annotations" / name)
    return found


def split_file(root: Place, found: dict[str, Place], split: str | None) -> Place:
    """`split` is `train` or `val`, or has its year too, as `train2014`."""
    if split is None and len(found) == 1:
        return next(iter(found.values()))
    stems = [] if split is None else [split, splits.split_in(split) if split.isalpha() else split]
    for name in (f"{stem}{year}" for stem in stems for year in _YEARS):
        if name in found:
            return found[name]
    splits.refuse(root, split, sorted(found))


def read_split(root: Path, split: str | None, images: Path | None = None) -> Source:
    """A root whose images are files on disk: every item's image is a `Path`."""
    if not (found := split_files(root)):
        raise CaptionDBError(
            f"{root} has no annotations/captions_*.json. Give the folder into which COCO's "
            "annotations and images were unzipped."
        )
    file = split_file(root, found, split)
    source = _read(Given(str(file), [file], SourceOptions(images=images)))
    source.items = map(_on_disk, source.items)
    return source


def _on_disk(item: Item | Skip) -> Item | Skip:
    if isinstance(item, Item) and isinstance(item.image, places.Member):
        raise CaptionDBError(
            f"{item.image.archive.path} is a zip. Unzip it, or pack it with `captiondb pack`."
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
        entries = pieces_of(document.get("images")) if isinstance(document, dict) else None
        if not isinstance(entries, list):
            raise CaptionDBError(
                f"{given.name} is not a COCO captions file: it has no list of 'images'. Give one "
                "like captions_train2017.json."
            )
        skips: list[Skip] = []
        images = _images(given, document["images"], entries, skips)
        captions = _captions(given, document.get("annotations", []), skips)
        metadata = {n: value_of(document[n]) for n in ("info", "licenses") if n in document}
    if options.split and not splits.names_split(given.name, options.split):
        splits.refuse(given.name, options.split, ())
    _match_spellings(captions, images)
    reason = "it has captions, but no entry in 'images'"
    skips += [Skip(key, given.name, reason) for key in captions if key not in images]

    names = [name for name, _ in images.values()]
    finder = Finder(given.files[0], options.images, names) if given.with_images else NameOnly()
    found = dict(zip(images, map(finder.find, names), strict=True))
    if isinstance(finder, Finder):
        finder.require_folder()

    def items() -> Iterator[Item | Skip]:
        ids = _ids(given, images, found)
        with parsing(given.text):
            for image_id, key in sorted(zip(ids, images, strict=True)):
                yield _item(image_id, images[key][1], captions.pop(key, []), found[key])
        yield from skips

    metadata = {name: value for name, value in metadata.items() if value is not None}
    count = len(images) + len(skips)
    return Source(given.name, "coco", items(), count, metadata, finder.unlisted())


def _decoded(piece: Any, kind: Any) -> Any:
    """A list of well-formed entries, at the decoder's full speed, or else None."""
    if isinstance(piece, msgspec.Raw):
        with suppress(ValueError):
            return msgspec.json.decode(piece, type=kind)
    return None


def _images(
    given: Given, piece: Any, entries: list[Any], skips: list[Skip]
) -> dict[ImageId, tuple[str, Any]]:
    """Each image's file name and undecoded entry, by its id."""
    told = given.options.image_column
    quick = None if told else _decoded(piece, list[_Image])
    images: dict[ImageId, tuple[str, Any]] = {}
    for number, entry in enumerate(entries):
        try:
            image = quick[number] if quick else _image(value_of(entry), told)
        except fields.BadRow as error:
            skips.append(Skip(None, f"{given.name}, image {number + 1}", str(error)))
            continue
        if (earlier := images.get(image.id)) is None:
            images[image.id] = image.file_name, entry
        elif earlier[0] != image.file_name:
            raise CaptionDBError(
                f"{given.name}: two images have the duplicate id {image.id!r}: {earlier[0]} and "
                f"{image.file_name}. Give each its own, so that its captions can be told."
            )
        elif value_of(earlier[1]) != value_of(entry):
            where = f"{given.name}, image {number + 1}"
            skips.append(Skip(image.id, where, "it repeats an earlier entry, with other fields"))
    return images


def _image(entry: Any, told: str | None) -> _Image:
    if not isinstance(entry, dict) or (image_id := fields.id_of(entry.get("id"))) is None:
        raise fields.BadRow("it has no 'id'")
    name = next((entry[key] for key in ([told] if told else _NAMES) if key in entry), None)
    if not isinstance(name, str):
        raise fields.BadRow(f"it has no {told or 'file_name'!r}; see --image-column")
    return _Image(image_id, name)


def _captions(given: Given, piece: Any, skips: list[Skip]) -> dict[ImageId, list[_Annotation]]:
    annotations = None if given.options.caption_column else _decoded(piece, list[_Annotation])
    captions = defaultdict(list)
    for annotation in _unusual(given, piece, skips) if annotations is None else annotations:
        captions[annotation.image_id].append(annotation)
    return captions


def _unusual(given: Given, piece: Any, skips: list[Skip]) -> Iterator[_Annotation]:
    entries, column = pieces_of(piece) or [], given.options.caption_column or "caption"
    if not isinstance(entries, list):
        raise CaptionDBError(f"{given.name}: its 'annotations' are not a list. Mend the file.")
    sample = [entry for entry in map(value_of, entries[:100]) if isinstance(entry, dict)]
    if sample and not any(column in entry for entry in sample):
        raise CaptionDBError(
            f"{given.name} has annotations without a {column} (their fields: "
            f"{', '.join(sample[0]):.300}). Give COCO's captions_*.json, not instances_*.json or "
            "person_keypoints_*.json, or name the field with --caption-column."
        )
    for number, entry in enumerate(map(value_of, entries), 1):
        image_id = None
        try:
            image_id = (
                fields.id_of(entry.pop("image_id", None)) if isinstance(entry, dict) else None
            )
            if image_id is None:
                raise fields.BadRow("it has no 'image_id'")
            if fields.is_absent(value := entry.pop(column, None)):
                raise fields.BadRow(f"it has no {column!r}")
            for caption, note in zip(*fields.captions_of(value), strict=True):
                others = entry | note
                yield _Annotation(image_id, caption, others.pop("id", UNSET), others or None)
        except fields.BadRow as error:
            skips.append(Skip(image_id, f"{given.name}, annotation {number}", str(error)))


def _number(image_id: ImageId) -> ImageId:
    match = _NUMBER.fullmatch(image_id) if isinstance(image_id, str) else None
    return int(match[1]) if match else image_id


def _match_spellings(
    captions: dict[ImageId, list[_Annotation]], images: dict[ImageId, Any]
) -> None:
    """An annotation may say `"042"` where its image says `42`, or the other way round."""
    if not (strays := [key for key in captions if key not in images]):
        return
    spellings: dict[ImageId, ImageId | None] = {}
    for image_id in images:
        spellings[_number(image_id)] = None if _number(image_id) in spellings else image_id
    for stray in strays:
        if (match := spellings.get(_number(stray))) is not None:
            captions[match] += captions.pop(stray)


def _ids(
    given: Given, images: dict[ImageId, tuple[str, Any]], found: dict[ImageId, Found]
) -> list[ImageId]:
    told = given.options.id_column
    ids: list[Any] = list(images)
    try:
        if told not in (None, "id", POSITION):
            ids = [value_of(entry)[told] for _, entry in images.values()]
        ids = [fields.id_of(value) for value in ids]
    except (KeyError, fields.BadRow):
        ids = [None]
    if None in ids:
        raise CaptionDBError(f"{given.name}: not every image has a {told!r}. Check --id-column.")
    ids = fields.of_one_type(ids)
    if len(set(ids)) < len(ids):
        seen: dict[ImageId, Found] = {}
        for image_id, image in zip(ids, found.values(), strict=True):
            if seen.setdefault(image_id, image) is not image:
                fields.refuse_shared_id(given.name, image_id, seen[image_id].name, image.name)
    return ids


def _item(image_id: ImageId, entry: Any, annotations: list[_Annotation], found: Found) -> Item:
    extra = value_of(entry)
    for name in ("id", "height", "width"):  # The record has its own.
        extra.pop(name, None)
    notes = [{} if note.id is UNSET else {"id": note.id} for note in annotations]
    for note, annotation in zip(notes, annotations, strict=True):
        if annotation.others:
            note.update(annotation.others)
    if any(notes):
        extra["captions"] = notes
    image, captions = found.image(), [annotation.caption for annotation in annotations]
    return Item(image_id, image, captions, fields.merge_extra(extra), str(image))


FORMAT = Format(_claims, _read)
