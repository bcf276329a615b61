"""A PNG's samples as they are stored, with no conversion, and only as far as they are needed."""

import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from captiondb.errors import BadImage
from captiondb.images.encoded import Bytes, Pixels
from captiondb.runtime.native import INT, array, kernel, leaf, signed

_HEADER = struct.Struct(">16xIIBBxxB")  # width, height, depth, kind of colour, interlacing
_CHUNK = struct.Struct(">I4s")
_GREY, _PALETTE = 0, 3
_CHANNELS = {_GREY: 1, 2: 3, _PALETTE: 1, 4: 2, 6: 4}
_SUB, _UP, _AVERAGE, _PAETH = 1, 2, 3, 4


def top_left(file: Bytes, size: tuple[int, int], height: int, width: int) -> NDArray[Any] | None:
    """So many rows and columns of a PNG of this size, channels last. A palette gives its indices.

    None for the kinds that are left to Pillow: interlaced ones, and grey of 2 or 4 bits.
    """
    try:
        columns, rows, depth, colours, is_interlaced = _HEADER.unpack_from(file)
        if is_interlaced or (colours == _GREY and depth in (2, 4)):
            return None
        bits = depth * _CHANNELS[colours]  # of a pixel
        if (rows, columns) != size or depth not in (1, 2, 4, 8, 16):
            raise ValueError("its header is not the one that was packed")
        stride, used = 1 + -(-columns * bits // 8), -(-width * bits // 8)
        data = zlib.decompressobj().decompress(_pixel_data(file), height * stride)
        filtered = np.frombuffer(data, np.uint8).reshape(height, stride)
    except (struct.error, zlib.error, KeyError, ValueError) as error:
        raise BadImage(f"damaged PNG: {error}") from None
    values = _unfiltered(filtered, min(used, stride - 1), -(-bits // 8))
    if depth < 8:
        shifts = np.arange(8 - depth, -1, -depth, dtype=np.uint8)
        table = np.arange(256, dtype=np.uint8)[:, None] >> shifts & np.uint8(2**depth - 1)
        return table.take(values, 0).reshape(height, -1, 1)[:, :width]
    return values.view(">u2" if depth == 16 else np.uint8).reshape(height, width, -1)


def _pixel_data(file: Bytes) -> bytes:
    parts: list[Bytes] = []
    at = 8
    while (chunk := _CHUNK.unpack_from(file, at))[1] == b"IDAT" or not parts:
        if chunk[1] == b"IDAT":
            parts.append(file[at + 8 : at + 8 + chunk[0]])
        if (at := at + 12 + chunk[0]) > len(file) - _CHUNK.size:
            break
    return b"".join(parts)


@kernel(array("uint8", 2), INT, INT, on_demand=True)
def _unfiltered(filtered: Pixels, length: int, step: int) -> Pixels:
    """The first `length` bytes of each row. `step` is the bytes of a pixel."""
    result = np.empty((len(filtered), length), np.uint8)
    above = np.zeros(length, np.uint8)
    for y in range(len(filtered)):
        kind, given, row = filtered[y, 0], filtered[y, 1:], result[y]
        if kind == _UP:
            for x in range(length):
                row[x] = given[x] + above[x]
        elif kind in (_SUB, _AVERAGE, _PAETH):
            for channel in range(step):
                _predict(kind, given, above, row, channel, step)
        else:
            for x in range(length):
                row[x] = given[x]
        above = row
    return result


@leaf
def _predict(kind: int, given: Pixels, above: Pixels, row: Pixels, first: int, step: int) -> None:
    left = corner = 0
    for at in range(first, len(row), step):
        x = np.uint64(at)
        up = signed(above[x])
        if kind == _AVERAGE:
            left = (left + up) >> 1
        elif kind == _PAETH and up != corner:  # In a mask they are nearly always equal.
            to_left, to_up = abs(up - corner), abs(left - corner)
            to_corner = abs(left + up - 2 * corner)
            if to_left > to_up or to_left > to_corner:
                left = up if to_up <= to_corner else corner
        left, corner = (left + signed(given[x])) & 255, up
        row[x] = left


def compile_png() -> None:
    """Make the kernel ready, so that workers do not each have to."""
    _unfiltered(np.empty((0, 1), np.uint8), 0, 1)
