"""Finding a query's records in a store of any size, a moment at a time.

A search moves on only while a page keeps asking for it, so an abandoned one costs nothing.
"""

import threading
import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.runtime.native import Ints
from captiondb.store.base import ImageId, Store
from captiondb.store.read.unpickling import Texts
from captiondb.viewer.dialogues import has_questions, ids_and_texts
from captiondb.viewer.matching import Query, fold, fold_all, load_kernels
from captiondb.viewer.records import ids_and_captions

_HUGE = 2**63  # Only a VirTex file can hold such an id.
_BLOCK = 1024  # records that are read together
KEPT_BYTES = 512 << 20  # of captions, for the next search
_KEPT_SEARCHES = 8
KEPT_MATCHES = 1_000_000  # More are counted, but cannot be paged to.
MOMENT = 0.2  # seconds


class _TextBlock(NamedTuple):
    """The folded text of neighbouring records."""

    positions: range
    captions: Texts  # and questions
    owners: Ints  # for each caption, the number of its record in the block
    names: bytes  # a line for each record, which holds its id if that is text
    numbers: Ints  # the other ids, and below them their records' numbers
    unreadable: list[int]  # positions

    @staticmethod
    def read(store: Store, positions: range, with_questions: bool) -> "_TextBlock":
        read = ids_and_texts if with_questions else ids_and_captions
        ids, captions, counts = read(store, positions)
        names = "\n".join([one.replace("\n", " ") if type(one) is str else "" for one in ids])
        numbered = [i for i, one in enumerate(ids) if type(one) is int and -_HUGE <= one < _HUGE]
        return _TextBlock(
            positions,
            fold_all(captions),
            np.arange(len(positions)).repeat(counts),
            fold(names).encode(errors="surrogatepass"),
            np.array([[ids[i] for i in numbered], numbered], np.int64),
            [positions[i] for i, one in enumerate(ids) if one is None],
        )

    def matches(self, query: Query) -> Ints:
        """By a caption, by a number as a whole, or by an id that is text."""
        found = np.zeros(len(self.positions), np.bool_)
        found[self.owners[query.in_captions(self.captions)]] = True
        part = fold(query.name).replace("\n", " ").encode(errors="surrogatepass")
        if part and part in self.names:
            names = self.names.split(b"\n")
            found |= [part == name if query.names_whole_id else part in name for name in names]
        if query.number is not None:
            found[self.numbers[1, self.numbers[0] == query.number]] = True
        return found.nonzero()[0] + self.positions.start

    def size(self) -> int:
        arrays = *self.captions, self.owners, self.numbers
        return len(self.names) + sum(one.nbytes for one in arrays)


def _any_is_back(store: Store, unreadable: Sequence[int]) -> bool:
    """A shard that could not be read may have returned."""
    return any(ids_and_captions(store, range(at, at + 1))[0][0] is not None for at in unreadable)


class SearchResults(NamedTuple):
    """A search so far. Later matches only ever follow the earlier ones."""

    positions: list[int]  # those asked for
    matches: int
    listed: int  # how many of those can be asked for
    scanned: int
    unreadable: int


class Neighbours(NamedTuple):
    """The matches before and after a record, if there are any."""

    number: int | None  # of the record among the matches, from 0
    previous: int | None
    next: int | None


class Searches:
    """The latest searches of one store, and the text that they have read."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._blocks: dict[int, _TextBlock] = {}
        self._free_bytes = KEPT_BYTES
        self._kept = lru_cache(_KEPT_SEARCHES)(partial(CaptionSearch, self))

    @cached_property
    def _has_questions(self) -> bool:
        return has_questions(self.store)

    def of(self, text: str) -> "CaptionSearch":
        """A finished search starts again if it missed records that can now be read."""
        if self._kept(text).is_outdated():
            self._kept.cache_clear()
        return self._kept(text)

    def block(self, start: int) -> _TextBlock:
        kept = self._blocks.get(start)
        if kept and not _any_is_back(self.store, _edges(kept.unreadable)):
            return kept
        positions = range(start, min(start + _BLOCK, self.store.count))
        block = _TextBlock.read(self.store, positions, self._has_questions)
        # Scans all start at the top, so keeping the first blocks beats keeping the latest.
        if kept or self._free_bytes > 0:
            self._free_bytes -= block.size() - (kept.size() if kept else 0)
            self._blocks[start] = block
        return block

    def prefetch(self) -> Iterator[None]:
        """Keep the first captions ready for a search, if that is cheap. Each step reads a few."""
        load_kernels()
        if self.store.is_remote or not self.store.has_id_index:
            return
        for start in range(0, self.store.count, _BLOCK):
            if self._free_bytes <= 0:
                return
            self.block(start)
            yield


def _edges(unreadable: list[int]) -> list[int]:
    return sorted({*unreadable[:1], *unreadable[-1:]})


class CaptionSearch:
    """The record whose id is the text comes first, and then the other matches in order."""

    def __init__(self, searches: Searches, text: str) -> None:
        self.query, self._searches, self._store = Query(text), searches, searches.store
        self._exact = _look_up(self._store, self.query)
        self._matches = array("q", [] if self._exact is None else [self._exact])
        self._count, self._scanned, self._unreadable = len(self._matches), 0, 0
        self._missed: list[int] = []  # a sample of the unreadable positions
        self._lock = threading.Lock()

    def advance(self, start: int, stop: int) -> SearchResults:
        """Scan for a moment, and give matches `start` to `stop` as far as they are known."""
        with self._lock:
            waiting = len(self._matches) < stop
            self._scan(lambda: waiting and len(self._matches) >= stop)
            positions = self._matches[start:stop].tolist()
            return SearchResults(
                positions, self._count, len(self._matches), self._scanned, self._unreadable
            )

    def around(self, position: int) -> Neighbours | None:
        """Scan for a moment. None if the next match is not known yet."""
        matches, first = self._matches, int(self._exact is not None)

        def span() -> tuple[int, int]:
            if position == self._exact:
                return 0, 1
            return bisect_left(matches, position, first), bisect_right(matches, position, first)

        def is_known() -> bool:
            return span()[1] < len(matches) or len(matches) == KEPT_MATCHES

        with self._lock:
            self._scan(is_known)
            if not is_known() and self._scanned < self._store.count:
                return None
            start, stop = span()
            return Neighbours(
                start if stop > start else None,
                matches[start - 1] if start else None,
                matches[stop] if stop < len(matches) else None,
            )

    def is_outdated(self) -> bool:
        return self._scanned == self._store.count and _any_is_back(self._store, self._missed)

    def _scan(self, is_enough: Callable[[], bool]) -> None:
        deadline = time.monotonic() + MOMENT
        while self._scanned < self._store.count and not is_enough():
            block = self._searches.block(self._scanned)
            found = block.matches(self.query)
            if self._exact is not None:
                found = found[found != self._exact]
            self._matches.frombytes(found[: KEPT_MATCHES - len(self._matches)].tobytes())
            self._count += len(found)
            self._unreadable += len(block.unreadable)
            self._missed += _edges(block.unreadable)
            self._scanned += len(block.positions)
            if time.monotonic() > deadline:
                return


def _look_up(store: Store, query: Query) -> int | None:
    """By the index of ids. Where there is none, or it is damaged, the scan finds the record."""
    if not store.has_id_index:
        return None
    candidates: list[ImageId] = [*dict.fromkeys([query.text, query.name])]
    if query.number is not None:
        candidates.append(query.number)
    for image_id in candidates:
        with suppress(CaptionDBError):
            if (position := store.position_of(image_id)) is not None:
                return position
    return None
