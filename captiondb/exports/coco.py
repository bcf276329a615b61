"""COCO Captions: annotations/captions_train2017.json and train2017/."""

import shutil
import tempfile
from array import array
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from captiondb.exports.destination import Destination
from captiondb.exports.records import ExportRow, ImageFile, Records, divided, json_text

_SPLIT = "train2017"
_IMAGE_FIELDS = ("id", "file_name", "height", "width", "captions", "extra")


def write(records: Records, destination: Destination) -> str:
    metadata = records.info["metadata"]
    with destination.folder() as root:
        (root / _SPLIT).mkdir()
        (root / "annotations").mkdir()
        ids = _AnnotationIds(records)
        with (
            (root / "annotations" / f"captions_{_SPLIT}.json").open("w") as out,
            tempfile.TemporaryFile("w+", dir=root) as annotations,
        ):
            # pycocotools' loadRes fails without "info".
            out.write(f'{{"info":{json_text(metadata.get("info", {}))},')
            out.write(f'"licenses":{json_text(metadata.get("licenses", []))},"images":[')
            comma = ""
            for row in records.files():
                name = f"{row.stem}.{row.image.suffix}"
                (root / _SPLIT / name).write_bytes(row.image.data)
                destination.done(root / _SPLIT / name)
                image, notes = _entries(row, name, ids)
                out.write(("," if row.number else "") + "\n" + json_text(image))
                for note in notes:
                    annotations.write(f"{comma}\n{json_text(note)}")
                    comma = ","
            out.write('\n],"annotations":[')
            annotations.seek(0)
            shutil.copyfileobj(annotations, out)
            out.write("\n]}\n")
    return destination.name


def _caption_fields(extra: dict[str, Any]) -> list[dict[str, Any]]:
    notes = extra.get("captions")
    return notes if isinstance(notes, list) and all(isinstance(n, dict) for n in notes) else []


class _AnnotationIds:
    """pycocotools finds captions by id, so one that repeats would hide a caption."""

    def __init__(self, records: Records) -> None:
        known = array("q")
        for extra in records.extras():
            known.extend(note["id"] for note in _caption_fields(extra) if self._has_id(note))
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
    row: ExportRow[ImageFile], name: str, ids: _AnnotationIds
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The image's entry, and its annotations."""
    notes = _caption_fields(row.extra)
    if len(notes) != len(row.captions):
        notes = [{} for _ in row.captions]
    notes = [
        {key: value for key, value in note.items() if key not in ("image_id", "caption")}
        | {"id": ids.for_caption(note)}
        for note in notes
    ]
    image = {"id": row.image_id, "file_name": name}
    image |= {"height": row.form.height, "width": row.form.width}
    outer, inner = divided(row.extra, lambda field: field not in _IMAGE_FIELDS)
    for field, value in (("file_name", name), ("captions", notes)):
        if value and inner.get(field) == value:  # It is there already.
            del inner[field]
    return image | outer | ({"extra": inner} if inner else {}), [
        {"image_id": row.image_id, "caption": caption} | note
        for caption, note in zip(row.captions, notes, strict=True)
    ]
