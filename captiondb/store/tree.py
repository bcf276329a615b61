"""LMDB's pages and the trees that they make, read without LMDB and without mapping the file.

This is the one module that knows their layout, which is that of LMDB 0.9 on a 64-bit machine, or
for VirTex's files that of LMDB 1.0 too. Pages have no checksums, so what it finds is only a hint
until the value's own checksum holds.
"""

import json
import os
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.images.encoded import Bytes
from captiondb.store import format as fmt

BRANCH, LEAF, OVERFLOW, META = 0x01, 0x02, 0x04, 0x08  # a page's flags
OWN_PAGES, IS_TABLE = 0x01, 0x02  # a node's flags
INTEGER_KEYS = 0x08  # a table's flag
DEEPEST = 16  # levels of a valid tree
PAGE_SIZES = (4096, 8192, 16384, 32768, 65536)
NEW_PAGE_SIZE = 4096  # of the files that captiondb makes, on any machine
HEADER_SIZE = 16  # of a page in those files. LMDB 1.0 has another, of 24.
NO_ROOT = 0  # of an empty table
MAIN = b""  # the table that lists the others. VirTex's files have no other.

PAGE = struct.Struct("<QxxHHH")  # its number, its flags, and the ends of its free space
_PAGE_BY_SIZE = {PAGE.size: PAGE, 24: struct.Struct("<Q10xHHH")}
_OVERFLOW_PAGE = struct.Struct("<QxxHI")  # its number, its flags, the pages that its value takes
_NODE = struct.Struct("<IHH")  # the value's length, flags, the key's length
_POSITION_NODE = np.dtype(
    [("length", "<u4"), ("flags", "<u2"), ("key_length", "<u2"), ("key", ">i8"), ("page", "<i8")]
)
_TABLE = struct.Struct("<4xHHQQQQq")
TABLE_SIZE = _TABLE.size
# The magic number; the free list, which starts with the size of a page; `MAIN`; the last page; and
# the commit's number.
_COMMIT = struct.Struct("<4s20x48s48sQQ")
# A page's header; magic, version and map size; the free list and `MAIN`; the last page.
_EMPTY_COMMIT = struct.Struct("<QxxH4x" + "4sI8xQ" + "IH34xq" + "40xq" + "Q")
_MAGIC = bytes.fromhex("dec0efbe")
_PAGES_TOGETHER = 1024

ReadAt = Callable[[int, int], bytes]  # from an offset, for a length
ValueRange = tuple[int, int]  # offset, length
ABSENT, DAMAGED = (0, 0), (0, 1)


class Layout(NamedTuple):
    """The sizes of a file's pages and of their headers."""

    page_size: int
    header_size: int = HEADER_SIZE


class Table(NamedTuple):
    """LMDB's description of one tree. An empty one has a depth of 0 and a root of -1."""

    flags: int
    depth: int
    branch_pages: int
    leaf_pages: int
    overflow_pages: int
    entries: int
    root: int

    @staticmethod
    def parse(data: bytes) -> "Table":
        return Table._make(_TABLE.unpack(data))

    @property
    def first_page(self) -> int:
        """Where a search starts. Damage must not make the table look empty."""
        return NO_ROOT if (self.root, self.entries) == (-1, 0) else max(self.root, 1)


class Commit(NamedTuple):
    """One of the two pages that start a file."""

    layout: Layout
    free: Table
    main: Table
    last_page: int
    number: int

    @property
    def extent(self) -> int:
        """How long the file must be."""
        return (self.last_page + 1) * self.layout.page_size


def _header_size(start: bytes) -> int | None:
    return next((size for size in _PAGE_BY_SIZE if start.startswith(_MAGIC, size)), None)


def is_lmdb(start: bytes) -> bool:
    """By a file's first 32 bytes."""
    return _header_size(start) is not None


def last_commit(read: ReadAt, page_size: int | None = None) -> Commit | None:
    """None unless both commits can be read, as the one that is left may be the older."""
    start = read(0, 64)
    header_size = _header_size(start)
    if header_size is None:
        return None
    page_size = page_size or int.from_bytes(start[header_size + 24 : header_size + 28], "little")
    if page_size not in PAGE_SIZES:
        return None
    commits, layout = [], Layout(page_size, header_size)
    for offset in (header_size, page_size + header_size):
        data = read(offset, _COMMIT.size)
        if len(data) < _COMMIT.size or not data.startswith(_MAGIC):
            return None
        _, free, main, last_page, number = _COMMIT.unpack(data)
        commits.append(Commit(layout, Table.parse(free), Table.parse(main), last_page, number))
    return max(commits, key=lambda commit: commit.number)


def empty_file(page_size: int) -> bytes:
    """LMDB keeps a file's size of page, and would give a new one the machine's own."""
    fields = (META, _MAGIC, 1, 1 << 20, page_size, INTEGER_KEYS, -1, -1, 1)
    return b"".join(_EMPTY_COMMIT.pack(page, *fields).ljust(page_size, b"\0") for page in (0, 1))


def overflow_pages(read: ReadAt, number: int, page_size: int) -> int:
    """How many pages the large value that starts at this one says it takes. 0 if none does."""
    own, flags, count = _OVERFLOW_PAGE.unpack(read(number * page_size, _OVERFLOW_PAGE.size))
    return int(count) if (own, flags) == (number, OVERFLOW) else 0


class Page:
    """A branch or a leaf, from bytes that may be anything.

    `kind` is `BRANCH` or `LEAF`, or None for a page that is damaged or of another kind. `nodes`
    are the places in `data` of its nodes, in the order of their keys. They fill the page from its
    end down to `upper`.
    """

    def __init__(self, data: bytes, number: int, layout: Layout) -> None:
        page_size, header_size = self._layout = layout
        header = _PAGE_BY_SIZE[header_size].unpack_from(data.ljust(header_size))
        own, flags, self.lower, self.upper = header
        self._signs = own == number, flags
        is_intact = own == number and len(data) == page_size and self.lower <= page_size
        self.kind: int | None = flags if is_intact and flags in (BRANCH, LEAF) else None
        base = 0 if header_size == HEADER_SIZE else header_size  # what places count from
        self.data, self.start = data[base:], number * page_size + base
        self._list_at = header_size - base
        self.nodes = self._places(self.lower)
        self._keys: list[bytes] = []

    def _places(self, end: int) -> memoryview:
        return memoryview(self.data)[self._list_at : min(end, len(self.data)) & ~1].cast("H")

    def key(self, at: int) -> bytes:
        start = at + _NODE.size
        return self.data[start : start + _NODE.unpack_from(self.data, at)[2]]

    def node(self, at: int) -> tuple[bytes, int, int, int, int]:
        """Its key, its flags, its target, its value's length, and the place where it ends.

        A branch's target is the number of a child, and a leaf's the offset of a value in the file.
        Raises `struct.error` for a node that lies outside the page.
        """
        length, flags, key_length = _NODE.unpack_from(self.data, at)
        end = at + _NODE.size + key_length
        key = self.data[at + _NODE.size : end]
        if self.kind == BRANCH:
            return key, 0, flags << 32 | length, 0, end
        page_size, header_size = self._layout
        if header_size != HEADER_SIZE:
            end += key_length % 2  # LMDB 1.0 pads its keys.
        if flags & OWN_PAGES:
            first = int.from_bytes(self.data[end : end + 8], "little")
            return key, flags, first * page_size + header_size, length, end + 8
        return key, flags, self.start + end, length, end + length

    def child(self, at: int) -> int:
        return int.from_bytes(self.data[at : at + 6], "little")

    def bytes_at(self, offset: int, length: int) -> bytes | None:
        """A range of the file, if it lies in this page."""
        at = offset - self.start
        return self.data[at : at + length] if 0 <= at <= len(self.data) - length else None

    def step(self, table: bytes, key: bytes) -> int | ValueRange:
        """The next page of a search, or its end: the value's range, `ABSENT` or `DAMAGED`."""
        if self.kind is None:
            return DAMAGED
        try:
            if (
                self.kind == BRANCH
            ):  # It is searched often. Its first key stands for all lower ones.
                self._keys = self._keys or list(map(self.key, self.nodes))
                return self.child(self.nodes[bisect_right(self._keys, key, 1) - 1])
            after = bisect_right(self.nodes, key, key=self.key)
            if after:
                found, _, offset, length, _ = self.node(self.nodes[after - 1])
                if found == key:
                    return offset, length
            return ABSENT if table != fmt.IDS or self._lacks_id(key, after) else DAMAGED
        except (struct.error, IndexError):
            return DAMAGED

    def _lacks_id(self, key: bytes, after: int) -> bool:
        """That an id is absent is an answer, so it needs proof.

        No node may be lost, and none that stands where this id would may be damaged.
        """
        if sorted(self.nodes) != list(
            range(self.upper, len(self.data), id_node(len(key)).itemsize)
        ):
            return False
        for at in self.nodes[max(after - 1, 0) : after + 1]:
            other, _, offset, length, _ = self.node(at)
            if fmt.checked_payload(fmt.IDS, other, self.bytes_at(offset, length)) is None:
                return False
        return bool(self.nodes)

    def recovered(self) -> Iterator[tuple[bytes, int, int]]:
        """What may be left of a leaf of captiondb's: keys, each with its value's range."""
        has_own_number, flags = self._signs
        has_list = self._list_at < self.lower <= self._layout.page_size
        if has_own_number + (flags & 0x0F == LEAF) + has_list < 2 or self.kind == BRANCH:
            return  # Any one field may be the damaged one, but not two.
        lowest = len(self.data)
        for number, at in enumerate(self._places(lowest)):
            place = self._list_at + 2 * number
            if place >= lowest or at == 0:
                return
            with suppress(struct.error):
                key, _, offset, length, _ = self.node(at)
                if at > place and 0 < len(key) <= 16:
                    lowest = min(lowest, at)
                    yield key, offset, length


@cache
def id_node(key_length: int) -> np.dtype[np.void]:
    """The nodes of a table of ids are all of one size, so a leaf ends in an array of them."""
    fields = {
        "node": f"V{_NODE.size}",
        "key": f"V{key_length}",
        "position": "V8",
        "checksum": ">u8",
    }
    return np.dtype(list(fields.items()))


def value_offsets(
    data: bytes, numbers: NDArray[np.int64], page_size: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """`Page.node` for many of captiondb's leaves, whose keys are positions: those, and the offsets.

    `data` holds the pages of these numbers. Damage gives wrong values, which serve only as hints.
    """
    halves = np.frombuffer(data, "<u2").reshape(len(numbers), -1)  # Nodes lie at even places.
    first = HEADER_SIZE // 2
    counts = (halves[:, first - 2].astype(np.int64) // 2 - first).clip(0, page_size // 2 - first)
    pages, nodes = np.nonzero(np.arange(counts.max(initial=0)) < counts[:, None])
    places = halves[pages, first + nodes].astype(np.int64) & ~1
    taken = halves.take((pages * page_size + places)[:, None] // 2 + np.arange(12), mode="clip")
    fields = taken.view(_POSITION_NODE)[:, 0]
    in_page = numbers[pages] * page_size + places + _POSITION_NODE.itemsize - 8
    own_pages = fields["page"] * page_size + HEADER_SIZE
    offsets = np.where(fields["flags"] & OWN_PAGES, own_pages, in_page)
    return fields["key"].astype(np.int64), offsets


def leaves(root: int, read_pages: Callable[[list[int]], list[Page]]) -> Iterator[Page]:
    """A tree's leaves, and its damaged pages. Many are read together."""
    level, seen = [root] if root else [], {root}
    while level:
        children: list[int] = []
        for first in range(0, len(level), _PAGES_TOGETHER):
            for page in read_pages(level[first : first + _PAGES_TOGETHER]):
                if page.kind == BRANCH:
                    children += map(page.child, page.nodes)
                else:
                    yield page
        level = [number for number in dict.fromkeys(children) if number not in seen]
        seen.update(level)


class FileTree:
    """The tables of one file, as of its last commit. The file must not change meanwhile.

    Without a `commit`, it has no tables, and whatever is looked for is `DAMAGED`.
    """

    def __init__(self, read: ReadAt, page_size: int | None = None) -> None:
        self._read, self.commit = read, last_commit(read, page_size)
        self.extent = self.commit.extent if self.commit else 0
        self.layout = self.commit.layout if self.commit else Layout(NEW_PAGE_SIZE)
        self._branches: dict[int, Page] = {}

    def read(self, offset: int, length: int) -> bytes:
        """Empty for a range that cannot be a value's."""
        return self._read(offset, length) if 0 < offset <= self.extent - length else b""

    def page(self, number: int) -> Page:
        page = self._branches.get(number)
        if page is None:
            size = self.layout.page_size
            page = Page(self.read(number * size, size), number, self.layout)
            if page.kind == BRANCH:
                self._branches[number] = page
        return page

    @cached_property
    def tables(self) -> dict[bytes, Table]:
        """`MAIN`, and those of captiondb's that it lists."""
        if self.commit is None:
            return {}
        tables, page = {MAIN: self.commit.main}, self.page(self.commit.main.first_page)
        for name in fmt.TABLES:
            found = page.step(MAIN, name)
            if isinstance(found, tuple) and found[1] == TABLE_SIZE:
                with suppress(struct.error):
                    tables[name] = Table.parse(page.bytes_at(*found) or b"")
        return tables

    def roots(self) -> list[int] | None:
        """Of each of captiondb's tables. None for any other file."""
        if len(self.tables) <= len(fmt.TABLES):
            return None
        return [self.tables[name].first_page for name in fmt.TABLES]

    def find(self, table: bytes, key: bytes) -> ValueRange:
        """Where a value lies, or `ABSENT`, or `DAMAGED`."""
        if table not in self.tables:
            return DAMAGED
        found: int | ValueRange = self.tables[table].first_page or ABSENT
        for _ in range(DEEPEST):
            if isinstance(found, tuple):
                return found
            found = self.page(found).step(table, key)
        return DAMAGED

    def payload(self, table: bytes, key: bytes, digest: int | None = None) -> Bytes | None:
        """None if it is absent or damaged."""
        return fmt.checked_payload(table, key, self.read(*self.find(table, key)), digest)

    def header(self) -> dict[str, Any] | None:
        """None if the file is not captiondb's, or its header is damaged."""
        payload = self.payload(fmt.META, fmt.HEADER_KEY)
        return None if payload is None else json.loads(bytes(payload))

    def lacks_id(self, key: bytes) -> bool:
        """Whether it is proven that no record has this id."""
        return self.find(fmt.IDS, key) == ABSENT

    def leaves(self, table: bytes) -> Iterator[Page]:
        root = self.tables[table].first_page if table in self.tables else NO_ROOT
        return leaves(root, lambda numbers: list(map(self.page, numbers)))

    def first_keys(self, count: int) -> list[bytes] | None:
        """Of `MAIN`, to say what a file is. None if a page on the way is damaged."""
        number = self.tables[MAIN].first_page
        if number == NO_ROOT:
            return []
        with suppress(struct.error, IndexError):
            for _ in range(DEEPEST):
                page = self.page(number)
                if page.kind != BRANCH:
                    return list(map(page.key, page.nodes[:count])) if page.kind else None
                number = page.child(page.nodes[0])
        return None


class LocalTree(FileTree):
    """Of an open file. What the disk cannot give counts as damaged."""

    def __init__(self, descriptor: int, page_size: int | None = None) -> None:
        def read(offset: int, length: int) -> bytes:
            try:
                return os.pread(descriptor, length, offset)
            except (OSError, OverflowError, MemoryError):
                return b""

        super().__init__(read, page_size)


def roots_of(path: Path) -> tuple[int, list[int]] | None:
    """The size of a page, and the root of each of captiondb's tables. None for any other file."""
    with path.open("rb") as file:
        tree = LocalTree(file.fileno())
        roots = tree.roots()
    return None if roots is None else (tree.layout.page_size, roots)
