"""Many byte ranges in one call, without the GIL.

`layout` has a column for each file: its first position, its first chunk's number among all, its
size, and its descriptor. A file whose descriptor is -1 is opened for each read, by its name in an
open folder. That costs a few microseconds, and lets there be any number.
"""

import os
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from captiondb.runtime.native import INT, array, kernel, leaf
from captiondb.store.format import CHECKSUM, ROW, ROWS_PER_CHUNK

Numbers = NDArray[np.int64]

_ROW = ROW.size
_OFFSET_WORDS = 2, 5, 8  # where a row's three ranges start, in 32-bit words
_LONGEST = 1 << 26  # A damaged hint must not cost gigabytes. Longer values are read one by one.

_pread = types.ExternalFunction("pread", INT(types.int32, types.intp, INT, INT))
_openat = types.ExternalFunction("openat", types.int32(types.int32, types.intp, types.int32))
_close = types.ExternalFunction("close", types.int32(types.int32))
_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
_FILES = INT, array("uint8", 2), array("int64", 2)
_START, _FIRST_CHUNK, _SIZE, _DESCRIPTOR = range(4)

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


@leaf
def _file_of(layout: Numbers, position: int) -> int:
    low, high = 0, layout.shape[1]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if layout[_START, middle] <= position else (low, middle)
    return low


@leaf
def _open(folder: int, names: Any, layout: Numbers, file: int) -> Any:
    if layout[_DESCRIPTOR, file] >= 0:
        return np.int32(layout[_DESCRIPTOR, file])
    name = np.intp(names.ctypes.data) + file * names.shape[1]
    return _openat(np.int32(folder), name, np.int32(_FLAGS))


@leaf
def _release(opened: Any, layout: Numbers, file: int) -> None:
    if opened >= 0 and opened != layout[_DESCRIPTOR, file]:
        _close(opened)


@kernel(types.MemoryView(types.uint8, 1, "C", readonly=True))
def address_of(view: Any) -> int:
    """Several times quicker than asking NumPy."""
    return int(np.intp(np.frombuffer(view, np.uint8).ctypes.data))


@kernel(*_FILES, array("int64"), array("int64"), INT)
def locate(
    folder: int,
    names: Any,
    layout: Numbers,
    positions: Numbers,
    chunk_offsets: Numbers,
    wanted: int,
) -> Numbers:
    """The `(offset, length)` of each record, of each image and of each one's extra fields.

    The operating system is told that the records come next, and the values of the `wanted` number,
    so that the disk can start. Nothing is returned if a chunk's offset is still 0.
    """
    files, rows = np.empty_like(positions), np.empty_like(positions)
    for i in range(len(positions)):
        files[i] = _file_of(layout, positions[i])
        number, line = divmod(positions[i] - layout[_START, files[i]], ROWS_PER_CHUNK)
        number += layout[_FIRST_CHUNK, files[i]]
        if not 0 <= number < len(chunk_offsets) or chunk_offsets[number] == 0:
            return np.zeros((0, 0, 0), np.int64)
        rows[i] = chunk_offsets[number] + line * _ROW
    ranges = np.zeros((3, len(positions), 2), np.int64)
    words = np.zeros(_ROW // 4, np.uint32)
    for i in range(len(positions)):
        opened = _open(folder, names, layout, files[i])
        if _pread(opened, np.intp(words.ctypes.data), _ROW, rows[i]) == _ROW:
            for table, word in enumerate(_OFFSET_WORDS):
                offset = ranges[table, i, 0] = words[word] | (words[word + 1] & 0x7FFFFFFF) << 32
                length = ranges[table, i, 1] = words[word + 2]
                if table in (0, wanted) and _is_inside(offset, length, layout[_SIZE, files[i]]):
                    _advise(opened, offset, length, np.int32(_WILL_NEED))
        _release(opened, layout, files[i])
    return ranges


@kernel(*_FILES, array("int64"), array("int64", 2))
def read_values(
    folder: int, names: Any, layout: Numbers, positions: Numbers, ranges: Numbers
) -> tuple[Any, Any, Any, Any]:
    """The values' payloads end to end, the bounds between those, their checksums and their keys.

    A range that cannot be read gets a checksum of zeros, which fails like any other damage.
    """
    if len(positions) != len(ranges):
        raise ValueError("each position needs a range")
    files, keys = np.empty_like(positions), np.empty_like(positions)
    bounds = np.zeros(len(ranges) + 1, np.int64)
    for i in range(len(ranges)):
        files[i] = _file_of(layout, positions[i])
        keys[i] = positions[i] - layout[_START, files[i]]
        usable = _is_inside(ranges[i, 0], ranges[i, 1], layout[_SIZE, files[i]])
        bounds[i + 1] = bounds[i] + (max(ranges[i, 1] - CHECKSUM, 0) if usable else 0)
    data = np.empty(bounds[-1] + CHECKSUM, np.uint8)
    checksums = np.zeros(len(ranges) * CHECKSUM, np.uint8)
    for i in range(len(ranges)):
        # Each checksum lands where the next payload will.
        length = bounds[i + 1] - bounds[i] + CHECKSUM
        if length > CHECKSUM:
            opened = _open(folder, names, layout, files[i])
            if (
                _pread(opened, np.intp(data.ctypes.data) + bounds[i], length, ranges[i, 0])
                == length
            ):
                for j in range(CHECKSUM):
                    checksums[i * CHECKSUM + j] = data[bounds[i + 1] + j]
            _release(opened, layout, files[i])
    return data[: bounds[-1]], bounds, checksums, keys
