"""Finding values by reading a file page by page, for when LMDB's own structure is damaged.

A value's checksum covers its table and key, so one that is found this way is known for what it is.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from captiondb.columns.format import copied_entry
from captiondb.errors import CaptionDBError
from captiondb.images.encoded import Bytes, Encoded
from captiondb.store import format as fmt
from captiondb.store import pickles
from captiondb.store.format import EXTRAS, IMAGES, META, RECORDS, FileHeader
from captiondb.store.tree import LEAF, PAGE_SIZES, Layout, LocalTree, Page
from captiondb.store.write.entry import Entry

_LONGEST = 1 << 30


class RecoveredValue(NamedTuple):
    """Where a value that passed its checksum lies. It may be an older version."""

    table: bytes
    key: bytes
    offset: int
    length: int

    def read(self, descriptor: int) -> bytes:
        """The payload."""
        return os.pread(descriptor, self.length - fmt.CHECKSUM, self.offset)


class PageSearch:
    """What a search of the pages finds. It is made on first need."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @cached_property
    def _values(self) -> dict[tuple[bytes, bytes], dict[int, RecoveredValue]]:
        """By table and key, and then by digest."""
        values: dict[tuple[bytes, bytes], dict[int, RecoveredValue]] = defaultdict(dict)
        for value, payload in _valid_values(self._descriptor):
            versions, digest = values[value.table, value.key], xxh3_64_intdigest(payload)
            if digest not in versions or not self.is_live(versions[digest]):
                versions[digest] = value
        return values

    def _payloads(self, table: bytes, key: bytes, digest: int | None = None) -> list[bytes]:
        versions = self._values.get((table, key), {})
        return [
            v.read(self._descriptor) for found, v in versions.items() if digest in (None, found)
        ]

    def description(self) -> tuple[FileHeader, Any]:
        """Each commit leaves a header. The count is known if those of the finished file agree."""
        found = [json.loads(payload) for payload in self._payloads(META, fmt.HEADER_KEY)]
        if any(fields["version"] > fmt.NEWEST_VERSION for fields in found):
            raise CaptionDBError("This file is of a newer format. Upgrade captiondb.")
        counts = {fields["count"] for fields in found if fields["complete"]}
        header = FileHeader(
            count=counts.pop() if len(counts) == 1 else 0,
            edited=any(fields["edited"] for fields in found),
            settings=found[0]["settings"] if found else {},
        )
        return header, json.loads((self._payloads(META, fmt.METADATA_KEY) or [b"{}"])[0])

    def is_other_than(self, fingerprint: str) -> bool:
        headers = map(json.loads, self._payloads(META, fmt.HEADER_KEY))
        found = {fields["fingerprint"] for fields in headers if fields["complete"]}
        return bool(found) and fingerprint not in found

    def positions(self, count: int) -> list[int]:
        found = (int.from_bytes(key, "big") for table, key in self._values if table == RECORDS)
        return sorted(position for position in found if not count or position < count)

    @cached_property
    def _live(self) -> tuple[set[int], bool]:
        return _live_records(self._descriptor)

    def is_live(self, record: RecoveredValue) -> bool:
        return record.offset in self._live[0]

    def knows_every_live_record(self) -> bool:
        return self._live[1]

    def record(self, position: int) -> RecoveredValue | None:
        """The version in the last commit's tree, or else the last in the file."""
        versions = self._values.get((RECORDS, fmt.position_key(position)), {}).values()
        return max(versions, key=lambda value: (self.is_live(value), value.offset), default=None)

    def entry(self, record: RecoveredValue) -> Entry | None:
        """None unless the record's own image and fields are found too."""
        with suppress(ValueError):
            image_id, captions, format, image_digest, extra_digest = pickles.load(
                record.read(self._descriptor)
            )
            (image,) = self._payloads(IMAGES, record.key, image_digest)
            (extra,) = (
                self._payloads(EXTRAS, record.key, extra_digest) if extra_digest else (b"{}",)
            )
            return copied_entry(image_id, Encoded(format, image), captions, fmt.load_extra(extra))
        return None


def _valid_values(descriptor: int) -> Iterator[tuple[RecoveredValue, Bytes]]:
    """Every valid value that a leaf page or the index leads to, with its payload.

    Pages that LMDB has freed give their old values too.
    """
    size, page_size = os.fstat(descriptor).st_size, _page_size(descriptor)
    seen = set()

    def follow(key: bytes, offset: int, length: int) -> Iterator[tuple[RecoveredValue, Bytes]]:
        if (key, offset) in seen or not 0 < offset <= size - length or length > _LONGEST:
            return
        value = os.pread(descriptor, length, offset)
        for table in (RECORDS, IMAGES, EXTRAS, META):
            if (payload := fmt.checked_payload(table, key, value)) is not None:
                seen.add((key, offset))
                yield RecoveredValue(table, key, offset, length), payload
                if table == META and key[:-8] == fmt.chunk_key(0)[:-8]:
                    for hint in _hints(key, payload):
                        yield from follow(*hint)
                return

    for number in range(2, -(-size // page_size)):
        data = os.pread(descriptor, page_size, number * page_size)
        for node in Page(data, number, Layout(page_size)).recovered():
            yield from follow(*node)


def _live_records(descriptor: int) -> tuple[set[int], bool]:
    """The offsets of the records that the last commit's tree leads to, and whether it is whole."""
    tree, is_whole = LocalTree(descriptor, _page_size(descriptor)), True
    offsets: set[int] = set()
    for leaf in tree.leaves(RECORDS):
        is_whole = is_whole and leaf.kind == LEAF
        offsets.update(offset for _, offset, _ in leaf.recovered())
    return offsets, is_whole and bool(offsets)


def _hints(key: bytes, chunk: Bytes) -> Iterator[tuple[bytes, int, int]]:
    first = int.from_bytes(key[-8:], "big") * fmt.ROWS_PER_CHUNK
    for position, row in enumerate(fmt.ROW.iter_unpack(chunk), first):
        for offset, length in zip(row[2::2], row[3::2], strict=True):
            yield fmt.position_key(position), offset, length


def _page_size(descriptor: int) -> int:
    """Most pages start with their own number."""

    def matches(size: int) -> int:
        return sum(
            os.pread(descriptor, 8, n * size) == n.to_bytes(8, "little") for n in range(1, 256)
        )

    return max(PAGE_SIZES, key=matches)
