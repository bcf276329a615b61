"""Bit streams, and JPEG's byte stuffing (T.81, B.1.1.5). Positions count bits, high bit first.

Everything moves many bytes at a time, so each buffer needs `SLACK` bytes after its contents.
"""

import numpy as np
from numpy.typing import NDArray

from captiondb.runtime import simd
from captiondb.runtime.native import leaf
from captiondb.runtime.simd import VECTOR, Memory, Register

Buffer = NDArray[np.uint8]

SLACK = 512  # more than the longest block, which is read before its end is checked
_FIRST_RESTART = 0xD0


def window_at(data: Memory, position: Register) -> Register:
    """At least 57 bits from `position` on, in the high end of a word."""
    word = data.load(position.unsigned_shift(3), simd.I64)
    return word.apply("bswap", word.ir) << (position & 7)


peek = simd.generated(window_at)


@simd.generated
def leading(word: Register, count: Register) -> Register:
    """The number in the first `count` bits of a word, for counts from 1 to 63."""
    return word.unsigned_shift((word.constant(0) - count) & 63)


@simd.generated
def _store_word(out: Memory, at: Register, word: Register) -> None:
    out.store(at, word.apply("bswap", word.ir))


@simd.generated
def _copy_to_ff(out: Memory, out_at: Register, data: Memory, at: Register) -> Register:
    """Copy a vector of bytes, and return how many come before the first 0xFF, if any."""
    vector = data.load(at, simd.BYTES)
    out.store(out_at, vector)
    return (vector.matches(-1) | 1 << VECTOR).trailing_zeros()


@leaf
def take(data: Buffer, position: int, length: int) -> int:
    """The number in the next `length` bits, for lengths from 0 to 32."""
    return int(leading(peek(data, position), 32) >> 32 - length)


@leaf
def put(out: Buffer, position: int, value: int, length: int) -> int:
    """Write the low `length` bits of `value` (0 to 32 of them), and return the next position."""
    used = position & 7
    kept = int(out[position >> 3]) >> (8 - used)
    word = (kept << length | value & ((1 << length) - 1)) << (48 - used - length)
    _store_word(out, position >> 3, word << 16)
    return position + length


@leaf
def append(out: Buffer, position: int, data: Buffer, start: int, end: int) -> int:
    """Copy the bits `start` to `end` of `data`, and return the next position."""
    head = min(-position & 7, end - start)
    at = put(out, position, take(data, start, head), head) >> 3
    for bit in range(start + head, end, 56):
        _store_word(out, at, peek(data, bit))
        at += 7
    return position + end - start


@leaf
def unstuff(out: Buffer, to: int, data: Buffer, at: int, end: int) -> tuple[int, int]:
    """Copy bytes up to `end` or a marker, without the zero that follows each 0xFF.

    Returns where the writing and the reading stopped.
    """
    while at < end:
        if at + VECTOR <= len(data):
            plain = _copy_to_ff(out, to, data, at)
            if plain == VECTOR and at + VECTOR <= end:
                to, at = to + VECTOR, at + VECTOR
                continue
            plain = min(plain, end - at)
        else:
            out[to] = data[at]
            plain = int(data[at] != 0xFF)
        to, at = to + plain, at + plain
        if at < end and data[np.uint64(at)] == 0xFF:
            if at + 1 == end or data[np.uint64(at + 1)] != 0:
                break
            out[np.uint64(to)] = 0xFF
            to, at = to + 1, at + 2
    return to, at


@leaf
def is_restart(data: Buffer, at: int, run: int) -> bool:
    """Whether the marker here is the one that comes before this run of MCUs. The first has none."""
    return bool(at + 1 < len(data) and data[at + 1] == _FIRST_RESTART + (run - 1) % 8)


@leaf
def stuff(out: Buffer, data: Buffer, count: int) -> int:
    """Copy `count` bytes with a zero after each 0xFF, and return how many that makes."""
    to = at = 0
    while at < count:
        plain = min(_copy_to_ff(out, to, data, at), count - at)
        to, at = to + plain, at + plain
        if at < count and data[at] == 0xFF:
            out[to], out[to + 1] = 0xFF, 0
            to, at = to + 2, at + 1
    return to
