"""Adding, changing and removing records, with the header, the index and the ids kept in step."""

import json
import os
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, compress
from operator import itemgetter
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple

import lmdb
from xxhash import xxh3_64_intdigest

from captiondb.errors import CaptionDBError
from captiondb.fs.staging import write_failure
from captiondb.images.encoded import TILED_PNG, Bytes, Encoded, ImageFormat
from captiondb.store import caption_fields, pickles
from captiondb.store import format as fmt
from captiondb.store.base import ImageId, UnknownId
from captiondb.store.format import EXTRAS, IDS, IMAGES, META, RECORDS
from captiondb.store.ids import id_key
from captiondb.store.write.entry import Entry, types_of
from captiondb.store.write.limits import WriteLimit
from captiondb.store.write.tables import DamagedIndex, IndexWriter, Tables

_CHANGES_TOGETHER = 1024
# Small records wait to be written together, up to so many bytes. More would part their images from
# their captions in the file, and salvage needs both to lie before a cut.
_HELD = 1 << 15


class CurrentRecord(NamedTuple):
    """A record as it stands, without its image."""

    position: int
    image_id: ImageId
    captions: list[str]
    format: ImageFormat
    image_digest: int
    extra: dict[str, Any]
    extra_digest: int
    digest: int


class _Change(NamedTuple):
    """What waits to be written to a record. What is None stays."""

    captions: list[str] | None
    notes: list[Any] | None
    fields: dict[str, Any]


class Refused(CaptionDBError):
    """A change that was turned down before it touched anything."""


def check_id_type(name: str, image_id: ImageId, earlier: str | None) -> None:
    if earlier not in (None, id_type := type(image_id).__name__):
        raise Refused(
            f"{name}: image_id {image_id!r} is of type {id_type}, and the ids before it of type "
            f"{earlier}. Use one type throughout."
        )


def _size(entry: Entry) -> int:
    return len(entry.image.data) + len(entry.record) + len(entry.extra)


class Editor(ABC):
    """Changes take effect together, at `commit`. A failed write drops them and ends the editor."""

    header: fmt.FileHeader
    first_position = 0  # in its dataset, for a shard's messages
    _trusts_ids = True  # as it wrote them itself

    def __init__(self, name: str, limit: WriteLimit) -> None:
        """It commits by itself whenever `limit` is reached."""
        self.name, self._limit, self._owner = name, limit, os.getpid()
        self.closed, self.size = True, 0

    @property
    def is_inherited(self) -> bool:
        """A forked child has a copy of this object, and shares its file and lock."""
        return os.getpid() != self._owner

    @property
    def fingerprint(self) -> str:
        return self.header.fingerprint

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """As `_guard`, for work that is done while the file is not open."""
        try:
            yield
        except BaseException as error:
            self.discard()
            if isinstance(error, OSError | lmdb.Error):
                raise write_failure(self.name, error) from None
            raise

    def _open(self, path: Path, *, sync: bool) -> None:
        self._tables = Tables(path, sync=sync)
        self._index, self.closed = IndexWriter(self._tables), False
        self._changed = 0  # records, since the last commit
        self._digest_changes: dict[int, int] = defaultdict(int)
        self._field_changes: Counter[tuple[str, str]] = Counter()
        self._waiting: dict[int, _Change] = {}
        self._new: list[Entry] = []  # the last records, which are counted and not yet written
        self._new_positions: dict[ImageId, int] = {}
        self._new_size = 0
        self._guard = _Guard(self)

    def _read_header(self) -> None:
        self._reserve(0)
        payload = self._tables.get(META, fmt.HEADER_KEY)
        if payload is None:
            raise self.damaged("its header")
        self.header = fmt.FileHeader(**json.loads(bytes(payload)))

    def _close(self) -> None:
        if not (self.closed or self.is_inherited):
            self.closed = True
            self._tables.close()

    def _reserve(self, size: int) -> None:
        """See that a transaction is open, and can take this many more bytes."""
        if not self._limit.allows(self._changed, self._tables.written + self._new_size, size):
            self.commit()
        if not self._tables.in_transaction:
            self._tables.begin(self._map_space(size))

    @abstractmethod
    def _map_space(self, size: int) -> int:
        """The most that the file may grow by, in a transaction that begins with this many bytes."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def discard(self) -> None:
        """End without committing. After `finish`, it does nothing."""

    def __len__(self) -> int:
        return self.header.count

    def __iter__(self) -> Iterator[CurrentRecord]:
        return map(self.at, range(len(self)))

    def at(self, position: int) -> CurrentRecord:
        with self._guard:
            self._reserve(0)
            return self._at(position)

    def _position_of(self, image_id: ImageId) -> int | None:
        if type(image_id).__name__ != self.header.id_type:
            return None
        if image_id in self._new_positions:
            return self._new_positions[image_id]
        key = id_key(image_id)
        value = self._tables.stored(IDS, key)
        if value is None and (self._trusts_ids or self._tables.lacks_id(key)):
            return None
        if (payload := fmt.checked_payload(IDS, key, value)) is None:
            raise self.damaged(f"the index entry of image_id {image_id!r}")
        return int.from_bytes(payload, "big")

    def position_of(self, image_id: ImageId) -> int | None:
        with self._guard:
            self._reserve(0)
            return self._position_of(image_id)

    def find(self, image_id: ImageId) -> CurrentRecord:
        with self._guard:
            self._reserve(0)
            position = self._position_of(image_id)
            found = None if position is None else self._at(position)
        if found is None or found.image_id != image_id:
            raise UnknownId(self.name, image_id)
        return found

    def _at(self, position: int) -> CurrentRecord:
        self._write_waiting()
        key = fmt.position_key(position)
        record = self._tables.get(RECORDS, key)
        try:
            image_id, captions, format, image_digest, extra_digest = pickles.load(record or b"")
        except pickles.InvalidRecord:
            raise self.damaged(f"record {position}") from None
        extra = (
            fmt.load_extra(self._payload(EXTRAS, position, extra_digest)) if extra_digest else {}
        )
        digest = fmt.record_digest(record or b"")
        return CurrentRecord(
            position, image_id, captions, format, image_digest, extra, extra_digest, digest
        )

    def _payload(self, table: bytes, position: int, digest: int | None = None) -> Bytes:
        payload = self._tables.get(table, fmt.position_key(position), digest)
        if payload is None:
            raise self.damaged(f"record {position}")
        return payload

    def damaged(self, part: str) -> CaptionDBError:
        return CaptionDBError(
            f"{self.name} cannot be edited: {part} is damaged. `captiondb verify --salvage OUT` "
            "makes a valid file."
        )

    def append(self, entry: Entry) -> None:
        with self._guard:
            self._reserve(size := _size(entry))
            self._check_new(entry.image_id)
            self._new_positions[entry.image_id] = len(self)
            self._new_size += size
            is_held = self._new_size < _HELD
            if is_held and type(entry.image.data) is not bytes:  # The caller may reuse it.
                entry = entry._replace(image=Encoded(entry.image.format, bytes(entry.image.data)))
            self._count_new([entry])
            if not is_held:
                self._write_new()

    def extend(self, entries: Sequence[Entry]) -> None:
        """`append` for records whose ids are known to be new. It is a little quicker."""
        ends, done = list(accumulate(map(_size, entries), initial=0)), 0
        with self._guard:
            while done < len(entries):
                self._write_new()
                self._reserve(ends[done + 1] - ends[done])
                room = self._limit.max_size - self._tables.written
                count = min(
                    bisect_right(ends, ends[done] + room) - 1 - done,
                    self._limit.max_count - self._changed,
                )
                self._count_new(run := entries[done : done + max(int(count), 1)])
                done += len(run)
            self._write_new()

    def _count_new(self, entries: Sequence[Entry]) -> None:
        self._new += entries
        self.header.count += len(entries)
        self._changed += len(entries)
        self.header.id_type = type(entries[0].image_id).__name__

    def _write_new(self) -> None:
        if not self._new:
            return
        ids, images, image_digests, records, extras, types, _ = zip(*self._new, strict=True)
        self._new, self._new_positions, self._new_size = [], {}, 0
        positions, put = range(len(self) - len(ids), len(self)), self._tables.put_many
        keys = list(map(fmt.position_key, positions))
        try:
            put(IDS, list(map(id_key, ids)), keys, new=True)
        except lmdb.KeyExistsError:  # `extend` takes its caller's word.
            raise CaptionDBError(
                f"{self.name} was given an image_id twice, so the dataset that it comes from is "
                "damaged. Run `captiondb verify` on that."
            ) from None
        lengths = (
            put(RECORDS, keys, records, last=True),
            put(IMAGES, keys, [image.data for image in images], image_digests, last=True),
            [len(extra) and len(extra) + fmt.CHECKSUM for extra in extras],
        )
        if any(extras):
            put(EXTRAS, list(compress(keys, extras)), list(filter(None, extras)), last=True)
        rows = [
            fmt.ROW.pack(format.height, format.width, 0, record, 0, image, 0, extra)
            for (format, _), record, image, extra in zip(images, *lengths, strict=True)
        ]
        self._index.extend(positions[0], rows)
        for position, digest in zip(positions, map(fmt.record_digest, records), strict=True):
            self._digest_changes[position] += digest
        self._field_changes.update(chain.from_iterable(types))
        self._note_codecs(image.format for image in images)

    def _note_codecs(self, formats: Iterable[ImageFormat]) -> None:
        """A release that cannot decode an image must refuse the file, and not call it damaged."""
        if TILED_PNG in map(itemgetter(0), formats):
            self.header.version = fmt.TILED_PNG_VERSION

    def image_bytes(self, record: CurrentRecord) -> Bytes:
        """Of what `find` just gave."""
        with self._guard:
            return self._payload(IMAGES, record.position, record.image_digest)

    def _check_new(self, image_id: ImageId) -> None:
        check_id_type(self.name, image_id, self.header.id_type)
        if (earlier := self._position_of(image_id)) is not None:
            raise Refused(
                f"{self.name}: duplicate image_id {image_id!r}, in records "
                f"{self.first_position + earlier} and {self.first_position + len(self)}. Give "
                "each image an id of its own."
            )

    def update(
        self,
        old: CurrentRecord,
        captions: list[str],
        extra: dict[str, Any] | None = None,
        image: Encoded | None = None,
    ) -> None:
        """Change what `find` just gave. What is None stays. `extra` holds JSON's types only."""
        with self._guard:
            self._reserve(len(image.data) if image else 0)
            self.header.edited = True
            self._changed += 1
            key, put = fmt.position_key(old.position), self._tables.put
            row = self._index.row(old.position)
            format, image_digest, extra_digest = old.format, old.image_digest, old.extra_digest
            if image is not None:
                self._note_codecs([image.format])
                format, image_digest = image.format, xxh3_64_intdigest(image.data)
                row[0:2], row[4:6] = format[1:3], (0, put(IMAGES, key, image.data, image_digest))
            if extra is not None:
                text = fmt.dump_extra(extra)
                extra_digest = fmt.extra_digest(text)
                row[6:8] = 0, put(EXTRAS, key, text, extra_digest) if text else 0
                if not text:
                    self._tables.delete(EXTRAS, key)
                self.count_types(types_of(old.extra), types_of(extra))
            record = pickles.dump(old.image_id, captions, format, image_digest, extra_digest)
            row[2:4] = 0, put(RECORDS, key, record)
            self._index.set(old.position, row)
            self._digest_changes[old.position] += fmt.record_digest(record) - old.digest

    def set_captions(
        self, position: int, captions: list[str], notes: list[Any] | None = None
    ) -> None:
        """At what `position_of` just gave. It is quicker than `update`, as it writes in batches.

        `notes` are each caption's fields. With None, the old ones stay if the captions do.
        """
        self._wait(position, _Change(captions, notes, {}))

    def set_fields(self, position: int, fields: dict[str, Any]) -> None:
        """As `set_captions`, for extra fields. The record keeps its others."""
        self._wait(position, _Change(None, None, fields))

    def _wait(self, position: int, change: _Change) -> None:
        if position in self._waiting or len(self._waiting) >= _CHANGES_TOGETHER:
            with self._guard:
                self._write_waiting()
        self._waiting[position] = change

    def _write_waiting(self) -> None:
        self._write_new()
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, {}
        positions, self.header.edited = sorted(waiting), True
        olds = self._payloads(RECORDS, positions)
        try:
            starts, digests, old_texts = zip(*map(pickles.split, olds), strict=True)
        except pickles.InvalidRecord:
            raise self.damaged("a record") from None
        has_notes = caption_fields.are_among(
            [*self.header.extra_fields, *(name for name, _ in self._field_changes)]
        )
        texts, changes = [], {}
        for position, old_text in zip(positions, old_texts, strict=True):
            captions, notes, fields = change = waiting[position]
            texts.append(old_text if captions is None else pickles.dump_captions(captions))
            if notes is None and texts[-1] != old_text:
                change = _Change(captions, notes := [], fields)
            if fields or (notes is not None and (has_notes or any(notes))):
                changes[position] = change
        extra_digests = dict(zip(positions, digests, strict=True))
        extra_digests |= self._write_extras(changes, extra_digests)
        records = list(map(pickles.join, starts, extra_digests.values(), texts))
        self._put_many(RECORDS, positions, records)
        for position, old, record in zip(positions, olds, records, strict=True):
            self._digest_changes[position] += fmt.record_digest(record) - fmt.record_digest(old)

    def _write_extras(self, changes: dict[int, _Change], digests: dict[int, int]) -> dict[int, int]:
        """By position. Returns the digests of the extra fields that changed."""
        having = [position for position in changes if digests[position]]
        olds, texts = dict(zip(having, self._payloads(EXTRAS, having), strict=True)), {}
        old_types: list[tuple[str, str]] = []
        new_types: list[tuple[str, str]] = []
        for position, (_, notes, fields) in changes.items():
            if fmt.extra_digest(payload := olds.get(position, b"")) != digests[position]:
                raise self.damaged(f"record {position}")
            old = fmt.load_extra(payload) if payload else {}
            new = (old if notes is None else caption_fields.replaced(old, notes)) | fields
            if (text := fmt.dump_extra(new)) != payload:
                old_types += types_of(old)
                new_types += types_of(new)
                texts[position] = text
        self.count_types(old_types, new_types)
        kept = {position: text for position, text in texts.items() if text}
        self._put_many(EXTRAS, list(kept), list(kept.values()))
        for position in sorted(texts.keys() - kept):
            self._tables.delete(EXTRAS, fmt.position_key(position))
            self._index.set_lengths(EXTRAS, [position], [0])
        return {position: fmt.extra_digest(text) for position, text in texts.items()}

    def _payloads(self, table: bytes, positions: list[int]) -> list[bytes]:
        found = self._tables.get_many(table, positions)
        return found or [bytes(self._payload(table, position)) for position in positions]

    def _put_many(self, table: bytes, positions: list[int], payloads: list[bytes]) -> None:
        lengths = self._tables.put_many(table, fmt.position_keys(positions), payloads)
        self._index.set_lengths(table, positions, lengths)

    def count_types(self, old: Iterable[tuple[str, str]], new: Iterable[tuple[str, str]]) -> None:
        """For the header: a record's fields had the `old` names and types, and have the `new`."""
        self._field_changes.subtract(Counter(old))
        self._field_changes.update(new)

    def remove(self, old: CurrentRecord) -> None:
        """The last record moves into the gap."""
        with self._guard:
            self.header.edited = True
            last = self._at(len(self) - 1)
            row = fmt.IndexRow(*self._index.row(last.position))
            self._reserve(row.image_length)
            if last.position != old.position:
                self._move(last, old.position)
                self._index.set(
                    old.position, row._replace(record_offset=0, image_offset=0, extra_offset=0)
                )
                self._digest_changes[old.position] += last.digest - old.digest
            for table in (RECORDS, IMAGES, EXTRAS):
                self._tables.delete(table, fmt.position_key(last.position))
            self._tables.delete(IDS, id_key(old.image_id))
            self._index.set(last.position, None)
            self._digest_changes[last.position] -= last.digest
            self._field_changes.subtract(types_of(old.extra))
            self.header.count -= 1
            self.header.id_type = self.header.id_type if len(self) else None

    def _move(self, record: CurrentRecord, position: int) -> None:
        key = fmt.position_key(position)
        self._tables.put(IDS, id_key(record.image_id), key)
        self._tables.put(RECORDS, key, self._payload(RECORDS, record.position))
        self._tables.put(IMAGES, key, self._payload(IMAGES, record.position, record.image_digest))
        if record.extra_digest:
            self._tables.put(EXTRAS, key, self._payload(EXTRAS, record.position))
        else:
            self._tables.delete(EXTRAS, key)

    def commit(self) -> None:
        with self._guard:
            if not self._tables.in_transaction:
                return
            self._write_waiting()
            self.header.fingerprint = fmt.changed(self.header.fingerprint, self._digest_changes)
            fmt.count_fields(self.header.extra_fields, self._field_changes)
            self._digest_changes.clear()
            self._field_changes.clear()
            self._index.save()
            self._tables.put(META, fmt.HEADER_KEY, self.header.to_json())
            self._tables.commit()
            self._note_offsets()
            self._changed, self.size = 0, self._tables.size

    def _note_offsets(self) -> None:
        self._index.note_offsets()


class _Guard:
    """Ends an editor whose change stopped half-way, and explains a failed write."""

    def __init__(self, editor: Editor) -> None:
        self._editor = weakref.proxy(editor)

    def __enter__(self) -> None:
        if self._editor.is_inherited:
            raise CaptionDBError(
                f"{self._editor.name}: a writer works only in the process that made it. Send the "
                "records there, or write a file in each process and merge them."
            )
        if self._editor.closed:
            raise CaptionDBError(
                f"{self._editor.name}: the writer is closed, or a write failed. Make a new one."
            )

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None or isinstance(error, Refused):
            return
        try:
            if isinstance(error, DamagedIndex | lmdb.CorruptedError | lmdb.PageNotFoundError):
                raise self._editor.damaged("its index") from None
            if isinstance(error, OSError | lmdb.Error):
                raise write_failure(self._editor.name, error) from None
        finally:  # afterwards, while a full disk is still seen to be full
            self._editor.discard()
