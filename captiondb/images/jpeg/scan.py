"""Checking a JPEG's scan from end to end, and noting where each MCU starts."""

from typing import Any, NamedTuple

import numpy as np

from captiondb.errors import BadImage
from captiondb.images.jpeg.bits import SLACK, Buffer, put, stuff, take, unstuff
from captiondb.images.jpeg.huffman import (
    BAD,
    JOIN_GROWTH,
    Numbers,
    Table,
    join,
    load_tables,
    skip_mcu,
)
from captiondb.images.jpeg.markers import EOI, Scan
from captiondb.runtime.native import INT, array, kernel, leaf

_SOUND, _CUT_SHORT, _DAMAGED = range(3)
_FIRST_RESTART = 0xD0


class Walk(NamedTuple):
    """The state of a decoder before each MCU, and after the last."""

    bits: Numbers  # from the start of the scan, stuffing included
    dc: Numbers  # the DC value of each component's previous block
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
def _is_stray(
    tables: Table, coding: Numbers, data: Buffer, position: int, end: int, dc: Numbers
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
        position = skip_mcu(tables, coding, data, position, end, dc)
    return (
        filler
        or position == BAD
        or take(data, position, end - position) + 1 != 1 << (end - position)
    )


@leaf
def _count_stuffing(bits: Numbers, data: Buffer) -> None:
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
    coding: Numbers,
    interval: int,
    bits: Numbers,
    dc: Numbers,
) -> tuple[int, int, Any]:
    mcus = len(bits) - 1
    # A code that only the completed DC tables have is damage here, and for `join` to use.
    tables, complete = load_tables(strict_header, coding), load_tables(header, coding)
    data = np.zeros(len(stream) + SLACK, np.uint8)
    runs = -(-mcus // interval) if interval else 0
    joined = np.empty(len(stream) + runs * JOIN_GROWTH + SLACK if runs else 0, np.uint8)
    values, shift, unused = np.zeros(3, np.int64), np.zeros(3, np.int64), np.zeros(3, np.int64)
    at = written = 0

    for run in range(max(runs, 1)):
        if run:
            while at + 2 < len(stream) and stream[at + 1] == 0xFF:  # fill bytes
                at += 1
            if at + 1 >= len(stream):
                return _CUT_SHORT, at, data[:0]
            if stream[at + 1] != _FIRST_RESTART + (run - 1) % 8:
                return _DAMAGED, at, data[:0]
            at += 2
        count, at = unstuff(data, stream, at, len(stream))
        for component in range(3):
            shift[component], values[component] = -values[component], 0
        position = bits[0] = 0
        for mcu in range(run * interval, min((run + 1) * interval, mcus) if runs else mcus):
            position = bits[mcu + 1] = skip_mcu(tables, coding, data, position, 8 * count, values)
            if position == BAD:
                return _CUT_SHORT if at + 1 >= len(stream) else _DAMAGED, at, data[:0]
            for component in range(3):
                dc[mcu + 1, component] = values[component]
        if position <= 8 * count - 8 and not _is_stray(
            tables, coding, data, position, 8 * count, unused
        ):
            return _DAMAGED, at, data[:0]
        if runs and written != BAD:
            written = join(complete, coding, joined, written, data, 0, position, shift)

    if not runs:
        _count_stuffing(bits, data)
    if not runs or written == BAD:
        return _SOUND, at, data[:0]
    count = put(joined, written, -1, -written & 7) >> 3
    out = np.empty(2 * count + SLACK, np.uint8)
    return _SOUND, at, out[: stuff(out, 0, joined, count)]
