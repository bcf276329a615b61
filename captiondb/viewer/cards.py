"""Records in a grid, as the page's JSON.

Ids travel as text: JavaScript's numbers would round those of 64 bits.
"""

from collections.abc import Sequence
from typing import Any

from captiondb.store.base import DamagedRecord, Record, RecordHeader, Store
from captiondb.store.read.unpickling import Texts
from captiondb.viewer.dialogues import texts_of
from captiondb.viewer.matching import Query, fold
from captiondb.viewer.records import previews, without_images

Json = dict[str, Any]

_LONGEST_CAPTION = 600  # characters


def cards(store: Store, positions: Sequence[int], query: Query | None = None) -> list[Json]:
    """What a grid shows of each record, but for its picture."""
    records = zip(positions, without_images(store, positions), strict=True)
    return [{"position": position, **_card(record, query)} for position, record in records]


def thumbnails(store: Store, positions: Sequence[int], side: int) -> list[Json]:
    return [_picture(picture) for picture in previews(store, positions, side)]


def _card(record: Record | RecordHeader | DamagedRecord, query: Query | None) -> Json:
    if isinstance(record, DamagedRecord):
        return {"damaged": record.reason}
    card = {"id": str(record.image_id), "caption": _caption(record, query)}
    if isinstance(record, RecordHeader):
        size = record.format.height, record.format.width
        return card | {"size": size, "damaged": "its extra fields cannot be read"}
    return card | {"size": (record.height, record.width)}


def _caption(record: Record | RecordHeader, query: Query | None) -> list[str]:
    """The first caption or question that matches, as `Query.marked` gives it, or else the first."""
    texts = texts_of(record) if query else []
    if query and len(found := query.in_captions(Texts.of(map(fold, texts)))):
        return query.marked(query.excerpt(texts[found[0]])[:_LONGEST_CAPTION])
    return [caption[:_LONGEST_CAPTION] for caption in record.captions[:1]]


def _picture(picture: str | DamagedRecord) -> Json:
    return {"picture": picture} if isinstance(picture, str) else {"damaged": picture.reason}
