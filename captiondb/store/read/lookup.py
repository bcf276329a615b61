"""Values of shards, found in Python: by the index's hints, or else through LMDB's tree.

Each step asks the backend for all that it needs at once, since over a network it is the number of
steps that takes the time.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from captiondb.images.encoded import Bytes
from captiondb.runtime.memory import fitting
from captiondb.store import format as fmt
from captiondb.store import tree
from captiondb.store.format import CHECKSUM, EXTRAS, META, ROW, ROWS_PER_CHUNK
from captiondb.store.read.backends import ShardBackend, ShardRange

_MOST_REMEMBERED = 16_384  # pages, and as many chunks: about 100 MB
_PAGE_AND_CHUNK = 28_000  # bytes, in each of a few worker processes

ShardOrdinal = tuple[int, int]  # a shard, and the number of a page, chunk or record in it


class ValueRequest(NamedTuple):
    """A value to read from a shard. A wrong `hint` costs only a search of the tree."""

    shard: int
    table: bytes
    key: bytes
    hint: tree.ValueRange = (0, 0)


class Lookup:
    """Any thread may use it. What it remembers is dropped whole, which needs no lock."""

    def __init__(self, backend: ShardBackend, tries: int) -> None:
        """`tries` is over 1 where bytes may be corrupted on their way."""
        self._backend, self._shards, self._tries = backend, backend.shards, tries
        self._pages: dict[ShardOrdinal, bytes] = {}
        self._chunks: dict[ShardOrdinal, bytes] = {}
        self._checked: set[int] = set()
        count = sum(shard.count for shard in self._shards)
        self._most = fitting(_MOST_REMEMBERED, _PAGE_AND_CHUNK)
        self._keeps_index = backend.cache.holds_index or count < self._most * ROWS_PER_CHUNK // 2

    def payloads(self, wanted: Sequence[tuple[int, int, bytes]]) -> list[Bytes | None]:
        """By shard, position in it, and table. Empty if there is no such value; None if damaged."""
        rows = self._rows([(shard, position) for shard, position, _ in wanted])
        asked = {}
        for number, ((shard, position, table), row) in enumerate(zip(wanted, rows, strict=True)):
            # With the index damaged, only the tree knows.
            hint = fmt.SPAN.unpack_from(row, fmt.SPAN_AT[table]) if row else (0, 1)
            if hint[1] or table != EXTRAS:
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

    def _rows(self, records: Sequence[ShardOrdinal]) -> list[Bytes | None]:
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

    def chunks(self, places: Sequence[ShardOrdinal]) -> list[bytes | None]:
        """Parts of the index. None for one that is damaged."""
        cache, remembered = self._backend.cache, self._chunks
        found = {place: remembered.get(place) for place in places}
        for shard, number in [place for place, chunk in found.items() if chunk is None]:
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

    def chunk_offsets(self, places: Sequence[ShardOrdinal]) -> list[int]:
        """Unchecked, and 0 where the tree does not say."""
        self._check([shard for shard, _ in places])
        wanted = [ValueRequest(shard, META, fmt.chunk_key(number)) for shard, number in places]
        return [offset for offset, _ in self._search(wanted)]

    def find_values(self, wanted: Sequence[ValueRequest]) -> list[Bytes | None]:
        """Valid values, with their checksums. Empty if there is no such key; None if damaged."""
        return self._check([one.shard for one in wanted], wanted)

    def _check(self, shards: list[int], wanted: Sequence[ValueRequest] = ()) -> list[Bytes | None]:
        """Keys are positions in a shard, so another shard's values would pass their checksums."""
        new = list(set(shards) - self._checked)
        values = self._values(
            [*wanted, *(ValueRequest(shard, META, fmt.HEADER_KEY) for shard in new)]
        )
        for shard, value in zip(new, values[len(wanted) :], strict=True):
            header = json.loads(bytes(value[:-CHECKSUM])) if value else {}
            if header.get("fingerprint") != self._shards[shard].fingerprint:
                raise self._backend.foreign(shard)
            self._checked.add(shard)
        return values[: len(wanted)]

    def _values(self, wanted: Sequence[ValueRequest]) -> list[Bytes | None]:
        values: list[Bytes | None] = [None] * len(wanted)
        for attempt in range(self._tries):
            hinted = [n for n, one in enumerate(wanted) if values[n] is None and one.hint[0]]
            self._read_into(values, wanted, hinted, [wanted[n].hint for n in hinted])
            if not (left := [n for n, value in enumerate(values) if value is None]):
                break
            if attempt:
                self._pages = {}
            self._read_into(values, wanted, left, self._search([wanted[n] for n in left]))
        return values

    def _read_into(
        self,
        values: list[Bytes | None],
        wanted: Sequence[ValueRequest],
        numbers: list[int],
        spans: list[tree.ValueRange],
    ) -> None:
        found: dict[int, Bytes] = {}
        unread = {}
        for number, (offset, length) in zip(numbers, spans, strict=True):
            shard = self._shards[index := wanted[number].shard]
            page, at = divmod(offset, shard.page_size)
            if (offset, length) == tree.ABSENT:
                values[number] = b""
            elif at + length <= len(held := self._pages.get((index, page), b"")):
                found[number] = held[at : at + length]
            elif 0 < offset <= shard.size - length and length > 0:
                unread[number] = ShardRange(index, offset, length)
        found.update(zip(unread, self._backend.read(list(unread.values())), strict=True))
        for number, value in found.items():
            if fmt.checked_payload(wanted[number].table, wanted[number].key, value) is not None:
                values[number] = value

    def _search(self, wanted: Sequence[ValueRequest]) -> list[tree.ValueRange]:
        searches = []
        for number, table, key, _ in wanted:
            shard = self._shards[number]
            root = shard.roots[fmt.TABLES.index(table)]
            searches.append(tree.KeySearch(number, shard.page_size, root, table, key))
        return tree.find(searches, self._read_pages)

    def pages(self, shard: int, numbers: Sequence[int]) -> list[bytes]:
        """Unchecked, and empty for one beyond the shard's end."""
        self._check([shard])
        return self._read_pages([(shard, number) for number in numbers])

    def _read_pages(self, places: list[ShardOrdinal]) -> list[bytes]:
        remembered = self._pages
        found = {place: remembered.get(place, b"") for place in places}
        spans = {
            (shard, number): ShardRange(shard, number * size, size)
            for (shard, number), page in found.items()
            if not page
            and (number + 1) * (size := self._shards[shard].page_size) <= self._shards[shard].size
        }
        found.update(zip(spans, map(bytes, self._backend.read(list(spans.values()))), strict=True))
        self._pages = self._kept(remembered, found)
        return [found[place] for place in places]

    def _kept(
        self, old: dict[ShardOrdinal, bytes], new: dict[ShardOrdinal, bytes]
    ) -> dict[ShardOrdinal, bytes]:
        if len(old) > self._most:
            return new
        old.update(new)
        return old
