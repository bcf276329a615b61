"""Joined arrays and pictures as other formats hold them: files, or Arrow's nested lists."""

import io
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.columns.format import DTYPES, Array
from captiondb.columns.joined import Column
from captiondb.columns.reading import ColumnRecords
from captiondb.errors import CaptionDBError
from captiondb.images.encoded import Encoded
from captiondb.store.base import RecordHeader, Store
from captiondb.store.format import ARRAY, PICTURE


class ValueFile(NamedTuple):
    """A picture, or an array as NumPy saves it."""

    suffix: str
    data: bytes


# A `per_caption` column is a list of its rows.
ColumnValue = ValueFile | NDArray[Any] | list[NDArray[Any]]


def column_values(
    store: Store, header: RecordHeader, as_file: Callable[[Encoded], Sequence[Any]]
) -> dict[str, ColumnValue]:
    records = ColumnRecords(store, [header])
    values: dict[str, ColumnValue] = {}
    for name, column in records.columns.items():
        if column.kind == PICTURE:
            with records.decoding(name, 0):
                values[name] = ValueFile(*as_file(records.picture(name, 0))[:2])
        elif column.kind == ARRAY:
            arrays = records.arrays(name, 0)
            if isinstance(arrays, list):
                values[name] = [row.widened() for row in arrays]
            else:
                values[name] = arrays.widened()
    return values


def value_files(values: dict[str, ColumnValue]) -> dict[str, tuple[str, bytes]]:
    """By column, the end of a file's name, such as `latent.npy`, and its content.

    Rows that differ in shape go in a `.npz`.
    """
    files = {}
    for name, value in values.items():
        if not isinstance(value, ValueFile):
            content = io.BytesIO()
            if isinstance(value, list) and len({(row.dtype, row.shape) for row in value}) != 1:
                np.savez(content, *value)
                value = ValueFile("npz", content.getvalue())
            else:
                np.save(content, np.asarray(value))
                value = ValueFile("npy", content.getvalue())
        safe = re.sub(r"[^\w-]", lambda sign: f"%{ord(sign[0]):02X}", name)
        files[name] = f"{safe}.{value.suffix}", value.data
    return files


def arrow_type(arrow: Any, column: Column) -> Any:
    """Of an array column: a list for each axis."""
    dtype, _, shape = column.type.partition("[")
    if "|" in column.type or "complex" in dtype:
        raise CaptionDBError(
            f"{column.placement.parts[0].name}: Parquet has no type for {column.name}, which is "
            f"{column.type}. Export as webdataset or folder."
        )
    found = arrow.from_numpy_dtype(Array(np.zeros(1, DTYPES[dtype]), dtype).widened().dtype)
    for _ in range(shape.count(",") + 1 + column.per_caption):
        found = arrow.list_(found)
    return found


def nested(arrow: Any, values: Sequence[Any], kind: Any) -> Any:
    """Arrays, or lists of them, as an Arrow array of `kind`, without a Python object a number."""
    if isinstance(values[0], list):
        rows = [row for value in values for row in value]
        inner = nested(arrow, rows, kind.value_type) if rows else arrow.array([], kind.value_type)
        return _lists(arrow, [len(value) for value in values], inner)
    result = arrow.array(np.concatenate([value.ravel() for value in values]))
    for axis in reversed(range(values[0].ndim)):
        counts = [int(np.prod(value.shape[:axis])) for value in values]
        result = _lists(arrow, np.repeat([value.shape[axis] for value in values], counts), result)
    return result


def _lists(arrow: Any, lengths: Any, items: Any) -> Any:
    return arrow.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), items)


def size_of(value: ColumnValue) -> int:
    if isinstance(value, ValueFile):
        return len(value.data)
    return sum(row.nbytes for row in value) if isinstance(value, list) else value.nbytes
