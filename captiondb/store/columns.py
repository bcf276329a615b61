"""A record of a column file. docs/format.md describes it.

It is an ordinary record. Its extra fields are the JSON values, its "image" is the bytes of its
arrays and pictures end to end, and its one "caption" is the directory of those.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from captiondb.images.encoded import Bytes, ImageFormat
from captiondb.store.base import RecordHeader, Store

COLUMN_FORMAT = ImageFormat("columns", 1, 1, (1, 1))
JSON, ARRAY, PICTURE = "JSON", "array", "picture"  # the kinds of column
CAPTIONS = "captions"  # A column of this name stands in for the records' own.
RESERVED = ("image", "image_id", "caption", "caption_index", "extra", "flipped", "valid")

_WHOLE = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMPY = ["bool", *_WHOLE, "float16", "float32", "float64", "complex64", "complex128"]
# By a type's name, the NumPy type that holds its bits.
DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _NUMPY} | {
    "bfloat16": np.dtype("int16"),
    "float8_e4m3fn": np.dtype("uint8"),
    "float8_e5m2": np.dtype("uint8"),
}

_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Side = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Orientation = Annotated[int, msgspec.Meta(ge=1, le=8)]


class Array(NamedTuple):
    """An array with its type's name, since NumPy lacks some types and then holds only the bits."""

    bits: NDArray[Any]
    type: str

    @property
    def is_numpy(self) -> bool:
        return self.type in _NUMPY

    def rows(self) -> list["Array"]:
        return [Array(self.bits[number, ...], self.type) for number in range(len(self.bits))]

    def widened(self) -> NDArray[Any]:
        """As float32 if NumPy lacks the type, which changes no value."""
        if self.is_numpy:
            return self.bits
        if self.type == "bfloat16":
            return np.asarray(self.bits.astype(np.int32) << 16).view(np.float32)
        return np.asarray(_float8_values(self.type)[self.bits])


def _float8_values(name: str) -> NDArray[np.float32]:
    codes = np.arange(256, dtype=np.uint16)
    if name == "float8_e5m2":  # the first byte of a float16
        return (codes << 8).view(np.float16).astype(np.float32)
    halves = (codes >> 7 << 15 | (codes & 127) << 7).view(np.float16)
    return np.where(codes & 127 == 127, np.nan, halves.astype(np.float32) * 256).astype(np.float32)


class Piece(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Where an array, one caption's row of an array, or a picture lies among a record's bytes."""

    type: str  # a key of `DTYPES`, or `PICTURE`
    shape: tuple[_Size, ...]
    start: _Size
    length: _Size
    digest: int  # XXH3-64, so that it can be checked without reading the others
    format: tuple[str, _Side, _Side, tuple[_Side, _Side], _Orientation, _Size] | None = None

    def __post_init__(self) -> None:
        if self.type == PICTURE:
            valid = self.format is not None
        else:
            dtype = DTYPES.get(self.type)
            valid = dtype is not None and self.length == math.prod(self.shape) * dtype.itemsize
        if not valid:
            raise ValueError("its type, shape and length disagree")

    def array(self, data: Bytes | NDArray[np.uint8]) -> Array:
        """A view of its bytes."""
        return Array(np.frombuffer(data, DTYPES[self.type]).reshape(self.shape), self.type)


Directory = dict[str, list[Piece]]

_decode, _encode = msgspec.json.Decoder(Directory).decode, msgspec.json.Encoder().encode


def dump_directory(directory: Directory) -> list[str]:
    return [_encode(directory).decode()]


def load_directory(captions: list[str]) -> Directory:
    """Raises `ValueError` for anything else."""
    (text,) = captions
    return _decode(text)


def directory_of(store: Store, header: RecordHeader) -> Directory:
    try:
        return load_directory(header.captions)
    except ValueError as error:
        reason = f"its list of arrays is not valid ({error})"
        raise store.damaged(header.position, reason, header.image_id) from None


# A header counts the records that have each name and type. An array's is like "float16[4,64,64]".


def types_in(directory: Directory) -> list[tuple[str, str]]:
    return [
        (name, _column_type(*[(piece.type, piece.shape) for piece in pieces]))
        for name, pieces in directory.items()
    ]


@lru_cache(maxsize=1024)
def _column_type(*pieces: tuple[str, tuple[int, ...]]) -> str:
    if pieces[0][0] == PICTURE:
        return PICTURE
    return common_type(f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in pieces)


def kind_of(type_name: str) -> str:
    return PICTURE if type_name == PICTURE else ARRAY if "[" in type_name else JSON


def common_type(type_names: Iterable[str]) -> str:
    """One text for a column's types. A side that differs between arrays is a star."""
    distinct = set(type_names)
    if len(distinct) == 1:
        return distinct.pop()
    alike: dict[tuple[str, int], list[list[str]]] = {}
    for name in distinct:
        dtype, _, shape = name.partition("[")
        sides = shape[:-1].split(",")
        alike.setdefault((dtype, len(sides) if shape else 0), []).append(sides)
    texts = []
    for (dtype, rank), shapes in sorted(alike.items()):
        sides = [axis[0] if len(set(axis)) == 1 else "*" for axis in zip(*shapes, strict=True)]
        texts.append(f"{dtype}[{','.join(sides)}]" if rank else dtype)
    return " | ".join(texts)


def kinds_of(type_names: Iterable[str], per_caption: bool) -> set[str]:
    """A list says nothing of a `per_caption` column: a record without captions has an empty one."""
    return {kind_of(name) for name in type_names if not (per_caption and name == "list")}


def settings_for(per_caption: Iterable[str]) -> dict[str, Any]:
    return {"per_caption": sorted(set(per_caption))}


def per_caption_of(store: Store) -> set[str]:
    return set(store.info()["settings"]["per_caption"])
