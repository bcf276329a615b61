"""The bytes of a captiondb file. docs/format.md describes them; this module is their one source."""

import io
import json
import pickle
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise, repeat
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest, xxh3_128_intdigest

from captiondb.images.encoded import Blobs, Bytes, Form
from captiondb.store.base import ImageId

VERSION = 1
META, RECORDS, IMAGES, EXTRAS, IDS = TABLES = b"meta", b"records", b"images", b"extras", b"ids"
HEADER_KEY, METADATA_KEY = b"header", b"metadata"
CHECKSUM = 8  # bytes, at the end of every value


def position_key(position: int) -> bytes:
    return position.to_bytes(8, "big")


def id_key(image_id: ImageId) -> bytes:
    """LMDB's keys end at 511 bytes, so a string goes by its hash."""
    if isinstance(image_id, int):
        return image_id.to_bytes(8, "big", signed=True)
    return xxh3_128_digest(image_id.encode("utf-8", "surrogatepass"))


# Checksums


def seal(table: bytes, key: bytes, payload: Bytes, digest: int | None = None) -> bytes:
    """The stored value. `digest` is the payload's XXH3-64, where that is already known."""
    if digest is None:
        digest = xxh3_64_intdigest(payload)
    return b"".join((payload, xxh3_64_digest(table + key, digest)))


def unseal(
    table: bytes, key: bytes, value: bytes | None, digest: int | None = None
) -> Bytes | None:
    """The payload; None if the value is absent, changed, another key's, or not of `digest`."""
    if value is None:
        return None
    payload = memoryview(value)[:-CHECKSUM]
    found = xxh3_64_intdigest(payload)
    if xxh3_64_digest(table + key, found) != value[-CHECKSUM:] or digest not in (None, found):
        return None
    return payload


def unsound(
    table: bytes,
    positions: Sequence[int],
    values: Blobs,
    checksums: bytes,
    digests: list[int] | None = None,
) -> list[int]:
    """`unseal` for many values of a table at once: the numbers of those that fail."""
    data = values.data.data
    found = [xxh3_64_intdigest(data[a:b]) for a, b in pairwise(values.bounds.tolist())]
    keys = [table + position.to_bytes(8, "big") for position in positions]
    due = list(map(xxh3_64_digest, keys, found))
    if b"".join(due) == checksums and digests in (None, found):
        return []
    return [
        number
        for number, digest in enumerate(digests or found)
        if digest != found[number] or not checksums.startswith(due[number], number * CHECKSUM)
    ]


# The header


@dataclass
class Header:
    version: int = VERSION
    complete: bool = False
    count: int = 0
    fingerprint: str = f"{0:032x}"
    id_type: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    extra_fields: dict[str, dict[str, int]] = field(default_factory=dict)  # name: {type: records}

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()


# The index


class Row(NamedTuple):
    """A record's line in the index. Offsets are only hints, and 0 where there is none."""

    height: int
    width: int
    record_offset: int
    record_length: int
    image_offset: int
    image_length: int
    extra_offset: int
    extra_length: int  # 0 if the record has no extra fields


ROW = struct.Struct("<IIQIQIQI")
ROW_DTYPE = np.dtype(
    [(name, "<" + code) for name, code in zip(Row._fields, ROW.format[1:], strict=True)]
)
ROWS_PER_CHUNK = 64  # A chunk then fits one page.


def chunk_key(number: int) -> bytes:
    return b"index" + number.to_bytes(8, "big")


# Records


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


_Side = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_Form = tuple[
    str,
    _Side,
    _Side,
    tuple[_Side, _Side],
    Annotated[int, msgspec.Meta(ge=1, le=8)],
    Annotated[int, msgspec.Meta(ge=0, lt=2**32)],
]
Loaded = tuple[ImageId, tuple[_Form, int, Any], list[str]]
_BATCH = list[Loaded]


def dump_record(image_id: ImageId, captions: list[str], form: Form, image_digest: int) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5, buffer_callback=lambda buffer: None)
    pickler.fast = True  # Without a memo, one unpickler can read record after record.
    # The pickle only marks the place of an out-of-band buffer, so an empty one serves.
    pickler.dump((image_id, (tuple(form), image_digest, pickle.PickleBuffer(b"")), captions))
    return file.getvalue()


def load_records(payloads: Bytes, count: int) -> list[Loaded]:
    """Records that lie end to end. It runs no code: any other pickle raises `ValueError`."""
    # A buffered reader can peek, which saves the unpickler three calls a record.
    file = io.BufferedReader(io.BytesIO(payloads))
    load = _PlainUnpickler(file, buffers=repeat(b"")).load
    try:
        return msgspec.convert([load() for _ in range(count)], _BATCH)
    except Exception as error:  # A pickle can raise almost anything, MemoryError included.
        raise ValueError(f"it is not a valid record ({error or type(error).__name__})") from None


def load_record(payload: Bytes) -> tuple[ImageId, list[str], Form, int]:
    """The inverse of `dump_record`."""
    image_id, (form, image_digest, _), captions = load_records(payload, 1)[0]
    return image_id, captions, Form(*form), image_digest


# The fingerprint: sum(digest[i] * BASE**i) mod PRIME. Parts combine, and an edit updates it.

_PRIME = 2**127 - 1
_BASE = 0x5851F42D4C957F2D14057B7EF767814F


def record_digest(
    image_id: ImageId, captions: list[str], form: Form, image_digest: int, extra: dict[str, Any]
) -> int:
    """A hash of a record's content. Pickle's bytes vary with object identity; JSON's do not."""
    content = [image_id, captions, form, image_digest, extra]
    return xxh3_128_intdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def fingerprint_with(fingerprint: str, position: int, digests: list[int]) -> str:
    """The fingerprint once records with these digests stand from `position` on."""
    total = 0
    for digest in reversed(digests):
        total = (total * _BASE + digest) % _PRIME
    return f"{(int(fingerprint, 16) + total * pow(_BASE, position, _PRIME)) % _PRIME:032x}"
