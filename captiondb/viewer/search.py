"""Searching a store of any size, a moment at a time.

A search moves on only while a page keeps asking for it, so an abandoned one costs nothing.
"""

import sys
import threading
import time
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate, chain
from typing import NamedTuple

from captiondb.errors import CaptionDBError
from captiondb.store.base import ImageId, Store
from captiondb.store.read.virtex import VirtexStore
from captiondb.viewer.query import Query, fold, fold_all
from captiondb.viewer.reading import ids_and_captions

_BLOCK = 512  # records that are read together
_KEPT_BYTES = 256 << 20  # of captions, for the next search
_BYTES_PER_VALUE = 72  # what Python adds to each string or number
_KEPT_SEARCHES = 8
_KEPT_MATCHES = 600_000  # More are counted, but cannot be paged to.
_MOMENT = 0.2  # seconds


class _Block(NamedTuple):
    """Folded text. A record that cannot be read has None for its id."""

    ids: list[ImageId | None]
    captions: list[str]
    ends: "array[int]"  # of each record's captions

    @staticmethod
    def read(store: Store, positions: range) -> "_Block":
        ids, captions = zip(*ids_and_captions(store, positions), strict=True)
        return _Block(
            [fold(one) if isinstance(one, str) else one for one in ids],
            fold_all(list(chain.from_iterable(captions))),
            array("q", accumulate(map(len, captions))),
        )

    def matches(self, query: Query) -> list[int]:
        owners = (bisect_right(self.ends, i) for i in query.in_captions(self.captions))
        return sorted({*owners, *query.in_ids(self.ids)})

    def size(self) -> int:
        """About, in bytes."""
        texts = self.captions, [one for one in self.ids if isinstance(one, str)]
        values = len(self.ids) + len(self.captions)
        return sum(sys.getsizeof("".join(part)) for part in texts) + _BYTES_PER_VALUE * values


class Found(NamedTuple):
    """A search so far. Later matches only ever follow the earlier ones."""

    positions: list[int]  # those asked for
    matches: int
    listed: int  # how many of those can be asked for
    scanned: int
    unreadable: int


class Searches:
    """The latest searches of one store, and the text that they have read."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._blocks: dict[int, _Block] = {}
        self._room = _KEPT_BYTES
        self.of = lru_cache(_KEPT_SEARCHES)(partial(Search, self))

    def block(self, start: int) -> _Block:
        if block := self._blocks.get(start):
            return block
        block = _Block.read(self.store, range(start, min(start + _BLOCK, self.store.count)))
        # Scans all start at the top, so keeping the first blocks beats keeping the latest.
        if self._room > 0:
            self._room -= block.size()
            self._blocks[start] = block
        return block

    def read_ahead(self) -> Iterator[None]:
        """Keep the first captions ready for a search, if that is cheap. Each step reads a few."""
        if self.store.is_remote or isinstance(self.store, VirtexStore):
            return
        for start in range(0, self.store.count, _BLOCK):
            if self._room <= 0:
                return
            self.block(start)
            yield


class Search:
    """The record whose id is the text comes first, and then the other matches in order."""

    def __init__(self, searches: Searches, text: str) -> None:
        self.query, self._searches = Query(text), searches
        self._exact = _look_up(searches.store, self.query)
        self._matches = array("q", [] if self._exact is None else [self._exact])
        self._count, self._scanned, self._unreadable = len(self._matches), 0, 0
        self._lock = threading.Lock()

    def advance(self, start: int, stop: int) -> Found:
        """Scan for a moment, and give matches `start` to `stop` as far as they are known."""
        with self._lock:
            deadline = time.monotonic() + _MOMENT
            waiting = len(self._matches) < stop
            while self._scanned < self._searches.store.count:
                self._scan_block()
                if time.monotonic() > deadline or (waiting and len(self._matches) >= stop):
                    break
            positions = self._matches[start:stop].tolist()
            return Found(
                positions, self._count, len(self._matches), self._scanned, self._unreadable
            )

    def _scan_block(self) -> None:
        block = self._searches.block(self._scanned)
        positions = (self._scanned + number for number in block.matches(self.query))
        found = [position for position in positions if position != self._exact]
        self._matches.extend(found[: _KEPT_MATCHES - len(self._matches)])
        self._count += len(found)
        self._unreadable += block.ids.count(None)
        self._scanned += len(block.ids)


def _look_up(store: Store, query: Query) -> int | None:
    """By the index of ids. Where there is none, or it is damaged, the scan finds the record."""
    if isinstance(store, VirtexStore):
        return None
    candidates: list[ImageId] = [query.text]
    if query.number is not None and -(2**63) <= query.number < 2**63:
        candidates.append(query.number)
    for image_id in candidates:
        with suppress(CaptionDBError):
            if (position := store.position_of(image_id)) is not None:
                return position
    return None
