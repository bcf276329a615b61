"""COCO Captions: annotations/captions_train2017.json and train2017/, or the annotations alone."""

import re
import shutil
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from captiondb.errors import UsageError
from captiondb.exports.destination import Destination
from captiondb.exports.records import ExportRow, Records, divided, json_text
from captiondb.runtime.messages import logger
from captiondb.sources.formats.coco import VERBATIM
from captiondb.sources.names import is_picture
from captiondb.sources.nested import unserialized
from captiondb.sources.splits import canonical, is_split, split_in
from captiondb.store import caption_fields

_YEAR = "2017"
_IMAGE_FIELDS = (
    "id",
    "file_name",
    "height",
    "width",
    "captions",
    "split",
    "extra",
    caption_fields.CONVERSATIONS,
)


def write(
    records: Records,
    destination: Destination,
    split: str | None = None,
    annotations_only: bool = False,
) -> str:
    if annotations_only:
        with destination.file() as file:
            named = ((row, _name_of(row)) for row in records.without_images())
            _write_annotations(records, file, named)
        return destination.name
    split = _folder_name(records, split)
    with destination.folder() as root:
        (root / split).mkdir()
        (root / "annotations").mkdir()

        def written() -> Iterator[tuple[ExportRow[Any], str]]:
            for row in records.files():
                file = root / split / f"{row.stem}.{row.image.suffix}"
                file.write_bytes(row.image.data)
                destination.done(file)
                yield row, file.name

        _write_annotations(records, root / "annotations" / f"captions_{split}.json", written())
    return destination.name


def _folder_name(records: Records, split: str | None) -> str:
    """By the flag, by what the pack noted, by a field that all records share, or by the name."""
    if split is not None:
        if not re.fullmatch(r"(?!annotations$)\w[\w.-]{0,63}", split):
            raise UsageError(f"split must be a plain name such as val or val2014, not {split!r}")
        return canonical(split) + _YEAR if is_split(split) else split
    noted = records.info["metadata"].get("split")
    if noted is None and "split" in records.info["extra_fields"]:
        found = {canonical(str(record.extra.get("split"))) for record in records.scanned()}
        noted = found.pop() if len(found) == 1 else None
    own = split_in(str(noted or "")) or split_in(records.store.name.rstrip("/").rpartition("/")[2])
    return canonical(own or "train") + _YEAR


def _name_of(row: ExportRow[str]) -> str:
    """The file that the image came from, if that is known."""
    names = row.extra.get("file_name"), row.image_id, row.extra.get("source_id")
    known = (name for name in names if isinstance(name, str) and is_picture(name))
    return next(known, f"{row.stem}.{row.image}")


def _write_annotations(
    records: Records, file: Path, rows: Iterable[tuple[ExportRow[Any], str]]
) -> None:
    metadata, ids = records.info["metadata"], _AnnotationIds(records)
    with file.open("w") as out, tempfile.TemporaryFile("w+", dir=file.parent) as annotations:
        # pycocotools' loadRes fails without "info".
        out.write(f'{{"info":{json_text(metadata.get("info", {}))},')
        out.write(f'"licenses":{json_text(metadata.get("licenses", []))},"images":[')
        comma = ""
        for row, name in rows:
            if row.number == 0 and isinstance(row.image_id, str):
                logger.warning(
                    "{} has text ids, which torchvision's CocoCaptions cannot read, and which "
                    "pycocotools finds only in a list. For those, number the records first with "
                    "`captiondb merge FILE --on-clash renumber -o NEW`.",
                    records.store.name,
                )
            image, notes = _entries(row, name, ids)
            out.write(("," if row.number else "") + "\n" + json_text(image))
            for note in notes:
                annotations.write(f"{comma}\n{json_text(note)}")
                comma = ","
        out.write('\n],"annotations":[')
        annotations.seek(0)
        shutil.copyfileobj(annotations, out)
        out.write("\n]}\n")


class _AnnotationIds:
    """pycocotools finds captions by id, so one that repeats would hide a caption."""

    def __init__(self, records: Records) -> None:
        known = array("q")
        for record in records.scanned():
            notes = caption_fields.dicts(record.extra, len(record.captions))
            known.extend(note["id"] for note in notes if self._has_id(note))
        values, counts = np.unique(np.frombuffer(known, np.int64), return_counts=True)
        self._usable = bool((counts == 1).all())
        first = int(values.max(initial=0)) + 1 if self._usable else 1
        self._fresh: Iterator[int] = count(first)

    @staticmethod
    def _has_id(note: dict[str, Any]) -> bool:
        return type(note.get("id")) is int and abs(note["id"]) < 2**53

    def for_caption(self, note: dict[str, Any]) -> int:
        """The id that the caption came with, if it can keep it."""
        return int(note["id"]) if self._usable and self._has_id(note) else next(self._fresh)


def _entries(
    row: ExportRow[Any], name: str, ids: _AnnotationIds
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The image's entry, and its annotations."""
    notes = [
        {key: value for key, value in note.items() if key not in ("image_id", "caption")}
        | {"id": ids.for_caption(note)}
        for note in caption_fields.dicts(row.extra, len(row.captions))
    ]
    image = {"id": row.image_id, "file_name": name}
    image |= {"height": row.format.height, "width": row.format.width}
    outer, inner = divided(row.extra, lambda field: field not in _IMAGE_FIELDS)
    for field, value in (("file_name", name), (caption_fields.FIELD, notes)):
        if value and inner.get(field) == value:  # It is there already.
            del inner[field]
    return image | outer | ({"extra": inner} if inner else {}), [
        {"image_id": row.image_id, "caption": caption}
        | note
        | ({} if caption.strip() and unserialized(caption) is caption else {VERBATIM: True})
        for caption, note in zip(row.captions, notes, strict=True)
    ]
