"""Reading values from local files by the index's byte ranges, in kernels that free the GIL.

Nothing is trusted until its checksum holds, and what fails is left to `lookup`, which finds the
value or shows that it is damaged.

A kernel's `files` are a folder's descriptor, the names of the shards' files in it, and a table
with a column for each shard: its first position, its first chunk's number among all, its size and
its descriptor. A file whose descriptor is -1 is opened for each read. That costs a few
microseconds, and lets there be any number. Its `ranges` have a column for each `Range`.
"""

import os
import struct
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from captiondb.images.encoded import Blobs, Bytes
from captiondb.runtime.native import INT, Ints, array, helper, kernel, leaf, signed
from captiondb.store.format import (
    CHECKSUM,
    EXTRAS,
    IMAGES,
    RECORDS,
    ROW,
    ROWS_PER_CHUNK,
    IndexRow,
    checked_payload,
    position_key,
)
from captiondb.store.read import unpickling  # noqa: F401  Its kernels are made ready with these.
from captiondb.store.read.backends import LocalFiles
from captiondb.store.read.hashing import address, xxh3

UInt8s = NDArray[np.uint8]
Range = tuple[int, int, int]  # a record's position, and the offset and length of one of its values
Hints = list[list[int]]  # a list for each of the first five fields of a `Location`

_NAMES = {table: np.frombuffer(table, np.uint8) for table in (RECORDS, IMAGES, EXTRAS)}
_NO_ROOM = np.empty(0, np.uint8)

_FILES = INT, array("uint8", 2), array("int64", 2)
_START, _FIRST_CHUNK, _SIZE, _DESCRIPTOR = range(4)  # the rows of the table of shards
_POSITION, _OFFSET, _LENGTH = range(3)  # the rows of an array of ranges
_ROW = ROW.size
_RANGE_WORDS = 2, 5, 8  # where an index row's three ranges start, in 32-bit words
_BLOCK = 4096  # A disk reads no less, so ranges that share a block are read together.
_LONGEST_VALUE = 1 << 26  # A damaged hint must not cost gigabytes. Longer values are looked up.
_OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK


class BatchReader:
    """Reads the values that `files` hold, of shards with these counts of records.

    `find_chunks` gives the offset of each `(shard, number of a chunk of the index)`.
    """

    def __init__(
        self,
        files: LocalFiles,
        counts: Sequence[int],
        find_chunks: Callable[[Sequence[tuple[int, int]]], list[int]],
    ) -> None:
        records = np.array([*counts, 0], np.int64)  # An empty shard takes what is out of range.
        chunks = -(-records // ROWS_PER_CHUNK)
        firsts = records.cumsum() - records, chunks.cumsum() - chunks
        self._shards = np.array([*firsts, [*files.sizes, 0], np.full(len(records), -1)], np.int64)
        self._starts, self._first_chunks, self._sizes, _ = self._shards.tolist()
        width = max(map(len, files.names), default=0) + 1  # C ends each with a zero.
        names = np.array([*files.names, ""], f"S{width}").view(np.uint8).reshape(-1, width)
        self._files = files.folder, names, self._shards
        self._held, self._find_chunks = files.held, find_chunks
        self._descriptors: dict[int, int] = {}  # of the shards whose files stay open
        self._chunk_offsets = np.zeros(chunks.sum(), np.int64)  # found on first use

    def records(
        self, positions: Sequence[int], *, images: bool = False
    ) -> tuple[Blobs, list[int], Hints]:
        """The payloads and digests of these records, as `values` gives them, and their hints.

        With `images`, the disk is told that those come next.
        """
        ranges = self._located(positions, images)
        hints = ranges[1].tolist() + ranges[2, _OFFSET:].tolist()
        return *self._read(RECORDS, ranges[0], _NO_ROOM), hints

    def records_and_extras(self, positions: Sequence[int]) -> tuple[Blobs, Blobs, Any] | None:
        """The payloads, and the digests of the extra fields. None unless all records are valid."""
        ranges = self._located(positions, images=False)
        records, digests = self._read(RECORDS, ranges[0], _NO_ROOM)
        return None if 0 in digests else (records, *self._read(EXTRAS, ranges[2], _NO_ROOM))

    def _located(self, positions: Sequence[int], images: bool) -> Ints:
        numbers = np.array(positions, np.int64)
        ranges = locate(*self._files, numbers, self._chunk_offsets, images)
        if not len(ranges):
            self._note_chunks(numbers.tolist())
            ranges = locate(*self._files, numbers, self._chunk_offsets, images)
        return ranges

    def values(
        self, table: bytes, ranges: Sequence[Range], into: UInt8s | None = None
    ) -> tuple[Blobs, list[int]]:
        """The payloads, and the XXH3-64 of each: 0 for one whose checksum does not hold."""
        return self._read(table, _columns(ranges), _NO_ROOM if into is None else into)

    def _read(self, table: bytes, ranges: Ints, room: UInt8s) -> tuple[Blobs, list[int]]:
        is_announced = table != EXTRAS
        data, bounds, digests = read_values(*self._files, ranges, _NAMES[table], is_announced, room)
        return Blobs(data, bounds), digests.tolist()

    # For a single value, calling a kernel takes longer than the read itself. These two give None
    # for anything unusual, such as a file that is not open, and leave that to the calls above.

    def row(self, position: int) -> IndexRow | None:
        """A record's line in the index, unchecked."""
        shard = bisect_right(self._starts, position) - 1
        number, line = divmod(position - self._starts[shard], ROWS_PER_CHUNK)
        try:
            file = self._descriptors[shard]
            if not self._chunk_offsets[self._first_chunks[shard] + number]:
                self._note_chunks([position])
            offset = self._chunk_offsets.item(self._first_chunks[shard] + number) + line * _ROW
            return IndexRow._make(ROW.unpack(os.pread(file, _ROW, offset)))
        except (KeyError, OSError, struct.error):
            return None

    def value(
        self, table: bytes, position: int, offset: int, length: int, digest: int | None = None
    ) -> Bytes | None:
        """A payload, if its checksum holds and it has that digest."""
        shard = bisect_right(self._starts, position) - 1
        try:
            value = os.pread(self._descriptors[shard], min(length, _LONGEST_VALUE), offset)
        except (KeyError, OSError, OverflowError):
            return None
        return checked_payload(table, position_key(position - self._starts[shard]), value, digest)

    def read_slices(self, ranges: Sequence[Range], places: list[int], out: UInt8s) -> list[int]:
        """Copy these ranges to these places, unchecked. Returns their digests, or 0 if unread."""
        digests: list[int] = read_slices(
            *self._files, _columns(ranges), np.array(places, np.int64), out
        ).tolist()
        return digests

    def _note_chunks(self, positions: list[int]) -> None:
        """One that cannot be found is put at its file's end, where reading gives nothing."""
        unknown, chunk = set(), range(0)
        for position in positions:
            if position in chunk:
                continue
            if not 0 <= position < self._starts[-1]:
                raise IndexError(f"a position is out of range for {self._starts[-1]} records")
            shard = bisect_right(self._starts, position) - 1
            number, line = divmod(position - self._starts[shard], ROWS_PER_CHUNK)
            chunk = range(position, min(position - line + ROWS_PER_CHUNK, self._starts[shard + 1]))
            if not self._chunk_offsets[self._first_chunks[shard] + number]:
                unknown.add((shard, number))
        places = list(unknown)
        for (shard, number), offset in zip(places, self._find_chunks(places), strict=True):
            if shard not in self._descriptors and (descriptor := self._held(shard)) >= 0:
                self._shards[_DESCRIPTOR, shard] = self._descriptors[shard] = descriptor
            end = max(self._sizes[shard], 1)
            self._chunk_offsets[self._first_chunks[shard] + number] = min(offset, end) or end


def _columns(ranges: Sequence[Range]) -> Ints:
    """As kernels take them. They are all empty if a damaged offset does not fit."""
    try:
        return np.array(list(zip(*ranges, strict=True)), np.int64).reshape(3, -1)
    except OverflowError:
        return np.zeros((3, len(ranges)), np.int64)


_pread = types.ExternalFunction("pread", INT(types.int32, types.intp, INT, INT))
_openat = types.ExternalFunction("openat", types.int32(types.int32, types.intp, types.int32))
_close = types.ExternalFunction("close", types.int32(types.int32))
_memcpy = types.ExternalFunction("memcpy", types.intp(types.intp, types.intp, INT))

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
def _shard_of(shards: Ints, position: int) -> int:
    low, high = 0, shards.shape[1]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if shards[_START, middle] <= position else (low, middle)
    return low


@leaf
def _usable_length(shards: Ints, position: int, offset: int, length: int) -> int:
    """0 for a range that cannot be a value's."""
    longest = min(shards[_SIZE, _shard_of(shards, position)] - offset, _LONGEST_VALUE)
    return length if offset > 0 and CHECKSUM < length <= longest else 0


@leaf
def _open(folder: int, names: Any, shards: Ints, shard: int) -> Any:
    if shards[_DESCRIPTOR, shard] >= 0:
        return np.int32(shards[_DESCRIPTOR, shard])
    name = address(names) + shard * names.shape[1]
    return _openat(np.int32(folder), name, np.int32(_OPEN_FLAGS))


@leaf
def _release(file: Any, shards: Ints, shard: int) -> None:
    if file >= 0 and file != shards[_DESCRIPTOR, shard]:
        _close(file)


@leaf
def _block_of(ranges: Ints, number: int) -> int:
    """-1 for a range that is empty, or lies in several."""
    offset, length = ranges[_OFFSET, number], ranges[_LENGTH, number]
    return offset // _BLOCK if 0 < length <= _BLOCK - offset % _BLOCK else -1


@helper
def _next_read(shards: Ints, ranges: Ints, first: int) -> tuple[int, int, int, int]:
    """The ranges from `first` on that one read covers: their end, shard, offset and length."""
    shard, block = _shard_of(shards, ranges[_POSITION, first]), _block_of(ranges, first)
    low = ranges[_OFFSET, first]
    high, stop = low + ranges[_LENGTH, first], first + 1
    while block >= 0 and stop < ranges.shape[1] and _block_of(ranges, stop) == block:
        if _shard_of(shards, ranges[_POSITION, stop]) != shard:
            break
        low = min(low, ranges[_OFFSET, stop])
        high = max(high, ranges[_OFFSET, stop] + ranges[_LENGTH, stop])
        stop += 1
    return stop, shard, low, high - low


@helper
def _announce(folder: int, names: Any, shards: Ints, ranges: Ints) -> None:
    """Tell the operating system of all these, so that the disk can work on several at once."""
    first = 0
    while first < ranges.shape[1] and ranges.shape[1] > 1:
        first, shard, offset, length = _next_read(shards, ranges, first)
        if length > 0:
            file = _open(folder, names, shards, shard)
            _advise(file, offset, length, np.int32(_WILL_NEED))
            _release(file, shards, shard)


@helper
def _read(
    folder: int, names: Any, shards: Ints, ranges: Ints, out: int, places: Ints, tail: int
) -> tuple[Any, UInt8s]:
    """Copy each range to its place after the address `out`, where there must be room for it.

    Returns the digest of each but for its last `tail` bytes, and those bytes, since the next range
    may land on them. Each is hashed while it is in the CPU's cache. What cannot be read has zeros.
    """
    count, block = ranges.shape[1], np.empty(_BLOCK, np.uint8)
    digests, tails = np.zeros(count, np.uint64), np.zeros(count * tail, np.uint8)
    first = 0
    while first < count:
        stop, shard, offset, length = _next_read(shards, ranges, first)
        is_shared, is_read = stop > first + 1, False
        if length > 0:
            file = _open(folder, names, shards, shard)
            target = address(block) if is_shared else out + places[first]
            is_read = _pread(file, target, length, offset) == length
            _release(file, shards, shard)
        for i in range(first, stop if is_read else first):
            target, size = out + places[i], ranges[_LENGTH, i]
            if is_shared:
                _memcpy(target, address(block) + ranges[_OFFSET, i] - offset, size)
            digests[i] = xxh3(target, size - tail, np.uint64(0))
            _memcpy(address(tails) + i * tail, target + size - tail, tail)
        first = stop
    return digests, tails


@kernel(*_FILES, array("int64"), array("int64"), types.boolean)
def locate(
    folder: int, names: Any, shards: Ints, positions: Ints, chunk_offsets: Ints, images: bool
) -> Ints:
    """The ranges of these records, of their images and of their extra fields.

    A range is empty where the index has no usable hint. The disk is told that the records come
    next, and with `images` those too. Nothing is returned if a chunk's offset is still 0.
    """
    count = len(positions)
    rows, places = np.empty((3, count), np.int64), np.empty(count, np.int64)
    for i in range(count):
        shard = _shard_of(shards, positions[i])
        number, line = divmod(positions[i] - shards[_START, shard], ROWS_PER_CHUNK)
        number += shards[_FIRST_CHUNK, shard]
        if not 0 <= number < len(chunk_offsets) or chunk_offsets[number] == 0:
            return np.zeros((0, 0, 0), np.int64)
        rows[_POSITION, i], places[i] = positions[i], i * _ROW
        rows[_OFFSET, i], rows[_LENGTH, i] = chunk_offsets[number] + line * _ROW, _ROW
    words = np.zeros((count, _ROW // 4), np.uint32)
    _read(folder, names, shards, rows, address(words), places, signed(0))
    ranges = np.empty((3, 3, count), np.int64)
    for table, word in enumerate(_RANGE_WORDS):
        for i in range(count):
            offset = signed(words[i, word]) | signed(words[i, word + 1]) << 32
            length = _usable_length(shards, positions[i], offset, signed(words[i, word + 2]))
            ranges[table, _POSITION, i] = positions[i]
            ranges[table, _OFFSET, i], ranges[table, _LENGTH, i] = offset, length
    for table in range(2 if images else 1):
        _announce(folder, names, shards, ranges[table])
    return ranges


@kernel(*_FILES, array("int64", 2), array("uint8"), types.boolean, array("uint8", writable=True))
def read_values(
    folder: int,
    names: Any,
    shards: Ints,
    hints: Ints,
    table: UInt8s,
    is_announced: bool,
    room: UInt8s,
) -> tuple[UInt8s, Ints, Any]:
    """The payloads end to end, in `room` if they fit; the bounds between them; their digests."""
    if len(hints) != 3:
        raise ValueError("ranges have three rows")
    ranges, count = hints.copy(), hints.shape[1]
    bounds = np.zeros(count + 1, np.int64)
    for i in range(count):
        length = _usable_length(shards, hints[_POSITION, i], hints[_OFFSET, i], hints[_LENGTH, i])
        ranges[_LENGTH, i], bounds[i + 1] = length, bounds[i] + max(length - CHECKSUM, 0)
    needed = bounds[count] + CHECKSUM  # Each checksum lands where the next payload will.
    data = room if len(room) >= needed else np.empty(needed, np.uint8)
    if not is_announced:
        _announce(folder, names, shards, ranges)
    digests, checksums = _read(
        folder, names, shards, ranges, address(data), bounds, signed(CHECKSUM)
    )
    name = np.empty(len(table) + 8, np.uint8)  # what `format.add_checksum` hashes: table and key
    _memcpy(address(name), address(table), len(table))
    for i in range(count):
        position = ranges[_POSITION, i]
        key, found = position - shards[_START, _shard_of(shards, position)], np.uint64(0)
        for byte in range(8):
            name[len(table) + byte] = key >> 8 * (7 - byte) & 0xFF
            found = found << np.uint64(8) | np.uint64(checksums[i * CHECKSUM + byte])
        if xxh3(address(name), len(name), digests[i]) != found:
            digests[i] = 0
    return data[: bounds[count]], bounds, digests


@kernel(*_FILES, array("int64", 2), array("int64"), array("uint8", writable=True), on_demand=True)
def read_slices(folder: int, names: Any, shards: Ints, hints: Ints, places: Ints, out: Any) -> Any:
    """As `BatchReader.read_slices`."""
    if hints.shape != (3, len(places)):
        raise ValueError("each range needs a place")
    ranges = hints.copy()
    for i in range(len(places)):
        if hints[_OFFSET, i] <= 0 or not 0 <= places[i] <= len(out) - hints[_LENGTH, i]:
            ranges[_LENGTH, i] = 0
    _announce(folder, names, shards, ranges)
    return _read(folder, names, shards, ranges, address(out), places.copy(), signed(0))[0]


def compile_read_slices() -> None:
    """Make the kernel ready, so that workers do not each have to."""
    nothing = np.empty((3, 0), np.int64)
    read_slices(-1, np.empty((0, 1), np.uint8), nothing, nothing, nothing[0], _NO_ROOM)
