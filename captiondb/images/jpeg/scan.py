"""Checking a JPEG's scan from end to end, noting where each MCU starts, and removing restarts.

A block's DC value is coded as the difference from the block before, and a restart sets that to 0.
So the runs between restarts join into one, once the first differences of each are coded anew.
"""

from typing import Any, NamedTuple

import numpy as np

from captiondb.errors import BadImage
from captiondb.images.jpeg import huffman
from captiondb.images.jpeg.bits import (
    SLACK,
    Buffer,
    append,
    is_restart,
    peek,
    put,
    stuff,
    take,
    unstuff,
)
from captiondb.images.jpeg.huffman import BLOCKS, DC_TABLE, END_OF_BLOCK, INVALID, Coding, Entries
from captiondb.images.jpeg.markers import EOI, Scan
from captiondb.runtime.native import INT, Ints, array, kernel, leaf

_VALID, _CUT_SHORT, _DAMAGED = range(3)
_BAD = 1 << 60  # the position after something that cannot be decoded: past the end of any data
_JOIN_GROWTH = 3 * 4  # bytes by which new differences can lengthen a run


class Walk(NamedTuple):
    """The state of a decoder before each MCU, and after the last."""

    bits: Ints  # from the start of the scan, stuffing included
    dc: Ints  # the DC value of each component's previous block
    joined: Buffer | None  # a scan with restart markers, coded again without them


def walk(data: bytes, start: int, scan: Scan, mcus: int) -> Walk:
    """Raises `BadImage` unless the scan holds exactly `mcus` MCUs.

    `bits` and `dc` mean nothing where there are restart markers: walk `joined` for them.
    """
    if mcus > 4 * len(data):  # Even an empty block takes two bits.
        raise BadImage("truncated JPEG: it holds less data than its size needs")
    bits, dc = np.empty(mcus + 1, np.int64), np.zeros((mcus + 1, 3), np.int64)
    header, coding = np.frombuffer(scan.header, np.uint8), np.array(scan.coding, np.int64)
    stream = np.frombuffer(data, np.uint8, offset=start)
    strict = np.frombuffer(scan.strict_header, np.uint8)
    verdict, end, joined = _walk(stream, header, strict, coding, scan.restart_interval, bits, dc)
    if verdict == _DAMAGED:
        raise BadImage("damaged JPEG: its picture data is corrupt")
    if verdict == _CUT_SHORT or data.find(EOI, start + end) < 0:
        raise BadImage("truncated JPEG: it ends before the picture does")
    return Walk(bits, dc, joined if len(joined) else None)


@leaf
def _entry(entries: Entries, table: int, window: int) -> int:
    entry = huffman.first_entry(entries, table, window)
    is_long = huffman.length_of(entry) == huffman.LONG_CODE
    return huffman.second_entry(entries, entry, window) if is_long else entry


@leaf
def _skip_mcu(
    entries: Entries, tables: Ints, coding: Coding, data: Buffer, position: int, end: int, dc: Ints
) -> int:
    """The position after one MCU, or `_BAD`. Each component's last DC value is kept in `dc`."""
    for component in range(len(coding)):
        for _ in range(coding[component, BLOCKS]):
            window = peek(data, position)
            entry = _entry(entries, tables[component, 0], window)
            dc[component] += huffman.value_of(entry, window)
            position += huffman.length_of(entry)
            table, count = tables[component, 1], 1
            while count < 64 and entry != INVALID:
                entry = _entry(entries, table, peek(data, position))
                position += huffman.length_of(entry)
                if huffman.run_of(entry) == END_OF_BLOCK:
                    break
                count += huffman.run_of(entry) + 1
            if entry == INVALID or count > 64 or position > end:
                return _BAD
    return position


@leaf
def _put_dc(header: Buffer, table_at: int, out: Buffer, position: int, difference: int) -> int:
    size = 0
    while abs(difference) >> size:
        size += 1
    code, length = huffman.dc_code(header, table_at, size)
    if size >= huffman.DC_SIZES or length == 0:
        return _BAD
    magnitude = (difference - (difference < 0)) & (1 << size) - 1
    return put(out, position, code << size | magnitude, length + size)


@leaf
def _join(
    entries: Entries,
    tables: Ints,
    coding: Coding,
    header: Buffer,
    out: Buffer,
    position: int,
    data: Buffer,
    end: int,
    dc: Ints,
) -> int:
    """Append a valid run of MCUs that follows the DC values `dc`, which it uses up.

    Returns the next position in `out`, or `_BAD`.
    """
    start = 0
    for component in range(len(coding)):
        window = peek(data, start)
        entry = _entry(entries, tables[component, 0], window)
        difference = huffman.value_of(entry, window) - dc[component]
        position = _put_dc(header, coding[component, DC_TABLE], out, position, difference)
        if position == _BAD:
            return _BAD
        own, after = slice(component, component + 1), end
        if component < len(coding) - 1:
            after = _skip_mcu(entries, tables[own], coding[own], data, start, end, dc[own])
        position = append(out, position, data, start + huffman.length_of(entry), after)
        start = after
    return position


@leaf
def _is_stray(
    entries: Entries, tables: Ints, coding: Coding, data: Buffer, position: int, end: int, dc: Ints
) -> bool:
    """Whether what follows the last MCU is harmless, as some encoders leave it.

    Damage can swallow MCUs, and then what follows is the real end of the picture: it starts where
    padding should be, or it decodes as whole MCUs and then padding.
    """
    spare = -position & 7
    if take(data, position, spare) not in (0, (1 << spare) - 1):
        return False
    filler = True
    for at in range((position + 7) >> 3, end >> 3):
        filler &= data[at] == 0
    while position <= end - 8:
        position = _skip_mcu(entries, tables, coding, data, position, end, dc)
    return (
        filler
        or position == _BAD
        or take(data, position, end - position) + 1 != 1 << (end - position)
    )


@leaf
def _count_stuffing(bits: Ints, data: Buffer) -> None:
    """Turn positions in unstuffed `data` into positions in the file."""
    stuffing = at = 0
    for mcu in range(len(bits)):
        while at < bits[mcu] >> 3:
            stuffing += int(data[at] == 0xFF)
            at += 1
        bits[mcu] += 8 * stuffing


@kernel(
    array("uint8"),
    array("uint8"),
    array("uint8"),
    array("int64", 2),
    INT,
    array("int64", writable=True),
    array("int64", 2, writable=True),
)
def _walk(
    stream: Buffer,
    header: Buffer,
    strict_header: Buffer,
    coding: Coding,
    interval: int,
    bits: Ints,
    dc: Ints,
) -> tuple[int, int, Any]:
    mcus = len(bits) - 1
    # A code that only the completed DC tables have is damage here, and for `_join` to use.
    entries = np.empty(huffman.ENTRIES, np.int32)
    tables = huffman.load_tables(strict_header, coding, entries)
    data = np.zeros(len(stream) + SLACK, np.uint8)
    runs = -(-mcus // interval) if interval else 0
    joined = np.empty(len(stream) + runs * _JOIN_GROWTH + SLACK if runs else 0, np.uint8)
    values, before = np.zeros(3, np.int64), np.zeros(3, np.int64)
    unused = np.zeros(3, np.int64)
    at = written = 0

    for run in range(max(runs, 1)):
        if run:
            while at + 2 < len(stream) and stream[at + 1] == 0xFF:  # fill bytes
                at += 1
            if at + 1 >= len(stream):
                return _CUT_SHORT, at, data[:0]
            if not is_restart(stream, at, run):
                return _DAMAGED, at, data[:0]
            at += 2
        count, at = unstuff(data, 0, stream, at, len(stream))
        for component in range(3):
            before[component], values[component] = values[component], 0
        position = bits[0] = 0
        for mcu in range(run * interval, min((run + 1) * interval, mcus) if runs else mcus):
            position = bits[mcu + 1] = _skip_mcu(
                entries, tables, coding, data, position, 8 * count, values
            )
            if position == _BAD:
                return _CUT_SHORT if at + 1 >= len(stream) else _DAMAGED, at, data[:0]
            for component in range(3):
                dc[mcu + 1, component] = values[component]
        if position <= 8 * count - 8 and not _is_stray(
            entries, tables, coding, data, position, 8 * count, unused
        ):
            return _DAMAGED, at, data[:0]
        if runs and written != _BAD:
            written = _join(
                entries, tables, coding, header, joined, written, data, position, before
            )

    if not runs:
        _count_stuffing(bits, data)
    if not runs or written == _BAD:
        return _VALID, at, data[:0]
    count = put(joined, written, -1, -written & 7) >> 3
    out = np.empty(2 * count + SLACK, np.uint8)
    return _VALID, at, out[: stuff(out, joined, count)]
