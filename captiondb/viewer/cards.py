"""Records as the page's JSON.

Ids and extra fields travel as text: JavaScript's numbers would round those of 64 bits.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from captiondb.columns.format import Array
from captiondb.columns.masks import decoded, holds_labels
from captiondb.columns.reading import ColumnRecords
from captiondb.runtime.messages import size_text
from captiondb.store import caption_fields
from captiondb.store.base import DamagedRecord, LostShard, Record, RecordHeader, Store
from captiondb.store.format import PICTURE
from captiondb.store.read.captions import Texts
from captiondb.viewer.matching import Query, fold
from captiondb.viewer.records import data_url, png, previews, without_images

Json = dict[str, Any]

_LONGEST_CAPTION, _LEAD = 600, 30  # characters: on a card, and before a match far into a caption
_RECORD_SIDE = 1600

_COLUMN_SIDE = 640
_STEPS = np.array([97, 181, 53])  # Odd, so that each of 256 labels gets a colour of its own.


def cards(store: Store, positions: Sequence[int], query: Query | None = None) -> list[Json]:
    """What a grid shows of each record, but for its picture."""
    records = zip(positions, without_images(store, positions), strict=True)
    return [{"position": position, **_card(record, query)} for position, record in records]


def thumbnails(store: Store, positions: Sequence[int], side: int) -> list[Json]:
    return [_picture(picture) for picture in previews(store, positions, side)]


def details(store: Store, position: int) -> Json:
    """All that can be read of one record."""
    result: Json = {"position": position}
    try:
        header = store.header(position)
        result |= _description(header) | _picture(*previews(store, [position], _RECORD_SIDE))
        if "picture" in result:
            result["stored_size"] = size_text(len(store.image(header).data))
        result |= _extras(store.extra(header), len(header.captions))
        if columns := _joined_columns(store, header):
            result["columns"] = columns
    except (DamagedRecord, LostShard) as error:
        result["damaged"] = error.reason
    return result


def _card(record: Record | RecordHeader | DamagedRecord, query: Query | None) -> Json:
    if isinstance(record, DamagedRecord):
        return {"damaged": record.reason}
    card = {"id": str(record.image_id), "caption": _caption(record.captions, query)}
    if isinstance(record, RecordHeader):
        size = record.format.height, record.format.width
        return card | {"size": size, "damaged": "its extra fields cannot be read"}
    return card | {"size": (record.height, record.width)}


def _caption(captions: list[str], query: Query | None) -> list[str]:
    """The first that matches, in parts as `Query.marked` gives them, or else the first."""
    if not (query and len(found := query.in_captions(Texts.of(map(fold, captions))))):
        return [caption[:_LONGEST_CAPTION] for caption in captions[:1]]
    lead, *parts = query.marked(captions[found[0]])
    if parts and len(lead) > 2 * _LEAD:
        lead = "…" + lead[-_LEAD:].split(" ", 1)[-1]
    shown, left = [], _LONGEST_CAPTION
    for part in lead, *parts:
        if left > 0:
            shown.append(part[:left])
            left -= len(part)
    return shown


def _picture(picture: str | DamagedRecord) -> Json:
    return {"picture": picture} if isinstance(picture, str) else {"damaged": picture.reason}


def _description(header: RecordHeader) -> Json:
    format = header.format
    return {
        "id": str(header.image_id),
        "captions": header.captions,
        "size": (format.height, format.width),
        "original_size": format.original_size,
        "codec": format.codec,
        "tiled": bool(format.tiles),
        "orientation": format.orientation,
    }


def _extras(extra: Json, caption_count: int) -> Json:
    notes = caption_fields.stored(extra, caption_count)
    if notes is None or not all(isinstance(note, dict | None) for note in notes):
        return {"extra": _fields(caption_fields.without_conversations(extra))}
    others = caption_fields.without(extra)
    return {"extra": _fields(others), "notes": [_fields(note or {}) for note in notes]}


def _fields(fields: Json) -> list[tuple[str, str]]:
    return [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in fields.items()
    ]


def _joined_columns(store: Store, header: RecordHeader) -> list[dict[str, Any]]:
    """Each has its `name` and a `text`, and a picture also has a preview."""
    records, shown = ColumnRecords(store, [header]), []
    for name, value in decoded(records, 0, {}, must_tell=False).items():
        rows = value if isinstance(value, list) else [value]
        shown.append({"name": name, "text": "; ".join(map(_summary, rows)) or "no rows"})
        if records.columns[name].kind == PICTURE:
            shown[-1]["picture"] = _preview(rows[0].bits, holds_labels(name))
    return shown


def _summary(array: Array) -> str:
    text, values = f"{array.type}[{', '.join(map(str, array.bits.shape))}]", array.widened()
    if values.dtype.kind == "c" or not values.size:
        return text
    finite = values[np.isfinite(values)].astype(np.float64)
    if finite.size:
        text += f" from {finite.min():.4g} to {finite.max():.4g}, mean {finite.mean():.4g}"
    odd = values.size - finite.size
    return text + (f", {odd:,} not finite" if odd else "")


def _preview(pixels: NDArray[Any], is_mask: bool) -> str:
    """Labels that differ by 1 would look alike in grey."""
    if pixels.ndim == 2 or pixels.shape[2] != 3:
        labels = np.nan_to_num(np.atleast_3d(pixels)).astype(np.int64).sum(axis=2, keepdims=True)
        pixels = (labels * _STEPS).astype(np.uint8)
    picture = Image.fromarray(pixels)
    filters = Image.Resampling
    picture.thumbnail(
        (_COLUMN_SIDE, _COLUMN_SIDE), filters.NEAREST if is_mask else filters.BILINEAR
    )
    return data_url("png", png(np.asarray(picture)))
