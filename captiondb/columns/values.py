"""Users' arrays, tensors, pictures and JSON as the records of a column file."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace
from PIL import Image

from captiondb.columns import format as columns
from captiondb.columns.format import CAPTIONS, DTYPES, Array, Values
from captiondb.columns.joined import Column
from captiondb.errors import BadImage, UsageError
from captiondb.images.encode import encode
from captiondb.images.encoded import Encoded
from captiondb.images.masks import lossless_file
from captiondb.images.settings import ImageSettings
from captiondb.runtime.arguments import check_unmasked
from captiondb.runtime.messages import size_text
from captiondb.store.format import JSON
from captiondb.store.write.entry import plain_captions, plain_extra

_LARGEST = 1 << 30  # bytes of one record's arrays
_PLAIN = frozenset([str, int, float, bool, type(None)])


class BadPicture(Exception):
    """Its arguments are the number of a record in its batch, and the `BadImage`."""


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
    check_unmasked(name, value)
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


def as_picture(picture: Image.Image) -> Encoded:
    """In its own mode, without loss. Raises `BadImage`."""
    return encode(lossless_file(picture), ImageSettings("copy"))


def rows_of(name: str, values: Any, count: int) -> Array | list[Any]:
    """One value for each of a batch's `count` ids."""
    rows: Array | list[Any] | None = as_array(name, values)
    if isinstance(rows, Array):
        found = len(rows.bits) if rows.bits.ndim else None
    elif isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | set):
        found = len(rows := list(values))
    else:
        found = None
    if rows is None or found != count:
        text = "is a single value" if found is None else f"has {found:,} values"
        raise UsageError(f"{name} {text} for {count:,} ids. Give one value for each id.")
    return rows


def listed(rows: Array | list[Any]) -> list[Any]:
    return rows.rows() if isinstance(rows, Array) else rows


def values_of(
    columns: Mapping[str, Array | list[Any]], count: int, per_caption: Collection[str]
) -> list[Values]:
    """Of each of `count` records, from what `rows_of` gave for each column.

    Raises `TypeError` or `UsageError` for a value that cannot be stored, or `BadPicture`.
    """
    records = [Values({}, {}) for _ in range(count)]
    sizes = [0] * count  # of each one's arrays
    for name, rows in columns.items():
        is_plain = name != CAPTIONS and name not in per_caption
        if is_plain and isinstance(rows, Array) and rows.bits.ndim > 1:
            for record, row in zip(records, rows.rows(), strict=True):
                record.pieces[name] = [row]
            row_size = rows.bits.nbytes // count
            sizes = [size + row_size for size in sizes]
        else:
            for number, (record, value) in enumerate(zip(records, listed(rows), strict=True)):
                try:
                    stored = _stored(name, value, name in per_caption)
                except BadImage as error:
                    raise BadPicture(number, error) from None
                if isinstance(stored, dict):
                    record.fields.update(plain_extra(stored))
                else:
                    record.pieces[name] = stored
                    sizes[number] += sum(one.bits.nbytes for one in stored if type(one) is Array)
        if (largest := max(sizes)) > _LARGEST:
            raise UsageError(
                f"{name} brings one record's arrays to {size_text(largest)}, and the limit is 1 "
                "GiB. Put them in several files."
            )
    return records


def rows_in(values: Values, name: str) -> list[Any]:
    """Of a `per_caption` column."""
    return values.pieces[name] if name in values.pieces else values.fields[name]


def combined(old: Values, new: Values) -> Values:
    """The new values, and the old ones that they do not replace: other columns, and other rows."""
    fields = {name: value for name, value in old.fields.items() if name not in new.pieces}
    pieces = {name: value for name, value in old.pieces.items() if name not in new.fields}
    both = Values(fields | new.fields, pieces | new.pieces, new.origin)
    if old.origin is None or new.origin is None:
        return both
    made = old.origin.rows | new.origin.rows
    for name, rows in new.origin.rows.items():
        if (earlier := old.origin.rows.get(name)) and earlier.digest == rows.digest:
            held = dict(zip(earlier.numbers, rows_in(old, name), strict=True))
            held |= zip(rows.numbers, rows_in(new, name), strict=True)
            made[name] = replace(rows, numbers=tuple(sorted(held)))
            (both.pieces if name in new.pieces else both.fields)[name] = [
                held[number] for number in sorted(held)
            ]
    return replace(both, origin=replace(new.origin, rows=made))


def as_row(column: Column, value: Any) -> Any:
    """A value of `dropped`, in the type and shape of the column's own rows."""
    name = f"dropped[{column.name!r}]"
    if column.kind == JSON:
        return plain_extra({name: value}, "dropped")[name]
    array = as_array(name, np.array(value) if isinstance(value, int | float | list) else value)
    if array is None:
        raise TypeError(f"{name} must be an array, a tensor or a number, not {value!r:.80}")
    type_name, _, sides = column.type.partition("[")
    shape, given = sides[:-1].split(","), array.bits.shape
    if "|" in column.type:
        return Array(array.bits.copy(), array.type)
    if not given and "*" not in shape:
        given = tuple(map(int, shape))
    elif len(given) == len(shape) + 1 and given[0] == 1:  # an encoder's batch of one
        given = given[1:]
    if len(given) != len(shape) or any(
        a not in ("*", str(b)) for a, b in zip(shape, given, strict=True)
    ):
        raise UsageError(
            f"{name} has the shape {array.bits.shape}, and a row of that column is {column.type}. "
            "Give the row that an empty caption has."
        )
    import torch  # Only a dataset asks for this, and only torch has every type.

    tensor = torch.tensor(array.widened()).to(getattr(torch, type_name))
    is_rounded = tensor.is_floating_point() or tensor.is_complex()
    if not is_rounded and tensor.tolist() != array.widened().tolist():
        raise UsageError(f"{name} has values that do not fit the column's type, {type_name}.")
    return as_array(
        name, (tensor.reshape(given) if tensor.ndim else tensor.expand(given)).contiguous()
    )


def _stored(name: str, value: Any, per_caption: bool) -> list[Array | Encoded] | dict[str, Any]:
    """The value's pieces, or else the value as a JSON field."""
    if name == CAPTIONS:
        return {name: plain_captions(value)}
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
    if any(isinstance(one, Image.Image) for one in value):
        raise TypeError(f"{name} is a per_caption column, which holds no pictures. Give arrays.")
    rows = _arrays_in(name, value)
    if rows and all(rows):
        return [row for row in rows if row]
    return {name: [one.widened() if isinstance(one, Array) else one for one in value]}


def _arrays_in(name: str, value: Any) -> list[Array | None]:
    """For each item of a list: its array, unless it is anything else or a single number."""
    arrays = [as_array(name, item) for item in value] if isinstance(value, list | tuple) else []
    return [array if array and array.bits.ndim else None for array in arrays]
