"""Many byte ranges of a file in one call, without the GIL."""

import os
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from captiondb.native import INT, array, kernel, leaf
from captiondb.store.format import CHECKSUM, ROW, ROWS_PER_CHUNK

Numbers = NDArray[np.int64]

_ROW = ROW.size
_OFFSET_WORDS = 2, 5, 8  # where a row's three ranges start, in 32-bit words
_LONGEST = 1 << 26  # A damaged hint must not cost gigabytes. Longer values are read one by one.

_pread = types.ExternalFunction("pread", INT(types.int32, types.intp, INT, INT))

if hasattr(os, "posix_fadvise"):
    _WILL_NEED = os.POSIX_FADV_WILLNEED
    _advise = types.ExternalFunction(
        "posix_fadvise", types.int32(types.int32, INT, INT, types.int32)
    )
else:
    _WILL_NEED = 0

    @leaf
    def _advise(descriptor: int, offset: int, length: int, advice: int) -> int:
        return 0


@leaf
def _is_inside(offset: int, length: int, size: int) -> bool:
    return offset > 0 and 0 < length <= min(size - offset, _LONGEST)


@kernel(types.MemoryView(types.uint8, 1, "C", readonly=True))
def address_of(view: Any) -> int:
    """Several times quicker than asking NumPy."""
    return int(np.intp(np.frombuffer(view, np.uint8).ctypes.data))


@kernel(INT, INT, array("int64"), array("int64"), INT)
def locate(
    descriptor: int, size: int, positions: Numbers, chunk_offsets: Numbers, wanted: int
) -> Numbers:
    """The `(offset, length)` of each record, of each image and of each one's extra fields.

    The operating system is told that the records come next, and then the values of the `wanted`
    number, so that the disk can start. Nothing is returned if a chunk's offset is still 0.
    """
    ranges = np.zeros((3, len(positions), 2), np.int64)
    words = np.zeros(_ROW // 4, np.uint32)
    for i in range(len(positions)):
        number, line = divmod(positions[i], ROWS_PER_CHUNK)
        if not 0 <= number < len(chunk_offsets) or chunk_offsets[number] == 0:
            return np.zeros((0, 0, 0), np.int64)
        at = chunk_offsets[number] + line * _ROW
        if _pread(np.int32(descriptor), np.intp(words.ctypes.data), _ROW, at) == _ROW:
            for table, word in enumerate(_OFFSET_WORDS):
                ranges[table, i, 0] = words[word] | (words[word + 1] & 0x7FFFFFFF) << 32
                ranges[table, i, 1] = words[word + 2]
    for table in (0, wanted):
        for i in range(len(positions)):
            offset, length = ranges[table, i, 0], ranges[table, i, 1]
            if _is_inside(offset, length, size):
                _advise(np.int32(descriptor), offset, length, np.int32(_WILL_NEED))
    return ranges


@kernel(INT, INT, array("int64", 2))
def read_values(descriptor: int, size: int, ranges: Numbers) -> tuple[Any, Any, Any]:
    """The values' payloads end to end, the bounds between those, and their checksums.

    A range that cannot be read gets a checksum of zeros, which fails like any other damage.
    """
    bounds = np.zeros(len(ranges) + 1, np.int64)
    for i in range(len(ranges)):
        usable = _is_inside(ranges[i, 0], ranges[i, 1], size)
        bounds[i + 1] = bounds[i] + (max(ranges[i, 1] - CHECKSUM, 0) if usable else 0)
    data = np.empty(bounds[-1] + CHECKSUM, np.uint8)
    checksums = np.zeros(len(ranges) * CHECKSUM, np.uint8)
    for i in range(len(ranges)):
        # Each checksum lands where the next payload will.
        length = bounds[i + 1] - bounds[i] + CHECKSUM
        at = np.intp(data.ctypes.data) + bounds[i]
        if length > CHECKSUM and _pread(np.int32(descriptor), at, length, ranges[i, 0]) == length:
            for j in range(CHECKSUM):
                checksums[i * CHECKSUM + j] = data[bounds[i + 1] + j]
    return data[: bounds[-1]], bounds, checksums
