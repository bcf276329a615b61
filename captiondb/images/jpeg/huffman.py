"""Huffman tables (T.81, annexes C and F), laid out so that a symbol is decoded without a branch.

An entry is looked up by a code and the first bit of the magnitude that follows it, which is the
sign. It holds the bits that the two take together, the run of zeros before the coefficient, and a
bias that turns those bits into the coefficient. Long codes go through a second, smaller table.
Whatever the header says, every look-up stays inside the tables.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.images.jpeg.bits import Buffer, leading
from captiondb.runtime.native import helper, leaf, signed

Entries = NDArray[np.int32]
# A row for each component: its blocks per MCU, and where its tables lie in the header.
Coding = NDArray[np.int64]
BLOCKS, DC_TABLE, AC_TABLE = range(3)

DC_SIZES = 12  # A difference has 0 to 11 bits.
END_OF_BLOCK = -1  # as a run
LONG_CODE = 0xFF  # as a length: the rest of the entry is where a second table starts
INVALID = 0  # the entry of bits that are no code: it takes no bits, and has no run

INDEX_BITS, KEY_BITS = 11, 17
_FIRST, SECOND = 1 << INDEX_BITS, 1 << KEY_BITS - INDEX_BITS  # entries in a table
_MOST_TABLES, _MOST_SYMBOLS = 6, 256
ENTRIES = SECOND + _MOST_TABLES * (_FIRST + _MOST_SYMBOLS * SECOND)
_SIXTEEN_ZEROS = 0xF0


@leaf
def length_of(entry: int) -> int:
    """The bits of the code and the magnitude together."""
    return entry & 0xFF


@leaf
def run_of(entry: int) -> int:
    return signed(np.int8(entry >> 8))


@leaf
def value_of(entry: int, window: int) -> int:
    """The coefficient or DC difference. It is 0 for the end of a block, and for sixteen zeros."""
    return signed(np.int16(leading(window, entry) + (entry >> 16)))


@leaf
def first_entry(entries: Entries, table: int, window: int) -> int:
    """The entry for the bits that start `window`. For a `LONG_CODE`, ask `second_entry`."""
    return signed(entries[np.uint64(table + leading(window, INDEX_BITS))])


@leaf
def second_entry(entries: Entries, first: int, window: int) -> int:
    at = (first >> 8) + (leading(window, KEY_BITS) & SECOND - 1)
    return signed(entries[np.uint64(at)])


@leaf
def _entry(code: int, length: int, symbol: int, positive: int, is_dc: bool) -> int:
    run, size = symbol >> 4, symbol & 15
    if symbol >= DC_SIZES if is_dc else size == 0 and symbol not in (0, _SIXTEEN_ZEROS):
        return INVALID
    if symbol == 0 and not is_dc:
        run = END_OF_BLOCK
    bias = -(code << size) - (0 if positive else (1 << size) - 1)
    return bias << 16 | (run & 0xFF) << 8 | length + size


@leaf
def _fill(entries: Entries, start: int, count: int, entry: int) -> None:
    for at in range(count):
        entries[np.uint64(start + at)] = entry


@helper
def load_tables(header: Buffer, coding: Coding, entries: Entries) -> Any:
    """Fill `entries`. Returns where each component's DC and AC tables start.

    The entries begin with a second table of invalid ones, which is where an invalid entry leads.
    """
    end = SECOND + _MOST_TABLES * _FIRST
    starts = np.empty((len(coding), 2), np.int64)
    _fill(entries, 0, SECOND, INVALID)
    for number in range(2 * len(coding)):
        component, side = number >> 1, number & 1
        at = coding[component, DC_TABLE + side]
        if component and at == coding[component - 1, DC_TABLE + side]:
            starts[component, side] = starts[component - 1, side]
            continue
        table = starts[component, side] = SECOND + number * _FIRST
        _fill(entries, table, _FIRST, LONG_CODE)
        code = index = 0
        for length in range(1, 17 if 0 <= at <= len(header) - 16 else 0):
            for _ in range(header[at + length - 1]):
                if index == _MOST_SYMBOLS or code >> length or at + 16 + index >= len(header):
                    break
                symbol = signed(header[at + 16 + index])
                for positive in range(2):
                    entry = _entry(code, length, symbol, positive, side == 0)
                    key, spare = (2 * code + positive) << 16 - length, 16 - length
                    first = table + (key >> KEY_BITS - INDEX_BITS)
                    if length < INDEX_BITS:
                        _fill(entries, first, 1 << INDEX_BITS - 1 - length, entry or LONG_CODE)
                        continue
                    if entries[first] == LONG_CODE:
                        _fill(entries, end, SECOND, INVALID)
                        entries[first], end = end << 8 | LONG_CODE, end + SECOND
                    _fill(entries, (entries[first] >> 8) + (key & SECOND - 1), 1 << spare, entry)
                code, index = code + 1, index + 1
            code <<= 1
    return starts


@leaf
def dc_code(header: Buffer, at: int, size: int) -> tuple[int, int]:
    """The code for a size in the DC table at `at`, and its length; that is 0 if it has none."""
    code = index = 0
    for length in range(1, 17):
        for _ in range(header[at + length - 1]):
            if code >> length == 0 and header[at + 16 + index] == size:
                return code, length
            code, index = code + 1, index + 1
        code <<= 1
    return 0, 0
