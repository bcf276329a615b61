"""A record as a pickle of `(image_id, image, captions)`.

The opcodes are written by hand, so that equal records have equal bytes in every Python. The
fingerprint rests on that.
"""

import io
import pickle
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import repeat
from pickle import APPENDS, BININT, BINUNICODE, EMPTY_LIST, LONG1, MARK, STOP, TUPLE, TUPLE2, TUPLE3
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from captiondb.images.encoded import Bytes, ImageFormat

_Side = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Orientation = Annotated[int, msgspec.Meta(ge=1, le=8)]
_Length = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_FormFields = tuple[str, _Side, _Side, tuple[_Side, _Side], _Orientation, _Length]
# The image is its format, the digests of its bytes and of the extra fields (0 if none), its buffer.
Loaded = tuple[int | str, tuple[_FormFields, int, int, Any], list[str]]


class LoadedFields(NamedTuple):
    """Many records, with a list for each of their fields."""

    ids: list[int | str]
    captions: list[list[str]]
    codecs: list[str]
    heights: list[int]
    widths: list[int]
    original_sizes: list[tuple[int, int]]
    orientations: list[int]
    tiles: list[int]
    image_digests: list[int]
    extra_digests: list[int]

    @staticmethod
    def of(records: Sequence[Loaded]) -> "LoadedFields":
        rows = [(key, texts, *image[0], *image[1:3]) for key, image, texts in records]
        return LoadedFields._make([row[at] for row in rows] for at in range(10))

    def formats(self) -> Iterator[ImageFormat]:
        # A named tuple's own constructor is Python code.
        return map(partial(tuple.__new__, ImageFormat), zip(*self[2:8], strict=True))


class _LoadedRecords(msgspec.Struct, array_like=True):
    """msgspec works out how to check a struct once, and any other type on every call."""

    records: list[Loaded]


_START = pickle.PROTO + b"\x05"
_BEFORE_NUMBER, _BEFORE_TEXT = _START + LONG1 + b"\x08", _START + BINUNICODE
_NUMBER_FIRST = np.dtype([("opcodes", "S4"), ("id", "<i8")])
_TEXT_FIRST = np.dtype([("opcodes", "S3"), ("length", "<u4"), ("rest", "S5")])
_TEXT = struct.Struct("<cI").pack
_NUMBERS = struct.Struct("<cicicicic" + "cici").pack
_DIGESTS = struct.Struct("<cBQxcBQx").pack
_AFTER_DIGESTS = pickle.NEXT_BUFFER + pickle.READONLY_BUFFER + TUPLE
_LIST, _END = EMPTY_LIST + MARK, APPENDS + TUPLE3 + STOP

_LENGTH = struct.Struct("<I").unpack_from
AFTER_CODEC = 31 + 1 + 11 + 2  # the format's numbers, its end, the image's digest, the next opcode
_AFTER_DIGEST = b"\0" + _AFTER_DIGESTS
_FROM_DIGEST = struct.Struct("<Q4s")
BETWEEN_CODEC_AND_CAPTIONS = AFTER_CODEC + _FROM_DIGEST.size + len(_LIST)  # bytes


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return _TEXT(BINUNICODE, len(data)) + data


def _start(image_id: int | str) -> bytes:
    if isinstance(image_id, str):
        return _START + _text(image_id)
    return _BEFORE_NUMBER + struct.pack("<q", image_id)


def has_id(record: Bytes, image_id: int | str) -> bool:
    """By the record's first bytes, without loading it."""
    start = _start(image_id)
    return record[: len(start)] == start


def dump(
    image_id: int | str,
    captions: list[str],
    format: _FormFields,
    image_digest: int,
    extra_digest: int,
) -> bytes:
    digests = _DIGESTS(LONG1, 9, image_digest, LONG1, 9, extra_digest)
    parts = _start(image_id), _format(format), digests, _AFTER_DIGESTS, dump_captions(captions)
    return b"".join(parts)


@lru_cache(maxsize=1024)
def _format(format: _FormFields) -> bytes:
    codec, height, width, (old_height, old_width), orientation, tiles = format
    sizes = (BININT, height, BININT, width, BININT, old_height, BININT, old_width, TUPLE2)
    numbers = _NUMBERS(*sizes, BININT, orientation, BININT, tiles)
    return MARK + MARK + _text(codec) + numbers + TUPLE


def dump_captions(captions: list[str]) -> bytes:
    """The end of a record."""
    parts = [_LIST]
    for caption in captions:
        data = caption.encode("utf-8", "surrogatepass")
        parts += _TEXT(BINUNICODE, len(data)), data
    parts.append(_END)
    return b"".join(parts)


def split(record: bytes) -> tuple[bytes, int, bytes]:
    """What comes before the extra fields' digest, that digest, and the `dump_captions`."""
    try:
        codec_at = 14 if record[2:3] == LONG1 else 9 + _LENGTH(record, 3)[0]
        at = codec_at + 5 + _LENGTH(record, codec_at + 1)[0] + AFTER_CODEC
        digest, after = _FROM_DIGEST.unpack_from(record, at)
    except struct.error:
        after = None
    if after != _AFTER_DIGEST:
        raise InvalidRecord("it is not laid out as captiondb lays out a record")
    return record[:at], digest, record[at + _FROM_DIGEST.size :]


def join(start: bytes, extra_digest: int, captions: bytes) -> bytes:
    """The inverse of `split`."""
    return start + _FROM_DIGEST.pack(extra_digest, _AFTER_DIGEST) + captions


class InvalidRecord(ValueError):
    """The bytes are not a record's pickle. The message says why."""


class _PlainUnpickler(pickle.Unpickler):
    """Builds only Python's plain types, and so runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def load_all(payloads: Bytes, count: int) -> list[Loaded]:
    """Records that lie end to end. It runs no code: any other pickle raises `InvalidRecord`."""
    # A buffered reader can peek, which saves the unpickler a call for each opcode.
    file = io.BufferedReader(io.BytesIO(payloads), min(len(payloads) + 1, 1 << 16))
    load_next = _PlainUnpickler(file, buffers=repeat(b"")).load
    try:
        return msgspec.convert([[load_next() for _ in range(count)]], _LoadedRecords).records
    except Exception as error:  # A pickle can raise almost anything, MemoryError included.
        raise InvalidRecord(f"it is not a valid record ({error or type(error).__name__})") from None


def load_ids(payloads: Sequence[bytes]) -> list[int | str]:
    """Only the ids, which `dump` puts first. That is many times quicker than `load_all`."""
    starts = np.array(payloads, "S12")
    if (numbers := starts.view(_NUMBER_FIRST))["opcodes"].tobytes() == _BEFORE_NUMBER * len(starts):
        ids: list[int | str] = numbers["id"].tolist()
        return ids
    if (texts := starts.view(_TEXT_FIRST))["opcodes"].tobytes() == _BEFORE_TEXT * len(starts):
        pairs = zip(payloads, texts["length"].tolist(), strict=True)
        with suppress(UnicodeError):
            return [one[7 : 7 + length].decode("utf-8", "surrogatepass") for one, length in pairs]
    raise InvalidRecord("it does not start with an id")


def load(payload: Bytes) -> tuple[int | str, list[str], ImageFormat, int, int]:
    """The inverse of `dump`."""
    image_id, (format, image_digest, extra_digest, _), captions = load_all(payload, 1)[0]
    return image_id, captions, ImageFormat(*format), image_digest, extra_digest
