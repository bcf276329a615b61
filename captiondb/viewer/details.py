"""One record in full, as the page's JSON.

A field is its name, its value as it shows, and its exact value. Each is text, as JavaScript's
numbers would round those of 64 bits.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from captiondb.columns.format import Array
from captiondb.columns.masks import decoded, holds_labels
from captiondb.columns.reading import ColumnRecords
from captiondb.runtime.messages import size_text
from captiondb.sampling.wrapping import per_caption_fields
from captiondb.store import caption_fields, conversations
from captiondb.store.base import DamagedRecord, LostShard, Record, RecordHeader, Store, record_of
from captiondb.store.format import PICTURE
from captiondb.viewer.cards import Json, thumbnails
from captiondb.viewer.dialogues import dialogues
from captiondb.viewer.labels import visible
from captiondb.viewer.records import data_url, png

_SIDE = 1600
_DIGITS = 4


def details(store: Store, position: int) -> Json:
    """All that can be read of one record."""
    result: Json = {"position": position}
    try:
        header = store.header(position)
        result |= _description(header) | thumbnails(store, [position], _SIDE)[0]
        if "picture" in result:
            result["stored_size"] = size_text(len(store.image(header).data))
        record = record_of(header, store.extra(header))
        extra, notes = _divided(record, per_caption_fields(store))
        result["extra"] = _fields(extra)
        result["columns"] = _joined_columns(store, header, notes)
        result["notes"] = list(map(_fields, notes))
        result["conversations"] = _conversations(record, iter(notes))
    except (DamagedRecord, LostShard) as error:
        result["damaged"] = error.reason
    return result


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


def _divided(record: Record, joined: list[str]) -> tuple[Json, list[Json]]:
    """The fields of the whole record, and those of each caption."""
    extra, count = record.extra, len(record.captions)
    rows = caption_fields.rows(extra, count, joined)
    notes = [
        own | {name: values[number] for name, values in rows.items()}
        for number, own in enumerate(caption_fields.dicts(extra, count))
    ]
    used = {caption_fields.CONVERSATIONS, caption_fields.ROWS, *rows}
    stored = caption_fields.stored(extra, count)
    if stored is not None and all(isinstance(one, dict | None) for one in stored):
        used.add(caption_fields.FIELD)
    return {name: value for name, value in extra.items() if name not in used}, notes


def _conversations(record: Record, notes: Iterator[Json]) -> list[list[Json]]:
    shown = [[_turn(message, notes) for message in one] for one in dialogues(record)]
    for number in range(len(record.conversations)):
        if tools := conversations.tools_of(record.extra, number):
            shown[number].insert(0, {"role": "tools", "parts": [_text(tools)], "fields": []})
    return shown


def _turn(message: conversations.Message, notes: Iterator[Json]) -> Json:
    """An answer takes the next caption's `notes`. A part is text, or None for the picture."""
    fields = conversations.without_nulls(message, "role", "content")
    if any(conversations.answers([message])):
        fields |= conversations.without_nulls(next(notes, {}), "prompt")
    parts = [
        None if part["type"] == "image" else part["text"] if part["type"] == "text" else _text(part)
        for part in message["content"]
    ]
    return {"role": message["role"], "parts": parts, "fields": _fields(fields)}


def _fields(fields: Json) -> list[tuple[str, str, str]]:
    return [(name, _rounded_text(value), _text(value)) for name, value in fields.items()]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _rounded_text(value: Any) -> str:
    return _text(json.loads(json.dumps(value), parse_float=_rounded))


def _rounded(text: str) -> float:
    """To a few decimals, and a small number to as many digits."""
    number = float(text)
    return round(number, _DIGITS) if abs(number) >= 1 else float(f"{number:.{_DIGITS}g}")


def _joined_columns(store: Store, header: RecordHeader, notes: list[Json]) -> list[Json]:
    """Each array's `name` and `text`, and a picture's preview. Captions' rows go into `notes`."""
    records, shown = ColumnRecords(store, [header]), []
    for name, value in decoded(records, 0, {}, must_tell=False).items():
        column = records.columns[name]
        if isinstance(value, list) or column.per_caption:
            for note, row in zip(
                notes, value if isinstance(value, list) else value.rows(), strict=True
            ):
                note[name] = _summary(row)
            continue
        shown.append({"name": name, "text": _summary(value)})
        if column.kind == PICTURE:
            shown[-1]["picture"] = data_url("png", png(visible(value.bits, holds_labels(name))))
    return shown


def _summary(array: Array) -> str:
    text, values = f"{array.type}[{', '.join(map(str, array.bits.shape))}]", array.widened()
    if values.dtype.kind == "c" or not values.size:
        return text
    if values.size == 1:
        return _rounded_text(values.item())
    finite = values[np.isfinite(values)].astype(np.float64)
    if finite.size:
        text += f" from {finite.min():.4g} to {finite.max():.4g}, mean {finite.mean():.4g}"
    odd = values.size - finite.size
    return text + (f", {odd:,} not finite" if odd else "")
