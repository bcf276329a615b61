"""The tables of a file that is being written, and the index of where their values lie."""

import io
import os
import resource
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import compress, repeat
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from captiondb.images.encoded import Bytes
from captiondb.store import format as fmt
from captiondb.store import tree
from captiondb.store.format import EXTRAS, IMAGES, META, RECORDS, ROW, ROWS_PER_CHUNK
from captiondb.store.write.committed import CommittedTree

_SPARE = 1 << 20
_LARGE_BLOCK = 30 << 20
_CHUNKS_TOGETHER = 256

_COLUMNS = {RECORDS: "record", IMAGES: "image", EXTRAS: "extra"}
_PAGE_PER_NEIGHBOUR = 2048  # Small values of the chunks on each side share a changed one's page.


class Tables:
    """The caller holds the file's exclusive lock. An empty file is set up.

    In a file that was there before, a damaged page is an `lmdb.CorruptedError` and no crash.
    """

    def __init__(self, path: Path, *, sync: bool) -> None:
        with ExitStack() as opened:
            self._open(path, sync, opened)
            self._opened = opened.pop_all()

    def _open(self, path: Path, sync: bool, opened: ExitStack) -> None:
        file = opened.enter_context(path.open("r+b"))
        descriptor = file.fileno()
        self._descriptor, self._sync = descriptor, sync
        # LMDB allocates each commit's pages afresh, and glibc would give them back to the system
        # each time. Once it has freed one large block, it keeps twice as much for reuse.
        np.empty(_LARGE_BLOCK, np.uint8)
        self._checks_pages = os.fstat(descriptor).st_size > 0
        if not self._checks_pages:
            file.write(tree.empty_file(tree.NEW_PAGE_SIZE))
            file.flush()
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
        opened.enter_context(self.environment)
        self._transaction: Any = None
        self.written = self._changes = 0
        self._large: dict[bytes, set[bytes]] = defaultdict(set)  # by table: this transaction's keys
        self._removed_ids: set[bytes] = set()  # in this transaction
        self._tree: tree.LocalTree | None = None
        self.page: int = self.environment.stat()["psize"]
        # A page that is not there would kill the process.
        if os.fstat(descriptor).st_size < self.size:
            raise lmdb.CorruptedError("it is cut short")
        self.committed = CommittedTree(descriptor, self.page)
        if self._checks_pages:
            self.committed.check_file(fmt.TABLES)
        self.handles = {name: self.environment.open_db(name) for name in fmt.TABLES}
        self.committed.reload()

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
        self._tree = None
        self.written = self._changes = 0

    def stored(self, table: bytes, key: bytes) -> bytes | None:
        if self._checks_pages:
            self.committed.check(table, key)
        value: bytes | None = self._transaction.get(key, None, self.handles[table])
        return value

    def lacks_id(self, key: bytes) -> bool:
        """Whether an id that LMDB did not find is truly not there."""
        self._tree = self._tree or tree.LocalTree(self._descriptor)
        return key in self._removed_ids or self._tree.lacks_id(key)

    def read_at(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

    def get(self, table: bytes, key: bytes, digest: int | None = None) -> Bytes | None:
        return fmt.checked_payload(table, key, self.stored(table, key), digest)

    def get_many(self, table: bytes, positions: list[int]) -> list[bytes] | None:
        """`get` for ascending positions. None unless all are valid."""
        keys = fmt.position_keys(positions)
        if self._checks_pages:
            self.committed.check_all(table, keys)
        values = list(map(self._transaction.cursor(self.handles[table]).get, keys, repeat(b"")))
        payloads = [value[: -fmt.CHECKSUM] for value in values]
        checksums = b"".join([value[-fmt.CHECKSUM :] for value in values])
        return None if fmt.failed_checksums(table, positions, payloads, checksums) else payloads

    def put(self, table: bytes, key: bytes, payload: Bytes, digest: int | None = None) -> int:
        """Returns the value's length."""
        return self.put_many(table, [key], [payload], [digest])[0]

    def put_many(
        self,
        table: bytes,
        keys: list[bytes],
        payloads: Sequence[Bytes],
        digests: Iterable[int | None] = repeat(None),
        *,
        new: bool = False,
        last: bool = False,
    ) -> list[int]:
        """Returns the values' lengths.

        `new` promises keys that the table lacks, and `last` the highest ones, which fills pages up.
        """
        values = list(map(fmt.add_checksum, repeat(table), keys, payloads, digests))
        lengths, large = list(map(len, values)), self._large[table]
        if self._checks_pages:
            self.committed.check_all(table, sorted(keys))
        # LMDB would keep the longer run of pages, which py-lmdb's verifier takes for damage.
        for key in sorted(large.intersection(keys)):
            self.delete(table, key)
        large.update(compress(keys, map((self.page // 4).__lt__, lengths)))
        cursor = self._transaction.cursor(self.handles[table])
        pairs = zip(keys, values, strict=True)
        if cursor.putmulti(pairs, overwrite=not new, append=last)[1] != len(keys):
            raise lmdb.KeyExistsError(f"LMDB refused one of the keys from {keys[0]!r} on")
        self.written += sum(lengths)
        self._changes += len(keys)
        return lengths

    def delete(self, table: bytes, key: bytes) -> None:
        if self._checks_pages:
            self.committed.check_removal(table, key)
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
        self.committed.reload()
        if not self._sync and self.size > size and hasattr(os, "posix_fadvise"):
            # This starts the writing out without waiting, which leaves the last sync little to do.
            os.posix_fadvise(self._descriptor, size, self.size - size, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        """Whatever is not committed is dropped."""
        transaction, self._transaction = self._transaction, None
        if transaction is not None:
            transaction.abort()
        self._opened.close()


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

    def extend(self, position: int, rows: list[bytes]) -> None:
        """Add packed rows after the last, from this position on."""
        done = 0
        while done < len(rows):
            number, line = divmod(position + done, ROWS_PER_CHUNK)
            own = rows[done : done + ROWS_PER_CHUNK - line]
            self._chunk(number)[line * ROW.size :] = b"".join(own)
            done += len(own)

    def set_lengths(self, table: bytes, positions: list[int], lengths: list[int]) -> None:
        """Of values that were just put."""
        for position, length in zip(positions, lengths, strict=True):
            number, line = divmod(position, ROWS_PER_CHUNK)
            if len(chunk := self._changed.get(number) or self._chunk(number)) <= line * ROW.size:
                raise DamagedIndex(number)
            fmt.SPAN.pack_into(chunk, line * ROW.size + fmt.SPAN_AT[table], 0, length)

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
        reach = self._tables.page // _PAGE_PER_NEIGHBOUR
        for number in numbers:
            self._moved.update(range(max(number - reach, 0), number + reach + 1))

    def note_offsets(self) -> None:
        """Look up where values lie now that they are committed, and commit that too."""
        if not self._moved:
            return
        numbers, self._moved = sorted(self._moved), set()
        self._tables.begin(4 * self._tables.page * (len(numbers) + 1024))
        for first in range(0, len(numbers), _CHUNKS_TOGETHER):
            self._correct(numbers[first : first + _CHUNKS_TOGETHER])
        self._tables.commit()

    def _correct(self, numbers: list[int]) -> None:
        tables = self._tables
        chunks = {n: chunk for n in numbers if (chunk := tables.get(META, fmt.chunk_key(n)))}
        if not chunks:
            return
        rows = np.frombuffer(bytearray().join(chunks.values()), fmt.ROW_DTYPE)
        positions = np.concatenate(
            [n * ROWS_PER_CHUNK + np.arange(len(chunk) // ROW.size) for n, chunk in chunks.items()]
        )
        for table, column in _COLUMNS.items():
            offsets, lengths = rows[f"{column}_offset"], rows[f"{column}_length"]
            # A value with pages of its own never moves.
            unsure = (lengths > 0) & ((offsets == 0) | (lengths < tables.page // 2))
            earlier = offsets[unsure].astype(np.int64)
            offsets[unsure] = tables.committed.offsets(table, positions[unsure], earlier)
        corrected = io.BytesIO(rows.tobytes())
        for number, old in chunks.items():
            if (new := corrected.read(len(old))) != bytes(old):
                tables.put(META, fmt.chunk_key(number), new)
