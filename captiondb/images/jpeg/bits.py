"""Bit streams, and JPEG's byte stuffing (T.81, B.1.1.5). Positions count bits, high bit first.

Everything moves eight bytes at a time, so each buffer needs `SLACK` bytes after its contents.
"""

import numpy as np
from numpy.typing import NDArray

from captiondb.runtime.native import leaf, load_word, store_word

Buffer = NDArray[np.uint8]

SLACK = 512  # more than the longest block, which is read before its end is checked


@leaf
def peek(data: Buffer, position: int) -> np.uint64:
    """At least 57 bits from `position` on, in the high end of a word."""
    return np.uint64(load_word(data, position >> 3) << np.uint64(position & 7))


@leaf
def take(data: Buffer, position: int, length: int) -> int:
    """The number in the next `length` bits, for lengths from 0 to 32."""
    return int(np.int64(peek(data, position) >> np.uint64(32))) >> (32 - length)


@leaf
def put(out: Buffer, position: int, value: int, length: int) -> int:
    """Write the low `length` bits of `value` (0 to 32 of them), and return the next position."""
    used = position & 7
    kept = int(out[position >> 3]) >> (8 - used)
    word = (kept << length | value & ((1 << length) - 1)) << (48 - used - length)
    store_word(out, position >> 3, np.uint64(word) << np.uint64(16))
    return position + length


@leaf
def append(out: Buffer, position: int, data: Buffer, start: int, end: int) -> int:
    """Copy the bits `start` to `end` of `data`, and return the next position."""
    head = min(-position & 7, end - start)
    at = put(out, position, take(data, start, head), head) >> 3
    for bit in range(start + head, end, 56):
        store_word(out, at, peek(data, bit))
        at += 7
    return position + end - start


@leaf
def _holds_ff(word: np.uint64) -> bool:
    ones, tops = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
    return bool((~word - ones) & word & tops)


@leaf
def unstuff(out: Buffer, data: Buffer, start: int, end: int) -> tuple[int, int]:
    """Copy bytes up to `end` or a marker, without the zero that follows each 0xFF.

    Returns how many were written, and where the reading stopped.
    """
    count, at = 0, start
    while at < end:
        while at + 8 < end and not _holds_ff(load_word(data, at)):
            store_word(out, count, load_word(data, at))
            count, at = count + 8, at + 8
        while at < end and data[at] != 0xFF:
            out[count] = data[at]
            count, at = count + 1, at + 1
        if at + 1 >= end or data[at + 1] != 0:
            break
        out[count] = 0xFF
        count, at = count + 1, at + 2
    return count, at


@leaf
def stuff(out: Buffer, at: int, data: Buffer, count: int) -> int:
    """Copy `count` bytes to `out[at:]` with a zero after each 0xFF, and return the end."""
    done = 0
    while done < count:
        while done + 8 < count and not _holds_ff(load_word(data, done)):
            store_word(out, at, load_word(data, done))
            done, at = done + 8, at + 8
        while done < count and data[done] != 0xFF:
            out[at] = data[done]
            done, at = done + 1, at + 1
        if done < count:
            out[at], out[at + 1] = 0xFF, 0
            done, at = done + 1, at + 2
    return at
