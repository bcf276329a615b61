"""A PNG's chunks, and its samples as they are stored, read only as far as they are needed."""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from isal import isal_zlib
from llvmlite import ir
from numpy.typing import NDArray

from captiondb.errors import BadImage
from captiondb.images.encoded import Bytes, Pixels
from captiondb.runtime import simd
from captiondb.runtime.native import INT, array, kernel, leaf, signed
from captiondb.runtime.simd import Memory, Register

_HEADER = struct.Struct(">16xIIBBxxB")  # width, height, depth, kind of colour, interlacing
_CHUNK = struct.Struct(">I4s")
_SIGNATURE, _AFTER_HEADER = 8, 33  # bytes
# Each pass's first column and row, and its steps across and down.
_ADAM7 = (
    *((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4)),
    *((0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)),
)
_PIECE = 1 << 14  # compressed bytes, which hold at most about a thousand times as many
# Transparency, animation, a second header, or pixels that are not all in one place
_NOT_PLAIN = re.compile(b"tRNS|acTL|fcTL|fdAT|.IHDR|IDAT(?!IDAT).*IDAT", re.DOTALL)
_TURN_MARK = re.compile(rb"eXIf|exif|tiff:Orientation|XML:com\.adobe\.xmp")
_GREY, _PALETTE = 0, 3
_CHANNELS = {_GREY: 1, 2: 3, _PALETTE: 1, 4: 2, 6: 4}
_SUB, _UP, _AVERAGE, _PAETH = 1, 2, 3, 4
_LONGEST_PIXEL = 8  # bytes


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
        data = isal_zlib.decompressobj().decompress(_pixel_data(file), height * stride)
        filtered = np.frombuffer(data, np.uint8).reshape(height, stride)
        if filtered[:, 0].max() > _PAETH:
            raise ValueError("a row has an unknown filter")
    except (struct.error, isal_zlib.error, KeyError, ValueError) as error:  # type: ignore[misc]
        raise BadImage(f"damaged PNG: {error}") from None
    values = _unfiltered(filtered, min(used, stride - 1), -(-bits // 8))
    if depth < 8:
        shifts = np.arange(8 - depth, -1, -depth, dtype=np.uint8)
        table = np.arange(256, dtype=np.uint8)[:, None] >> shifts & np.uint8(2**depth - 1)
        return table.take(values, 0).reshape(height, -1, 1)[:, :width]
    return values.view(">u2" if depth == 16 else np.uint8).reshape(height, width, -1)


def chunks(file: Bytes) -> Iterator[tuple[bytes, memoryview]]:
    """The kind of each chunk but the last, and all its bytes, from its length to its checksum."""
    at = _SIGNATURE
    while at + _CHUNK.size <= len(file):
        length, kind = _CHUNK.unpack_from(file, at)
        if kind == b"IEND":
            return
        yield kind, memoryview(file)[at : (at := at + 12 + length)]


def _pixel_data(file: Bytes) -> bytes:
    return b"".join([chunk[8:-4] for kind, chunk in chunks(file) if kind == b"IDAT"])


def check_rows(file: Bytes) -> None:
    """Refuse a PNG that lacks rows, which Pillow would take for black.

    Pillow has accepted its header. It takes a few megabytes, whatever the header says.
    """
    inflater, missing, data = zlib.decompressobj(), _size_of_rows(file) or 1, _pixel_data(file)
    for at in range(0, len(data), _PIECE):
        try:
            missing -= len(inflater.decompress(data[at : at + _PIECE], missing))
        except zlib.error as error:
            raise BadImage(f"damaged PNG: {error}") from None
        if missing <= 0:
            return
        if inflater.eof:
            break
    raise BadImage("truncated PNG: its data ends before the picture does")


def _size_of_rows(file: Bytes) -> int:
    """Each starts with a byte that names its filter."""
    header = next((chunk for kind, chunk in chunks(file) if kind == b"IHDR"), b"")
    width, height, depth, colours, is_interlaced = _HEADER.unpack_from(
        bytes(_SIGNATURE) + bytes(header).ljust(21)
    )
    size = 0
    for left, top, across, down in _ADAM7 if is_interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            row = 1 + (columns * depth * _CHANNELS.get(colours, 4) + 7) // 8
            size += row * len(range(top, height, down))
    return size


def plain_channels(file: Bytes) -> int:
    """Of one frame of 8-bit grey, RGB or RGBA. 0 for any other kind."""
    listed = list(chunks(file))
    kinds = b"".join([kind for kind, _ in listed])
    if not kinds.startswith(b"IHDR") or len(listed[0][1]) != _AFTER_HEADER - _SIGNATURE:
        return 0
    _, _, depth, colours, _ = _HEADER.unpack_from(file)
    if depth != 8 or colours not in (_GREY, 2, 6) or _NOT_PLAIN.search(kinds):
        return 0
    return _CHANNELS[colours]


def may_turn(file: Bytes) -> bool:
    """Whether it may have an orientation. Pillow would decode the whole picture to look for one."""
    return _TURN_MARK.search(notes(file)) is not None


def plain_rgb(file: Bytes, size: tuple[int, int]) -> Pixels | None:
    """Of a plain, opaque PNG, in a half to two thirds of Pillow's time. None for any other."""
    if not (channels := plain_channels(file)) or (values := top_left(file, size, *size)) is None:
        return None
    if channels == 3:
        return values
    if channels == 4 and values[..., 3].min() < 255:
        return None
    import cv2  # Many times quicker than NumPy at moving three-byte pixels.

    return np.asarray(
        cv2.cvtColor(values, cv2.COLOR_RGBA2RGB if channels == 4 else cv2.COLOR_GRAY2RGB)
    )


def notes(file: Bytes) -> bytes:
    """The chunks that are not its pixels, such as its colour profile and its texts."""
    return b"".join([chunk for kind, chunk in chunks(file) if kind not in (b"IHDR", b"IDAT")])


def with_notes(file: bytes, others: Bytes) -> bytes:
    return b"".join([file[:_AFTER_HEADER], others, file[_AFTER_HEADER:]])


@kernel(array("uint8", 2), INT, INT)
def _unfiltered(filtered: Pixels, length: int, step: int) -> Pixels:
    """The first `length` bytes of each row. `step` is the bytes of a pixel."""
    result = np.empty((len(filtered), length), np.uint8)
    above = np.zeros(length, np.uint8)
    for y in range(len(filtered)):
        kind, given, row = filtered[y, 0], filtered[y, 1:], result[y]
        if kind == _UP:
            for x in range(length):
                row[x] = given[x] + above[x]
        elif kind == _PAETH and step > 1:
            for at in range(step):
                row[at] = given[at] + above[at]
            pixels = max((length - _LONGEST_PIXEL) // step, 0)
            if pixels:
                _paeth(row, given, above, step, pixels)
            for at in range((pixels + 1) * step, length):
                row[at] = given[at] + _nearest(row[at - step], above[at], above[at - step])
        elif kind:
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
            left = _nearest(left, up, corner)
        left, corner = (left + signed(given[x])) & 255, up
        row[x] = left


def _choose_nearest(left: Register, up: Register, corner: Register) -> Register:
    """Paeth's choice, without a branch: the one that is nearest to `left + up - corner`."""
    to_left, to_up, to_corner = abs(up - corner), abs(left - corner), abs(left + up - corner * 2)
    other = to_up.compare("<=", to_corner).choose(up, corner)
    return to_left.compare("<=", to_up.minimum(to_corner)).choose(left, other)


_nearest = simd.generated(_choose_nearest)


@simd.generated
def _paeth(row: Memory, given: Memory, above: Memory, step: Register, pixels: Register) -> None:
    """So many pixels after the first, with all channels at once. It touches eight bytes of each."""

    def pixel(line: Memory, at: Register) -> Register:
        return line.load(at, ir.VectorType(simd.I8, _LONGEST_PIXEL)).widened(simd.I16, signed=False)

    left = simd.Variable(pixel(row, step.constant(0)))
    with simd.loop(pixels) as number:
        at = (number + 1) * step
        nearest = _choose_nearest(left.get(), pixel(above, at), pixel(above, at - step))
        left.set(pixel(given, at) + nearest & 0xFF)
        row.store(at, left.get().truncated(simd.I8))
