"""Finding pictures that look alike without comparing all pairs: multi-index hashing.

A hash is cut into three keys of 21 bits, each with a table. Two hashes that differ in up to five
bits differ in at most one bit of some key, so 22 buckets of each table hold all such neighbours.
The hash only nominates: a match is two sketches that are alike.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from captiondb.images.perceptual import (
    BRIGHTNESS,
    COLOUR,
    DETAIL,
    FEATURELESS,
    NEGATIVE,
    POSITIVE,
    SIDE,
)
from captiondb.runtime.native import array, kernel, leaf
from captiondb.sampling.order import Indices

Words = NDArray[np.int64]
Sketches = NDArray[np.uint8]
UInt32s = NDArray[np.uint32]

NONE = -1

_TABLES, _KEY_BITS = 3, 21
_PROBES = _TABLES * (_KEY_BITS + 1)
_RADIUS = 10  # Hashes further apart are not worth a look at their sketches.
_BUCKET = 1024  # A bucket takes no more, or a crowd of look-alikes would make the work quadratic.
_TOGETHER = 1 << 14  # Ctrl-C is heard between calls of a kernel.

Sketch = NDArray[np.uint8]

_LEAST_LEVELS, _MOST_LEVELS, _COLOUR_LEVELS = 6, 32, 12
_COLOUR_BLUR = 1000  # levels, over the smaller picture's side
_DETAIL_PER_LEVEL = 4
_DETAIL_PER_PERCENT = 16
_BITS = np.array([byte.bit_count() for byte in range(256)])


class Appearances(NamedTuple):
    """The fields of many pictures' `Appearance`s. Hashes and digests are read as signed."""

    digests: Words
    hashes: Words
    sketches: Sketches

    def part(self, start: int, end: int) -> "Appearances":
        return Appearances(
            self.digests[start:end], self.hashes[start:end], self.sketches[start:end]
        )


def originals(
    looks: Appearances, pause: Callable[[], object], order: Indices | None = None
) -> Indices:
    """For each picture, the one earlier in `order` that it is a copy of, or else itself.

    A copy matches its original directly, so no chain of small changes joins unlike pictures.
    """
    order = np.arange(len(looks.digests)) if order is None else order
    found = np.empty_like(order)
    found[order] = order[_first_identical(looks.digests[order])]
    distinct = order[_is_searched(looks, found)[order]]
    _HashIndex(looks, distinct).search(distinct, found, pause, add=True, look_up=True)
    return found[found]


def matches(looks: Appearances, known: int, pause: Callable[[], object]) -> Indices:
    """For each picture after the first `known`, one of those that it matches, or else NONE."""
    found = _first_identical(looks.digests)
    distinct = np.flatnonzero(_is_searched(looks, found))
    entries, queries = np.split(distinct, [np.searchsorted(distinct, known)])
    index = _HashIndex(looks, entries)
    index.search(entries, found, pause, add=True, look_up=False)
    index.search(queries, found, pause, add=False, look_up=True)
    found = found[found[known:]]
    return np.where(found < known, found, NONE)


def _first_identical(digests: Words) -> Indices:
    order = np.argsort(digests)
    starts = np.flatnonzero(np.diff(digests[order], prepend=~digests[order[:1]]))
    first = np.empty_like(order)
    first[order] = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=len(order)))
    return first


def _is_searched(looks: Appearances, first: Indices) -> NDArray[np.bool_]:
    return np.asarray((first == np.arange(len(first))) & (looks.hashes != FEATURELESS))


class _HashIndex:
    """The three tables of buckets. Their memory is fixed when it is made."""

    def __init__(self, looks: Appearances, entries: Indices) -> None:
        """Empty, with space for the pictures `entries`."""
        self._looks = looks
        self._buckets = np.zeros((_TABLES << _KEY_BITS, 2), np.uint32)  # each one's start and end
        space = _lay_out(looks.hashes, entries, self._buckets)
        self._hashes, self._numbers = np.empty(space, np.int64), np.empty(space, np.uint32)

    def search(
        self,
        pictures: Indices,
        found: Indices,
        pause: Callable[[], object],
        *,
        look_up: bool,
        add: bool,
    ) -> None:
        """Note each picture's match in `found`. With `add`, one that has none joins the index."""
        for start in range(0, len(pictures), _TOGETHER):
            _search(
                self._looks.hashes, self._looks.sketches, pictures[start : start + _TOGETHER],
                self._buckets, self._hashes, self._numbers, found, look_up, add,
            )  # fmt: skip
            pause()


@leaf
def are_alike(one: Sketch, other: Sketch) -> bool:
    """Whether two pictures are the same, by their sketches.

    The allowances grow with the pictures' detail. Resizing disturbs a busy photograph most, and it
    is far from every other one. Drawings and pages of text are disturbed little, and differ little.
    """
    detail = int(min(one[DETAIL], other[DETAIL]))
    levels = min(_LEAST_LEVELS + detail // _DETAIL_PER_LEVEL, _MOST_LEVELS)
    if _differ(one, other, BRIGHTNESS, COLOUR, levels):
        return False
    # JPEG keeps colour in blocks of 16 pixels, which in a small picture span several cells.
    levels = _COLOUR_BLUR // max(1, int(min(one[SIDE], other[SIDE])))
    if _differ(one, other, COLOUR, POSITIVE, min(max(levels, _COLOUR_LEVELS), _MOST_LEVELS)):
        return False
    # The signs see what the cells average away, such as other words in the same layout.
    same = opposed = 0
    for up in range(POSITIVE, NEGATIVE):
        down = up + NEGATIVE - POSITIVE
        same += _BITS[one[up] & other[up] | one[down] & other[down]]
        opposed += _BITS[one[up] & other[down] | one[down] & other[up]]
    return 100 * _DETAIL_PER_PERCENT * opposed <= detail * (same + opposed)


@leaf
def _differ(one: Sketch, other: Sketch, start: int, end: int, levels: int) -> bool:
    for cell in range(start, end):
        if abs(np.int64(one[cell]) - np.int64(other[cell])) > levels:
            return True
    return False


@leaf
def _bucket(code: int, table: int) -> int:
    return table << _KEY_BITS | (code >> table * _KEY_BITS) & ((1 << _KEY_BITS) - 1)


@leaf
def _is_near(difference: int) -> bool:
    for _ in range(_RADIUS):
        difference &= difference - 1
    return difference == 0


@kernel(array("int64"), array("int64"), array("uint32", 2, writable=True))
def _lay_out(hashes: Words, entries: Indices, buckets: UInt32s) -> int:
    for picture in entries:
        for table in range(_TABLES):
            buckets[_bucket(hashes[picture], table), 1] += 1
    end = 0
    for bucket in range(len(buckets)):
        space = min(buckets[bucket, 1], _BUCKET)
        buckets[bucket, 0] = buckets[bucket, 1] = end
        end += space
    return end


@kernel(
    array("int64"),
    array("uint8", 2),
    array("int64"),
    array("uint32", 2, writable=True),
    array("int64", writable=True),
    array("uint32", writable=True),
    array("int64", writable=True),
    types.boolean,
    types.boolean,
)
def _search(
    hashes: Words,
    sketches: Sketches,
    pictures: Indices,
    buckets: UInt32s,
    held_hashes: Words,
    held_numbers: UInt32s,
    found: Indices,
    look_up: bool,
    add: bool,
) -> None:
    spans = np.empty((_PROBES, 3), np.int64)  # a bucket's start, end and first hash
    for picture in pictures:
        code, sketch, filled, match = hashes[picture], sketches[picture], 0, NONE
        # With no branch in these two loops, the processor waits for many cache misses at once.
        for bit in range(_KEY_BITS + 1 if look_up else 0):
            for table in range(_TABLES):
                bucket = _bucket(code, table) ^ (1 << bit >> 1)
                start, end = buckets[bucket, 0], buckets[bucket, 1]
                spans[filled, 0], spans[filled, 1] = start, end
                filled += start < end
        for span in range(filled):
            spans[span, 2] = held_hashes[spans[span, 0]]
        for span in range(filled):
            for at in range(spans[span, 0], spans[span, 1]):
                held = held_hashes[at] if at > spans[span, 0] else spans[span, 2]
                if _is_near(code ^ held) and are_alike(sketch, sketches[held_numbers[at]]):
                    match = found[picture] = held_numbers[at]
                    break
            if match != NONE:
                break
        for table in range(_TABLES if add and match == NONE else 0):
            bucket = _bucket(code, table)
            at = buckets[bucket, 1]
            if at - buckets[bucket, 0] < _BUCKET:
                held_hashes[at], held_numbers[at], buckets[bucket, 1] = code, picture, at + 1
