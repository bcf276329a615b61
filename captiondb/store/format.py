"""The bytes of a captiondb file. docs/format.md describes them; `pickles` has the records'."""

import json
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_intdigest

from captiondb.images.encoded import Bytes
from captiondb.store.base import UnreadableDataset

VERSION = 1  # of a dataset
COLUMNS_VERSIONS = 2, 3  # of a column file, and of one whose records remember their origins
TILED_PNG_VERSION = 4  # of a dataset that has held such a picture
NEWEST_VERSION = 4
META, RECORDS, IMAGES, EXTRAS, IDS = TABLES = b"meta", b"records", b"images", b"extras", b"ids"
HEADER_KEY, METADATA_KEY = b"header", b"metadata"
JSON, ARRAY, PICTURE = "JSON", "array", "picture"  # the kinds of field. A dataset has only JSON.
CHECKSUM = 8  # bytes, at the end of every value


def position_key(position: int) -> bytes:
    return position.to_bytes(8, "big")


def position_keys(positions: Sequence[int] | NDArray[np.int64]) -> list[bytes]:
    keys: list[bytes] = np.array(positions, ">u8").view("V8").tolist()
    return keys


# Checksums


def add_checksum(table: bytes, key: bytes, payload: Bytes, digest: int | None = None) -> bytes:
    """The stored value. `digest` is the payload's XXH3-64, where that is already known."""
    if digest is None:
        digest = xxh3_64_intdigest(payload)
    return b"".join((payload, xxh3_64_digest(table + key, digest)))


def checked_payload(
    table: bytes, key: bytes, value: Bytes | None, digest: int | None = None
) -> Bytes | None:
    """The payload; None if the value is absent, changed, another key's, or not of `digest`."""
    if value is None:
        return None
    payload = memoryview(value)[:-CHECKSUM]
    found = xxh3_64_intdigest(payload)
    if xxh3_64_digest(table + key, found) != value[-CHECKSUM:] or digest not in (None, found):
        return None
    return payload


def failed_checksums(
    table: bytes,
    positions: Sequence[int],
    payloads: Sequence[Bytes],
    checksums: bytes,
    digests: list[int] | None = None,
) -> list[int]:
    """`checked_payload` for many values of a table at once: the numbers of those that fail."""
    found = list(map(xxh3_64_intdigest, payloads))
    keys = np.empty(len(positions), [("table", f"S{len(table)}"), ("position", ">u8")])
    keys["table"], keys["position"] = table, positions
    due = list(map(xxh3_64_digest, keys.view(f"V{keys.itemsize}").tolist(), found))
    if b"".join(due) == checksums and digests in (None, found):
        return []
    return [
        number
        for number, digest in enumerate(digests or found)
        if digest != found[number] or not checksums.startswith(due[number], number * CHECKSUM)
    ]


# The header


@dataclass
class FileHeader:
    """What a file says of itself. Each commit writes it, so it agrees with the records."""

    version: int = VERSION
    complete: bool = False
    count: int = 0
    fingerprint: str = f"{0:032x}"
    edited: bool = False  # If so, freed pages may hold older versions of its records.
    id_type: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    extra_fields: dict[str, dict[str, int]] = field(default_factory=dict)  # name: {type: records}

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def version_for(settings: Mapping[str, Any]) -> int:
    """Only a column file has these settings, so whatever copies them makes one."""
    return COLUMNS_VERSIONS["origins" in settings] if "per_caption" in settings else VERSION


def count_fields(totals: dict[str, dict[str, int]], changes: Mapping[tuple[str, str], int]) -> None:
    """Add to a header's or a manifest's `extra_fields`, by name and type. Zeros are dropped."""
    for (name, kind), change in changes.items():
        counts = totals.setdefault(name, {})
        counts[kind] = counts.get(kind, 0) + change
        if not counts[kind]:
            del counts[kind]
        if not counts:
            del totals[name]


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


def finished_header(name: str, fields: Any) -> FileHeader:
    """The header of a file that can be read."""
    try:
        if fields["version"] > NEWEST_VERSION:
            raise UnreadableDataset.newer(name, fields["version"], NEWEST_VERSION)
        header = FileHeader(**fields)
    except (TypeError, KeyError):
        raise UnreadableDataset.broken(name, "its header is malformed") from None
    if not header.complete:
        raise UnreadableDataset(
            f"{name} is unfinished: its pack stopped early. Run the pack again."
        )
    return header


def described(name: str, header: Any, size: int, metadata: Any) -> dict[str, Any]:
    """What `captiondb info` says. `header` may be a manifest, which has the same fields."""
    types = {name: common_type(counts) for name, counts in header.extra_fields.items()}
    return {
        "path": name,
        "format": "captiondb",
        "format_version": header.version,
        "count": header.count,
        "size": size,
        "id_type": header.id_type,
        "settings": dict(header.settings),
        "extra_fields": {name: text for name, text in types.items() if kind_of(text) == JSON},
        **({"columns": types} if header.version in COLUMNS_VERSIONS else {}),
        "fingerprint": header.fingerprint,
        "metadata": metadata,
    }


# The index


class IndexRow(NamedTuple):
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
    [(name, "<" + code) for name, code in zip(IndexRow._fields, ROW.format[1:], strict=True)]
)
SPAN = struct.Struct("<QI")  # a value's offset and length
SPAN_AT = {RECORDS: 8, IMAGES: 20, EXTRAS: 32}  # in a row
ROWS_PER_CHUNK = 64  # A chunk then fits one page.


def chunk_key(number: int) -> bytes:
    return b"index" + number.to_bytes(8, "big")


# Extra fields

_encode_extra = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def dump_extra(fields: dict[str, Any]) -> bytes:
    """Equal fields give equal bytes, and no fields none."""
    return _encode_extra(fields).encode() if fields else b""


def load_extra(payload: Bytes) -> dict[str, Any]:
    try:
        return _decode_extra(payload)
    except msgspec.DecodeError:  # It is several times quicker, but refuses NaN and lone surrogates.
        return dict(json.loads(bytes(payload)))


_decode_extra = msgspec.json.Decoder(dict[str, Any]).decode


def extra_digest(payload: bytes) -> int:
    return xxh3_64_intdigest(payload) if payload else 0


# The fingerprint: sum(digest[i] * BASE**i) mod PRIME. Parts combine, and an edit updates it.

_PRIME = 2**127 - 1
_BASE = 0x5851F42D4C957F2D14057B7EF767814F


def record_digest(record: Bytes) -> int:
    """A record's pickle is canonical, and holds the digests of its image and extra fields."""
    return xxh3_128_intdigest(record)


def changed(fingerprint: str, digests: Mapping[int, int]) -> str:
    """The fingerprint once these amounts are added to the digests at these positions."""
    total, power, at = int(fingerprint, 16), 1, 0
    for position in sorted(digests):
        power = (
            power * (_BASE if position == at + 1 else pow(_BASE, position - at, _PRIME)) % _PRIME
        )
        total, at = total + digests[position] * power, position
    return f"{total % _PRIME:032x}"


# How `captiondb subset` made a dataset, as its metadata records it

_SUBSETS = "captiondb.subsets"


class SubsetStep(msgspec.Struct, frozen=True):
    """One run of `subset`: what it read, the flags that chose, and what it wrote."""

    source: str
    source_count: int
    source_fingerprint: str
    flags: dict[str, int | float | str]
    count: int
    digest: str


def steps_in(metadata: dict[str, Any]) -> list[SubsetStep]:
    """The oldest first. None if someone has put something else under our key."""
    try:
        return msgspec.convert(metadata.get(_SUBSETS, []), list[SubsetStep])
    except msgspec.ValidationError:
        return []


def with_step(metadata: dict[str, Any], step: SubsetStep) -> dict[str, Any]:
    return metadata | {_SUBSETS: msgspec.to_builtins([*steps_in(metadata), step])}


def without_steps(metadata: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metadata.items() if name != _SUBSETS}
