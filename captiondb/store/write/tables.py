"""The tables of a file that is being written: one transaction at a time, and sealed values."""

import os
import resource
from typing import Any

import lmdb

from captiondb.images.encoded import Bytes
from captiondb.store import format as fmt
from captiondb.store.tree import AbsentIds

_SPARE = 1 << 20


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

    def begin(self, room: int) -> None:
        """The map cannot grow during a transaction, and a huge one fails under `ulimit -v`."""
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit != resource.RLIM_INFINITY:
            room = min(room, limit // 8)
        if self.environment.info()["map_size"] < self.size + room:
            self.environment.set_mapsize((self.size + room + _SPARE) // self.page * self.page)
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
