"""What a search asks for, and finding that in a store of any size, a moment at a time.

A search moves on only while a page keeps asking for it, so an abandoned one costs nothing.
"""

import re
import sys
import threading
import time
import unicodedata
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate, chain
from typing import NamedTuple

from captiondb.errors import CaptionDBError
from captiondb.store.base import ImageId, Store
from captiondb.store.read.virtex import VirtexStore
from captiondb.viewer.records import ids_and_captions

_TERMS = re.compile(r'["“”]([^"“”]*)["“”]?|([^\s"“”]+)')
_INTEGER = re.compile(r"-?[0-9]{1,30}")
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u0640\u064b-\u065f\u0670]")
# These marks are part of their letters, so no normal form takes them off.
_STROKES = str.maketrans("\u0111\u0127\u0131\u0142\u00f8\u0167", "dhilot")
_GAP = re.compile(r"[\s!'(),./:;?_\-\u02bc\u060c\u2010-\u2019\u3001\u3002]+")  # between words
# Digits, Latin, Greek and Cyrillic. Chinese has no spaces, and Arabic joins articles to words.
_LETTER = "[0-9a-z\u00df-\u00f6\u00f8-\u052f]"

_BLOCK = 512  # records that are read together
_KEPT_BYTES = 256 << 20  # of captions, for the next search
_BYTES_PER_VALUE = 72  # what Python adds to each string or number
_KEPT_SEARCHES = 8
_KEPT_MATCHES = 600_000  # More are counted, but cannot be paged to.
_MOMENT = 0.2  # seconds


def fold(text: str) -> str:
    """Without case, accents or vowel marks."""
    if text.isascii():
        return text.lower()
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", plain).translate(_STROKES)


def fold_all(texts: list[str]) -> list[str]:
    return list(map(str.lower if "".join(texts).isascii() else fold, texts))


class Query:
    """Terms that one caption must all hold, or else an id.

    A bare term matches the start of a word, and one in quotes matches whole words in a row.
    Punctuation only parts words, unless a term has nothing else.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.number = int(self.text) if _INTEGER.fullmatch(self.text) else None
        self._folded = fold(self.text)
        terms = [
            (words, bool(quoted))
            for quoted, bare in _TERMS.findall(self._folded)
            if (words := _GAP.sub(" ", quoted or bare).split() or (quoted or bare).split())
        ]
        self._patterns = [_pattern(words, whole) for words, whole in terms]
        self._words = sorted({word for words, _ in terms for word in words}, key=len, reverse=True)

    def in_captions(self, folded: Sequence[str]) -> Sequence[int]:
        """Which of these match."""
        found: Sequence[int] = range(len(folded) if self._words else 0)
        for word in self._words:  # Many times quicker than the patterns.
            found = [i for i in found if word in folded[i]]
        for pattern in self._patterns:
            found = [i for i in found if pattern.search(folded[i])]
        return found

    def in_ids(self, folded: Sequence[ImageId | None]) -> list[int]:
        """Which of these match: a number as a whole, and text by any part."""
        numbers = () if self.number is None else (self.number,)
        return [
            i
            for i, one in enumerate(folded)
            if (self._folded in one if isinstance(one, str) else one in numbers)
        ]

    def marked(self, caption: str) -> list[str]:
        """The caption in parts, of which the second, fourth and so on match."""
        letters = [fold(letter) for letter in caption]
        origins = [i for i, folded in enumerate(letters) for _ in folded] + [len(caption)]
        spans = (
            (origins[match.start()], max(origins[match.end()], origins[match.end() - 1] + 1))
            for pattern in self._patterns
            for match in pattern.finditer("".join(letters))
        )
        parts, done = [], 0
        for start, end in sorted(spans):
            if end > done:
                parts += [caption[done:start], caption[max(start, done) : end]]
                done = end
        return [*parts, caption[done:]]


def _pattern(words: list[str], whole: bool) -> re.Pattern[str]:
    first, *others = map(re.escape, words)
    if re.match(_LETTER, words[0]):  # Looking back afterwards lets `re` search for a literal.
        first += f"(?<!{_LETTER}{first})"
    end = f"(?!{_LETTER})" if whole and re.match(_LETTER, words[-1][-1]) else ""
    return re.compile(_GAP.pattern.join([first, *others]) + end)


class _TextBlock(NamedTuple):
    """Folded text. A record that cannot be read has None for its id."""

    ids: list[ImageId | None]
    captions: list[str]
    ends: "array[int]"  # of each record's captions

    @staticmethod
    def read(store: Store, positions: range) -> "_TextBlock":
        ids, captions = zip(*ids_and_captions(store, positions), strict=True)
        return _TextBlock(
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


class SearchResults(NamedTuple):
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
        self._blocks: dict[int, _TextBlock] = {}
        self._free_bytes = _KEPT_BYTES
        self.of = lru_cache(_KEPT_SEARCHES)(partial(CaptionSearch, self))

    def block(self, start: int) -> _TextBlock:
        if block := self._blocks.get(start):
            return block
        block = _TextBlock.read(self.store, range(start, min(start + _BLOCK, self.store.count)))
        # Scans all start at the top, so keeping the first blocks beats keeping the latest.
        if self._free_bytes > 0:
            self._free_bytes -= block.size()
            self._blocks[start] = block
        return block

    def prefetch(self) -> Iterator[None]:
        """Keep the first captions ready for a search, if that is cheap. Each step reads a few."""
        if self.store.is_remote or isinstance(self.store, VirtexStore):
            return
        for start in range(0, self.store.count, _BLOCK):
            if self._free_bytes <= 0:
                return
            self.block(start)
            yield


class CaptionSearch:
    """The record whose id is the text comes first, and then the other matches in order."""

    def __init__(self, searches: Searches, text: str) -> None:
        self.query, self._searches = Query(text), searches
        self._exact = _look_up(searches.store, self.query)
        self._matches = array("q", [] if self._exact is None else [self._exact])
        self._count, self._scanned, self._unreadable = len(self._matches), 0, 0
        self._lock = threading.Lock()

    def advance(self, start: int, stop: int) -> SearchResults:
        """Scan for a moment, and give matches `start` to `stop` as far as they are known."""
        with self._lock:
            deadline = time.monotonic() + _MOMENT
            waiting = len(self._matches) < stop
            while self._scanned < self._searches.store.count:
                self._scan_block()
                if time.monotonic() > deadline or (waiting and len(self._matches) >= stop):
                    break
            positions = self._matches[start:stop].tolist()
            return SearchResults(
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
