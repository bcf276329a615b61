"""Python objects as sources: iterables and datasets of tuples or dicts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from captiondb.errors import CaptionDBError
from captiondb.sources.base import Item, Source

_FIELDS = ("image_id", "image", "captions")


def read_objects(source: Any) -> Source:
    name = f"the {type(source).__name__}"
    count = len(source) if isinstance(source, Sized) else None
    if isinstance(source, Iterable):
        values = source
    elif count is not None and hasattr(source, "__getitem__"):
        values = map(source.__getitem__, range(count))
    else:
        raise TypeError(f"source must be a path, an iterable or a Dataset, not {source!r:.80}")
    return Source(name, "python", _items(name, values), count)


def _items(name: str, values: Iterable[Any]) -> Iterator[Item]:
    fields: list[Any]
    for number, value in enumerate(values):
        if isinstance(value, Mapping) and all(field in value for field in _FIELDS):
            extra = {key: item for key, item in value.items() if key not in (*_FIELDS, "extra")}
            fields = [*(value[field] for field in _FIELDS), extra | dict(value.get("extra") or {})]
        elif isinstance(value, tuple | list) and len(value) in (3, 4):
            fields = [*value, None][:4]
        else:
            found = (
                f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is {value!r:.80}"
            )
            raise CaptionDBError(
                f"Item {number} of {name} {found}. Give (image_id, image, captions), as a tuple "
                "or as a dict with those keys."
            )
        image_id, image, captions, extra = fields
        where = os.fspath(image) if isinstance(image, str | os.PathLike) else f"item {number}"
        yield Item(image_id, _snapshot(image), captions, extra, where)


def _snapshot(image: Any) -> Any:
    """Workers read an image after the source has moved on, and it may reuse its buffer."""
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if hasattr(image, "clone"):
        return image.clone()
    return image.copy() if hasattr(image, "copy") and not isinstance(image, os.PathLike) else image
