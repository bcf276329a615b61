"""The tables of a file that is being written, and the index of where their values lie."""

import os
import resource
from collections.abc import Iterable, Sequence
from typing import Any

import lmdb
import numpy as np

from captiondb.images.encoded import Bytes
from captiondb.store import format as fmt
from captiondb.store.format import EXTRAS, IMAGES, META, RECORDS, ROW, ROWS_PER_CHUNK
from captiondb.store.read.batches import address_of
from captiondb.store.read.handle import offset_of
from captiondb.store.tree import AbsentIds

_SPARE = 1 << 20

_COLUMNS = {RECORDS: "record", IMAGES: "image", EXTRAS: "extra"}
_NEIGHBOURS = 2  # chunks on each side, whose small values may share a page with a changed one


class Tables:
    """The caller holds the file's exclusive lock, on `descriptor`."""

    def __init__(self, path: str, descriptor: int, *, sync: bool) -> None:
        self._descriptor, self._sync = descriptor, sync
        # Version 0 is the format that every LMDB tool opens.
        self.environment = lmdb.open(
            os.fsencode(path),
            subdir=False,
            lock=False,
            max_dbs=len(fmt.TABLES),
            lib_version=0,
            sync=sync,
            readahead=False,
        )
        self._transaction: Any = None
        self.written = self._changes = 0
        self._large: set[tuple[bytes, bytes]] = set()  # put in this transaction
        self._removed_ids: set[bytes] = set()  # in this transaction
        self._absent_ids: AbsentIds | None = None
        try:
            self.page: int = self.environment.stat()["psize"]
            # A page that is not there would kill the process.
            if os.fstat(descriptor).st_size < self.size:
                raise lmdb.CorruptedError("it is cut short")
            self.handles = {name: self.environment.open_db(name) for name in fmt.TABLES}
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        """Of the file, as of the last commit."""
        return int((self.environment.info()["last_pgno"] + 1) * self.page)

    @property
    def in_transaction(self) -> bool:
        return self._transaction is not None

    def begin(self, space: int) -> None:
        """The map cannot grow during a transaction, and a huge one fails under `ulimit -v`."""
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit != resource.RLIM_INFINITY:
            space = min(space, limit // 8)
        if self.environment.info()["map_size"] < self.size + space:
            self.environment.set_mapsize((self.size + space + _SPARE) // self.page * self.page)
        self._transaction = self.environment.begin(write=True)
        self._large.clear()
        self._removed_ids.clear()
        self._absent_ids = None
        self.written = self._changes = 0

    def stored(self, table: bytes, key: bytes) -> bytes | None:
        value: bytes | None = self._transaction.get(key, None, self.handles[table])
        return value

    def lacks_id(self, key: bytes) -> bool:
        """Whether an id that LMDB did not find is truly not there."""
        self._absent_ids = self._absent_ids or AbsentIds(self._descriptor)
        return key in self._removed_ids or key in self._absent_ids

    def read_at(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

    def get(self, table: bytes, key: bytes, digest: int | None = None) -> Bytes | None:
        return fmt.checked_payload(table, key, self.stored(table, key), digest)

    def put(
        self,
        table: bytes,
        key: bytes,
        payload: Bytes,
        digest: int | None = None,
        last: bool = False,
    ) -> int:
        """Returns the value's length. `last` promises the highest key, which fills pages fully."""
        value = fmt.add_checksum(table, key, payload, digest)
        # LMDB would keep the longer run of pages, which py-lmdb's verifier takes for damage.
        if (table, key) in self._large:
            self.delete(table, key)
        if len(value) > self.page // 4:
            self._large.add((table, key))
        if not self._transaction.put(key, value, append=last, db=self.handles[table]):
            raise lmdb.Error(f"LMDB refused the key {key!r}")
        self.written += len(value)
        self._changes += 1
        return len(value)

    def delete(self, table: bytes, key: bytes) -> None:
        self._transaction.delete(key, db=self.handles[table])
        if table == fmt.IDS:
            self._removed_ids.add(key)
        self._changes += 1

    def commit(self) -> None:
        # LMDB leaves freed pages at the end unwritten, which would look like truncation. So the
        # file first gets more than the commit can need, as a hole, in case the process dies.
        size = self.size
        copied = min(8 * self.page * self._changes, size)
        most = size + copied + 3 * self.written + 64 * self._changes + _SPARE
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if limit != resource.RLIM_INFINITY:
            most = min(most, limit)
        if most > os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, most)
        transaction, self._transaction = self._transaction, None
        try:
            transaction.commit()
        finally:
            os.ftruncate(self._descriptor, self.size)
        if not self._sync and self.size > size and hasattr(os, "posix_fadvise"):
            # This starts the writing out without waiting, which leaves the last sync little to do.
            os.posix_fadvise(self._descriptor, size, self.size - size, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        """Whatever is not committed is dropped."""
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.abort()
        self.environment.close()


class DamagedIndex(Exception):
    """The chunk of this number fails its checksum."""


class IndexWriter:
    """A changed value's offset is 0 until after its commit. Its old one may still find the old
    value, with a valid checksum, on a page that LMDB has freed.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._changed: dict[int, bytearray] = {}
        self._moved: set[int] = set()

    def _chunk(self, number: int) -> bytearray:
        if number not in self._changed:
            key = fmt.chunk_key(number)
            payload = self._tables.get(META, key)
            if payload is None and self._tables.stored(META, key) is not None:
                raise DamagedIndex(number)
            self._changed[number] = bytearray(payload or b"")
        return self._changed[number]

    def row(self, position: int) -> list[int]:
        """The fields of a `IndexRow`."""
        number, line = divmod(position, ROWS_PER_CHUNK)
        if len(chunk := self._chunk(number)) <= line * ROW.size:
            raise DamagedIndex(number)
        return list(ROW.unpack_from(chunk, line * ROW.size))

    def set(self, position: int, row: Sequence[int] | None) -> None:
        """None removes the last row."""
        number, line = divmod(position, ROWS_PER_CHUNK)
        self._chunk(number)[line * ROW.size : (line + 1) * ROW.size] = (
            ROW.pack(*row) if row else b""
        )

    def is_valid(self, count: int) -> bool:
        """Whether every value of the first `count` records passes its checksum."""
        for number in range(-(-count // ROWS_PER_CHUNK)):
            if (chunk := self._tables.get(META, fmt.chunk_key(number))) is None:
                return False
            for position, row in enumerate(ROW.iter_unpack(chunk), number * ROWS_PER_CHUNK):
                key = fmt.position_key(position)
                for table, offset, length in zip(_COLUMNS, row[2::2], row[3::2], strict=True):
                    if length and not (
                        fmt.checked_payload(table, key, self._tables.read_at(offset, length))
                        or self._tables.get(table, key)
                    ):
                        return False
        return True

    def save(self) -> None:
        """Into the open transaction."""
        for number, chunk in sorted(self._changed.items()):
            if chunk:
                self._tables.put(META, fmt.chunk_key(number), bytes(chunk))
            else:
                self._tables.delete(META, fmt.chunk_key(number))
        self.note_moved(self._changed)
        self._changed = {}

    def note_moved(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._moved.update(range(max(number - _NEIGHBOURS, 0), number + _NEIGHBOURS + 1))

    def note_offsets(self) -> None:
        """Look up where values lie now that they are committed, and commit that too."""
        if not self._moved:
            return
        with self._tables.environment.begin(buffers=True) as transaction:
            chunks = {number: self._located(transaction, number) for number in sorted(self._moved)}
        self._moved.clear()
        self._tables.begin(4 * self._tables.page * (len(chunks) + 1024))
        for number, chunk in chunks.items():
            if chunk:
                self._tables.put(META, fmt.chunk_key(number), chunk)
        self._tables.commit()

    def _located(self, transaction: Any, number: int) -> bytes | None:
        """The chunk with its offsets corrected, or None if it needs no change."""
        handles, page, key = self._tables.handles, self._tables.page, fmt.chunk_key(number)
        value = transaction.get(key, db=handles[META])
        old = value and fmt.checked_payload(META, key, bytes(value))
        if not old:
            return None
        base = address_of(value) - offset_of(value, page)
        rows = np.frombuffer(bytearray(old), fmt.ROW_DTYPE)
        keys = [fmt.position_key(number * ROWS_PER_CHUNK + line) for line in range(len(rows))]
        for table, column in _COLUMNS.items():
            offsets, lengths = rows[f"{column}_offset"], rows[f"{column}_length"]
            # A value with pages of its own never moves, and looking it up would read it all.
            lines = np.flatnonzero((lengths > 0) & ((offsets == 0) | (lengths < page // 2)))
            get, handle = transaction.get, handles[table]
            found = [get(keys[line], None, handle) for line in lines.tolist()]
            offsets[lines] = [address_of(value) - base if value else 0 for value in found]
        return None if rows.tobytes() == old else rows.tobytes()
