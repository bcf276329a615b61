"""Reading a batch of records by their byte ranges, with little Python and without the GIL.

Nothing read here is trusted until its checksum holds. Whatever fails is left to the store, which
reads it again the slow way, and finds the value or names the damage.

The kernels' `layout` has a column for each file: its first position, its first chunk's number among
all, its size, and its descriptor. A file whose descriptor is -1 is opened for each read, by its
name in an open folder. That costs a few microseconds, and lets there be any number.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from captiondb.images.encoded import Blobs, Bytes, Form
from captiondb.runtime.native import INT, array, kernel, leaf
from captiondb.store import format as fmt
from captiondb.store import pickles
from captiondb.store.base import Head, Record
from captiondb.store.format import CHECKSUM, EXTRAS, IMAGES, RECORDS, ROW, ROWS_PER_CHUNK
from captiondb.store.read.xxh3 import confirmed_digest, digest_of_range

_RECORD, _IMAGE, _EXTRA = range(3)
_COLUMNS = {RECORDS: _RECORD, IMAGES: _IMAGE, EXTRAS: _EXTRA}
# A named tuple's own constructor is Python code.
_new_head, _new_form = partial(tuple.__new__, Head), partial(tuple.__new__, Form)

Int64s = NDArray[np.int64]

_ROW = ROW.size
_OFFSET_WORDS = 2, 5, 8  # where a row's three ranges start, in 32-bit words
_LONGEST_VALUE = (
    1 << 26
)  # A damaged hint must not cost gigabytes. Longer values are read one by one.

_pread = types.ExternalFunction("pread", INT(types.int32, types.intp, INT, INT))
_openat = types.ExternalFunction("openat", types.int32(types.int32, types.intp, types.int32))
_close = types.ExternalFunction("close", types.int32(types.int32))
_FLAGS = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
_FILES = INT, array("uint8", 2), array("int64", 2)
_START, _FIRST_CHUNK, _SIZE, _DESCRIPTOR = range(4)


class BatchReader:
    """`descriptor` is a file's, or with `names` that of the folder which holds those files.

    `find_chunks` is given pairs of a file's number and a chunk's, and returns the chunks' offsets.
    `held` gives a descriptor of a file that stays open, or -1.
    """

    def __init__(
        self,
        descriptor: int,
        names: list[str],
        counts: Sequence[int] | Int64s,
        sizes: Sequence[int],
        find_chunks: Callable[[Sequence[tuple[int, int]]], list[int]],
        held: Callable[[int], int] = lambda file: -1,
    ) -> None:
        records = np.array(counts, np.int64)
        chunks = -(-records // ROWS_PER_CHUNK)
        firsts = records.cumsum() - records, chunks.cumsum() - chunks
        descriptors = np.full(len(records), -1 if names else descriptor)
        self._layout = np.array([*firsts, sizes, descriptors], np.int64)
        width = max(map(len, names), default=0) + 1  # C ends each with a zero.
        table = np.array(names, f"S{width}").view(np.uint8).reshape(-1, width)
        self._files, self._find_chunks = (descriptor, table, self._layout), find_chunks
        self._count, self._held = int(records.sum()), held
        self._chunk_offsets = np.zeros(chunks.sum(), np.int64)  # found on first use

    def heads(
        self, positions: Sequence[int], slowly: Callable[[Sequence[int]], list[Head]], images: bool
    ) -> list[Head]:
        spans = self._locate(positions, _IMAGE if images else _RECORD)
        values, failed = self._read(RECORDS, positions, spans[_RECORD])
        locators = spans[_IMAGE].tolist()
        valid = positions
        if failed:
            numbers = sorted(set(range(len(positions))) - set(failed))
            values = Blobs.of([values[number] for number in numbers])
            valid, locators = [positions[i] for i in numbers], [locators[i] for i in numbers]
        try:
            loaded = pickles.load_all(values.data.data, len(valid))
        except pickles.InvalidRecord:
            return slowly(positions)
        heads: list[Head] = [
            _new_head((position, image_id, captions, _new_form(form), (at, length, image, extra)))
            for position, (image_id, (form, image, extra, _), captions), (at, length) in zip(
                valid, loaded, locators, strict=True
            )
        ]
        if failed:
            for number, head in zip(failed, slowly([positions[i] for i in failed]), strict=True):
                heads.insert(number, head)
        return heads

    def images(self, heads: Sequence[Head], into: Any) -> Blobs | None:
        """None unless all are valid."""
        positions, _, _, _, locators = zip(*heads, strict=True)
        offsets, lengths, digests, _ = zip(*locators, strict=True)
        spans = np.array((offsets, lengths), np.uint64).view(np.int64).T.copy()
        values, failed = self._read(IMAGES, positions, spans, list(digests), into)
        return None if failed else values

    def extras(self, heads: Sequence[Head]) -> list[dict[str, Any]] | None:
        """None unless all are valid."""
        positions, digests = [head.position for head in heads], [head.locator[3] for head in heads]
        if not any(digests):
            return [{} for _ in heads]
        return self._extras(positions, self._locate(positions, _EXTRA), digests)

    def _extras(
        self, positions: Sequence[int], spans: Int64s, digests: list[int]
    ) -> list[dict[str, Any]] | None:
        having = [number for number, digest in enumerate(digests) if digest]
        due = [digests[number] for number in having]
        values, failed = self._read(
            EXTRAS, [positions[i] for i in having], spans[_EXTRA, having], due
        )
        fields = map(fmt.load_extra, values.views())
        return None if failed else [next(fields) if digest else {} for digest in digests]

    def records(self, positions: Sequence[int]) -> list[Record] | None:
        """None unless all are valid."""
        spans = self._locate(positions, _EXTRA)
        values, failed = self._read(RECORDS, positions, spans[_RECORD])
        try:
            loaded = [] if failed else pickles.load_all(values.data.data, len(positions))
        except pickles.InvalidRecord:
            return None
        digests = [image[2] for _, image, _ in loaded]
        if not (extras := self._extras(positions, spans, digests)):
            return None
        return [
            Record(image_id, captions, form[2], form[1], form[3], extra)
            for (image_id, (form, _, _, _), captions), extra in zip(loaded, extras, strict=True)
        ]

    def record_payloads(self, positions: Sequence[int]) -> list[bytes] | None:
        """None unless all are valid."""
        values, failed = self._read(RECORDS, positions, self._locate(positions, _RECORD)[_RECORD])
        return None if failed else list(map(bytes, values.views()))

    def read_slices(self, heads: Sequence[Head], spans: Int64s, out: Any) -> list[int]:
        """As `Store.read_slices`."""
        images = np.array([(head.position, *head.locator[:2]) for head in heads], np.int64)
        digests: list[int] = read_slices(*self._files, images, spans, out).tolist()
        return digests

    def payloads(
        self, positions: Sequence[int], tables: Sequence[bytes]
    ) -> list[dict[bytes, Bytes | None]]:
        """Each record's, by table. None for one that is not valid, or not there."""
        spans = self._locate(positions, _RECORD)
        found: list[dict[bytes, Bytes | None]] = [{} for _ in positions]
        for table in tables:
            values, failed = self._read(table, positions, spans[_COLUMNS[table]])
            for own, value in zip(found, values.views(), strict=True):
                own[table] = value
            for number in failed:
                found[number][table] = None
        return found

    def _locate(self, positions: Sequence[int], wanted: int) -> Int64s:
        numbers = np.array(positions, np.int64)
        while not len(spans := locate(*self._files, numbers, self._chunk_offsets, wanted)):
            self._note_chunks(numbers)
        return spans

    def _read(
        self,
        table: bytes,
        positions: Sequence[int],
        spans: Int64s,
        digests: list[int] | None = None,
        into: Any = None,
    ) -> tuple[Blobs, list[int]]:
        numbers = np.array(positions, np.int64)
        name = int.from_bytes(table[:7], "little"), len(table)
        room = np.empty(0, np.uint8) if into is None else into
        data, bounds, checksums, keys, found = read_values(
            *self._files, numbers, spans, *name, room
        )
        values, confirmed = (
            Blobs(room[: len(data)] if np.shares_memory(room, data) else data, bounds),
            found.tolist(),
        )
        if 0 not in confirmed and digests in (None, confirmed):
            return values, []
        failed = fmt.failed_checksums(
            table, keys.tolist(), values.views(), checksums.tobytes(), digests
        )
        return values, failed

    def _note_chunks(self, positions: Int64s) -> None:
        """One that cannot be found is put at its file's end, where reading gives nothing."""
        if not 0 <= positions.min() <= positions.max() < self._count:
            raise IndexError(f"a position is out of range for {self._count} records")
        starts, first_chunks, sizes, descriptors = self._layout
        files = np.searchsorted(starts, positions, "right") - 1
        numbers = (positions - starts[files]) // ROWS_PER_CHUNK
        unknown = self._chunk_offsets[first_chunks[files] + numbers] == 0
        places = list(set(zip(files[unknown].tolist(), numbers[unknown].tolist(), strict=True)))
        for (file, number), offset in zip(places, self._find_chunks(places), strict=True):
            if descriptors[file] < 0:
                descriptors[file] = self._held(file)
            self._chunk_offsets[first_chunks[file] + number] = (
                min(offset, sizes[file]) or sizes[file]
            )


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
    return offset > 0 and 0 < length <= min(size - offset, _LONGEST_VALUE)


@leaf
def _file_of(layout: Int64s, position: int) -> int:
    low, high = 0, layout.shape[1]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if layout[_START, middle] <= position else (low, middle)
    return low


@leaf
def _open(folder: int, names: Any, layout: Int64s, file: int) -> Any:
    if layout[_DESCRIPTOR, file] >= 0:
        return np.int32(layout[_DESCRIPTOR, file])
    name = np.intp(names.ctypes.data) + file * names.shape[1]
    return _openat(np.int32(folder), name, np.int32(_FLAGS))


@leaf
def _release(opened: Any, layout: Int64s, file: int) -> None:
    if opened >= 0 and opened != layout[_DESCRIPTOR, file]:
        _close(opened)


@kernel(*_FILES, array("int64"), array("int64"), INT)
def locate(
    folder: int,
    names: Any,
    layout: Int64s,
    positions: Int64s,
    chunk_offsets: Int64s,
    wanted: int,
) -> Int64s:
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


@kernel(*_FILES, array("int64"), array("int64", 2), INT, INT, array("uint8", writable=True))
def read_values(
    folder: int,
    names: Any,
    layout: Int64s,
    positions: Int64s,
    ranges: Int64s,
    table: int,
    table_length: int,
    room: Any,
) -> tuple[Any, Any, Any, Any, Any]:
    """The payloads end to end, the bounds between them, their checksums, keys and digests.

    Each is hashed while it is in the CPU's cache: see `confirmed_digest`.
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
    data = room if len(room) >= bounds[-1] + CHECKSUM else np.empty(bounds[-1] + CHECKSUM, np.uint8)
    checksums = np.zeros(len(ranges) * CHECKSUM, np.uint8)
    digests = np.zeros(len(ranges), np.uint64)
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
                digests[i] = confirmed_digest(
                    data, bounds[i], length - CHECKSUM, table, table_length, keys[i]
                )
            _release(opened, layout, files[i])
    return data[: bounds[-1]], bounds, checksums, keys, digests


@kernel(
    *_FILES, array("int64", 2), array("int64", 2), array("uint8", writable=True), on_demand=True
)
def read_slices(
    folder: int, names: Any, layout: Int64s, values: Int64s, spans: Int64s, out: Any
) -> Any:
    """Of each `(position, offset, length)`, the `(start, length, place in out)`, if it can.

    The disk is told of them all before the first is read. Returns the digests of what was read.
    """
    digests = np.zeros(len(spans), np.uint64)
    for reading in (False, True):
        for i in range(min(len(values), len(spans))):
            file, length, place = _file_of(layout, values[i, 0]), spans[i, 1], spans[i, 2]
            if values[i, 1] > 0 and length > 0 and 0 <= place <= len(out) - length:
                opened, offset = _open(folder, names, layout, file), values[i, 1] + spans[i, 0]
                if not reading:
                    _advise(opened, offset, length, np.int32(_WILL_NEED))
                elif _pread(opened, np.intp(out.ctypes.data) + place, length, offset) == length:
                    digests[i] = digest_of_range(out, place, length)
                _release(opened, layout, file)
    return digests


def compile_read_slices() -> None:
    """Make the kernel ready, so that workers do not each have to."""
    nothing, names = np.empty((0, 3), np.int64), np.empty((0, 1), np.uint8)
    read_slices(-1, names, nothing, nothing, nothing, np.empty(0, np.uint8))
