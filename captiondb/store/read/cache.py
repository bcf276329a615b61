"""A remote dataset's values on a local disk, with a file for each shard.

After 8 unused bytes, a file has a row for each record, as in a dataset's index but with offsets of
its own. Then come the shard's index chunks, and then values in the order of their arrival. Values
keep their checksums, so whatever a killed or racing writer leaves is only a miss.
"""

import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.images.encoded import Bytes
from captiondb.runtime.messages import logger
from captiondb.store.format import (
    CHECKSUM,
    ROW,
    ROW_DTYPE,
    ROWS_PER_CHUNK,
    SPAN,
    SPAN_AT,
)
from captiondb.store.manifest import Manifest
from captiondb.store.read.cache_quota import CacheQuota, CacheSettings

_ROWS_AT = 8
_CHUNK_BYTES = ROWS_PER_CHUNK * ROW.size

_CLAIM_SECONDS = 60
_REST = 120  # seconds without writing after a failure, which may have been a long wait
_WRITTEN_TOGETHER = 512  # values: the system takes at most 1,024


class Cache:
    """If it is full or fails, it only keeps less."""

    def __init__(self, settings: CacheSettings | None, manifest: Manifest) -> None:
        self.descriptor = -1  # of the dataset's folder
        self._shards, self.holds_all = manifest.shards, False
        self._failed_at: float | None = None
        self.holds_index = False
        if settings is None or not (limit := settings.bytes()):
            return
        self._quota = CacheQuota(settings.path(), limit)
        try:
            self.descriptor = self._quota.enter(manifest.checksum)
        except OSError as error:
            if settings.chosen_folder():
                raise CaptionDBError(
                    f"{self._quota.folder} cannot hold a cache: {error.strerror}. Choose another "
                    "cache_dir."
                ) from None
            self._warn(error)
        else:
            weakref.finalize(self, os.close, self.descriptor).atexit = False
            self.holds_all = manifest.size <= limit
            self.holds_index = 4 * ROW.size * manifest.count <= limit  # in half of it

    def _warn(self, error: OSError) -> None:
        earlier, self._failed_at, self.holds_all = self._failed_at, time.monotonic(), False
        if earlier is None:
            logger.warning(
                "The cache in {} cannot be written: {}. Reading goes on without it.",
                *(self._quota.folder, error.strerror),
            )

    @contextmanager
    def _file(self, shard: int, flags: int) -> Iterator[int]:
        if self.descriptor < 0:
            raise FileNotFoundError
        file = os.open(str(shard), flags | os.O_NOFOLLOW, 0o666, dir_fd=self.descriptor)
        try:
            yield file
        finally:
            os.close(file)

    def _chunk_at(self, shard: int, number: int) -> int:
        return _ROWS_AT + self._shards[shard].count * ROW.size + number * (_CHUNK_BYTES + CHECKSUM)

    def _values_at(self, shard: int) -> int:
        count = self._shards[shard].count
        return self._chunk_at(shard, 0) + count * ROW.size + -(-count // ROWS_PER_CHUNK) * CHECKSUM

    def chunk(self, shard: int, number: int) -> bytes | None:
        rows = min(self._shards[shard].count - number * ROWS_PER_CHUNK, ROWS_PER_CHUNK)
        with suppress(OSError), self._file(shard, os.O_RDONLY) as file:
            return os.pread(file, rows * ROW.size + CHECKSUM, self._chunk_at(shard, number))
        return None

    def keep_chunk(self, shard: int, number: int, value: Bytes) -> None:
        self._write(shard, [], [(self._chunk_at(shard, number), value)])

    def keep(self, shard: int, values: Sequence[tuple[bytes, int, Bytes]]) -> None:
        """Each is a table, a position in the shard, and the value with its checksum."""
        self._write(shard, values, [])

    def _write(
        self, shard: int, values: Sequence[tuple[bytes, int, Bytes]], fixed: list[tuple[int, Bytes]]
    ) -> None:
        if self.descriptor < 0 or (self._failed_at and time.monotonic() - self._failed_at < _REST):
            return
        try:
            with self._file(shard, os.O_RDWR | os.O_CREAT) as file:
                values = [one for one in values if not _is_kept(file, *one)]
                parts = [value for _, _, value in values]
                at = self._quota.grow(file, self._values_at(shard), sum(map(len, parts)))
                if at is None:
                    self.holds_all = False
                    return
                for first in range(0, len(values), _WRITTEN_TOGETHER):
                    os.pwritev(file, parts[first : first + _WRITTEN_TOGETHER], at)
                    for table, position, value in values[first : first + _WRITTEN_TOGETHER]:
                        fixed.append((_span_at(table, position), SPAN.pack(at, len(value))))
                        at += len(value)
                for place, data in fixed:
                    os.pwrite(file, data, place)
        except OSError as error:
            self._warn(error)

    def share_held(self, shard: int) -> float:
        with suppress(OSError), self._file(shard, os.O_RDONLY) as file:
            return (os.fstat(file).st_size - self._values_at(shard)) / self._shards[shard].size
        return 0

    def claim(self, shard: int, positions: range) -> list[int]:
        """Those without an image, unless another reader has just set out to fetch them.

        A claim is the time, in the first row's unused height. Losing a race costs a download.
        """
        place, now = _ROWS_AT + positions.start * ROW.size, int(time.time()) % 2**32
        with suppress(OSError, ValueError), self._file(shard, os.O_RDWR) as file:
            rows = np.frombuffer(os.pread(file, len(positions) * ROW.size, place), ROW_DTYPE)
            if len(rows) and not 0 <= now - int(rows["height"][0]) < _CLAIM_SECONDS:
                os.pwrite(file, now.to_bytes(4, "little"), place)
                return [positions[i] for i in np.flatnonzero(rows["image_offset"] == 0).tolist()]
        return []


def chunk_offsets(places: Sequence[tuple[int, int]]) -> list[int]:
    """Where the rows of each `(shard, number of a chunk)` lie in that shard's copy."""
    return [_ROWS_AT + number * _CHUNK_BYTES for _, number in places]


def _span_at(table: bytes, position: int) -> int:
    return _ROWS_AT + position * ROW.size + SPAN_AT[table]


def _is_kept(file: int, table: bytes, position: int, value: Bytes) -> bool:
    """Another reader may have fetched it meanwhile."""
    span = os.pread(file, SPAN.size, _span_at(table, position)).ljust(SPAN.size, b"\0")
    offset, length = SPAN.unpack(span)
    return length == len(value) and offset < 1 << 62 and os.pread(file, length, offset) == value
