"""Python objects as sources: iterables and datasets of tuples or dicts."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NoReturn

from captiondb.errors import CaptionDBError
from captiondb.sources import frames, huggingface, packed, tfdata
from captiondb.sources.base import Item, Skip, Source, SourceOptions
from captiondb.sources.fields import merge_extra
from captiondb.sources.splits import refuse
from captiondb.sources.table import Row, Table, read_table

_FIELDS = ("image_id", "image", "captions")


def read_objects(source: Any, options: SourceOptions) -> Source:
    readers = sys.modules.get("captiondb.reader")  # Importing it would import torch.
    if readers and isinstance(source, readers.LmdbReader):
        return packed.read_selection(source._contents(), options)
    name = f"the {type(source).__name__}"
    if readers and isinstance(source, readers.SimpleCocoCaptionsReader):
        source = source._files() or source
    if tfdata.is_dataset(source):
        name, source = "the tf.data.Dataset", tfdata.Elements(source)
    if huggingface.is_dataset(source):
        return read_table(huggingface.table(source, options))
    if frames.is_frame(source):
        return read_table(frames.table(source, options))
    count = _length(source)
    if isinstance(source, Iterable):
        values = source
    elif count is not None and hasattr(source, "__getitem__"):
        values = map(source.__getitem__, range(count))
    else:
        raise TypeError(f"source must be a path, an iterable or a Dataset, not {source!r:.80}")
    return Source(name, "python", _items(name, values, options), count)


def _length(source: Any) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def _items(name: str, source: Iterable[Any], options: SourceOptions) -> Iterator[Item | Skip]:
    values = iter(source)
    first = list(islice(values, 1))
    numbered = enumerate(chain(first, values))
    told = options.image_column or options.caption_column or options.id_column or options.split
    if first and isinstance(first[0], Mapping) and (told or not _has_fields(first[0])):
        rows = (_row(name, number, value) for number, value in numbered)
        yield from read_table(Table(name, "python", rows, options, lazy=True)).items
        return
    if options.split:
        refuse(name, options.split, ())
    for number, value in numbered:
        image_id, image, captions, extra = _fields(name, number, value)
        if options.images and isinstance(image, str | os.PathLike):
            image = options.images / image
        where = os.fspath(image) if isinstance(image, str | os.PathLike) else f"item {number}"
        yield Item(image_id, _snapshot(image), _snapshot(captions), extra, where)


def _has_fields(value: Any) -> bool:
    return isinstance(value, Mapping) and all(field in value for field in _FIELDS)


def _fields(name: str, number: int, value: Any) -> list[Any]:
    if _has_fields(value):
        extra = {key: item for key, item in value.items() if key not in _FIELDS}
        return [*(value[field] for field in _FIELDS), merge_extra(extra)]
    if isinstance(value, tuple | list):
        if len(value) in (3, 4):
            return [*value, None][:4]
        # torchvision's caption datasets give (image, captions).
        if len(value) == 2 and not isinstance(value[0], int) and isinstance(value[1], str | list):
            return [number, *value, None]
    _refuse(name, number, value)


def _row(name: str, number: int, value: Any) -> Row:
    if not isinstance(value, Mapping):
        _refuse(name, number, value)
    return f"item {number}", {str(key): _snapshot(cell) for key, cell in value.items()}


def _refuse(name: str, number: int, value: Any) -> NoReturn:
    found = f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is {value!r:.80}"
    raise CaptionDBError(
        f"Item {number} of {name} {found}. Give (image_id, image, captions), as a tuple "
        "or as a dict with those keys."
    )


def _snapshot(value: Any) -> Any:
    """Workers read a value after the source has moved on, and it may reuse its buffer."""
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if hasattr(value, "clone"):
        return value.clone()
    if hasattr(value, "copy") and not isinstance(value, os.PathLike):
        with suppress(OSError, SyntaxError):  # Copying loads a PIL image. Encoding will skip it.
            return value.copy()
    return value
