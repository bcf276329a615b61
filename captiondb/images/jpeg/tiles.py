"""The tile index: built once from a JPEG, so that a decoder can start in the middle of it.

Huffman decoding cannot skip ahead unless it knows the bit at which an MCU starts and the DC values
before it. The index notes both every few MCUs. Its layout is in docs/format.md.
"""

from typing import NamedTuple

import numpy as np

from captiondb.images.jpeg import markers
from captiondb.images.jpeg.bits import Buffer
from captiondb.images.jpeg.huffman import BLOCKS, Coding
from captiondb.images.jpeg.scan import Walk, walk
from captiondb.runtime.native import INT, Ints, array, helper, kernel, leaf, little_endian

# The index starts with these 32-bit numbers, and then the coding: three for each of 3 components.
HEIGHT, WIDTH, MCU_HEIGHT, MCU_WIDTH, STEP, SCAN_AT, _HEADER, SIZE_AT, _COMPONENTS = range(9)
_CODING = 9
_FIELDS = _CODING + 9
# A tile's entry: its length in bits, then each component's DC value at its end.
_ENTRY = 6
_LENGTH_BITS, _DC_BITS = 15, 11
_DC_BIAS = 1 << _DC_BITS - 1

_MOST_BLOCKS = 10  # in an MCU
INDEX_SHARE = 0.045  # of the image's bytes; narrower tiles decode less and cost more space
_NARROWEST = 16  # pixels


class Tiled(NamedTuple):
    """A JPEG and its index, which are stored end to end."""

    jpeg: bytes
    tile_index: bytes
    first_mcu: bytes  # as a JPEG of its own, with the header that the index holds


class TileIndex(NamedTuple):
    """An index as a kernel has read it."""

    fields: Ints
    coding: Coding
    header: Buffer
    stream: Buffer  # the JPEG's scan
    entries: Buffer
    starts: Ints  # the bit of the scan where each tile starts, and where the last one ends


def tile(data: bytes, header: markers.JpegHeader) -> Tiled | None:
    """A JPEG with the same coefficients and its index, or None for a kind that has no tiles.

    The JPEG is `data` itself, unless that has restart markers. Damage raises `BadImage`.
    """
    scan = header.scan
    if scan is None or sum(row[BLOCKS] for row in scan.coding) > _MOST_BLOCKS:
        return None
    rows, columns = -(-header.height // scan.mcu_height), -(-header.width // scan.mcu_width)
    found = walk(data, header.scan_start, scan, rows * columns)
    if scan.restart_interval:
        if found.joined is None:
            return None
        # Metadata is kept. Tables and frame come from the header that the joined scan needs.
        notes = [bytes(segment) for segment in header.segments if segment.marker >= markers.JFIF]
        needed = [
            bytes(s) for s in markers.read_header(scan.header).segments if s.marker < markers.JFIF
        ]
        data = b"".join([markers.SOI, *notes, *needed, found.joined.tobytes(), markers.EOI])
        return tile(data, markers.read_header(data))

    per_row = max(1, int(INDEX_SHARE * len(data) / _ENTRY / rows))
    step = max(-(-columns // per_row), _NARROWEST // scan.mcu_width)
    while step and (entries := _entries(found, rows, columns, step)) is None:
        step //= 2
    if entries is None:
        return None
    fields = [header.height, header.width, scan.mcu_height, scan.mcu_width, step]
    fields += [header.scan_start, len(scan.header), scan.size_at, len(scan.coding)]
    fields += [number for row in scan.coding for number in row]
    fields += [0] * (_FIELDS - len(fields))
    index = np.array(fields, "<u4").tobytes() + scan.header + entries
    return Tiled(data, index, _first_mcu(data, header.scan_start, scan, found))


def _first_mcu(data: bytes, start: int, scan: markers.Scan, found: Walk) -> bytes:
    end = start + (int(found.bits[1]) + 7) // 8
    end += data[end - 1] == 0xFF  # its stuffed zero
    one_pixel = scan.header[: scan.size_at] + b"\0\1\0\1" + scan.header[scan.size_at + 4 :]
    return one_pixel + data[start:end] + markers.EOI


def _entries(found: Walk, rows: int, columns: int, step: int) -> bytes | None:
    """None if a number does not fit its field."""
    entries = np.empty(rows * -(-columns // step) * _ENTRY, np.uint8)
    return entries.tobytes() if _fill(found.bits, found.dc, columns, step, entries) else None


@kernel(array("int64"), array("int64", 2), INT, INT, array("uint8", writable=True))
def _fill(bits: Ints, dc: Ints, columns: int, step: int, entries: Buffer) -> bool:
    start = 0
    for at in range(0, len(entries), _ENTRY):
        end = min(start + step, start - start % columns + columns)
        entry = bits[end] - (bits[start] if start else 0)
        if entry >> _LENGTH_BITS:
            return False
        for component in range(3):
            value = dc[end, component] + _DC_BIAS
            if value >> _DC_BITS:
                return False
            entry |= value << _LENGTH_BITS + _DC_BITS * component
        for byte in range(_ENTRY):
            entries[at + byte] = entry >> 8 * byte & 0xFF
        start = end
    return True


@leaf
def dc_before(entries: Buffer, number: int, component: int) -> int:
    """The DC value from which the tile of this number goes on."""
    if number == 0:
        return 0
    entry = little_endian(entries, (number - 1) * _ENTRY, _ENTRY)
    return (entry >> _LENGTH_BITS + _DC_BITS * component & 2 * _DC_BIAS - 1) - _DC_BIAS


@leaf
def require(condition: bool) -> None:
    if not condition:
        raise ValueError("its tile index is malformed")


@helper
def read_index(data: Buffer, index_length: int) -> TileIndex:
    """Raises `ValueError` unless its parts agree in size, and every tile lies in the scan."""
    require(4 * _FIELDS <= index_length <= len(data))
    index = data[len(data) - index_length :]
    fields = np.empty(_FIELDS, np.int64)
    for i in range(_FIELDS):
        fields[i] = little_endian(index, 4 * i, 4)
        require(i > STEP or 0 < fields[i] < 1 << 16)
    split = 4 * _FIELDS + fields[_HEADER]
    require(1 <= fields[_COMPONENTS] <= 3 and split <= index_length)
    coding = fields[_CODING:].reshape(3, 3)[: fields[_COMPONENTS]]
    stream, entries = data[fields[SCAN_AT] : len(data) - index_length], index[split:]
    rows = -(-fields[HEIGHT] // fields[MCU_HEIGHT])
    mcus = -(-fields[WIDTH] // fields[MCU_WIDTH])
    count = rows * -(-mcus // fields[STEP])
    # Even an empty block takes two bits, so a small file cannot ask for much memory.
    require(len(entries) == count * _ENTRY and rows * mcus <= 4 * len(stream))
    starts, position = np.empty(count + 1, np.int64), 0
    for number in range(count):
        starts[number] = position
        position += little_endian(entries, number * _ENTRY, 2) & (1 << _LENGTH_BITS) - 1
    starts[count] = position
    require(position >> 3 < len(stream))
    return TileIndex(fields, coding, index[4 * _FIELDS : split], stream, entries, starts)
