"""Finding values by reading a file page by page, for when LMDB's own structure is damaged.

A value's checksum covers its table and key, so one that is found this way is known for what it is.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from captiondb.images.encoded import Bytes
from captiondb.store import format as fmt
from captiondb.store.read.handle import is_lmdb
from captiondb.store.tree import BRANCH, COMMIT, LEAF, NODE, PAGE, PAGE_SIZES, ROOT_AT, value_of

_TABLES = (fmt.RECORDS, fmt.IMAGES, fmt.EXTRAS, fmt.META)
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


def valid_values(descriptor: int) -> Iterator[tuple[RecoveredValue, Bytes]]:
    """Every valid value that a leaf page or the index leads to, with its payload.

    Pages that LMDB has freed give their old values too.
    """
    size, page_size = os.fstat(descriptor).st_size, _page_size(descriptor)
    seen = set()

    def follow(key: bytes, offset: int, length: int) -> Iterator[tuple[RecoveredValue, Bytes]]:
        if (key, offset) in seen or not 0 < offset <= size - length or length > _LONGEST:
            return
        value = os.pread(descriptor, length, offset)
        for table in _TABLES:
            if (payload := fmt.checked_payload(table, key, value)) is not None:
                seen.add((key, offset))
                yield RecoveredValue(table, key, offset, length), payload
                if table == fmt.META and key[:-8] == fmt.chunk_key(0)[:-8]:
                    for hint in _hints(key, payload):
                        yield from follow(*hint)
                return

    for number in range(2, -(-size // page_size)):
        for node in _nodes(os.pread(descriptor, page_size, number * page_size), number, page_size):
            yield from follow(*node)


def live_records(descriptor: int) -> tuple[set[int], bool]:
    """The offsets of the records that the last commit's tree leads to, and whether it is whole."""
    page_size, offsets, whole = _page_size(descriptor), set(), True
    seen = set()

    def values(number: int) -> Iterator[tuple[bytes, int, int]]:
        nonlocal whole
        page = os.pread(descriptor, page_size, number * page_size) if number < 2**40 else b""
        found, flags, end = PAGE.unpack_from(page.ljust(PAGE.size))
        if number in seen or found != number or len(page) < page_size or end > page_size:
            whole = False
        elif flags & BRANCH:
            seen.add(number)
            for (at,) in struct.iter_unpack("<H", page[PAGE.size : end & ~1]):
                yield from values(int.from_bytes(page[at : at + 6], "little"))
        else:
            yield from _nodes(page, number, page_size)

    metas = [os.pread(descriptor, COMMIT.size, number * page_size) for number in (0, 1)]
    if not all(len(meta) == COMMIT.size and is_lmdb(meta) for meta in metas):
        return set(), False  # The one that is left may be the older.
    for name, offset, _ in values(max(map(COMMIT.unpack, metas), key=lambda meta: meta[2])[0]):
        if name == fmt.RECORDS:
            root = int.from_bytes(os.pread(descriptor, 8, offset + ROOT_AT), "little")
            offsets = {at for _, at, _ in values(root)}
    return offsets, whole and bool(offsets)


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


def _nodes(page: bytes, number: int, page_size: int) -> Iterator[tuple[bytes, int, int]]:
    """A leaf page's keys, each with its value's offset and length."""
    if len(page) < PAGE.size:
        return
    found, flags, end = PAGE.unpack_from(page)
    # Any one field may be the damaged one.
    if (found == number) + (flags & 0x0F == LEAF) + (PAGE.size < end <= page_size) < 2:
        return
    lowest = len(page)
    for place in range(PAGE.size, len(page) - 1, 2):
        at = int.from_bytes(page[place : place + 2], "little")
        if place >= lowest or at == 0:
            return
        with suppress(struct.error):
            key_length = NODE.unpack_from(page, at)[2]
            offset, length, elsewhere = value_of(page, at, page_size)
            if at > place and 0 < key_length <= 16:
                lowest = min(lowest, at)
                key = page[at + NODE.size : at + NODE.size + key_length]
                yield key, offset if elsewhere else number * page_size + offset, length
