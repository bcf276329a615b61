"""LMDB's tree, read without LMDB: for files at URLs, and for more files than can be open at once.

This knows the layout of LMDB 0.9 on a 64-bit machine. Pages have no checksums, so what it finds is
only a hint until the value's own checksum holds.
"""

import json
import os
import struct
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from captiondb.store import format as fmt

PAGE = struct.Struct("<QxxHHxx")  # its number, its flags, the end of its list of nodes
NODE = struct.Struct("<IHH")  # the value's length, flags, the key's length
COMMIT = struct.Struct("<128xQQQ")  # the root of the table of tables, the last page, its number
ROOT_AT = 40  # in a table's description
BRANCH, LEAF = 0x01, 0x02  # of a page
OWN_PAGES = 0x01  # of a node
INTEGER_KEYS = 0x08  # of a table
DEEPEST = 16  # levels of a valid tree
PAGE_SIZES = (4096, 8192, 16384, 32768)
NEW_PAGE_SIZE = 4096  # of the files that captiondb makes, on any machine
NO_ROOT = 0  # of an empty table

_START = struct.Struct("<16x4s20xI")  # the magic number, the size of a page
# A page's header; magic, version and map size; the free list and the table of tables; last page.
_EMPTY_COMMIT = struct.Struct("<QxxH4x" + "4sI8xQ" + "IH34xq" + "40xq" + "Q")
_META = 0x08  # of a page
_LONGEST_HEADER = 1 << 26

ReadAt = Callable[[int, int], bytes]  # from an offset, for a length
ValueRange = tuple[int, int]  # offset, length
ABSENT, DAMAGED = (0, 0), (0, 1)


class KeySearch(NamedTuple):
    """A key to find in one table of one file, from that table's root page."""

    file: int
    page_size: int
    root: int
    table: bytes
    key: bytes


def find(
    searches: Sequence[KeySearch], pages: Callable[[list[tuple[int, int]]], list[bytes]]
) -> list[ValueRange]:
    """Where each value lies, or `ABSENT`, or `DAMAGED`.

    `pages` is given `(file, page number)` pairs, once for each level of the trees.
    """
    found = [DAMAGED if search.root else ABSENT for search in searches]
    places = {number: search.root for number, search in enumerate(searches) if search.root}
    for _ in range(DEEPEST):
        if not places:
            break
        level, places = places, {}
        read = pages([(searches[number].file, page) for number, page in level.items()])
        for (number, place), page in zip(level.items(), read, strict=True):
            with suppress(struct.error, IndexError):
                step = _step(searches[number], page, place)
                if isinstance(step, int):
                    places[number] = step
                else:
                    found[number] = step
    return found


def _step(search: KeySearch, page: bytes, number: int) -> int | ValueRange:
    """The next page's number, or the end of the search."""
    own, flags, end = PAGE.unpack_from(page)
    if own != number or len(page) != search.page_size or flags not in (BRANCH, LEAF):
        return DAMAGED
    nodes = memoryview(page)[PAGE.size : end & ~1].cast("H")

    def key_at(at: int) -> bytes:
        return page[at + NODE.size : at + NODE.size + NODE.unpack_from(page, at)[2]]

    after = bisect_right(nodes, search.key, lo=flags == BRANCH, key=key_at)
    if flags == BRANCH:
        return int.from_bytes(page[nodes[after - 1] : nodes[after - 1] + 6], "little")
    if after and key_at(nodes[after - 1]) == search.key:
        offset, length, elsewhere = value_of(page, nodes[after - 1], search.page_size)
        return (offset if elsewhere else number * search.page_size + offset), length
    if search.table != fmt.IDS:
        return ABSENT
    # That an id is absent is an answer, so it needs proof: no node is lost, and none that stands
    # where it would is damaged. Nodes of ids are all of one size, and fill the page from its end.
    size = NODE.size + len(search.key) + 8 + fmt.CHECKSUM
    lowest = int.from_bytes(page[PAGE.size - 2 : PAGE.size], "little")
    if sorted(nodes) != list(range(lowest, len(page), size)):
        return DAMAGED
    for at in nodes[max(after - 1, 0) : after + 1]:
        if (
            fmt.checked_payload(
                fmt.IDS, key_at(at), page[at + NODE.size + len(search.key) : at + size]
            )
            is None
        ):
            return DAMAGED
    return ABSENT


def value_of(page: bytes, node: int, page_size: int) -> tuple[int, int, bool]:
    """A leaf node's value: its offset and length, and whether that is in the file or the page."""
    length, flags, key_length = NODE.unpack_from(page, node)
    at = node + NODE.size + key_length
    if flags & OWN_PAGES:
        return struct.unpack_from("<Q", page, at)[0] * page_size + PAGE.size, length, True
    return at, length, False


def _last_commit(read: ReadAt) -> tuple[int, int, int] | None:
    """The size of a page, the root of the table of tables, and the last page's number."""
    with suppress(struct.error):
        magic, size = _START.unpack_from(read(0, _START.size))
        if magic == fmt.LMDB_MAGIC and size in PAGE_SIZES:
            commits = [COMMIT.unpack(read(number * size, COMMIT.size)) for number in (0, 1)]
            root, last_page, _ = max(commits, key=lambda commit: commit[2])
            return size, root, last_page
    return None


def empty_file(page_size: int) -> bytes:
    """LMDB keeps a file's size of page, and would give a new one the machine's own."""
    fields = (_META, fmt.LMDB_MAGIC, 1, 1 << 20, page_size, INTEGER_KEYS, -1, -1, 1)
    return b"".join(_EMPTY_COMMIT.pack(page, *fields).ljust(page_size, b"\0") for page in (0, 1))


def extent(read: ReadAt) -> int:
    """How long the file must be. 0 if that cannot be told."""
    size, _, last_page = _last_commit(read) or (0, 0, 0)
    return (last_page + 1) * size


def roots(read: ReadAt) -> tuple[int, list[int]] | None:
    """The size of a page, and the root of each of captiondb's tables. None for any other file."""
    size, main, last_page = _last_commit(read) or (0, 1, 0)
    if main > last_page:
        return None
    page = read(main * size, size)
    searches = [KeySearch(0, size, main, b"", name) for name in fmt.TABLES]
    spans = find(searches, lambda wanted: [page] * len(wanted))
    if not all(offset // size == main and length > ROOT_AT for offset, length in spans):
        return None
    found = [page[offset % size + ROOT_AT :][:8] for offset, _ in spans]
    return size, [max(int.from_bytes(root, "little", signed=True), NO_ROOT) for root in found]


class LocalTree:
    """The tree of an open file, as of its last commit. The file must not change meanwhile."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.layout = roots(self._read)

    def _read(self, offset: int, length: int) -> bytes:
        with suppress(OSError, OverflowError):
            return os.pread(self._descriptor, length, offset)
        return b""

    def find(self, table: bytes, keys: Sequence[bytes]) -> list[ValueRange]:
        """As the function `find`."""
        if self.layout is None:
            return [DAMAGED] * len(keys)
        size, root = self.layout[0], self.layout[1][fmt.TABLES.index(table)]

        def pages(wanted: list[tuple[int, int]]) -> list[bytes]:
            read = {page: self._read(page[1] * size, size) for page in set(wanted)}
            return [read[page] for page in wanted]

        return find([KeySearch(0, size, root, table, key) for key in keys], pages)

    def pages(self, numbers: Sequence[int]) -> list[bytes]:
        size = self.layout[0] if self.layout else 0
        return [self._read(number * size, size) for number in numbers]

    def fingerprint(self) -> str | None:
        """None if the file is not captiondb's, or its header cannot be read."""
        ((offset, length),) = self.find(fmt.META, [fmt.HEADER_KEY])
        value = self._read(offset, min(length, _LONGEST_HEADER))
        header = fmt.checked_payload(fmt.META, fmt.HEADER_KEY, value)
        return json.loads(bytes(header)).get("fingerprint") if header else None

    def lacks_id(self, key: bytes) -> bool:
        """Proof that an id which LMDB did not find is not there.

        A cursor could check the id's neighbours, but aborts the process on a bad page.
        """
        # In another layout, LMDB's word must do.
        return self.layout is None or self.find(fmt.IDS, [key]) == [ABSENT]


def roots_of(path: Path) -> tuple[int, list[int]] | None:
    with path.open("rb") as file:
        return LocalTree(file.fileno()).layout
