"""From a source's item to an entry. This is what the workers run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from captiondb.errors import BadImage, CaptionDBError
from captiondb.hooks import naming
from captiondb.images.decode import decode
from captiondb.images.encode import encode
from captiondb.images.settings import ImageSettings
from captiondb.packing.progress import stamp_of
from captiondb.packing.settings import Settings
from captiondb.sources.base import Item, Skip
from captiondb.store.entry import Entry, make_entry, plain_captions, plain_id

_FIELDS = ("image_id", "image", "captions", "extra")


def prepare(source: str, settings: Settings, item: Item | Skip) -> tuple[str, Entry | Skip | None]:
    """The item's stamp, and what became of it. None means that the transform dropped it."""
    stamp = stamp_of(item)  # First: a file that changes after this no longer matches it.
    if isinstance(item, Skip):
        return stamp, item
    try:
        image_id = _checked(source, item, plain_id, item.image_id)
        if item.image is None:
            raise BadImage("missing image")
        changed = _transformed(source, item, settings) if settings.transform else item
        return stamp, changed and _checked(source, item, _entry, changed, settings.image)
    except BadImage as error:
        return stamp, Skip(image_id, item.where, str(error))


def _checked(source: str, item: Item, function: Any, *arguments: Any) -> Any:
    """A field of the wrong kind is a fault of the source."""
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        raise CaptionDBError(f"{source}, {item.where}: {error}.") from error


def _entry(item: Item, settings: ImageSettings) -> Entry:
    return make_entry(item.image_id, encode(item.image, settings), item.captions, item.extra)


def _transformed(source: str, item: Item, settings: Settings) -> Item | None:
    assert settings.transform
    raw = ImageSettings("raw", exif=settings.image.exif, max_pixels=settings.image.max_pixels)
    stored = _checked(source, item, encode, item.image, raw)
    captions = _checked(source, item, plain_captions, item.captions)
    given = (item.image_id, decode(stored), list(captions), dict(item.extra or {}))
    try:
        result = settings.transform(dict(zip(_FIELDS, given, strict=True)))
    except Exception as error:
        raise naming(error, item.image_id) from error
    if result is None:
        return None
    if isinstance(result, tuple) and len(result) in (3, 4):
        result = dict(zip(_FIELDS, (*result, given[3]), strict=False))
    if not isinstance(result, Mapping) or not all(name in result for name in _FIELDS[:3]):
        raise TypeError(
            f"transform must return its dict, a tuple of the values, or None, not {result!r:.80}"
        )
    image = result["image"]
    if (
        isinstance(image, np.ndarray)
        and image.shape == given[1].shape
        and image.tobytes() == stored.data
    ):
        image = item.image  # Untouched pixels keep their bytes, and so their size and quality.
    extra = dict(result.get("extra") or {}) | {k: v for k, v in result.items() if k not in _FIELDS}
    new_captions = _checked(source, item, plain_captions, result["captions"])
    if len(new_captions) != len(captions) and extra.get("captions") == (item.extra or {}).get(
        "captions"
    ):
        extra.pop("captions", None)  # These were the old captions' fields.
    return Item(result["image_id"], image, new_captions, extra, item.where)
