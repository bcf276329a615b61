"""Ray Datasets: their blocks in order, and their rows as records."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from captiondb.errors import CaptionDBError
from captiondb.images.encoded import Encoded, ImageFormat, Pixels
from captiondb.runtime.environment import require
from captiondb.sources.base import SourceOptions
from captiondb.sources.cells import FIELDS, is_record, merge_extra
from captiondb.store import caption_fields

NAME = "the Ray Dataset"
STORED = "stored"  # the column that carries each image as its dataset holds it

_CHECKSUM = 8  # bytes


def is_dataset(source: Any) -> bool:
    data = sys.modules.get("ray.data")  # It is loaded already if it made the source.
    return data is not None and isinstance(source, data.Dataset)


@contextmanager
def _in_order(dataset: Any) -> Iterator[None]:
    """Ray otherwise gives blocks as they are finished."""
    options = dataset.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        yield
    finally:
        options.preserve_order = before


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Ray puts a worker's traceback into the message."""
    try:
        yield
    except require("ray.exceptions", "ray").RayTaskError as error:
        if isinstance(error.cause, CaptionDBError):
            # Ray 2.60 adds lines about its retries.
            raise CaptionDBError(str(error.cause).partition("\nFailed to ")[0]) from None
        raise


def references(dataset: Any) -> Iterator[tuple[Any, int]]:
    """Each block that has rows, and how many. They stay in the cluster."""
    with _in_order(dataset), _plain_errors():
        for bundle in dataset.iter_internal_ref_bundles():
            for reference, facts in zip(bundle.block_refs, bundle.metadata, strict=True):
                if facts.num_rows:
                    yield reference, facts.num_rows


def rows_of(reference: Any, options: SourceOptions) -> Iterator[dict[str, Any]]:
    block = require("ray", "ray").get(reference)
    accessor = require("ray.data.block", "ray").BlockAccessor.for_block(block)
    for row in accessor.iter_rows(public_row_format=True):
        yield _record(dict(row), options)


def all_rows(dataset: Any, options: SourceOptions) -> Iterator[dict[str, Any]]:
    for reference, _ in references(dataset):
        yield from rows_of(reference, options)


def _record(row: dict[str, Any], options: SourceOptions) -> dict[str, Any]:
    if isinstance(row.get("extra"), str):
        with suppress(ValueError):
            row["extra"] = _object_or(row["extra"], json.loads(row["extra"]))
    if (stored := row.pop(STORED, None)) is not None:
        _restore(row, stored)
    if not is_record(row, options):
        if isinstance(row.get("image"), Encoded):  # A table takes a tuple for several images.
            row["image"] = {"bytes": row["image"]}
        return row
    # A column that a step has added is newer than the field of that name.
    record = {name: row.pop(name) for name in FIELDS}
    added = {name: value for name, value in row.items() if name != "extra"}
    return record | {"extra": merge_extra(row) | added}


def _object_or(text: str, value: Any) -> Any:
    return value if isinstance(value, dict) else text


def carried(image: Encoded, pixels: Pixels, captions: list[str], extra: dict[str, Any]) -> bytes:
    """A value for the `STORED` column. It tells later what the steps in between have changed."""
    before = [image.format, _digest(pixels), captions, caption_fields.stored(extra, len(captions))]
    body = json.dumps(before).encode() + b"\n" + image.data
    return xxh3_64_digest(body) + body


def _digest(pixels: Pixels) -> str:
    return f"{pixels.shape} {pixels.dtype} {xxh3_64_hexdigest(np.ascontiguousarray(pixels).data)}"


def _restore(row: dict[str, Any], stored: Any) -> None:
    if not isinstance(stored, bytes) or stored[:_CHECKSUM] != xxh3_64_digest(stored[_CHECKSUM:]):
        raise CaptionDBError(
            f"{NAME}: the column {STORED!r} of image_id {row.get('image_id')!r} is not as "
            "to_ray(reader, stored=True) made it. Pass it on unchanged, or rename or drop it."
        )
    head, _, data = stored[_CHECKSUM:].partition(b"\n")
    (codec, height, width, original, *rest), digest, old, fields = json.loads(head)
    image = row.get("image")
    if "image" not in row or (isinstance(image, np.ndarray) and _digest(image) == digest):
        row["image"] = Encoded(ImageFormat(codec, height, width, tuple(original), *rest), data)
    extra, new = row.get("extra"), row.get("captions")
    if isinstance(extra, dict) and new is not None:
        captions = [new] if isinstance(new, str) else list(new)
        row["extra"] = caption_fields.following(extra, fields, old, captions)
