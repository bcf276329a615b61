"""Writing a new captiondb file, one commit at a time."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lmdb
import numpy as np

from captiondb.errors import CaptionDBError
from captiondb.store import format as fmt
from captiondb.store.base import ImageId
from captiondb.store.entry import Entry, to_json
from captiondb.store.format import EXTRAS, IDS, IMAGES, META, RECORDS, ROW, ROWS_PER_CHUNK, Row
from captiondb.store.handle import offset_of
from captiondb.store.opening import PathLike
from captiondb.store.staging import Staging

_COMMIT_BYTES = 32 << 20
_COMMIT_RECORDS = 8192
_CHUNKS_PER_COMMIT = 4096
_COLUMNS = {RECORDS: "record", IMAGES: "image", EXTRAS: "extra"}


class Builder:
    """Appends entries in bounded memory. Nothing is at `path` until `finish`."""

    def __init__(
        self, path: PathLike, *, replace: bool, settings: dict[str, Any], metadata: Any = None
    ) -> None:
        metadata = to_json("metadata", metadata)
        self.header = fmt.Header(settings=settings)
        self._pending: list[Entry] = []
        self._pending_ids: dict[bytes, int] = {}
        self._pending_bytes = 0
        self._environment: Any = None
        self._staging = Staging(path, replace=replace)
        self.name = self._staging.name
        with self._guarded():
            # lib_version 0 is the format that every LMDB tool opens.
            self._environment = lmdb.open(
                str(self._staging.partial),
                subdir=False,
                lock=False,
                max_dbs=len(fmt.TABLES),
                lib_version=0,
            )
            self._page = self._environment.stat()["psize"]
            self._tables = {name: self._environment.open_db(name) for name in fmt.TABLES}
            self._put_meta({fmt.HEADER_KEY: self.header.to_json(), fmt.METADATA_KEY: metadata})

    def __len__(self) -> int:
        return self.header.count + len(self._pending)

    @property
    def closed(self) -> bool:
        return self._environment is None

    def position_of(self, image_id: ImageId) -> int | None:
        key = fmt.id_key(image_id)
        if key in self._pending_ids:
            return self._pending_ids[key]
        with self._environment.begin() as transaction:
            value = transaction.get(key, db=self._tables[IDS])
        return None if value is None else int.from_bytes(value[: -fmt.CHECKSUM], "big")

    def append(self, entry: Entry) -> None:
        """An id that is taken, or of the other type, is refused and changes nothing."""
        id_type = type(entry.image_id).__name__
        if self.header.id_type not in (None, id_type):
            raise CaptionDBError(
                f"{self.name}: image_id {entry.image_id!r} is of type {id_type}, and the ids "
                f"before it of type {self.header.id_type}. Use one type throughout."
            )
        if (earlier := self.position_of(entry.image_id)) is not None:
            raise CaptionDBError(
                f"{self.name}: duplicate image_id {entry.image_id!r}, in records {earlier} and "
                f"{len(self)}. Give each image an id of its own."
            )
        self.header.id_type = id_type
        self._pending_ids[fmt.id_key(entry.image_id)] = len(self)
        self._pending.append(entry)
        self._pending_bytes += len(entry.image.data) + len(entry.record) + len(entry.extra)
        if self._pending_bytes >= _COMMIT_BYTES or len(self._pending) >= _COMMIT_RECORDS:
            self.commit()

    def commit(self) -> None:
        if not self._pending:
            return
        start, entries = self.header.count, self._pending
        header = _grown(self.header, entries)

        def write(transaction: Any) -> None:
            rows = [self._put_entry(transaction, start + i, e) for i, e in enumerate(entries)]
            self._extend_index(transaction, start, rows)
            self._put(transaction, META, fmt.HEADER_KEY, header.to_json())

        with self._guarded():
            self._write(write, self._pending_bytes + len(entries) * self._page)
            # Large values never move again, and are still in memory: looking them up is free now.
            self._note_offsets(start, header.count, large=True)
        self.header = header
        self._pending, self._pending_ids, self._pending_bytes = [], {}, 0

    def finish(self) -> None:
        self.commit()
        with self._guarded():
            self._note_offsets(0, self.header.count, large=False)
            self.header.complete = True
            self._put_meta({fmt.HEADER_KEY: self.header.to_json()})
            self._close_environment()
            self._staging.publish()

    def discard(self) -> None:
        self._close_environment()
        self._staging.discard()

    def _close_environment(self) -> None:
        environment, self._environment = self._environment, None
        if environment is not None:
            environment.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A write that fails or is interrupted ends the file."""
        try:
            yield
        except BaseException as error:
            self.discard()
            if isinstance(error, OSError | lmdb.Error):
                raise self._staging.failure(error) from None
            raise

    def _used(self) -> int:
        return int((self._environment.info()["last_pgno"] + 1) * self._page)

    def _write(self, change: Callable[[Any], None], room: int) -> None:
        """Run `change` in a transaction. The map grows as needed: a huge one fails under ulimit."""
        while True:
            room = 2 * room + (1 << 20)
            if self._environment.info()["map_size"] < self._used() + room:
                self._environment.set_mapsize((self._used() + room) // self._page * self._page)
            try:
                with self._environment.begin(write=True) as transaction:
                    change(transaction)
            except lmdb.MapFullError:
                continue
            # LMDB may leave freed pages at the end unwritten, which would look like truncation.
            os.ftruncate(self._staging.descriptor, self._used())
            return

    def _put(
        self, transaction: Any, table: bytes, key: bytes, payload: Any, digest: int | None = None
    ) -> int:
        value = fmt.seal(table, key, payload, digest)
        if not transaction.put(key, value, append=table in _COLUMNS, db=self._tables[table]):
            raise lmdb.Error(f"LMDB refused the key {key!r}")
        return len(value)

    def _put_meta(self, values: dict[bytes, bytes]) -> None:
        def write(transaction: Any) -> None:
            for key, payload in values.items():
                self._put(transaction, META, key, payload)

        self._write(write, sum(map(len, values.values())))

    def _put_entry(self, transaction: Any, position: int, entry: Entry) -> Row:
        key, (form, data) = fmt.position_key(position), entry.image
        self._put(transaction, IDS, fmt.id_key(entry.image_id), key)
        record = self._put(transaction, RECORDS, key, entry.record)
        image = self._put(transaction, IMAGES, key, data, entry.image_digest)
        extra = self._put(transaction, EXTRAS, key, entry.extra) if entry.extra else 0
        return Row(form.height, form.width, 0, record, 0, image, 0, extra)

    def _chunk(self, transaction: Any, number: int) -> bytes:
        value = transaction.get(fmt.chunk_key(number), db=self._tables[META])
        return b"" if value is None else bytes(value[: -fmt.CHECKSUM])

    def _extend_index(self, transaction: Any, start: int, rows: list[Row]) -> None:
        first, size = start // ROWS_PER_CHUNK, ROWS_PER_CHUNK * ROW.size
        data = self._chunk(transaction, first) + b"".join(ROW.pack(*row) for row in rows)
        for number, at in enumerate(range(0, len(data), size), first):
            self._put(transaction, META, fmt.chunk_key(number), data[at : at + size])

    def _note_offsets(self, start: int, stop: int, *, large: bool) -> None:
        """Fill in the offsets of values that have pages of their own, or of all the others.

        An offset is known only after its commit, and a small value moves whenever its page does.
        """
        numbers = range(start // ROWS_PER_CHUNK, -(-stop // ROWS_PER_CHUNK))
        for first in range(0, len(numbers), _CHUNKS_PER_COMMIT):
            with self._environment.begin(buffers=True) as transaction:
                chunks = {
                    fmt.chunk_key(number): self._located(transaction, number, large)
                    for number in numbers[first : first + _CHUNKS_PER_COMMIT]
                }
            self._put_meta(chunks)

    def _located(self, transaction: Any, number: int, large: bool) -> bytes:
        rows = np.frombuffer(bytearray(self._chunk(transaction, number)), fmt.ROW_DTYPE)
        for table, column in _COLUMNS.items():
            offsets, lengths = rows[f"{column}_offset"], rows[f"{column}_length"]
            wanted = (offsets == 0) & (lengths > (self._page if large else 0))
            for line in np.flatnonzero(wanted).tolist():
                key = fmt.position_key(number * ROWS_PER_CHUNK + line)
                offsets[line] = offset_of(transaction.get(key, db=self._tables[table]), self._page)
        return rows.tobytes()


def _grown(header: fmt.Header, entries: list[Entry]) -> fmt.Header:
    header = copy.deepcopy(header)
    digests = [entry.digest for entry in entries]
    header.fingerprint = fmt.fingerprint_with(header.fingerprint, header.count, digests)
    header.count += len(entries)
    for entry in entries:
        for name, kind in entry.extra_types.items():
            counts = header.extra_fields.setdefault(name, {})
            counts[kind] = counts.get(kind, 0) + 1
    return header
