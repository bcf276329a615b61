"""The pages of a file's last commit, checked before LMDB is allowed to change them.

LMDB trusts its pages. Given a damaged one, a write aborts the process or overwrites other records.
So an edit checks each page that LMDB may visit, and no others: it costs what it changes.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from operator import lt
from typing import NamedTuple

import lmdb
import numpy as np

from captiondb.store.tree import BRANCH, DEEPEST, INTEGER_KEYS, LEAF, NODE, OWN_PAGES, PAGE

_BOUNDS = struct.Struct("<QxxHHH")  # a page's number, its flags, and the ends of its free space
_RUN = struct.Struct("<QxxHI")  # the first of a value's own pages: number, flags, how many
_TABLE = struct.Struct("<4xHHQQQ8xq")
_COMMIT = struct.Struct("<40x48s48sQQ")  # the free list, the table of tables, last page, number
_OVERFLOW = 0x04  # of a page
_IS_TABLE = 0x02  # of a node
_TABLE_FLAGS = 0x7E
_AFTER_ALL = b"\xff" * 17  # No key is as long.


class _Table(NamedTuple):
    """LMDB's description of one tree. An empty one has a depth of 0."""

    flags: int
    depth: int
    branch_pages: int
    leaf_pages: int
    overflow_pages: int
    root: int


class _Page(NamedTuple):
    """A page whose nodes fill it exactly. A branch's first key stands for all lower ones."""

    keys: list[bytes]
    targets: list[int]  # a branch's children, or the offsets of a leaf's values in the file
    lengths: list[int]
    large: list[int]  # which values have pages of their own


class _Path(NamedTuple):
    """The way to the leaf that holds the keys from `low` up to `high`."""

    branches: list[tuple[_Page, int, bytes]]  # each with the child taken, and its own `low`
    leaf: int
    low: bytes
    high: bytes


def _require(condition: object) -> None:
    if not condition:
        raise lmdb.CorruptedError("a page is damaged")


class CommittedTree:
    """It reads no value's bytes. Any method raises `lmdb.CorruptedError` for a damaged page."""

    def __init__(self, descriptor: int, page_size: int) -> None:
        self._descriptor, self._page_size = descriptor, page_size
        # The starts and ends of each table's checked keys, in turn. They outlast commits, since
        # what LMDB makes of valid pages is valid.
        self._checked: dict[bytes, list[bytes]] = defaultdict(list)
        self.reload()

    def reload(self) -> None:
        """After each commit."""
        metas = [self._read(number * self._page_size, _COMMIT.size) for number in (0, 1)]
        free, main, self._last_page, _ = max(map(_COMMIT.unpack, metas), key=lambda meta: meta[3])
        self._free, self._main = _Table(*_TABLE.unpack(free)), _Table(*_TABLE.unpack(main))
        self._branches: dict[int, _Page] = {}
        self._tables = {
            name: _Table(*_TABLE.unpack(self._read(offset, _TABLE.size)))
            for leaf in self._leaves(self._main.root, self._main.depth, _IS_TABLE)
            for name, offset in zip(leaf.keys, leaf.targets, strict=True)
        }

    def check_file(self, names: tuple[bytes, ...]) -> None:
        """These tables are there, and the list of free pages accounts for all that they leave."""
        tables = [self._main, *self._tables.values()]
        _require(set(names) <= set(self._tables) and not any(table.flags for table in tables))
        _require(self._free.flags & _TABLE_FLAGS == INTEGER_KEYS)
        _require(all((table.depth == 0) == (table.root == -1) for table in (self._free, *tables)))
        lists = [np.zeros(0, "<u8")]
        for leaf in self._leaves(self._free.root, self._free.depth, OWN_PAGES):
            _require({len(key) for key in leaf.keys} == {8})
            self._check_large(leaf, exactly=False)
            for offset, length in zip(leaf.targets, leaf.lengths, strict=True):
                words = np.frombuffer(self._read(offset, length // 8 * 8), "<u8")
                _require(len(words) and words[0] < len(words))
                lists.append(pages := words[1 : int(words[0]) + 1])
                _require((pages[1:] < pages[:-1]).all())
        free = np.unique(np.concatenate(lists))
        used = sum(t.branch_pages + t.leaf_pages + t.overflow_pages for t in (self._free, *tables))
        _require(2 + used + len(free) == self._last_page + 1)
        _require(((free >= 2) & (free <= self._last_page)).all())

    def check(self, table: bytes, key: bytes) -> None:
        """Before this key is read or put."""
        if not bisect_right(self._checked[table], key) & 1:
            self._check_path(table, self._path(table, key))

    def check_all(self, table: bytes, keys: list[bytes]) -> None:
        """`check` for ascending keys."""
        checked, done = self._checked[table], 0
        while done < len(keys):
            self.check(table, keys[done])
            done = bisect_left(keys, checked[bisect_right(checked, keys[done])])

    def check_removal(self, table: bytes, key: bytes) -> None:
        """Before this key is deleted. LMDB may then join a page on its way with a neighbour."""
        self.check(table, key)
        if path := self._path(table, key):
            for branch, child, low in path.branches:
                for first in (low, *branch.keys[max(child - 1, 1) : child + 2]):
                    self.check(table, first)
                    self._check_before(table, first)
        # Earlier removals may have joined so many pages that the neighbour is further away.
        checked = self._checked[table]
        at = bisect_right(checked, key)
        low, high = checked[at - 1 : at + 1]
        self._check_before(table, low)
        if high != _AFTER_ALL:
            self.check(table, high)

    def _check_before(self, table: bytes, key: bytes) -> None:
        if key and not bisect_left(self._checked[table], key) & 1:
            self._check_path(table, self._path(table, key, before=True))

    def offsets(self, table: bytes, keys: list[bytes], earlier: list[int]) -> list[int]:
        """Where the values of these ascending keys lie. 0 for one that is absent.

        `earlier` is where they lay one commit ago. A commit moves each page that it changes, so
        a page that is still in its place need not be read.
        """
        offsets: list[int] = []
        while (start := len(offsets)) < len(keys):
            if not (path := self._path(table, keys[start])):
                return [0] * len(keys)
            stop = bisect_left(keys, path.high, start)
            if all(offset // self._page_size == path.leaf for offset in earlier[start:stop]):
                offsets += earlier[start:stop]
            else:
                leaf = self._leaf(path)
                found = dict(zip(leaf.keys, leaf.targets, strict=True))
                offsets += [found.get(key, 0) for key in keys[start:stop]]
        return offsets

    def _check_path(self, table: bytes, path: _Path | None) -> None:
        checked = self._checked[table]
        if path is None:
            checked[:] = b"", _AFTER_ALL
            return
        self._check_large(self._leaf(path), exactly=True)
        first, last = bisect_left(checked, path.low), bisect_right(checked, path.high)
        checked[first:last] = [path.low] * (first % 2 == 0) + [path.high] * (last % 2 == 0)

    def _check_large(self, leaf: _Page, *, exactly: bool) -> None:
        """LMDB frees as many pages as the first of them says."""
        for node in leaf.large:
            first = leaf.targets[node] // self._page_size
            number, flags, count = _RUN.unpack(self._read(first * self._page_size, _RUN.size))
            needed = -(-(leaf.lengths[node] + PAGE.size) // self._page_size)
            _require((number, flags) == (first, _OVERFLOW) and first + count <= self._last_page + 1)
            _require(count == needed if exactly else count >= needed)

    def _path(self, table: bytes, key: bytes, *, before: bool = False) -> _Path | None:
        """To this key, or to those just `before` it. None if the table is empty."""
        _, depth, _, _, _, number = self._tables[table]
        if not depth:
            return None
        _require(depth <= DEEPEST)
        branches, low, high = [], b"", _AFTER_ALL
        for _ in range(depth - 1):
            if (branch := self._branches.get(number)) is None:
                branch = self._branches[number] = self._page(number, BRANCH, 0)
                _require(len(branch.keys) > 1 and _ascend(branch.keys[1:], low, high))
            child = (bisect_left if before else bisect_right)(branch.keys, key, 1) - 1
            branches.append((branch, child, low))
            low = branch.keys[child] if child else low
            high = branch.keys[child + 1] if child + 1 < len(branch.keys) else high
            number = branch.targets[child]
        return _Path(branches, number, low, high)

    def _leaf(self, path: _Path) -> _Page:
        leaf = self._page(path.leaf, LEAF, OWN_PAGES)
        _require(_ascend(leaf.keys, path.low, path.high))
        return leaf

    def _leaves(self, number: int, depth: int, node_flags: int) -> Iterator[_Page]:
        _require(depth <= DEEPEST)
        if depth == 1:
            yield self._page(number, LEAF, node_flags)
        elif depth:
            for child in self._page(number, BRANCH, 0).targets:
                yield from self._leaves(child, depth - 1, node_flags)

    def _page(self, number: int, kind: int, node_flags: int) -> _Page:
        _require(2 <= number <= self._last_page)
        size, start = self._page_size, number * self._page_size
        data = self._read(start, size)
        own, flags, lower, upper = _BOUNDS.unpack_from(data)
        _require((own, flags, lower % 2) == (number, kind, 0) and PAGE.size < lower <= upper)
        nodes = memoryview(data)[PAGE.size : lower].cast("H").tolist()
        _require(max(nodes) <= size - NODE.size)
        keys, targets, lengths, large, ends = [], [], [], [], [upper]
        for at in nodes:
            length, flags, key_length = NODE.unpack_from(data, at)
            end = at + NODE.size + key_length
            keys.append(data[at + NODE.size : end])
            lengths.append(length)
            if kind == BRANCH:
                targets.append(flags << 32 | length)
            elif flags == OWN_PAGES == node_flags:
                large.append(len(targets))
                targets.append(int.from_bytes(data[end : end + 8], "little") * size + PAGE.size)
                _require(targets[-1] < (self._last_page + 1) * size)
                end += 8
            elif flags == node_flags & _IS_TABLE:
                targets.append(start + end)
                end += length
            ends.append(end + 1 & ~1)
        _require(sorted(ends) == [*sorted(nodes), size] and len(targets) == len(nodes))
        return _Page(keys, targets, lengths, large)

    def _read(self, offset: int, length: int) -> bytes:
        data = os.pread(self._descriptor, length, offset)
        _require(len(data) == length)
        return data


def _ascend(keys: list[bytes], low: bytes, high: bytes) -> bool:
    return low <= keys[0] and keys[-1] < high and all(map(lt, keys, keys[1:]))
