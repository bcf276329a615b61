"""A record of a column file, and the only code that knows how a store holds one.

docs/format.md describes it. The store takes it for an ordinary record: the extra fields are the
JSON values, the payload is the bytes of the arrays and pictures end to end, and the texts are the
directory of those and, from version 3 on, the record's origin.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import repeat
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from captiondb.images.encoded import Bytes, Encoded, ImageFormat
from captiondb.store import pickles
from captiondb.store.base import ImageId, RecordHeader, Store
from captiondb.store.format import PICTURE, common_type, dump_extra, extra_digest, kind_of
from captiondb.store.write.entry import Entry, plain_entry, types_of

CAPTIONS = "captions"  # A column of this name stands in for the records' own.
RESERVED = ("image", "image_id", "caption", "caption_index", "extra", "flipped", "valid")

_QUICKER_COPIED = 1 << 14  # bytes of an array, which take less time to copy than to lend
_FORMAT = ImageFormat("columns", 1, 1, (1, 1))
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
        bits = self.bits
        rows = bits if bits.ndim > 1 else [bits[number, ...] for number in range(len(bits))]
        return list(map(partial(tuple.__new__, Array), zip(rows, repeat(self.type))))

    def widened(self) -> NDArray[Any]:
        """As float32 if NumPy lacks the type, which changes no value."""
        if self.is_numpy:
            return self.bits
        if self.type == "bfloat16":
            return np.asarray(self.bits.astype(np.int32) << np.int32(16)).view(np.float32)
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

    def value(self, data: Bytes) -> Array | Encoded:
        return self.array(data) if self.format is None else Encoded(ImageFormat(*self.format), data)


Directory = dict[str, list[Piece]]


class CaptionRows(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Which captions the rows of a `per_caption` column were made from."""

    digest: int  # of all the record's captions, in their order
    numbers: tuple[_Size, ...]  # of the captions that have a row, ascending


class Origin(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """What a record of a column file remembers of the dataset's record that it was made from."""

    image_digest: int  # 0 if the dataset keeps none
    stored_as: tuple[str, _Side, _Side]  # the image's codec, height and width
    original_size: tuple[_Side, _Side]
    captions: int  # the digest of the dataset's own
    rows: dict[str, CaptionRows] = {}  # by column


def captions_digest(captions: list[str]) -> int:
    """0 if there are none."""
    return xxh3_64_intdigest(pickles.dump_captions(captions)) if captions else 0


class Values(msgspec.Struct, frozen=True, gc=False):
    """One record's values, in memory."""

    fields: dict[str, Any]  # JSON
    pieces: dict[str, list[Array | Encoded]]  # one of each name, or a row for each caption
    origin: Origin | None = None


# A named tuple's own constructor is Python code.
_entry, _encoded = partial(tuple.__new__, Entry), partial(tuple.__new__, Encoded)
_type_and_shape = itemgetter(0, 1)
_encode = msgspec.json.Encoder().encode
_decode_directory = msgspec.json.Decoder(Directory).decode
_decode_origin = msgspec.json.Decoder(Origin).decode


def entry_of(image_id: ImageId, values: Values) -> Entry:
    """The record. It is made for each of millions, so it spares itself every object that it can."""
    fields, pieces, origin = values.fields, values.pieces, values.origin
    directory: dict[str, list[tuple[Any, ...]]] = {}
    types = types_of(fields) if fields else []
    parts: list[Any] = []
    start = digest = 0
    for name in sorted(pieces):
        directory[name] = listed = []
        for value in pieces[name]:
            data: Any
            format: Any
            if isinstance(value, Array):
                bits, kind = value
                shape, size, format = bits.shape, bits.nbytes, None
                data = bits.tobytes() if size < _QUICKER_COPIED else np.ascontiguousarray(bits)
            else:
                data, kind, shape, size, format = value[1], PICTURE, (), len(value[1]), value[0]
            digest = xxh3_64_intdigest(data)
            listed.append((kind, shape, start, size, digest, format))  # as `Piece`
            parts.append(data)
            start += size
        types.append((name, _column_type(*map(_type_and_shape, listed))))
    texts = [_encode(directory).decode()]
    if origin is not None:
        texts.append(_encode(origin).decode())
    payload = b"".join(parts) or b"\0"  # A store takes an empty payload for a lost one.
    if len(parts) != 1 or not start:
        digest = xxh3_64_intdigest(payload)
    extra = dump_extra(fields)
    record = pickles.dump(image_id, texts, _FORMAT, digest, extra_digest(extra))
    return _entry(
        (image_id, _encoded((_FORMAT, payload)), digest, record, extra, types, len(texts))
    )


def load(texts: Sequence[str], payload: Bytes, fields: dict[str, Any]) -> Values:
    """The inverse of `entry_of`."""
    pieces = {
        name: [one.value(payload[one.start : one.start + one.length]) for one in own]
        for name, own in _decode_directory(texts[0]).items()
    }
    return Values(fields, pieces, _decode_origin(texts[1]) if texts[1:] else None)


def directory_of(store: Store, header: RecordHeader) -> Directory:
    directory: Directory = _parsed(store, header, 0, _decode_directory)
    return directory


def origin_of(store: Store, header: RecordHeader) -> Origin | None:
    """None in a file that was written without `source`, or in a dataset of pictures."""
    has_one = store.holds_columns and len(header.captions) > 1
    return _parsed(store, header, 1, _decode_origin) if has_one else None


def _parsed(store: Store, header: RecordHeader, number: int, decode: Any) -> Any:
    try:
        return decode(header.captions[number])
    except (ValueError, IndexError) as error:
        reason = f"its list of arrays is not valid ({error})"
        raise store.damaged(header.position, reason, header.image_id) from None


def copied_entry(
    image_id: ImageId,
    image: Encoded,
    captions: list[str],
    extra: dict[str, Any],
    image_digest: int | None = None,
) -> Entry:
    """`plain_entry` for a stored record, which may be a column file's."""
    entry = plain_entry(image_id, image, captions, extra, image_digest)
    if image.format.codec == _FORMAT.codec:
        entry.extra_types.extend(types_in(captions))
    return entry


# A header counts the records that have each name and type. An array's is like "float16[4,64,64]".


def types_in(texts: Sequence[str]) -> list[tuple[str, str]]:
    """Of a stored record's pieces. Raises `ValueError` if these are not its texts."""
    return [
        (name, _column_type(*[(piece.type, piece.shape) for piece in pieces]))
        for name, pieces in _decode_directory("".join(texts[:1])).items()
    ]


@lru_cache(maxsize=1024)
def _column_type(*pieces: tuple[str, tuple[int, ...]]) -> str:
    if pieces[0][0] == PICTURE:
        return PICTURE
    return common_type(f"{dtype}[{','.join(map(str, shape))}]" for dtype, shape in pieces)


def kinds_of(type_names: Iterable[str], per_caption: bool) -> set[str]:
    """A list says nothing of a `per_caption` column: a record without captions has an empty one."""
    return {kind_of(name) for name in type_names if not (per_caption and name == "list")}


def settings_for(per_caption: Iterable[str], has_origins: bool) -> dict[str, Any]:
    return {"per_caption": sorted(set(per_caption))} | ({"origins": True} if has_origins else {})


def per_caption_of(store: Store) -> set[str]:
    return set(store.info()["settings"]["per_caption"])


def has_origins(store: Store) -> bool:
    return bool(store.info()["settings"].get("origins"))
