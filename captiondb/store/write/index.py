"""Keeping the index true while a file is written."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from captiondb.store import format as fmt
from captiondb.store.format import EXTRAS, IMAGES, META, RECORDS, ROW, ROWS_PER_CHUNK
from captiondb.store.read.handle import offset_of
from captiondb.store.read.ranges import address_of
from captiondb.store.write.tables import Tables

_COLUMNS = {RECORDS: "record", IMAGES: "image", EXTRAS: "extra"}
_NEIGHBOURS = 2  # chunks on each side, whose small values may share a page with a changed one


class DamagedIndex(Exception):
    """The chunk of this number fails its checksum."""


class Index:
    """A changed value's offset is 0 until after its commit. Its old one may still find the old
    value, with a sound checksum, on a page that LMDB has freed.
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
        """The fields of a `Row`."""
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

    def is_sound(self, count: int) -> bool:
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
        """The chunk with its offsets mended, or None if it needs no change."""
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
