"""Whether a PNG holds all of its rows. Pillow takes the missing ones for black."""

import struct
import zlib
from collections.abc import Iterator

from captiondb.errors import BadImage

_SIGNATURE = 8  # bytes
_CHUNK = struct.Struct(">I4s")  # its length and kind; a checksum follows its body
_HEADER = struct.Struct(">IIBBxxB")  # width, height, bits a sample, colour type, interlacing
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # of a pixel, by colour type
# Each pass's first column and row, and its steps across and down.
_ADAM7 = (
    *((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4)),
    *((0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)),
)
_PIECE = 1 << 14  # compressed bytes, which hold at most about a thousand times as many


def check_rows(data: bytes) -> None:
    """Of a file whose header Pillow accepts. It takes a few megabytes, whatever the header says."""
    inflater, missing = zlib.decompressobj(), 1
    for kind, body in _chunks(data):
        if kind == b"IHDR" and len(body) >= _HEADER.size:
            missing = _size_of_rows(*_HEADER.unpack_from(body)) or 1
        for at in range(0, len(body) * (kind == b"IDAT"), _PIECE):
            try:
                missing -= len(inflater.decompress(body[at : at + _PIECE], missing))
            except zlib.error as error:
                raise BadImage(f"damaged PNG: {error}") from None
            if missing <= 0:
                return
            if inflater.eof:
                break
    raise BadImage("truncated PNG: its data ends before the picture does")


def _chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    at = _SIGNATURE
    while at + _CHUNK.size <= len(data):
        length, kind = _CHUNK.unpack_from(data, at)
        if kind == b"IEND":
            return
        yield kind, memoryview(data)[at + _CHUNK.size :][:length]
        at += _CHUNK.size + length + 4


def _size_of_rows(width: int, height: int, depth: int, colour: int, interlaced: int) -> int:
    """Each starts with a byte that names its filter."""
    size = 0
    for left, top, across, down in _ADAM7 if interlaced else [(0, 0, 1, 1)]:
        if columns := len(range(left, width, across)):
            row = 1 + (columns * depth * _SAMPLES.get(colour, 4) + 7) // 8
            size += row * len(range(top, height, down))
    return size
