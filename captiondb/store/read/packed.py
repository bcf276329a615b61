"""Reading a packed dataset by byte ranges: a file or shards, on a disk or at a URL."""

import errno
import json
import os
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from captiondb.images.encoded import Blobs, Bytes, Encoded
from captiondb.store import format as fmt
from captiondb.store import pickles
from captiondb.store.base import (
    BAD_EXTRA,
    BAD_IMAGE,
    BAD_RECORD,
    DamagedRecord,
    DiskFault,
    ImageId,
    Location,
    Record,
    RecordHeader,
    Store,
    UnreadableDataset,
    record_of,
)
from captiondb.store.format import EXTRAS, IDS, IMAGES, META, RECORDS, ROWS_PER_CHUNK, IndexRow
from captiondb.store.ids import IdTable, id_key
from captiondb.store.manifest import Manifest
from captiondb.store.read.backends import Backend
from captiondb.store.read.lookup import InShard, Lookup, Readahead, ValueRequest

if TYPE_CHECKING:
    from captiondb.store.read.batches import BatchReader

_CHUNKS_AT_ONCE = 1024

# What a location says of its record's value in each table.
_RANGE = {
    IMAGES: attrgetter("position", "image_offset", "image_length"),
    EXTRAS: attrgetter("position", "extra_offset", "extra_length"),
}
_DIGEST = {IMAGES: attrgetter("image_digest"), EXTRAS: attrgetter("extra_digest")}
_CARRIED = {IMAGES: attrgetter("image"), EXTRAS: attrgetter("extra")}


class PackedStore(Store):
    """The shards of a manifest as one dataset. A single file has a manifest of one shard.

    Every read takes the same two steps. Local files, which are the shards or their copies in the
    cache, are read at the index's offsets. Whatever fails its checksum there is looked up through
    the backend.

    A checksum would hold for another dataset's record too, so after records are read their files
    are seen to be unchanged. Images and extra fields are bound to their records by digests.
    """

    def __init__(self, name: str, path: str, manifest: Manifest, backend: Backend) -> None:
        self.name, self.path, self.manifest, self._backend = name, path, manifest, backend
        self.count, self.fingerprint = manifest.count, manifest.fingerprint
        self.holds_columns = manifest.version in fmt.COLUMNS_VERSIONS
        self.field_counts, self.is_remote = manifest.extra_fields, backend.is_remote
        self.lookup_cost = len(manifest.shards) + backend.wait
        self._lookup = Lookup(backend)
        self._readahead = Readahead(manifest, backend.cache, self._lookup)
        self._counts = [shard.count for shard in manifest.shards]
        self._starts = [0, *accumulate(self._counts)]
        self._shard_of = partial(bisect_right, self._starts[1:])
        self._prefetched: deque[dict[int, RecordHeader]] = deque(maxlen=2)

    @cached_property
    def _batches(self) -> "BatchReader":
        from captiondb.store.read.batches import BatchReader  # `info` has no need of Numba.

        files = self._backend.local_files()
        return BatchReader(files, self._counts, files.chunk_offsets or self._lookup.chunk_offsets)

    def headers(
        self, positions: Sequence[int], *, images: bool = True, extras: bool = False
    ) -> list[RecordHeader]:
        if self._prefetched and (held := self._held(positions)):
            return [replace(header, captions=header.captions.copy()) for header in held]
        return self._read_headers(positions, images, extras, carry=False)

    def _read_headers(
        self, positions: Sequence[int], images: bool, extras: bool, *, carry: bool
    ) -> list[RecordHeader]:
        """Read records by their hints, and look up those that fail, or with `carry` all of them.

        One that is looked up brings along what is wanted next, which saves a wait for the network.
        """
        records, digests, hints = self._batches.records(positions, images=images)
        found = {}
        if carry or 0 in digests:
            numbers = [number for number, digest in enumerate(digests) if carry or not digest]
            tables = [RECORDS] + [IMAGES] * images + [EXTRAS] * extras
            looked_up = self._look_up([positions[number] for number in numbers], tables)
            found = dict(zip(numbers, looked_up, strict=True))
            payloads: list[Bytes] = list(records.views())
            for number, own in found.items():
                payloads[number] = own[RECORDS] or b""
            records = Blobs.of(payloads)
        self._backend.check(self._shards_of(positions))
        fields = self._loaded(positions, records)
        locations = map(Location, *hints, fields.image_digests, fields.extra_digests)
        parts = hints[0], fields.ids, fields.captions, fields.formats(), locations
        headers = list(map(RecordHeader, *parts))
        for number, own in found.items():
            location = replace(
                headers[number].location, image=own.get(IMAGES), extra=own.get(EXTRAS)
            )
            headers[number] = replace(headers[number], location=location)
        return headers

    def _loaded(self, positions: Sequence[int], records: Blobs) -> pickles.LoadedFields:
        """A record that failed its checksum is empty."""
        from captiondb.store.read.unpickling import load_many

        if fields := load_many(records):
            return fields
        loaded = []  # One at a time, to find which it is.
        for position, payload in zip(positions, records.views(), strict=True):
            try:
                loaded += pickles.load_all(payload, 1)
            except pickles.InvalidRecord as error:
                raise self.damaged(position, str(error) if payload else BAD_RECORD) from None
        return pickles.LoadedFields.of(loaded)

    def images(
        self, headers: Sequence[RecordHeader], into: NDArray[np.uint8] | None = None
    ) -> Blobs:
        return self._values(IMAGES, headers, into)

    def extras(self, headers: Sequence[RecordHeader]) -> list[dict[str, Any]]:
        from captiondb.store.read.unpickling import load_extras

        having = [header for header in headers if header.location.extra_digest]
        fields = iter(load_extras(self._values(EXTRAS, having)) if having else ())
        return [next(fields) if header.location.extra_digest else {} for header in headers]

    def _values(
        self, table: bytes, headers: Sequence[RecordHeader], into: NDArray[np.uint8] | None = None
    ) -> Blobs:
        """The payloads that these records are bound to."""
        locations = [header.location for header in headers]
        values, digests = self._batches.values(table, list(map(_RANGE[table], locations)), into)
        due = list(map(_DIGEST[table], locations))
        if digests == due:
            return values
        carried = list(map(_CARRIED[table], locations))
        failed = [number for number, digest in enumerate(digests) if digest != due[number]]
        absent = [locations[number].position for number in failed if not carried[number]]
        looked_up = iter(self._look_up(absent, [table]) if absent else ())
        # The valid ones are copied out of `into`, as they may have to move in it.
        read = zip(values.views(), digests, strict=True)
        payloads: list[Bytes] = [bytes(value) if digest else b"" for value, digest in read]
        for number in failed:
            payload = carried[number] or next(looked_up)[table]
            if not payload or xxh3_64_intdigest(payload) != due[number]:
                reason = BAD_IMAGE if table == IMAGES else BAD_EXTRA
                raise self.damaged(locations[number].position, reason, headers[number].image_id)
            payloads[number] = payload
        return Blobs.of(payloads, into)

    def _look_up(
        self, positions: Sequence[int], tables: Sequence[bytes]
    ) -> list[dict[bytes, Bytes | None]]:
        """Each record's payloads by table: empty if it has none, and None if it is damaged."""
        places, found = list(map(self._place, positions)), self._cached(positions, tables)
        if IMAGES in tables and self.read_whole and self._backend.cache.holds_all:
            absent = [place for place, own in zip(places, found, strict=True) if not own[IMAGES]]
            if absent and self._readahead.fetch_around(absent):
                found = self._cached(positions, tables)
        missing = [(n, table) for n, own in enumerate(found) for table in tables if not own[table]]
        wanted = [(*places[number], table) for number, table in missing]
        try:  # A value is asked for without its record only if that has named it.
            payloads = self._lookup.payloads(wanted, all_exist=RECORDS not in tables)
        except DiskFault:
            if len(positions) > 1:
                return [self._look_up([position], tables)[0] for position in positions]
            reason = f"the disk answered '{os.strerror(errno.EIO)}'"
            raise self.damaged(positions[0], reason) from None
        for (number, table), payload in zip(missing, payloads, strict=True):
            found[number][table] = payload
        return found

    def _cached(
        self, positions: Sequence[int], tables: Sequence[bytes]
    ) -> list[dict[bytes, Bytes | None]]:
        """As `_look_up`, of what the cache holds by now. Any reader may have added to it."""
        found: list[dict[bytes, Bytes | None]] = [dict.fromkeys(tables) for _ in positions]
        if self._backend.cache.descriptor >= 0:
            values, digests, hints = self._batches.records(positions)
            locations = list(map(Location, *hints))
            for table in tables:  # Only the first can be that of the records.
                if table != RECORDS:
                    ranges = list(map(_RANGE[table], locations))
                    values, digests = self._batches.values(table, ranges)
                for own, value, digest in zip(found, values.views(), digests, strict=True):
                    own[table] = value if digest else None
        return found

    def _place(self, position: int) -> InShard:
        """Its shard, and its position there."""
        shard = self._shard_of(position)
        return shard, int(position) - self._starts[shard]

    def prefetch(self, positions: Sequence[int], *, extras: bool = False) -> None:
        if not self.is_remote or not len(positions) or self._held(positions):
            return
        with suppress(DamagedRecord):  # It is raised again for whoever reads that record.
            headers = self._read_headers(positions, True, extras, carry=True)
            self._prefetched.append(dict(zip(positions, headers, strict=True)))

    def _held(self, positions: Sequence[int]) -> list[RecordHeader] | None:
        """None unless one prefetch has them all."""
        for held in tuple(self._prefetched):
            if all(position in held for position in positions):
                return [held[position] for position in positions]
        return None

    # One record is read without a kernel if its hints hold, and otherwise as a batch of one.

    def header(self, position: int) -> RecordHeader:
        return self._hinted_header(int(position)) or super().header(position)

    def record(self, position: int) -> Record:
        header = self._hinted_header(int(position))
        return record_of(header, self.extra(header)) if header else super().record(position)

    def _hinted(self, position: int) -> tuple[IndexRow, Bytes] | None:
        """A record's line in the index, and its payload."""
        row = None if self._prefetched else self._batches.row(position)
        if row is None:
            return None
        payload = self._batches.value(RECORDS, position, row.record_offset, row.record_length)
        self._backend.check([self._shard_of(position)])
        return None if payload is None else (row, payload)

    def _hinted_header(self, position: int) -> RecordHeader | None:
        found = self._hinted(position)
        if found is None:
            return None
        row, payload = found
        try:
            image_id, captions, format, image, extra = pickles.load(payload)
        except pickles.InvalidRecord:
            return None
        return RecordHeader(
            position, image_id, captions, format, Location(position, *row[4:], image, extra)
        )

    def _has_id(self, position: int, image_id: ImageId) -> bool:
        found = self._hinted(position)
        if found is not None and pickles.has_id(found[1], image_id):
            return True
        return self.header(position).image_id == image_id

    def image(self, header: RecordHeader) -> Encoded:
        return Encoded(header.format, self._value(IMAGES, header))

    def extra(self, header: RecordHeader) -> dict[str, Any]:
        return fmt.load_extra(self._value(EXTRAS, header)) if header.location.extra_digest else {}

    def _value(self, table: bytes, header: RecordHeader) -> Bytes:
        position, offset, length = _RANGE[table](header.location)
        digest = _DIGEST[table](header.location)
        payload = self._batches.value(table, position, offset, length, digest)
        return payload or self._values(table, [header])[0].toreadonly()

    def read_slices(
        self, headers: Sequence[RecordHeader], spans: NDArray[np.int64], out: NDArray[np.uint8]
    ) -> list[int]:
        ranges, places = [], []
        for header, (start, length, place) in zip(headers, spans.tolist(), strict=True):
            offset = header.location.image_offset
            ranges.append((header.location.position, offset + start, length if offset > 0 else 0))
            places.append(place)
        return self._batches.read_slices(ranges, places, out)

    def records(self, positions: Sequence[int], *, captions: bool = True) -> list[Record]:
        from captiondb.store.read.unpickling import load_extras, load_many

        if len(positions) > 1 and (read := self._batches.records_and_extras(positions)):
            self._backend.check(self._shards_of(positions))
            records, extras, extra_digests = read
            fields = load_many(records, captions=captions)
            if fields and fields.extra_digests == extra_digests:
                sizes = fields.widths, fields.heights, fields.original_sizes
                return list(map(Record, fields.ids, fields.captions, *sizes, load_extras(extras)))
        return super().records(positions)

    def _shards_of(self, positions: Sequence[int]) -> Iterable[int]:
        return [0] if len(self._counts) == 1 else map(self._shard_of, positions)

    def record_payloads(self, positions: Sequence[int]) -> list[bytes] | None:
        records, digests, _ = self._batches.records(positions)
        self._backend.check(self._shards_of(positions))
        if 0 in digests:
            return None
        data = records.data.tobytes()
        return [data[start:end] for start, end in pairwise(records.bounds.tolist())]

    def position_of(self, image_id: ImageId) -> int | None:
        if type(image_id).__name__ != self.manifest.id_type:
            return None
        key, shards = id_key(image_id), self.manifest.shards
        wanted = [
            ValueRequest(n, IDS, key) for n, shard in enumerate(shards) if shard.may_hold(image_id)
        ]
        values = self._lookup.find_values(wanted)
        for (shard, *_), value in zip(wanted, values, strict=True):
            if value and (number := int.from_bytes(value[:8], "big")) < shards[shard].count:
                position = self._starts[shard] + number
                if self._has_id(position, image_id):
                    return position
        if any(value != b"" for value in values):
            reason = f"the index entry of image_id {image_id!r} is wrong"
            raise UnreadableDataset.broken(self.name, reason)
        return None

    def id_table(self) -> IdTable:
        tables = []
        for shard, start in enumerate(self._starts[:-1]):
            table = self._lookup.id_table(shard, self.manifest.id_type or "int")
            if table is None:
                return super().id_table()
            tables.append((table.keys, table.positions + start))
        if not tables:
            return super().id_table()
        return IdTable(*map(np.concatenate, zip(*tables, strict=True)))

    def sizes(self) -> NDArray[np.uint32]:
        sizes, done = np.empty((self.count, 2), np.uint32), 0
        places = (
            (shard, number)
            for shard, count in enumerate(self._counts)
            for number in range(-(-count // ROWS_PER_CHUNK))
        )
        while some := list(islice(places, _CHUNKS_AT_ONCE)):
            chunks = self._lookup.chunks(some)
            if None in chunks:
                return super().sizes()
            rows = np.frombuffer(b"".join(filter(None, chunks)), fmt.ROW_DTYPE)
            sizes[done : done + len(rows)] = np.column_stack((rows["height"], rows["width"]))
            done += len(rows)
        return sizes

    def info(self) -> dict[str, Any]:
        manifest = self.manifest
        if manifest.shard_size is None:
            return fmt.described(self.name, manifest, manifest.size, json.loads(self._metadata))
        facts = fmt.described(self.name, manifest, manifest.size, deepcopy(manifest.metadata))
        return facts | {"shards": len(manifest.shards), "shard_size": manifest.shard_size}

    @cached_property
    def _metadata(self) -> bytes:
        """A single file's. It may be large, and its damage need not keep the records from use."""
        (value,) = self._lookup.find_values([ValueRequest(0, META, fmt.METADATA_KEY)])
        if not value:
            raise UnreadableDataset.broken(self.name, "its metadata fails its checksum")
        return bytes(value[: -fmt.CHECKSUM])
