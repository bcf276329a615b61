"""Users' arrays, tensors, pictures and JSON as the records of a column file."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64_intdigest

from captiondb.errors import UsageError
from captiondb.images.encode import encode
from captiondb.images.encoded import Bytes, Encoded
from captiondb.images.masks import lossless_file
from captiondb.images.settings import ImageSettings
from captiondb.runtime.messages import size_text
from captiondb.store import columns
from captiondb.store.base import ImageId
from captiondb.store.columns import CAPTIONS, DTYPES, PICTURE, Array, Directory, Piece
from captiondb.store.write.entry import Entry, plain_captions, plain_entry, plain_extra

_LARGEST = 1 << 30  # bytes of one record's arrays
_PLAIN = frozenset([str, int, float, bool, type(None)])


def check_name(name: Any) -> None:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise TypeError(f"a column's name must be printable text, not {name!r:.80}")
    if name in columns.RESERVED:
        hint = f" New captions go in a column named {CAPTIONS!r}." if name == "caption" else ""
        raise UsageError(f"{name!r} cannot name a column, as samples use that name.{hint}")


def as_array(name: str, value: Any) -> Array | None:
    """None for a value that is no array of numbers. A tensor may be on any device."""
    if isinstance(value, Array):
        return value
    if type(value) in _PLAIN or isinstance(value, Image.Image) or not hasattr(value, "__array__"):
        return None
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        type_name = str(value.dtype).removeprefix("torch.")
        _check_type(name, type_name)
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        return Array(tensor.view(getattr(torch, DTYPES[type_name].name)).numpy(), type_name)
    array = np.asarray(value)
    if array.dtype.kind in "OUT":
        return None
    _check_type(name, type_name := array.dtype.name)
    return Array(
        array.astype(array.dtype.newbyteorder("="), copy=False).view(DTYPES[type_name]), type_name
    )


def _check_type(name: str, type_name: str) -> None:
    if type_name not in DTYPES:
        raise TypeError(f"{name} is of type {type_name}. Convert it to one of {', '.join(DTYPES)}.")


def rows_of(name: str, values: Any, count: int) -> list[Any]:
    """One value for each of a batch's `count` ids."""
    if (array := as_array(name, values)) is not None:
        rows = array.rows() if array.bits.ndim else None
    elif isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | set):
        rows = list(values)
    else:
        rows = None
    if rows is None or len(rows) != count:
        found = "is a single value" if rows is None else f"has {len(rows):,} values"
        raise UsageError(f"{name} {found} for {count:,} ids. Give one value for each id.")
    return rows


def as_picture(picture: Image.Image) -> Encoded:
    """In its own mode, without loss. Raises `BadImage`."""
    return encode(lossless_file(picture), ImageSettings())


def column_entry(
    image_id: ImageId, values: Mapping[str, Any], per_caption: Collection[str]
) -> Entry:
    """Raises `TypeError` or `UsageError` for a value that cannot be stored, or `BadImage`."""
    fields, parts, start = {}, [], 0
    directory: Directory = {}
    for name in sorted(values):
        stored = _stored(name, values[name], name in per_caption)
        if isinstance(stored, dict):
            fields.update(stored)
            continue
        directory[name] = []
        for value in stored:
            piece, data = _piece(name, value, start)
            directory[name].append(piece)
            parts.append(data)
            start += piece.length
    # A store takes an empty payload for a lost one.
    payload = Encoded(columns.COLUMN_FORMAT, b"".join(parts) or b"\0")
    extra = plain_extra(fields) if fields else {}
    return plain_entry(image_id, payload, columns.dump_directory(directory), extra)


def _stored(name: str, value: Any, per_caption: bool) -> list[Array | Encoded] | dict[str, Any]:
    """The value's pieces, or else the value as a JSON field."""
    if name == CAPTIONS:
        return {name: plain_captions(value)}
    if type(value) is Array and value.bits.ndim and not per_caption:  # a row of a batch
        return [value]
    if isinstance(value, Image.Image):
        value = as_picture(value)
    array = as_array(name, value)
    if per_caption:
        return _for_each_caption(name, value, array)
    if isinstance(value, Encoded):
        return [value]
    if array is not None:
        if array.bits.ndim or array.bits.dtype.kind == "c":
            return [array]
        return {name: array.widened().item()}
    if isinstance(value, bytes | os.PathLike) or any(_arrays_in(name, value)):
        raise TypeError(
            f"{name} must be one array or tensor, a PIL image or plain JSON, not {value!r:.80}"
        )
    return {name: value}


def _for_each_caption(
    name: str, value: Any, array: Array | None
) -> list[Array | Encoded] | dict[str, Any]:
    if array is not None and array.bits.ndim > 1:
        return [*array.rows()] or {name: []}
    if array is not None and array.bits.ndim == 1:
        return {name: array.widened().tolist()}
    if array is not None or type(value) not in (list, tuple, np.ndarray):
        raise UsageError(
            f"{name} is a per_caption column, and got {value!r:.80}. Give a list or an array with "
            "a row for each caption."
        )
    rows = _arrays_in(name, value)
    return [row for row in rows if row] if rows and all(rows) else {name: value}


def _arrays_in(name: str, value: Any) -> list[Array | None]:
    """For each item of a list: its array, unless it is anything else or a single number."""
    arrays = [as_array(name, item) for item in value] if isinstance(value, list | tuple) else []
    return [array if array and array.bits.ndim else None for array in arrays]


def _piece(name: str, value: Array | Encoded, start: int) -> tuple[Piece, Bytes]:
    if (end := start + (value.bits.nbytes if isinstance(value, Array) else 0)) > _LARGEST:
        raise UsageError(
            f"{name} brings one record's arrays to {size_text(end)}, and the limit is 1 GiB. Put "
            "them in several files."
        )
    if isinstance(value, Encoded):
        data = value.data
        return Piece(PICTURE, (), start, len(data), xxh3_64_intdigest(data), value.format), data
    data = value.bits.ravel().view(np.uint8).data
    return Piece(value.type, value.bits.shape, start, len(data), xxh3_64_intdigest(data)), data
