"""COCO Captions: a root folder with splits, or one captions file."""

import codecs
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from captiondb.errors import CaptionDBError
from captiondb.sources.base import Item, Skip, Source
from captiondb.store.base import ImageId

_YEARS = ("2017", "2014")
_PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif")


class _File(msgspec.Struct):
    """Entries stay undecoded until their turn, which takes a fraction of the memory."""

    images: list[msgspec.Raw]
    annotations: list[msgspec.Raw] = []
    info: Any = None
    licenses: Any = None


class _Image(msgspec.Struct):
    id: int | str
    file_name: str


class _Annotation(msgspec.Struct):
    image_id: int | str
    caption: str | None = None


def read_split(root: Path, split: str | None, images: Path | None = None) -> Source:
    """`split` is `train` or `val`, or has its year too, as `train2014`."""
    found = sorted(
        path.stem.removeprefix("captions_") for path in root.glob("annotations/captions_*.json")
    )
    if not found:
        raise CaptionDBError(
            f"{root} has no annotations/captions_*.json. Give the folder into which COCO's "
            "annotations and images were unzipped."
        )
    wanted = (
        found if split is None and len(found) == 1 else [f"{split}{year}" for year in ("", *_YEARS)]
    )
    for name in wanted:
        if name in found:
            return read_captions(
                root / "annotations" / f"captions_{name}.json", images or root / name
            )
    problem = "has several splits" if split is None else f"has no split {split!r}"
    raise CaptionDBError(f"{root} {problem} (found: {', '.join(found)}). Name one with --split.")


def read_captions(path: Path, images: Path | None) -> Source:
    try:
        content = msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=_File)
        captions = _by_image(path, content.annotations)
        entries = _sorted_images(path, content.images)
    except OSError as error:
        raise CaptionDBError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise CaptionDBError(
            f"{path} is not a COCO captions file: {error}. Give one like captions_train2017.json."
        ) from None

    folder = images or path.parent.parent / path.stem.removeprefix("captions_")
    if not folder.is_dir():
        raise CaptionDBError(f"{path}: there is no image folder {folder}. Name it with --images.")
    known = {image.id for image, _ in entries}
    orphans = [image_id for image_id in captions if image_id not in known]

    def items() -> Iterator[Item | Skip]:
        for image, raw in entries:
            yield _item(image, raw, captions.get(image.id, []), folder)
        for image_id in orphans:
            yield Skip(image_id, str(path), "it has captions, but no entry in 'images'")

    metadata = {name: getattr(content, name) for name in ("info", "licenses")}
    return Source(
        str(path),
        "coco",
        items(),
        count=len(entries) + len(orphans),
        metadata={name: value for name, value in metadata.items() if value is not None},
        unlisted_files=_count_unlisted(folder, {image.file_name for image, _ in entries}),
    )


def _by_image(path: Path, annotations: list[msgspec.Raw]) -> dict[ImageId, list[msgspec.Raw]]:
    captions = defaultdict(list)
    decode = msgspec.json.Decoder(_Annotation).decode
    for raw in annotations:
        annotation = decode(raw)
        if annotation.caption is None:
            fields = ", ".join(msgspec.json.decode(raw))
            raise CaptionDBError(
                f"{path} has annotations without a caption (their fields: {fields}). Give COCO's "
                "captions_*.json, not instances_*.json or person_keypoints_*.json."
            )
        captions[annotation.image_id].append(raw)
    return captions


def _sorted_images(path: Path, images: list[msgspec.Raw]) -> list[tuple[_Image, msgspec.Raw]]:
    decode = msgspec.json.Decoder(_Image).decode
    entries = [(decode(raw), raw) for raw in images]
    return sorted(entries, key=lambda entry: (isinstance(entry[0].id, str), entry[0].id))


def _item(image: _Image, raw: msgspec.Raw, annotations: list[msgspec.Raw], folder: Path) -> Item:
    extra = msgspec.json.decode(raw)
    for name in ("id", "height", "width"):  # The record has its own.
        extra.pop(name, None)
    notes = [msgspec.json.decode(annotation) for annotation in annotations]
    captions = [note.pop("caption") for note in notes]
    for note in notes:
        del note["image_id"]
    if any(notes):
        extra["captions"] = notes
    path = folder / image.file_name
    return Item(image.id, path, captions, extra, str(path))


def _count_unlisted(folder: Path, names: set[str]) -> int:
    with os.scandir(folder) as files:
        return sum(
            file.name not in names and file.name.lower().endswith(_PICTURES) and file.name[0] != "."
            for file in files
        )
