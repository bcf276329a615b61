"""Reading a captiondb file."""

import errno
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lmdb
import numpy as np
from numpy.typing import NDArray

from captiondb.errors import CaptionDBError
from captiondb.images.encoded import Blobs, Bytes, Encoded
from captiondb.store import format as fmt
from captiondb.store import pickles
from captiondb.store.base import (
    BAD_EXTRA,
    BAD_IMAGE,
    Head,
    ImageId,
    Record,
    Store,
    UnreadableDataset,
    read_failure,
)
from captiondb.store.format import EXTRAS, IDS, IMAGES, META, RECORDS, ROW, ROWS_PER_CHUNK, IndexRow
from captiondb.store.id_table import read_id_table
from captiondb.store.ids import IdTable, id_key
from captiondb.store.read.handle import Handle
from captiondb.store.tree import LocalTree

if TYPE_CHECKING:
    from captiondb.store.read.batches import BatchReader

_NO_HINTS = IndexRow(0, 0, 0, 0, 0, 0, 0, 0)


class FileStore(Store):
    """A local captiondb file, which cannot be edited while this is open.

    Values are read at the index's offsets, or else through LMDB, and every checksum is checked.
    A checksum would hold for another dataset's record too, so after records are read the file is
    seen to be unchanged. Images and extra fields are bound to their records by digests.

    It is apart from `ShardedStore` because LMDB's own map makes opening it, and reading one
    record, quicker.
    """

    def __init__(self, name: str, handle: Handle) -> None:
        self.name, self.path, self._handle = name, str(Path(name).resolve()), handle
        try:
            self._tables = {META: handle.table(META)}
            self.header = fmt.finished_header(name, self._json(fmt.HEADER_KEY))
            self._tables = {table: handle.table(table) for table in fmt.TABLES}
        except lmdb.Error as error:
            raise self._broken(f"its tables cannot be read ({error})") from None
        self.count, self.fingerprint = self.header.count, self.header.fingerprint
        handle.watch.fingerprint = self.fingerprint
        self.holds_columns = self.header.version == fmt.COLUMNS_VERSION
        self.field_counts = self.header.extra_fields

    def _json(self, key: bytes) -> Any:
        payload = self.find_payload(META, key)
        if payload is None:
            raise self._broken(f"its {key.decode()} fails its checksum")
        return json.loads(bytes(payload))

    def _broken(self, reason: str) -> CaptionDBError:
        return UnreadableDataset.broken(self.name, reason)

    def _stored(self, table: bytes, key: bytes) -> bytes | None:
        try:
            with self._handle.begin() as transaction:
                value: bytes | None = transaction.get(key, db=self._tables[table])
        except (lmdb.Error, MemoryError):
            return b""  # which fails every checksum
        return value

    def find_payload(self, table: bytes, key: bytes, digest: int | None = None) -> Bytes | None:
        """A payload as LMDB's tree finds it. None if it is absent or damaged."""
        return fmt.checked_payload(table, key, self._stored(table, key), digest)

    def _read(
        self, table: bytes, position: int, offset: int, length: int, digest: int | None = None
    ) -> Bytes | None:
        """By the hint, which from a cold disk is several times quicker, or else through LMDB."""
        key = fmt.position_key(position)
        if 0 < offset <= self._handle.size - length:
            try:
                value = os.pread(self._handle.descriptor, length, offset)
            except OSError as error:
                if error.errno == errno.ESTALE:
                    raise read_failure(self.name, error) from None
                raise self.damaged(position, f"the disk answered '{error.strerror}'") from None
            if (payload := fmt.checked_payload(table, key, value, digest)) is not None:
                return payload
        return self.find_payload(table, key, digest)

    def row(self, position: int) -> IndexRow | None:
        """None if that part of the index is damaged."""
        number, line = divmod(position, ROWS_PER_CHUNK)
        chunk = self.find_payload(META, fmt.chunk_key(number))
        if chunk is None or len(chunk) < (line + 1) * ROW.size:
            return None
        return IndexRow._make(ROW.unpack_from(chunk, line * ROW.size))

    def head(self, position: int) -> Head:
        row = self.row(position) or _NO_HINTS
        payload = self._read(RECORDS, position, row.record_offset, row.record_length)
        self._handle.check()
        return pickles.load_head(self, position, payload, (row.image_offset, row.image_length))

    def image_digest(self, head: Head) -> int:
        return int(head.locator[2])

    def image(self, head: Head) -> Encoded:
        payload = self._read(IMAGES, head.position, *head.locator[:3])
        if payload is None:
            self._handle.check()
            raise self.damaged(head.position, BAD_IMAGE, head.image_id)
        return Encoded(head.form, payload)

    @cached_property
    def _batches(self) -> "BatchReader":
        from captiondb.store.read.batches import BatchReader  # `info` has no need of Numba.

        handle, find = self._handle, partial(_chunk_offsets, self._tree)
        return BatchReader(handle.descriptor, [], [self.count], [handle.size], find)

    def heads(self, positions: Sequence[int], *, images: bool = True) -> list[Head]:
        heads = self._batches.heads(positions, super().heads, images)
        self._handle.check()
        return heads

    def image_nbytes(self, heads: Sequence[Head]) -> int:
        return sum(min(head.locator[1], self._handle.size) for head in heads)

    def images(self, heads: Sequence[Head], into: NDArray[np.uint8] | None = None) -> Blobs:
        return self._batches.images(heads, into) or super().images(heads, into)

    def extras(self, heads: Sequence[Head]) -> list[dict[str, Any]]:
        return self._batches.extras(heads) or super().extras(heads)

    def records(self, positions: Sequence[int]) -> list[Record]:
        records = self._batches.records(positions) or super().records(positions)
        self._handle.check()
        return records

    def record_payloads(self, positions: Sequence[int]) -> list[bytes] | None:
        """Twice as quick as by hints. Each key is sought: stepping onto a bad page would abort."""
        with suppress(lmdb.Error, MemoryError), self._handle.begin() as transaction:
            found = transaction.cursor(self._tables[RECORDS]).getmulti(fmt.position_keys(positions))
            payloads = [value[: -fmt.CHECKSUM] for _, value in found]
            checksums = b"".join([value[-fmt.CHECKSUM :] for _, value in found])
            all_there = len(found) == len(positions)
            if all_there and not fmt.failed_checksums(RECORDS, positions, payloads, checksums):
                self._handle.check()
                return payloads
        return None

    def captions(self, positions: Sequence[int]) -> list[tuple[ImageId, list[str]]]:
        if payloads := self.record_payloads(positions):
            with suppress(pickles.InvalidRecord):
                loaded = pickles.load_all(b"".join(payloads), len(positions))
                return [(image_id, captions) for image_id, _, captions in loaded]
        return super().captions(positions)

    def ids_at(self, positions: Sequence[int]) -> list[ImageId]:
        return pickles.ids_in(self.record_payloads(positions)) or super().ids_at(positions)

    def extra(self, head: Head) -> dict[str, Any]:
        if not (digest := head.locator[3]):
            return {}
        row = self.row(head.position) or _NO_HINTS
        payload = self._read(EXTRAS, head.position, row.extra_offset, row.extra_length, digest)
        if payload is None:
            self._handle.check()
            raise self.damaged(head.position, BAD_EXTRA, head.image_id)
        return fmt.load_extra(payload)

    def position_of(self, image_id: ImageId) -> int | None:
        if type(image_id).__name__ != self.header.id_type:
            return None
        key = id_key(image_id)
        if (value := self._stored(IDS, key)) is None and self._tree.lacks_id(key):
            self._handle.check()
            return None
        position = int.from_bytes(fmt.checked_payload(IDS, key, value) or b"\xff" * 8, "big")
        if position >= self.count or self.head(position).image_id != image_id:
            raise self._broken(f"the index entry of image_id {image_id!r} is wrong")
        return position

    @cached_property
    def _tree(self) -> LocalTree:
        return LocalTree(self._handle.descriptor)

    def indexed_ids(self) -> dict[int, int]:
        """Integer ids by position, from the id index alone. A bad page may abort the process."""
        if self.header.id_type != "int":
            return {}
        with self._handle.begin() as transaction:
            return {
                int.from_bytes(payload, "big"): int.from_bytes(key, "big", signed=True)
                for key, value in transaction.cursor(self._tables[IDS])
                if (payload := fmt.checked_payload(IDS, bytes(key), bytes(value))) is not None
            }

    def read_slices(
        self, heads: Sequence[Head], spans: NDArray[np.int64], out: NDArray[np.uint8]
    ) -> list[int]:
        return self._batches.read_slices(heads, spans, out)

    def id_table(self) -> IdTable:
        table = self._tree.layout and read_id_table(
            self._tree.pages, *self._tree.layout, self.count, self.header.id_type
        )
        self._handle.check()
        return table or super().id_table()

    def sizes(self) -> NDArray[np.uint32]:
        sizes = np.empty((self.count, 2), np.uint32)
        for number, start in enumerate(range(0, self.count, ROWS_PER_CHUNK)):
            chunk = self.find_payload(META, fmt.chunk_key(number))
            if chunk is None:
                return super().sizes()
            sizes[start : start + ROWS_PER_CHUNK] = fmt.sizes_in(chunk)
        self._handle.check()
        return sizes

    def info(self) -> dict[str, Any]:
        metadata = self._json(fmt.METADATA_KEY)
        return fmt.described(self.name, self.header, self._handle.size, metadata)


def _chunk_offsets(tree: LocalTree, places: Sequence[tuple[int, int]]) -> list[int]:
    """Where these parts of the index lie, or 0 if the tree does not say."""
    return [offset for offset, _ in tree.find(META, [fmt.chunk_key(n) for _, n in places])]
