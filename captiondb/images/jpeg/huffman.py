"""Walking and joining a baseline JPEG's entropy-coded data (T.81, annexes C and F).

A block's DC value is coded as the difference from the block before. Runs of MCUs from anywhere in
an image therefore join into a valid stream, once the first differences of each are coded afresh.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.images.jpeg.bits import Buffer, append, peek, put, take
from captiondb.runtime.native import helper, leaf

Table = NDArray[np.uint16]
Numbers = NDArray[np.int64]

# A coding has a row for each component: blocks per MCU, and where its tables lie in the header.
BLOCKS, DC_TABLE, AC_TABLE = range(3)
MAX_BLOCKS = 10
DC_SIZES = 12  # A difference has 0 to 11 bits.
BAD = 1 << 60  # the position after something that cannot be decoded: past the end of any data
JOIN_GROWTH = 3 * 4  # bytes by which new differences can lengthen a run

# The parts of a table: a look-up by leading bits, the DHT segment's two lists, and for a DC table
# the code of each size.
_FAST_BITS = 9
_COUNTS = 1 << _FAST_BITS
_SYMBOLS = _COUNTS + 16
_CODES = _SYMBOLS + 256
_LENGTHS = _CODES + DC_SIZES
_TABLE = _LENGTHS + DC_SIZES
_END_OF_BLOCK, _SIXTEEN_ZEROS = 0x00, 0xF0


@leaf
def _load_table(tables: Table, base: int, header: Buffer, at: int) -> None:
    code = index = 0
    for length in range(1, 17):
        for _ in range(header[at + length - 1]):
            if index == 256 or code >> length or at + 16 + index >= len(header):
                return
            symbol = header[at + 16 + index]
            tables[base + _COUNTS + length - 1] += 1
            tables[base + _SYMBOLS + index] = symbol
            if symbol < DC_SIZES:
                tables[base + _CODES + symbol], tables[base + _LENGTHS + symbol] = code, length
            if length <= _FAST_BITS:
                spare = _FAST_BITS - length
                for slot in range(1 << spare):
                    tables[np.uint64(base + (code << spare) + slot)] = length << 8 | symbol
            code, index = code + 1, index + 1
        code <<= 1


@helper
def load_tables(header: Buffer, coding: Numbers) -> Any:
    """Each component's DC table, then its AC table, end to end."""
    tables = np.zeros(2 * len(coding) * _TABLE, np.uint16)
    for number in range(2 * len(coding)):
        at = coding[number // 2, DC_TABLE + number % 2]
        if 0 <= at <= len(header) - 16:
            _load_table(tables, number * _TABLE, header, at)
    return tables


@leaf
def _decode(tables: Table, base: int, data: Buffer, position: int) -> int:
    """The next code as `length << 8 | symbol`, or 0 where the table has none."""
    word = peek(data, position)
    entry = int(tables[np.uint64(base) + (word >> np.uint64(64 - _FAST_BITS))])
    if entry:
        return entry
    first = index = 0
    for length in range(1, 17):
        count = int(tables[base + _COUNTS + length - 1])
        code = int(np.int64(word >> np.uint64(64 - length)))
        if code < first + count:
            return length << 8 | int(tables[base + _SYMBOLS + index + code - first])
        first, index = (first + count) << 1, index + count
    return 0


@leaf
def _read_dc(tables: Table, component: int, data: Buffer, position: int) -> tuple[int, int]:
    """A block's DC difference, and the position after it."""
    entry = _decode(tables, 2 * component * _TABLE, data, position)
    size = entry & 0xFF
    if entry == 0 or size >= DC_SIZES:
        return 0, BAD
    position += entry >> 8
    value = take(data, position, size)
    return (value if 2 * value >= 1 << size else value + 1 - (1 << size)), position + size


@leaf
def _write_dc(tables: Table, component: int, out: Buffer, position: int, difference: int) -> int:
    size = 0
    while abs(difference) >> size:
        size += 1
    base = 2 * component * _TABLE
    if size >= DC_SIZES or tables[base + _LENGTHS + size] == 0:
        return BAD
    position = put(
        out, position, int(tables[base + _CODES + size]), int(tables[base + _LENGTHS + size])
    )
    return put(out, position, difference - (difference < 0), size)


@leaf
def _skip_ac(tables: Table, component: int, data: Buffer, position: int) -> int:
    """The position after a block's AC coefficients."""
    base, coefficient = (2 * component + 1) * _TABLE, 1
    while coefficient < 64:
        entry = _decode(tables, base, data, position)
        position += (entry >> 8) + (entry & 15)
        if entry & 15 == 0 and entry & 0xFF != _SIXTEEN_ZEROS:
            return position if entry and entry & 0xFF == _END_OF_BLOCK else BAD
        coefficient += (entry >> 4 & 15) + 1
    return position if coefficient == 64 else BAD


@leaf
def skip_mcu(
    tables: Table, coding: Numbers, data: Buffer, position: int, end: int, dc: Numbers
) -> int:
    """The position after one MCU, or `BAD`. Each component's last DC value is kept in `dc`."""
    for component in range(len(coding)):
        for _ in range(coding[component, BLOCKS]):
            difference, position = _read_dc(tables, component, data, position)
            if position <= end:
                position = _skip_ac(tables, component, data, position)
            if position > end:
                return BAD
            dc[component] += difference
    return position


@leaf
def join(
    tables: Table,
    coding: Numbers,
    out: Buffer,
    position: int,
    data: Buffer,
    start: int,
    end: int,
    shift: Numbers,
) -> int:
    """Append a run of MCUs, adding `shift` to each component's first DC difference.

    Returns the next position in `out`, or `BAD`.
    """
    for component in range(len(coding)):
        difference, after = _read_dc(tables, component, data, start)
        position = _write_dc(tables, component, out, position, difference + shift[component])
        if after > end or position == BAD:
            return BAD
        start = after
        if component == len(coding) - 1:
            break
        for block in range(coding[component, BLOCKS]):
            if block:
                after = _read_dc(tables, component, data, after)[1]
            if after <= end:
                after = _skip_ac(tables, component, data, after)
            if after > end:
                return BAD
        position, start = append(out, position, data, start, after), after
    return append(out, position, data, start, end)
