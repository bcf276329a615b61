"""LMDB's tree, read without LMDB: for files at URLs, and for more files than can be open at once.

This knows the layout of LMDB 0.9 on a 64-bit machine. Pages have no checksums, so what it finds is
only a hint until the value's own checksum holds.
"""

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
PAGE_SIZES = (4096, 8192, 16384, 32768)
NO_ROOT = 0  # of an empty table

_START = struct.Struct("<16x4s20xI")  # the magic number, the size of a page
_DEEPEST = 16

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
    for _ in range(_DEEPEST):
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


class AbsentIds:
    """Proof that the last commit lacks an id which LMDB did not find.

    A cursor could check the id's neighbours, but aborts the process if it steps onto a bad page.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._layout = roots(self._read)

    def _read(self, offset: int, length: int) -> bytes:
        with suppress(OSError, OverflowError):
            return os.pread(self._descriptor, length, offset)
        return b""

    def __contains__(self, key: bytes) -> bool:
        if self._layout is None:  # another layout, in which LMDB's word must do
            return True
        size, tables = self._layout
        search = KeySearch(0, size, tables[fmt.TABLES.index(fmt.IDS)], fmt.IDS, key)
        return find([search], lambda pages: [self._read(pages[0][1] * size, size)]) == [ABSENT]


def roots_of(path: Path) -> tuple[int, list[int]] | None:
    with path.open("rb") as file:
        return roots(lambda offset, length: os.pread(file.fileno(), length, offset))
