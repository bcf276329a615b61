"""A JPEG of several scans (T.81, annex G), or an arithmetic-coded one, as a baseline JPEG.

Only a single Huffman-coded scan can be tiled. The pixels are the same, since the coefficients are.
A file that is irregular in any way is declined, and left for libjpeg to judge.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from captiondb.errors import BadImage
from captiondb.images.jpeg import arithmetic, markers
from captiondb.images.jpeg.bits import (
    SLACK,
    Buffer,
    is_restart,
    leading,
    peek,
    put,
    stuff,
    take,
    unstuff,
)
from captiondb.images.jpeg.markers import BASELINE, DHT, DQT, DRI, EXTENDED, JFIF, SOS, Segment
from captiondb.runtime import simd
from captiondb.runtime.native import INT, Ints, array, kernel, leaf, signed
from captiondb.runtime.simd import Register

Coefficients = NDArray[np.int16]  # 64 of each block, in zigzag order

_PROGRESSIVE, _ARITHMETIC, _ARITHMETIC_PROGRESSIVE, _CONDITIONING = 0xC2, 0xC9, 0xCA, 0xCC
_MOST_BLOCKS, _MOST_SCANS = 10, 100  # in an MCU, and in a file
_BAD = 1 << 60  # the position after something that cannot be decoded
# In bits. Short codes are looked up, and the rare long ones searched for.
_LONGEST_CODE, _SHORT = 16, 9
_TABLE = 16 + 256  # bytes of a Huffman table: how many codes have each length, and their symbols
# A component's row: its first block, the blocks in a row of them, and its blocks in an MCU.
_FIRST, _STRIDE, _ACROSS, _DOWN = range(4)


class _Declined(Exception):
    """The file is not one that can safely be coded again."""


def _require(condition: object) -> None:
    if not condition:
        raise _Declined


def as_one_scan(data: bytes, header: markers.JpegHeader) -> bytes | None:
    """The file with its metadata and coefficients in one scan. None if it is declined."""
    try:
        _require(data.startswith(bytes(header)))  # with no stray bytes between its segments
        frame = _Frame(header, len(data))
        kept, end = frame.read(data, header)
        return markers.SOI + b"".join(map(bytes, kept)) + frame.written(kept) + data[end:]
    except (_Declined, BadImage):
        return None


class _Frame:
    """The coefficients of a picture, as its scans bring them."""

    def __init__(self, header: markers.JpegHeader, length: int) -> None:
        self._header, body = header, header.frame.body
        self._is_progressive = header.frame.marker in (_PROGRESSIVE, _ARITHMETIC_PROGRESSIVE)
        _require(self._is_progressive or header.frame.marker in (BASELINE, EXTENDED, _ARITHMETIC))
        # Of arithmetic coding, by each table's class and number. These are the standard's defaults.
        self._conditioning = dict.fromkeys(range(4), 0x10) | dict.fromkeys(range(0x10, 0x14), 5)
        _require(header.components in (1, 3) and len(body) == 6 + 3 * header.components)
        self._names = body[6::3]
        sampling = [divmod(byte, 16) for byte in body[7::3]] if header.components > 1 else [(1, 1)]
        self._sampling = np.array(sampling)
        _require(len(set(self._names)) == header.components and self._sampling.min() >= 1)
        _require(self._sampling.max() <= 4 and self._sampling.prod(1).sum() <= _MOST_BLOCKS)
        self._mcus = self._blocks_of(np.ones(2, np.int64))
        sides = self._sampling * self._mcus
        counts = sides.prod(1)
        # Nearly every block takes a bit, so memory is bounded.
        _require(counts.sum() <= 16 * length)
        self._layout = np.column_stack([counts.cumsum() - counts, sides[:, 0], self._sampling])
        self._coefficients = np.zeros(64 * counts.sum(), np.int16)
        self._nonzero = np.zeros(counts.sum(), np.int64)  # a bit for each of a block's AC values
        self._missing_bits = np.full((header.components, 64), -1)  # -1 before the first scan

    def _blocks_of(self, sampling: Ints) -> Ints:
        """Across and down, that cover the picture."""
        size = np.array([self._header.width, self._header.height])
        return np.asarray(-(-size * sampling // (8 * self._sampling.max(0))))

    def read(self, data: bytes, header: markers.JpegHeader) -> tuple[list[Segment], int]:
        """Returns the segments that the new file keeps, and where the old one's end marker is."""
        tables: dict[int, bytes] = {}
        kept, interval, scans, end = [], 0, 0, 0
        for segment, start, end in _segments(data, header):
            if segment.marker == SOS:
                _require((scans := scans + 1) <= _MOST_SCANS)
                stream = np.frombuffer(data, np.uint8, end - start, start)
                self._read_scan(segment.body, stream, tables, interval)
            elif segment.marker == DHT:
                tables |= markers.huffman_tables([segment.body])
                _require(not any(name & ~0x13 for name in tables))  # two classes of four
            elif segment.marker == _CONDITIONING:
                _require(len(segment.body) % 2 == 0)
                for name, value in struct.iter_unpack("BB", segment.body):
                    _require(not name & ~0x13 and (name & 0x10 or value & 15 <= value >> 4))
                    self._conditioning[name] = value
            elif segment.marker == DRI:
                _require(len(segment.body) == 2)
                interval = int.from_bytes(segment.body, "big")
            elif segment is not header.frame:
                # After a scan, a table or a note of the colour space would mean something else.
                _require(not scans and (segment.marker == DQT or segment.marker >= JFIF))
                kept.append(segment)
        # libjpeg smooths a picture whose coefficients are not complete.
        _require(not self._missing_bits.any())
        return kept, end

    def _read_scan(
        self, body: bytes, stream: Buffer, tables: dict[int, bytes], interval: int
    ) -> None:
        _require(body and len(body) == 4 + 2 * body[0])
        components = [self._names.find(name) for name in body[1:-3:2]]
        _require(components and min(components) >= 0 and components == sorted(set(components)))
        first, last, (high, low) = body[-3], body[-2], divmod(body[-1], 16)
        if self._is_progressive:
            _require(last == 0 if first == 0 else first <= last < 64 and len(components) == 1)
            _require(low <= 13 and high in (0, low + 1))
            _require(first == 0 or self._missing_bits[components[0], 0] >= 0)
        else:
            _require((first, last, high, low) == (0, 63, 0, 0))
        _require((self._missing_bits[components, first : last + 1] == (high or -1)).all())
        self._missing_bits[components, first : last + 1] = low

        layout, mcus = self._layout[components], self._mcus
        if len(components) == 1:
            mcus, layout[0, _ACROSS:] = self._blocks_of(self._sampling[components[0]]), 1
        band, arrays = np.array([first, last, high, low]), (self._coefficients, self._nonzero)
        if not self._header.huffman_coded:
            (blocks, owners), used = _in_order(layout, mcus), self._arithmetic_coding(body[2:-3:2])
            _require(arithmetic.read_scan(stream, blocks, owners, used, band, interval, *arrays))
            return
        coding = np.zeros((2 * len(components), _TABLE), np.uint8)  # DC and AC, of each
        for number, selectors in enumerate(body[2:-3:2]):
            names = (selectors >> 4, first == high == 0), (0x10 | selectors & 15, last > 0)
            for row, (name, is_used) in enumerate(names, 2 * number):
                _require(not is_used or name in tables)
                table = tables[name] if is_used else b""
                _require(not is_used or len(table) == 16 + sum(table[:16]))
                coding[row, : len(table)] = np.frombuffer(table, np.uint8)
        _require(
            _read_scan(stream, coding, layout, int(mcus[0]), int(mcus[1]), interval, band, *arrays)
        )

    def _arithmetic_coding(self, selectors: bytes) -> Ints:
        _require(not any(byte & ~0x33 for byte in selectors))
        numbers, given = [divmod(byte, 16) for byte in selectors], self._conditioning
        return np.array([(dc, ac, given[dc], given[0x10 | ac]) for dc, ac in numbers])

    def written(self, kept: list[Segment]) -> bytes:
        """The frame, its tables and its one scan."""
        counts, codes = np.zeros((2, 4, 256), np.int64)
        across, down = self._mcus.tolist()
        arrays = self._layout, across, down, self._coefficients, self._nonzero
        _require(_write_scan(*arrays, counts, codes, np.empty(0, np.uint8)) == 0)
        counts[::2, :12] += 1  # Tiling needs a code for every size of DC difference.
        tables = b""
        for number in range(2 if len(self._names) == 1 else 4):
            name = (number & 1) << 4 | number >> 1
            tables += bytes([name]) + _huffman_table(counts[number], codes[number]).tobytes()
        out = np.empty(int((counts * ((codes & 31) + 11)).sum()) // 8 + SLACK, np.uint8)
        stuffed = np.empty(2 * len(out), np.uint8)
        length = _stuff(stuffed, out, _write_scan(*arrays, counts, codes, out))
        has_wide_table = any(len(body) % 65 for marker, body in kept if marker == DQT)
        scan = [len(self._names)]
        for number, name in enumerate(self._names):
            scan += name, 0x11 if number else 0
        segments = [
            Segment(EXTENDED if has_wide_table else BASELINE, self._header.frame.body),
            Segment(DHT, tables),
            Segment(SOS, bytes([*scan, 0, 63, 0])),
        ]
        return b"".join(map(bytes, segments)) + stuffed[:length].tobytes()


def _in_order(layout: Ints, mcus: Ints) -> tuple[Ints, Ints]:
    """A row of blocks for each MCU, and the component of each column."""
    y, x = np.indices(mcus[::-1].tolist()).reshape(2, -1)
    blocks = [
        first + (y * down + row) * stride + x * across + column
        for first, stride, across, down in layout
        for row, column in np.ndindex(down, across)
    ]
    return np.column_stack(blocks), np.arange(len(layout)).repeat(layout[:, _ACROSS:].prod(1))


def _segments(data: bytes, header: markers.JpegHeader) -> Iterator[tuple[Segment, int, int]]:
    """Each, with the range of the scan data that follows it. The last is followed by the end."""
    segments, at = header.segments, header.scan_start
    while True:
        end = markers.end_of_scan(data, at) if segments[-1].marker == SOS else at
        for segment in segments:
            yield segment, at, end
        if data.startswith(markers.EOI, end):
            return
        _require(end + 4 <= len(data))
        mark, marker, length = struct.unpack_from(">BBH", data, end)
        _require(mark == 0xFF and length >= 2 and (at := end + 2 + length) <= len(data))
        segments = [Segment(marker, data[end + 4 : at])]


@kernel(array("int64"), array("int64", writable=True), on_demand=True)
def _huffman_table(counts: Ints, codes: Ints) -> Buffer:
    """Huffman's code for these counts, as a JPEG lists it. `codes` gets `code << 5 | length`."""
    symbols = np.flatnonzero(counts)
    lengths, least = np.full(len(symbols) + 1, _LONGEST_CODE + 1), 1
    while lengths.max() > _LONGEST_CODE:  # Rare symbols count for more, until no code is too long.
        weights, trees = np.zeros_like(lengths), np.arange(len(lengths))
        for number in range(len(symbols)):  # One more, of no weight, keeps the code of all ones.
            weights[number] = max(counts[symbols[number]], least)
        lengths[:], least = 0, 4 * least
        for _ in symbols:
            first = weights.argmin()
            weight, weights[first] = weights[first], _BAD
            second = weights.argmin()
            weights[second] += weight
            for number in range(len(trees)):
                if trees[number] == first or trees[number] == second:
                    trees[number], lengths[number] = second, lengths[number] + 1
    table, code, at = np.zeros(16 + len(symbols), np.uint8), 0, 16
    for length in range(1, _LONGEST_CODE + 1):
        for number in range(len(symbols)):
            if lengths[number] == length:
                table[length - 1] += 1
                table[at], codes[symbols[number]] = symbols[number], code << 5 | length
                code, at = code + 1, at + 1
        code <<= 1
    return table


@leaf
def _fill(lookup: Any, table: Buffer) -> bool:
    """By the next bits: the length of their short code, and its symbol. False if codes clash."""
    code, at = 0, 16
    for length in range(1, _LONGEST_CODE + 1):
        count, spare = signed(table[length - 1]), _SHORT - length
        if code + count >= 1 << length:
            return False
        for bits in range(count << spare if spare >= 0 else 0):
            lookup[(code << spare) + bits] = length << 8 | table[at + (bits >> spare)]
        code, at = code + count << 1, at + count
    return True


@simd.generated
def _lowest(bits: Register) -> Register:
    """The number of the lowest bit that is set, of which there is one."""
    return bits.trailing_zeros()


@simd.generated
def _size(magnitude: Register) -> Register:
    """The bits that it takes."""
    return magnitude.constant(64) - magnitude.apply("ctlz", magnitude.ir, ir.IntType(1)(0))


@leaf
def _symbol(lookup: Any, table: Buffer, data: Buffer, position: int) -> tuple[int, int]:
    """The next symbol, or -1, and the position after its code."""
    window = peek(data, position)
    entry = signed(lookup[np.uint64(leading(window, _SHORT))])
    if entry:
        return entry & 255, position + (entry >> 8)
    code, at = 0, 16
    for length in range(1, _LONGEST_CODE + 1):
        number, count = leading(window, length) - code, signed(table[length - 1])
        if number < count:
            return signed(table[at + number]), position + length
        code, at = code + count << 1, at + count
    return -1, position


@leaf
def _value(data: Buffer, position: int, size: int) -> int:
    bits = take(data, position, size)
    return bits - ((1 << size) - 1 & 2 * bits - (1 << size) >> 63)


@leaf
def _first_ac(
    lookup: Any, table: Buffer, data: Buffer, position: int, band: Ints, block: Any, nonzero: int
) -> tuple[int, int, int]:
    """Returns the position after the block, its nonzero values, and how many empty ones follow."""
    k = max(band[0], 1)
    while k <= band[1]:
        symbol, position = _symbol(lookup, table, data, position)
        run, size = symbol >> 4, symbol & 15
        if size == 0 and run < 15:
            is_allowed = run == 0 or band[0] > 0  # A sequential scan has no runs of empty blocks.
            empty = (1 << run) - 1 + take(data, position, run)
            return (position + run if is_allowed else _BAD), nonzero, empty
        k += run
        if symbol < 0 or k > band[1] or (size + band[3] > 10 and size):
            return _BAD, nonzero, 0
        block[np.uint64(k)] = _value(data, position, size) << band[3]
        position, nonzero, k = position + size, nonzero | signed(size > 0) << k, k + 1
    return position, nonzero, 0


@leaf
def _correct(data: Buffer, position: int, block: Any, which: int, low: int) -> int:
    """Read one more bit of each of these values, and return the position after them."""
    while which:
        k = np.uint64(_lowest(which))
        sign = signed(block[k]) >> 63
        block[k] += (leading(peek(data, position), 1) << low ^ sign) - sign
        position, which = position + 1, which & which - 1
    return position


@leaf
def _refined_ac(
    lookup: Any, table: Buffer, data: Buffer, position: int, band: Ints, block: Any, nonzero: int
) -> tuple[int, int, int]:
    """As `_first_ac`, for a scan that brings one more bit."""
    ahead = -1 << band[0] & ~(-2 << band[1])  # a bit for each value that is still to come
    while ahead:
        symbol, position = _symbol(lookup, table, data, position)
        run, size = symbol >> 4, symbol & 15
        if size == 0 and run < 15:
            empty = (1 << run) - 1 + take(data, position, run)
            return _correct(data, position + run, block, nonzero & ahead, band[3]), nonzero, empty
        zeros = ahead & ~nonzero
        for _ in range(run):
            zeros &= zeros - 1
        if symbol < 0 or size > 1 or zeros == 0 or band[3] > 9:
            return _BAD, nonzero, 0
        k, value = _lowest(zeros), _value(data, position, size) << band[3]
        position = _correct(data, position + size, block, nonzero & ahead & ~(-1 << k), band[3])
        block[np.uint64(k)], nonzero, ahead = value, nonzero | size << k, ahead & -2 << k
    return position, nonzero, 0


@leaf
def _block_at(component: Ints, mcu_y: int, mcu_x: int, number: int) -> int:
    y, x = divmod(number, component[_ACROSS]) if number else (0, 0)
    y, x = mcu_y * component[_DOWN] + y, mcu_x * component[_ACROSS] + x
    return signed(component[_FIRST] + y * component[_STRIDE] + x)


_BLOCKS = array("int16", writable=True), array("int64", writable=True)


@kernel(
    array("uint8"), array("uint8", 2), array("int64", 2), INT, INT, INT, array("int64"), *_BLOCKS,
    on_demand=True,
)  # fmt: skip
def _read_scan(
    stream: Buffer,
    coding: Buffer,
    layout: Ints,
    across: int,
    down: int,
    interval: int,
    band: Ints,
    coefficients: Coefficients,
    nonzero: Ints,
) -> bool:
    """Whether the stream holds exactly these MCUs. `band` is the end of the scan's header."""
    lookups = np.zeros((len(coding), 1 << _SHORT), np.int16)
    for number in range(len(coding)):
        if not _fill(lookups[number], coding[number]):
            return False
    data, dc = np.zeros(len(stream) + SLACK, np.uint8), np.zeros(len(layout), np.int64)
    return _read_mcus(
        stream, data, coding, lookups, layout, across, down, interval,
        (band[0], band[1], band[2], band[3]), dc, coefficients, nonzero,
    )  # fmt: skip


@leaf
def _read_mcus(
    stream: Buffer,
    data: Buffer,
    coding: Buffer,
    lookups: Any,
    layout: Ints,
    across: int,
    down: int,
    interval: int,
    band: Any,
    dc: Ints,
    coefficients: Coefficients,
    nonzero: Ints,
) -> bool:
    count, at = unstuff(data, 0, stream, 0, len(stream))
    position = empty = 0
    y, x = 0, -1
    for mcu in range(across * down):
        if interval and mcu and mcu % interval == 0:
            if position <= 8 * count - 8 or not is_restart(stream, at, mcu // interval):
                return False
            count, at = unstuff(data, 0, stream, at + 2, len(stream))
            position = empty = dc[:] = 0
        y, x = (y, x + 1) if x + 1 < across else (y + 1, 0)
        for c in range(len(layout)):
            lookup, table = lookups[2 * c + 1], coding[2 * c + 1]
            for number in range(layout[c, _ACROSS] * layout[c, _DOWN]):
                b = _block_at(layout[c], y, x, number)
                block = coefficients[64 * b : 64 * b + 64]
                if band[0] == 0 and band[2]:
                    block[0] |= take(data, position, 1) << band[3]
                    position += 1
                elif band[0] == 0:
                    size, position = _symbol(lookups[2 * c], coding[2 * c], data, position)
                    dc[c] += _value(data, position, size & 15)
                    if not 0 <= size < 12 or abs(dc[c] << band[3]) > 1024:
                        return False
                    block[0], position = dc[c] << band[3], position + size
                if band[1] and empty:
                    empty -= 1
                    which = nonzero[b] & -1 << band[0] & ~(-2 << band[1])
                    position = _correct(data, position, block, which, band[3])
                elif band[1] and band[2]:
                    found = _refined_ac(lookup, table, data, position, band, block, nonzero[b])
                    position, nonzero[b], empty = found
                elif band[1]:
                    found = _first_ac(lookup, table, data, position, band, block, nonzero[b])
                    position, nonzero[b], empty = found
                if position > 8 * count:
                    return False
    return position > 8 * count - 8 and at == len(stream)


@leaf
def _put(counts: Ints, codes: Ints, out: Buffer, position: int, run: int, value: int) -> int:
    """Count a value's symbol, or if there is an `out`, write it."""
    size = _size(abs(value))
    symbol = np.uint64(run << 4 | size)
    if len(out) == 0:
        counts[symbol] += 1
        return position | signed(size > 11)
    bits = codes[symbol] >> 5 << size | value + (value >> 63) & (1 << size) - 1
    return put(out, position, bits, (codes[symbol] & 31) + size)


_TABLES = array("int64", 2, writable=True)


@kernel(
    array("int64", 2), INT, INT, *_BLOCKS, _TABLES, _TABLES, array("uint8", writable=True),
    on_demand=True,
)  # fmt: skip
def _write_scan(
    layout: Ints,
    across: int,
    down: int,
    coefficients: Coefficients,
    nonzero: Ints,
    counts: Ints,
    codes: Ints,
    out: Buffer,
) -> int:
    """Returns the bytes written. An empty `out` only counts, and gives 1 for too large a value."""
    dc = np.zeros(len(layout), np.int64)
    return _write_mcus(layout, across, down, coefficients, nonzero, counts, codes, out, dc)


@leaf
def _write_mcus(
    layout: Ints,
    across: int,
    down: int,
    coefficients: Coefficients,
    nonzero: Ints,
    counts: Ints,
    codes: Ints,
    out: Buffer,
    dc: Ints,
) -> int:
    position = 0
    for y, x in np.ndindex(down, across):
        for c in range(len(layout)):
            table = 2 * min(c, 1)
            own_counts, own_codes = counts[table + 1], codes[table + 1]
            for number in range(layout[c, _ACROSS] * layout[c, _DOWN]):
                b = _block_at(layout[c], y, x, number)
                value, left, k = signed(coefficients[64 * b]), nonzero[b], 0
                position = _put(counts[table], codes[table], out, position, 0, value - dc[c])
                dc[c] = value
                while left:
                    run, k = _lowest(left) - k - 1, _lowest(left)
                    for _ in range(run >> 4):
                        position = _put(own_counts, own_codes, out, position, 15, 0)
                    value = signed(coefficients[np.uint64(64 * b + k)])
                    position = _put(own_counts, own_codes, out, position, run & 15, value)
                    left &= left - 1
                if k < 63:
                    position = _put(own_counts, own_codes, out, position, 0, 0)
    return put(out, position, -1, -position & 7) >> 3 if len(out) else position


@kernel(array("uint8", writable=True), array("uint8"), INT, on_demand=True)
def _stuff(out: Buffer, data: Buffer, count: int) -> int:
    return stuff(out, data, count)
