"""The tile index: built once from a JPEG, and used to cut a smaller JPEG out of it.

Huffman decoding cannot skip ahead unless it knows the bit at which an MCU starts and the DC values
before it. The index notes both every few MCUs. Its layout is in docs/format.md.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from captiondb.errors import BadImage
from captiondb.images.encoded import Encoded
from captiondb.images.jpeg import markers
from captiondb.images.jpeg.bits import SLACK, Buffer, put, stuff, unstuff
from captiondb.images.jpeg.huffman import BAD, BLOCKS, JOIN_GROWTH, MAX_BLOCKS, join, load_tables
from captiondb.images.jpeg.scan import Walk, walk
from captiondb.runtime.native import INT, array, helper, kernel, leaf

# The index starts with these 32-bit numbers, and then the coding: three for each of 3 components.
_HEIGHT, _WIDTH, _MCU_HEIGHT, _MCU_WIDTH, _STEP, _SCAN_AT, _HEADER, _SIZE_AT, _COMPONENTS = range(9)
_CODING = 9
_FIELDS = _CODING + 9
# A tile's entry: its length in bits, then each component's DC value at its end.
_ENTRY = 6
_LENGTH_BITS, _DC_BITS = 15, 11
_DC_BIAS = 1 << _DC_BITS - 1

_INDEX_SHARE = 0.045  # of the image's bytes; narrower tiles decode less and cost more space
_NARROWEST = 16  # pixels


def tile(data: bytes, header: markers.JpegHeader) -> tuple[bytes, bytes] | None:
    """A JPEG with the same coefficients and its index, or None for a kind that has no tiles.

    The JPEG is `data` itself, unless that has restart markers. Damage raises `BadImage`.
    """
    scan = markers.describe_scan(header)
    if scan is None or sum(row[BLOCKS] for row in scan.coding) > MAX_BLOCKS:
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

    per_row = max(1, int(_INDEX_SHARE * len(data) / _ENTRY / rows))
    step = max(-(-columns // per_row), _NARROWEST // scan.mcu_width)
    while step and (entries := _entries(found, rows, columns, step)) is None:
        step //= 2
    if entries is None:
        return None
    fields = [header.height, header.width, scan.mcu_height, scan.mcu_width, step]
    fields += [header.scan_start, len(scan.header), scan.size_at, len(scan.coding)]
    fields += [number for row in scan.coding for number in row]
    fields += [0] * (_FIELDS - len(fields))
    return data, np.array(fields, "<u4").tobytes() + scan.header + entries


def cut(image: Encoded, box: Sequence[int], shrink: int) -> tuple[Buffer, int, int, int, int]:
    """A JPEG of the tiles that hold a box, with its top, left, height and width in the image.

    `box` is top, bottom, left, right. Decoded at 1 / `shrink`, it has the pixels that it has in the
    whole image.
    """
    top, bottom, left, right = box
    data = np.frombuffer(image.data, np.uint8)
    try:
        return cut_box(data, image.form.tiles, top, bottom, left, right, shrink)
    except ValueError as error:
        raise BadImage(str(error)) from None


def _entries(found: Walk, rows: int, columns: int, step: int) -> bytes | None:
    """None if a number does not fit its field."""
    ends = np.minimum(np.arange(step, columns + step, step), columns)
    ends = (np.arange(rows)[:, None] * columns + ends).ravel()
    lengths, dc = np.diff(found.bits[ends], prepend=0), found.dc[ends] + _DC_BIAS
    if (lengths >> _LENGTH_BITS).any() or (dc >> _DC_BITS).any():
        return None
    entries = lengths | dc @ (1 << _LENGTH_BITS + _DC_BITS * np.arange(3))
    return bytes(entries.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_ENTRY].tobytes())


@leaf
def _number(data: Buffer, at: int, size: int) -> int:
    value = 0
    for i in range(size):
        value |= int(data[at + i]) << 8 * i
    return value


@leaf
def _length(entries: Buffer, number: int) -> int:
    return _number(entries, number * _ENTRY, 2) & (1 << _LENGTH_BITS) - 1


@leaf
def _dc_before(entries: Buffer, number: int, component: int) -> int:
    if number == 0:
        return 0
    entry = _number(entries, (number - 1) * _ENTRY, _ENTRY)
    return (entry >> _LENGTH_BITS + _DC_BITS * component & 2 * _DC_BIAS - 1) - _DC_BIAS


@helper
def _require(condition: Any) -> None:
    if not condition:
        raise ValueError("its tile index is malformed")


@helper
def _read_index(index: Buffer) -> tuple[Any, Any, Any, Any]:
    """The fields, coding, header and entries, checked as far as memory safety needs."""
    _require(len(index) >= 4 * _FIELDS)
    fields = np.empty(_FIELDS, np.int64)
    for i in range(_FIELDS):
        fields[i] = _number(index, 4 * i, 4)
    for i in (_HEIGHT, _WIDTH, _MCU_HEIGHT, _MCU_WIDTH, _STEP):
        _require(0 < fields[i] < 1 << 16)
    _require(1 <= fields[_COMPONENTS] <= 3)
    _require(fields[_SIZE_AT] + 4 <= fields[_HEADER] <= len(index) - 4 * _FIELDS)
    coding = fields[_CODING:].reshape(3, 3)[: fields[_COMPONENTS]]
    for component in range(len(coding)):
        _require(coding[component, BLOCKS] <= MAX_BLOCKS)
    split = 4 * _FIELDS + fields[_HEADER]
    return fields, coding, index[4 * _FIELDS : split], index[split:]


@kernel(array("uint8"), INT, INT, INT, INT, INT, INT)
def cut_box(
    data: Buffer, index_length: int, top: int, bottom: int, left: int, right: int, shrink: int
) -> tuple[Any, int, int, int, int]:
    """`cut`, for other kernels."""
    _require(0 < index_length <= len(data))
    fields, coding, header, entries = _read_index(data[len(data) - index_length :])
    stream = data[fields[_SCAN_AT] : len(data) - index_length]
    height, width = fields[_HEIGHT], fields[_WIDTH]
    tile_height, tile_width = fields[_MCU_HEIGHT], fields[_MCU_WIDTH] * fields[_STEP]
    rows, columns = -(-height // tile_height), -(-width // tile_width)
    _require(len(entries) == rows * columns * _ENTRY)
    _require(0 <= top < bottom <= height and 0 <= left < right <= width and shrink > 0)

    if tile_height > 8:  # Chroma upsampling reads one pixel past the box.
        top, bottom = max(top - shrink, 0), min(bottom + shrink, height)
    if fields[_MCU_WIDTH] > 8:  # It also changes method on an image under five pixels wide.
        left, right = max(min(left - shrink, width - 5 * shrink), 0), min(right + shrink, width)
    row0, row1 = top // tile_height, -(-bottom // tile_height)
    column0, column1 = left // tile_width, -(-right // tile_width)

    runs = np.empty((row1 - row0, 2), np.int64)
    position = number = longest = total = 0
    for row in range(row0, row1):
        for side, column in enumerate((column0, column1)):
            while number < row * columns + column:
                position, number = position + _length(entries, number), number + 1
            runs[row - row0, side] = position
        size = (position - runs[row - row0, 0]) // 8 + 2
        longest, total = max(longest, size), total + size + JOIN_GROWTH
    _require(position >> 3 < len(stream))

    tables = load_tables(header, coding)
    run, joined = np.zeros(longest + SLACK, np.uint8), np.empty(total + SLACK, np.uint8)
    shift, written = np.empty(3, np.int64), 0
    for row in range(row0, row1):
        start, end = runs[row - row0, 0], runs[row - row0, 1]
        count, _ = unstuff(run, stream, start >> 3, end >> 3)
        run[count] = stream[end >> 3]
        first = row * columns + column0
        previous = (row - 1) * columns + column1 if row > row0 else 0
        for i in range(3):
            shift[i] = _dc_before(entries, first, i) - _dc_before(entries, previous, i)
        written = join(
            tables, coding, joined, written, run, start & 7, 8 * count + (end & 7), shift
        )
        _require(written != BAD)
    count = put(joined, written, -1, -written & 7) >> 3

    top, left = row0 * tile_height, column0 * tile_width
    height, width = min(row1 * tile_height, height) - top, min(column1 * tile_width, width) - left
    out = np.empty(len(header) + 2 * count + SLACK, np.uint8)
    for i in range(len(header)):
        out[i] = header[i]
    for i, byte in enumerate((height >> 8, height & 0xFF, width >> 8, width & 0xFF)):
        out[fields[_SIZE_AT] + i] = byte
    end = stuff(out, len(header), joined, count)
    out[end], out[end + 1] = 0xFF, 0xD9
    return out[: end + 2], top, left, height, width
