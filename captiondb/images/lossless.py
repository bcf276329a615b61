"""Lossless pictures in tiles that decode alone, which stand in for PNGs. See docs/format.md.

A PNG is one stream, so a crop must inflate and unfilter all that lies above it, a byte at a time.
Here each tile is a Zstandard frame, and its filter is undone with vector instructions.
"""

import ctypes
import struct
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
import zstandard
from llvmlite import binding
from numba import types

from captiondb.errors import BadImage
from captiondb.images.encoded import Bytes, Encoded, Pixels
from captiondb.runtime import simd
from captiondb.runtime.native import INT, array, helper, kernel, leaf, signed
from captiondb.runtime.simd import HALF, VECTOR, Memory, Register

_SIDE = 96  # of a tile. It is a whole number of vectors.
_HEADER = struct.Struct("<II")  # the channels of the PNG, and the length of its other chunks
_ENDS_AT = _HEADER.size


def tiled(pixels: Pixels, channels: int = 3, chunks: bytes = b"") -> bytes:
    """RGB pixels as they are stored. `channels` and `chunks` are those of their PNG."""
    height, width, _ = pixels.shape
    compress = zstandard.ZstdCompressor(level=1).compress
    pixels = np.ascontiguousarray(pixels)
    frames = [
        compress(_differences(pixels, top, left).data)
        for top in range(0, height, _SIDE)
        for left in range(0, width, _SIDE)
    ]
    ends = np.cumsum(list(map(len, frames))).astype("<u4")
    return b"".join([_HEADER.pack(channels, len(chunks)), ends.tobytes(), *frames, chunks])


@kernel(array("uint8", 3), INT, INT, on_demand=True)
def _differences(pixels: Pixels, top: int, left: int) -> Pixels:
    """One tile: the planes G, R - G and B - G, each less its neighbours to the left and above."""
    rows, columns = min(_SIDE, pixels.shape[0] - top), min(_SIDE, pixels.shape[1] - left)
    planes = np.zeros((3, rows + 1, _SIDE + 1), np.uint8)
    for y in range(rows):
        line = pixels[top + y, left:].reshape(-1)
        green, red, blue = planes[0, y + 1, 1:], planes[1, y + 1, 1:], planes[2, y + 1, 1:]
        for x in range(columns):
            green[x] = line[3 * x + 1]
            red[x], blue[x] = line[3 * x] - line[3 * x + 1], line[3 * x + 2] - line[3 * x + 1]
    result = np.zeros((3, rows, _padded(columns)), np.uint8)
    for plane in range(3):
        for y in range(rows):
            above, own, out = planes[plane, y], planes[plane, y + 1], result[plane, y]
            for x in range(columns):
                out[x] = own[x + 1] - own[x] - above[x + 1] + above[x]
    return result.reshape(-1)


def png_details(data: Bytes) -> tuple[int, Bytes]:
    """The `channels` and `chunks` that `tiled` was given."""
    with suppress(struct.error):
        channels, length = _HEADER.unpack_from(data)
        if channels in (1, 3, 4) and length < len(data):
            return channels, data[len(data) - length :]
    raise BadImage("damaged tiles: their header is malformed")


def top_left(image: Encoded, height: int, width: int) -> Pixels:
    """So many rows and columns, as planes of red, green and blue."""
    data = np.frombuffer(image.data, np.uint8)
    try:
        return _top_left(data, *image.format.stored_size, height, width)[:, :, :width]
    except ValueError as error:
        raise BadImage(f"damaged tiles: {error}") from None


@kernel(array("uint8"), INT, INT, INT, INT)
def _top_left(data: Pixels, all_rows: int, all_columns: int, height: int, width: int) -> Pixels:
    return decode_planes(data, (all_rows, all_columns), (0, height, 0, width))[0]


def _python_decompress(out: int, room: int, frame: int, length: int) -> int:
    with suppress(zstandard.ZstdError):
        data = ctypes.string_at(frame, length)
        if zstandard.frame_content_size(data) == room:
            ctypes.memmove(out, zstandard.decompress(data), room)
            return room
    return 0


def _find_decompress() -> Any:
    """The C function in one of zstandard's extension modules.

    The package does not promise to export it. Without it, each tile takes the GIL.
    """
    with suppress(OSError, AttributeError):
        return ctypes.CDLL(find_spec("zstandard._cffi").origin).ZSTD_decompress  # type: ignore[union-attr]
    return ctypes.CFUNCTYPE(*[ctypes.c_size_t] * 5)(_python_decompress)


# Cached kernels link to this name as they load, which is never before this module is imported.
_DECOMPRESS = _find_decompress()
binding.add_symbol("captiondb_unzstd", ctypes.cast(_DECOMPRESS, ctypes.c_void_p).value)
_decompress = types.ExternalFunction("captiondb_unzstd", INT(types.intp, INT, types.intp, INT))


@leaf
def _padded(columns: int) -> int:
    return -(-columns // VECTOR) * VECTOR


@simd.generated
def _end_of(data: Memory, tile: Register) -> Register:
    return data.number(tile * 4 + _ENDS_AT, simd.I32)


@simd.generated
def _add_up_row(
    out: Memory,
    to: Register,
    gap: Register,
    tile: Memory,
    at: Register,
    tile_gap: Register,
    sums: Memory,
    vectors: Register,
) -> None:
    """One row of a tile's three planes, which lie `tile_gap` apart there, and `gap` in `out`.

    `sums` holds the sum of each column's differences so far.
    """
    zeros = to.constant(0, kind=simd.BYTES)
    lefts = [simd.Variable(zeros) for _ in range(3)]
    with simd.loop(vectors) as vector:
        x, planes = vector * VECTOR, []
        for plane, left in enumerate(lefts):
            row = sums.load(x + plane * _SIDE, simd.BYTES)
            row += tile.load(at + x + tile_gap * plane, simd.BYTES)
            sums.store(x + plane * _SIDE, row)
            for shift in (1, 2, 4, 8):
                row += row.shuffle_halves([HALF] * shift + [*range(HALF - shift)], zeros)
            row += row.shuffle([VECTOR] * HALF + [HALF - 1] * HALF, zeros)
            planes.append(row + left.get())
            left.add(row.shuffle([VECTOR - 1] * VECTOR))
        green, red, blue = planes
        for plane, values in enumerate([red + green, green, blue + green]):
            out.store(to + x + gap * plane, values)


@leaf
def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("its tiles are malformed")


@helper
def decode_planes(data: Pixels, size: Any, box: Any) -> tuple[Pixels, int, int]:
    """Planes of red, green and blue that hold a box, and the row and column where they start.

    `box` is top, bottom, left and right. Any bytes may be given: what does not fit raises
    `ValueError`, and nothing is read or written out of bounds.
    """
    _require(0 <= box[0] < box[1] <= size[0] and 0 <= box[2] < box[3] <= size[1])
    across = -(-size[1] // _SIDE)
    frames_at = _ENDS_AT + 4 * across * -(-size[0] // _SIDE)
    _require(frames_at <= len(data))
    top, bottom, left, right = box[0] - box[0] % _SIDE, box[1], box[2] - box[2] % _SIDE, box[3]
    pitch = _padded(right - left)
    planes = np.empty((3, bottom - top, pitch), np.uint8)
    out, gap = planes.reshape(-1), (bottom - top) * pitch
    tile, sums = np.empty(3 * _SIDE * _SIDE, np.uint8), np.empty(3 * _SIDE, np.uint8)
    for y in range(top, bottom, _SIDE):
        for x in range(left, right, _SIDE):
            number = y // _SIDE * across + x // _SIDE
            start = frames_at + (_end_of(data, number - 1) if number else 0)
            end = frames_at + _end_of(data, number)
            _require(start < end <= len(data))
            stride = _padded(min(_SIDE, size[1] - x))
            tile_gap = stride * min(_SIDE, size[0] - y)
            frame = signed(data.ctypes.data) + start
            _require(
                _decompress(signed(tile.ctypes.data), 3 * tile_gap, frame, end - start)
                == 3 * tile_gap
            )
            sums[:] = 0
            vectors = _padded(min(_SIDE, right - x)) // VECTOR
            for row in range(min(_SIDE, bottom - y)):
                to = (y - top + row) * pitch + x - left
                _add_up_row(out, to, gap, tile, row * stride, tile_gap, sums, vectors)
    return planes, top, left
