"""Reading shards as one dataset. A single file at a URL is read as one shard."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from captiondb.images.encoded import Blobs, Bytes, Encoded
from captiondb.runtime.memory import fitting
from captiondb.store import format as fmt
from captiondb.store import pickles
from captiondb.store.base import (
    BAD_EXTRA,
    BAD_IMAGE,
    DamagedRecord,
    Head,
    ImageId,
    Record,
    Store,
    UnreadableDataset,
    copied,
    record_of,
)
from captiondb.store.format import EXTRAS, IDS, IMAGES, RECORDS, ROWS_PER_CHUNK
from captiondb.store.id_table import read_id_table
from captiondb.store.ids import IdIndex, IdTable, id_key
from captiondb.store.manifest import Manifest
from captiondb.store.read.backends import RemoteBackend, ShardBackend
from captiondb.store.read.cache import CHUNK_BYTES, ROWS_AT, Cache
from captiondb.store.read.lookup import Lookup, ValueRequest

if TYPE_CHECKING:
    from captiondb.store.read.batches import BatchReader

_CHUNKS_AT_ONCE = 1024
_REMOTE_TRIES = 4
_REMOTE_LOOKUP = 1000  # records that could be scanned in its time
# A locator is a file's, and then perhaps the payloads that came with the record, by table.
_DIGEST, _CARRIED = {IMAGES: 2, EXTRAS: 3}, 4

# A short look at a dataset costs only what it reads.
_LEAST_BATCHES, _LEAST_RECORDS, _LEAST_SHARE = 4, 256, 0.02
_RUN_BYTES, _LONGEST_RUN = 4 << 20, 64
_RUNS_AT_ONCE = 16
_READING_THREADS = 4  # about so many read ahead together


class ShardedStore(Store):
    """Batches are read natively from local files: the shards, or their copies in the cache.

    Whatever fails its checksum there is looked up through the backend.
    """

    def __init__(self, name: str, path: str, manifest: Manifest, backend: ShardBackend) -> None:
        self.name, self.path, self.manifest, self._backend = name, path, manifest, backend
        self.count, self.fingerprint = manifest.count, manifest.fingerprint
        self.holds_columns = manifest.version == fmt.COLUMNS_VERSION
        self.field_counts = manifest.extra_fields
        self.is_remote = isinstance(backend, RemoteBackend)
        self._lookup = Lookup(backend, _REMOTE_TRIES if self.is_remote else 1)
        self._readahead = Readahead(manifest, backend.cache, self._lookup)
        self._counts = np.array([shard.count for shard in manifest.shards], np.int64)
        self._starts = np.cumsum(self._counts) - self._counts
        self._prefetched: deque[dict[int, Head]] = deque(maxlen=2)

    @cached_property
    def _batches(self) -> "BatchReader":
        from captiondb.store.read.batches import BatchReader  # `info` has no need of Numba.

        shards = self.manifest.shards
        if not self.is_remote:
            names, sizes = [shard.name for shard in shards], [shard.size for shard in shards]
            find = self._lookup.chunk_offsets
        else:  # Racing readers may each add a value, so a shard's copy can outgrow it.
            names, sizes = list(map(str, range(len(shards)))), [1 << 60] * len(shards)
            find = _chunk_offsets_in_cache
        return BatchReader(
            self._backend.descriptor, names, self._counts, sizes, find, self._backend.held
        )

    def _places(self, positions: Sequence[int]) -> list[tuple[int, int]]:
        """Each one's shard, and its position there."""
        array = np.array(positions, np.int64)
        shards = np.searchsorted(self._starts, array, "right") - 1
        return list(zip(shards.tolist(), (array - self._starts[shards]).tolist(), strict=True))

    def _payloads(
        self, positions: Sequence[int], tables: Sequence[bytes]
    ) -> list[dict[bytes, Bytes | None]]:
        places = self._places(positions)
        found = self._batches.payloads(positions, tables)
        if IMAGES in tables and self.read_whole and self._backend.cache.holds_all:
            absent = [place for place, own in zip(places, found, strict=True) if not own[IMAGES]]
            if absent and self._readahead.fetch_around(absent):
                found = self._batches.payloads(positions, tables)
        missing = [(n, table) for n, own in enumerate(found) for table in tables if not own[table]]
        payloads = self._lookup.payloads([(*places[number], table) for number, table in missing])
        for (number, table), payload in zip(missing, payloads, strict=True):
            found[number][table] = payload
        return found

    def _load(self, tables: Sequence[bytes], positions: Sequence[int]) -> list[Head]:
        """Heads that carry their values of these tables."""
        heads = []
        found = self._payloads(positions, (RECORDS, *tables))
        for position, payloads in zip(positions, found, strict=True):
            head = pickles.load_head(self, position, payloads.pop(RECORDS), (0, 0))
            heads.append(head._replace(locator=(*head.locator, payloads)))
        return heads

    def _values(self, table: bytes, heads: Sequence[Head]) -> list[Bytes]:
        """The payloads that these records are bound to."""
        carried: list[Any] = [
            head.locator[-1] if len(head.locator) > _CARRIED else {} for head in heads
        ]
        absent = [number for number, own in enumerate(carried) if table not in own]
        if absent:
            found = self._payloads([heads[number].position for number in absent], [table])
            for number, own in zip(absent, found, strict=True):
                carried[number] = own
        for head, own in zip(heads, carried, strict=True):
            if not own[table] or xxh3_64_intdigest(own[table]) != head.locator[_DIGEST[table]]:
                reason = BAD_IMAGE if table == IMAGES else BAD_EXTRA
                raise self.damaged(head.position, reason, head.image_id)
        return [own[table] for own in carried]

    def head(self, position: int) -> Head:
        for held in tuple(self._prefetched):
            if head := held.get(position):
                return head._replace(captions=head.captions.copy())
        return self.heads([position], images=False)[0]

    def heads(self, positions: Sequence[int], *, images: bool = True) -> list[Head]:
        heads = self._batches.heads(positions, partial(self._load, [IMAGES] * images), images)
        self._check_shards(positions)
        return heads

    def _check_shards(self, positions: Sequence[int]) -> None:
        """A checksum would hold for the record of a file that was copied over a shard."""
        self._backend.check({shard for shard, _ in self._places(positions)})

    def prefetch(self, positions: Sequence[int], *, extras: bool = False) -> None:
        if self.is_remote and len(positions):
            with suppress(DamagedRecord):  # It is raised again for whoever reads that record.
                heads = self._load((IMAGES, EXTRAS) if extras else (IMAGES,), positions)
                self._prefetched.append(dict(zip(positions, heads, strict=True)))

    def image_digest(self, head: Head) -> int:
        return int(head.locator[_DIGEST[IMAGES]])

    def image(self, head: Head) -> Encoded:
        return Encoded(head.form, self.images([head])[0].toreadonly())

    def image_nbytes(self, heads: Sequence[Head]) -> int:
        return sum(
            len(head.locator[-1].get(IMAGES) or b"")
            if len(head.locator) > _CARRIED
            else min(head.locator[1], 1 << 26)
            for head in heads
        )

    def images(self, heads: Sequence[Head], into: NDArray[np.uint8] | None = None) -> Blobs:
        if all(len(head.locator) == _CARRIED for head in heads) and (
            blobs := self._batches.images(heads, into)
        ):
            return blobs
        return copied(self._values(IMAGES, heads), into)

    def extra(self, head: Head) -> dict[str, Any]:
        return self.extras([head])[0]

    def extras(self, heads: Sequence[Head]) -> list[dict[str, Any]]:
        having = [head for head in heads if head.locator[_DIGEST[EXTRAS]]]
        fields = map(fmt.load_extra, self._values(EXTRAS, having))
        return [next(fields) if head.locator[_DIGEST[EXTRAS]] else {} for head in heads]

    def record(self, position: int) -> Record:
        return self.records([position])[0]

    def records(self, positions: Sequence[int]) -> list[Record]:
        if not (records := self._batches.records(positions)):
            heads = self._load([EXTRAS], positions)
            records = list(map(record_of, heads, self.extras(heads)))
        self._check_shards(positions)
        return records

    def record_payloads(self, positions: Sequence[int]) -> list[bytes] | None:
        payloads = self._batches.record_payloads(positions)
        self._check_shards(positions)
        return payloads

    def ids_at(self, positions: Sequence[int]) -> list[ImageId]:
        return pickles.ids_in(self.record_payloads(positions)) or super().ids_at(positions)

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
                position = int(self._starts[shard]) + number
                if self.head(position).image_id == image_id:
                    return position
        if any(value != b"" for value in values):
            reason = f"the index entry of image_id {image_id!r} is wrong"
            raise UnreadableDataset.broken(self.name, reason)
        return None

    def finder(self, lookups: int) -> Callable[[ImageId], int | None]:
        """A look-up may search every shard, or wait for the network, and a scan does neither."""
        cost = len(self.manifest.shards) + _REMOTE_LOOKUP * self.is_remote
        return self.position_of if lookups * cost < self.count else IdIndex(self.ids()).position_of

    def read_slices(
        self, heads: Sequence[Head], spans: NDArray[np.int64], out: NDArray[np.uint8]
    ) -> list[int]:
        return self._batches.read_slices(heads, spans, out)

    def id_table(self) -> IdTable:
        tables = []
        for number, shard in enumerate(self.manifest.shards):
            pages, layout = partial(self._lookup.pages, number), (shard.page_size, shard.roots)
            if not (table := read_id_table(pages, *layout, shard.count, self.manifest.id_type)):
                return super().id_table()
            tables.append((table.keys, table.positions + self._starts[number]))
        if not tables:
            return super().id_table()
        return IdTable(*map(np.concatenate, zip(*tables, strict=True)))

    def sizes(self) -> NDArray[np.uint32]:
        sizes = np.empty((self.count, 2), np.uint32)
        ends, done = self._starts + self._counts, 0
        while done < self.count:
            span = np.arange(done, min(done + _CHUNKS_AT_ONCE * ROWS_PER_CHUNK, self.count))
            shards = np.searchsorted(ends, span, "right")
            firsts = span[(span - self._starts[shards]) % ROWS_PER_CHUNK == 0].tolist()
            places = [(shard, at // ROWS_PER_CHUNK) for shard, at in self._places(firsts)]
            for chunk in self._lookup.chunks(places):
                if chunk is None:
                    return super().sizes()
                rows = fmt.sizes_in(chunk)
                sizes[done : done + len(rows)] = rows
                done += len(rows)
        return sizes

    def info(self) -> dict[str, Any]:
        manifest = self.manifest
        facts = fmt.described(self.name, manifest, manifest.size, deepcopy(manifest.metadata))
        if manifest.shard_size is None:
            return facts
        return facts | {"shards": len(manifest.shards), "shard_size": manifest.shard_size}


def _chunk_offsets_in_cache(places: Sequence[tuple[int, int]]) -> list[int]:
    return [ROWS_AT + number * CHUNK_BYTES for _, number in places]


class Readahead:
    """Fills a cache that can hold everything, a run of neighbours at a time.

    A request costs about as much as decoding an image. So once a dataset is evidently being read
    whole, each missing record brings its neighbours, which the epoch would ask for anyway.
    """

    def __init__(self, manifest: Manifest, cache: Cache, lookup: Lookup) -> None:
        self._shards, self._cache, self._lookup = manifest.shards, cache, lookup
        self._run = min(max(_RUN_BYTES * manifest.count // max(manifest.size, 1), 1), _LONGEST_RUN)
        self._runs_at_once = fitting(_RUNS_AT_ONCE, _RUN_BYTES * _READING_THREADS)
        self._batches = self._records = 0

    def fetch_around(self, missing: Sequence[tuple[int, int]]) -> bool:
        """Each is a shard and a position in it. False if it is too early."""
        self._batches, self._records = self._batches + 1, self._records + len(missing)
        if self._batches <= _LEAST_BATCHES or self._records <= _LEAST_RECORDS:
            return False
        runs = sorted({(shard, position - position % self._run) for shard, position in missing})
        for first in range(0, len(runs), self._runs_at_once):
            self._lookup.payloads(
                [
                    (shard, position, table)
                    for shard, start in runs[first : first + self._runs_at_once]
                    for position in self._claim(shard, start)
                    for table in (RECORDS, IMAGES, EXTRAS)
                ]
            )
        return True

    def _claim(self, shard: int, start: int) -> list[int]:
        if not self._cache.holds_all or self._cache.share_held(shard) < _LEAST_SHARE:
            return []
        stop = min(start + self._run, self._shards[shard].count)
        return self._cache.claim(shard, range(start, stop))
