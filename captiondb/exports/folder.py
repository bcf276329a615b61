"""Hugging Face's image folder: pictures, and a line of metadata.jsonl for each."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from captiondb.columns.exporting import ValueFile, value_files
from captiondb.exports.destination import Destination
from captiondb.exports.records import ExportRow, ImageFile, Records, divided, is_reserved, json_text

PER_FOLDER = 10_000  # The Hugging Face Hub takes no more.
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_HALF_A_PAIR = re.compile("[\ud800-\udfff]")


def write(records: Records, destination: Destination) -> str:
    with destination.folder() as root, (root / "metadata.jsonl").open("w") as out:
        columns, has_others = _columns(record.extra for record in records.scanned())
        for row in records.files():
            records.require_unicode(row)
            name = write_image(row, root, destination)
            outer, inner = divided(row.extra, columns.__contains__)
            line: dict[str, Any] = {"file_name": name, "image_id": row.image_id}
            line |= {"text": "".join(row.captions[:1]), "captions": row.captions, **outer}
            for column, (ending, data) in value_files(row.columns).items():
                path = root / f"columns/{row.number // PER_FOLDER:04d}/{row.stem}.{ending}"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
                # `datasets` opens the files of a field whose name ends so, as pictures.
                suffix = "_file_name" if isinstance(row.columns[column], ValueFile) else "_array"
                line[column + suffix] = path.relative_to(root).as_posix()
                destination.done(path)
            out.write(json_text(line | ({"extra": json_text(inner)} if has_others else {})) + "\n")
    return destination.name


def write_image(row: ExportRow[ImageFile], root: Path, destination: Destination) -> str:
    """Returns its path from `root`."""
    folder = f"images/{row.number // PER_FOLDER:04d}"
    if row.number % PER_FOLDER == 0:
        (root / folder).mkdir(parents=True)
    name = f"{folder}/{row.stem}.{row.image.suffix}"
    (root / name).write_bytes(row.image.data)
    destination.done(root / name)
    return name


def _columns(extras: Iterable[dict[str, Any]]) -> tuple[set[str], bool]:
    """The fields that can be columns, and whether there are others.

    `datasets` takes its columns and their types from the first lines, and fails on any that differ.
    """
    kinds: dict[str, str] | None = None
    most = 0
    for extra in extras:
        most = max(most, len(extra))
        if kinds is None:
            kinds = {n: kind for n, v in extra.items() if (kind := _kind(v)) and not is_reserved(n)}
        kinds = {
            name: kind
            for name, kind in kinds.items()
            if name in extra and (extra[name] is None or _kind(extra[name]) == kind)
        }
    return set(kinds or ()), most > len(kinds or ())


def _kind(value: Any) -> str | None:
    """The type that Arrow's JSON reader gives to a plain value, if it reads it without loss."""
    if isinstance(value, str):
        return None if _HALF_A_PAIR.search(value) else "date" if _DATE.match(value) else "str"
    if isinstance(value, float):
        return "float" if math.isfinite(value) else None
    return type(value).__name__ if isinstance(value, int) and abs(value) < 2**63 else None
