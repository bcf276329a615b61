"""Finding values through a backend: by the index's hints, or else through LMDB's tree.

This serves whatever the kernels do not find in a local file. Each step asks the backend for all
that it needs at once, since over a network it is the number of steps that takes the time.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from captiondb.images.encoded import Bytes
from captiondb.runtime.environment import fitting
from captiondb.store import format as fmt
from captiondb.store import tree
from captiondb.store.format import CHECKSUM, EXTRAS, IDS, IMAGES, META, RECORDS, ROW, ROWS_PER_CHUNK
from captiondb.store.ids import IdTable, key_array
from captiondb.store.manifest import Manifest
from captiondb.store.read.backends import Backend, ShardRange
from captiondb.store.read.cache import Cache

# A short look at a dataset costs only what it reads.
_LEAST_BATCHES, _LEAST_RECORDS, _LEAST_SHARE = 4, 256, 0.02
_RUN_BYTES, _LONGEST_RUN = 4 << 20, 64
_RUNS_AT_ONCE = 16
_READING_THREADS = 4  # about so many read ahead together

InShard = tuple[int, int]  # a shard, and the number of a page, chunk or record in it
Kept = TypeVar("Kept")


class ValueRequest(NamedTuple):
    """A value to read from a shard. A wrong `hint` costs only a search of the tree."""

    shard: int
    table: bytes
    key: bytes
    hint: tree.ValueRange = (0, 0)


class Lookup:
    """Any thread may use it. What it remembers is dropped whole, which needs no lock."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._shards = backend, backend.shards
        self._pages: dict[InShard, tree.Page] = {}
        self._chunks: dict[InShard, bytes] = {}
        self._checked: set[int] = set()

    @cached_property
    def _keeps_index(self) -> bool:
        count = sum(shard.count for shard in self._shards)
        return (
            self._backend.cache.holds_index
            or count < self._backend.remembered * ROWS_PER_CHUNK // 2
        )

    def payloads(
        self, wanted: Sequence[tuple[int, int, bytes]], *, all_exist: bool = False
    ) -> list[Bytes | None]:
        """By shard, position in it, and table. Empty if there is no such value; None if damaged.

        The index is believed when it says that a record has no extra fields, unless `all_exist`.
        """
        rows = self._rows([(shard, position) for shard, position, _ in wanted])
        asked = {}
        for number, ((shard, position, table), row) in enumerate(zip(wanted, rows, strict=True)):
            # With the index damaged, only the tree knows.
            hint = fmt.SPAN.unpack_from(row, fmt.SPAN_AT[table]) if row else (0, 1)
            if hint[1] or table != EXTRAS or all_exist:
                asked[number] = ValueRequest(shard, table, fmt.position_key(position), hint)
        payloads: list[Bytes | None] = [b""] * len(wanted)
        arrived = defaultdict(list)
        for number, value in zip(asked, self.find_values(list(asked.values())), strict=True):
            shard, position, table = wanted[number]
            payloads[number] = value and value[:-CHECKSUM]
            if value:
                arrived[shard].append((table, position, value))
        for shard, values in arrived.items():
            self._backend.cache.keep(shard, values)
        return payloads

    def _rows(self, records: Sequence[InShard]) -> list[Bytes | None]:
        """A chunk that could not be kept would be fetched for each of its 64 records."""
        places = [(shard, position // ROWS_PER_CHUNK) for shard, position in records]
        starts = [position % ROWS_PER_CHUNK * ROW.size for _, position in records]
        if self._keeps_index:
            chunks = zip(self.chunks(places), starts, strict=True)
            return [chunk and chunk[start : start + ROW.size] for chunk, start in chunks]
        distinct = list(set(places))
        offsets = dict(zip(distinct, self.chunk_offsets(distinct), strict=True))
        spans = {
            number: ShardRange(place[0], offsets[place] + start, ROW.size)
            for number, (place, start) in enumerate(zip(places, starts, strict=True))
            if 0 < offsets[place] <= self._shards[place[0]].size - start - ROW.size
        }
        rows = dict(zip(spans, self._backend.read(list(spans.values())), strict=True))
        return [rows.get(number) for number in range(len(records))]

    def chunks(self, places: Sequence[InShard]) -> list[bytes | None]:
        """Parts of the index. None for one that is damaged."""
        cache, remembered = self._backend.cache, self._chunks
        found = {place: remembered.get(place) for place in places}
        for shard, number in found if cache.descriptor >= 0 else ():
            if found[shard, number] is None:
                kept = fmt.checked_payload(META, fmt.chunk_key(number), cache.chunk(shard, number))
                found[shard, number] = bytes(kept) if kept else None
        missing = [place for place, chunk in found.items() if chunk is None]
        wanted = [ValueRequest(shard, META, fmt.chunk_key(number)) for shard, number in missing]
        for (shard, number), value in zip(missing, self.find_values(wanted), strict=True):
            rows = min(self._shards[shard].count - number * ROWS_PER_CHUNK, ROWS_PER_CHUNK)
            if value and len(value) == rows * ROW.size + CHECKSUM:
                cache.keep_chunk(shard, number, value)
                found[shard, number] = bytes(value[:-CHECKSUM])
        self._chunks = self._kept(remembered, {k: v for k, v in found.items() if v})
        return [found[place] for place in places]

    def chunk_offsets(self, places: Sequence[InShard]) -> list[int]:
        """Unchecked, and 0 where the tree does not say."""
        self.find_values([], shards=[shard for shard, _ in places])
        wanted = [ValueRequest(shard, META, fmt.chunk_key(number)) for shard, number in places]
        return [offset for offset, _ in self._search(wanted)]

    def id_table(self, shard: int, id_type: str) -> IdTable | None:
        """From the leaves of a shard's table of ids, which is many times quicker than a scan.

        None unless each position has one entry, whose checksum holds.
        """
        from captiondb.store.read.hashing import row_hashes  # `info` has no need of Numba.

        def read_pages(numbers: list[int]) -> list[tree.Page]:
            places = [(shard, number) for number in numbers]
            return list(self._read_pages(places, remember=False).values())

        self.find_values([], shards=[shard])
        count, root = self._shards[shard].count, self._shards[shard].roots[fmt.TABLES.index(IDS)]
        nodes = b"".join(leaf.data[leaf.upper :] for leaf in tree.leaves(root, read_pages))
        node = tree.id_node(8 if id_type == "int" else 16)
        if not count or len(nodes) != count * node.itemsize:
            return None
        entries = np.frombuffer(nodes, node)
        named = np.empty(count, [("table", f"S{len(IDS)}"), ("key", node["key"])])
        named["table"], named["key"] = IDS, entries["key"]
        if (row_hashes(named, row_hashes(entries["position"])) != entries["checksum"]).any():
            return None
        positions = entries["position"].view(">u8").astype(np.int64)
        if not 0 <= positions.min() <= positions.max() < count:
            return None
        if not np.bincount(positions, minlength=count).all():
            return None
        return IdTable(key_array(entries["key"].tobytes(), id_type), positions)

    def find_values(
        self, wanted: Sequence[ValueRequest], *, shards: Sequence[int] = ()
    ) -> list[Bytes | None]:
        """Valid values, with their checksums. Empty if there is no such key; None if damaged.

        Keys are positions in a shard, so another shard's values would pass their checksums. Each
        shard that is read, and each of `shards`, therefore has its fingerprint checked once.
        """
        new = list({one.shard for one in wanted}.union(shards) - self._checked)
        if not new:
            return self._values(wanted)
        headers = [ValueRequest(shard, META, fmt.HEADER_KEY) for shard in new]
        values = self._values([*wanted, *headers])
        for shard, value in zip(new, values[len(wanted) :], strict=True):
            header = json.loads(bytes(value[:-CHECKSUM])) if value else {}
            if header.get("fingerprint") != self._shards[shard].fingerprint:
                raise self._backend.foreign(shard)
            self._checked.add(shard)
        return values[: len(wanted)]

    def _values(self, wanted: Sequence[ValueRequest]) -> list[Bytes | None]:
        values: list[Bytes | None] = [None] * len(wanted)
        for attempt in range(self._backend.tries):
            hinted = [
                (n, one.hint) for n, one in enumerate(wanted) if one.hint[0] and values[n] is None
            ]
            if hinted:
                self._read_into(values, wanted, hinted)
            left = [n for n, value in enumerate(values) if value is None]
            if not left:
                break
            if attempt:
                self._pages = {}
            found = self._search([wanted[n] for n in left])
            self._read_into(values, wanted, zip(left, found, strict=True))
        return values

    def _read_into(
        self,
        values: list[Bytes | None],
        wanted: Sequence[ValueRequest],
        ranges: Iterable[tuple[int, tree.ValueRange]],
    ) -> None:
        """Fill in those of the numbered values that are valid at these ranges."""
        found: dict[int, Bytes] = {}
        unread = {}
        for number, (offset, length) in ranges:
            shard = wanted[number].shard
            page = self._pages.get((shard, offset // self._shards[shard].page_size))
            if (offset, length) == tree.ABSENT:
                values[number] = b""
            elif page and (value := page.bytes_at(offset, length)):
                found[number] = value
            elif 0 < offset <= self._shards[shard].size - length and length > 0:
                unread[number] = ShardRange(shard, offset, length)
        if unread:
            found.update(zip(unread, self._backend.read(list(unread.values())), strict=True))
        for number, data in found.items():
            if fmt.checked_payload(wanted[number].table, wanted[number].key, data) is not None:
                values[number] = data

    def _search(self, wanted: Sequence[ValueRequest]) -> list[tree.ValueRange]:
        """Each search goes as far as the pages at hand allow. Then all that they lack are read."""
        steps: list[int | tree.ValueRange] = [
            self._shards[shard].roots[fmt.TABLES.index(table)] or tree.ABSENT
            for shard, table, _, _ in wanted
        ]
        pages = self._pages
        for _ in range(tree.DEEPEST):
            lacking = []
            for number, (shard, table, key, _) in enumerate(wanted):
                step = steps[number]
                for _ in range(tree.DEEPEST):
                    if not isinstance(step, int) or (shard, step) not in pages:
                        break
                    step = pages[shard, step].step(table, key)
                steps[number] = step
                if isinstance(step, int):
                    lacking.append((shard, step))
            if not lacking:
                break
            pages = self._read_pages(lacking)
        return [tree.DAMAGED if isinstance(step, int) else step for step in steps]

    def _read_pages(
        self, places: Iterable[InShard], *, remember: bool = True
    ) -> dict[InShard, tree.Page]:
        """In the order given. One beyond its shard's end is a damaged page."""
        remembered = self._pages
        found: dict[InShard, Any] = {place: remembered.get(place) for place in places}
        missing, spans = [place for place, page in found.items() if page is None], {}
        for shard, number in missing:
            size = self._shards[shard].page_size
            if (number + 1) * size <= self._shards[shard].size:
                spans[shard, number] = ShardRange(shard, number * size, size)
        read = dict(zip(spans, self._backend.read(list(spans.values())), strict=True))
        for shard, number in missing:
            layout = tree.Layout(self._shards[shard].page_size)
            found[shard, number] = tree.Page(bytes(read.get((shard, number), b"")), number, layout)
        if remember:
            self._pages = self._kept(remembered, found)
        return found

    def _kept(self, old: dict[InShard, Kept], new: dict[InShard, Kept]) -> dict[InShard, Kept]:
        if len(old) > self._backend.remembered:
            return dict(new)
        old.update(new)
        return old


class Readahead:
    """Fills a cache that can hold everything, a run of neighbours at a time.

    A request costs about as much as decoding an image. So once a dataset is evidently being read
    whole, each missing record brings its neighbours, which the epoch would ask for anyway.
    """

    def __init__(self, manifest: Manifest, cache: Cache, lookup: Lookup) -> None:
        self._shards, self._cache, self._lookup = manifest.shards, cache, lookup
        self._run = min(max(_RUN_BYTES * manifest.count // max(manifest.size, 1), 1), _LONGEST_RUN)
        self._batches = self._records = 0

    def fetch_around(self, missing: Sequence[tuple[int, int]]) -> bool:
        """Each is a shard and a position in it. False if it is too early."""
        self._batches, self._records = self._batches + 1, self._records + len(missing)
        if self._batches <= _LEAST_BATCHES or self._records <= _LEAST_RECORDS:
            return False
        runs = sorted({(shard, position - position % self._run) for shard, position in missing})
        at_once = fitting(_RUNS_AT_ONCE, _RUN_BYTES * _READING_THREADS)
        for first in range(0, len(runs), at_once):
            self._lookup.payloads(
                [
                    (shard, position, table)
                    for shard, start in runs[first : first + at_once]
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
