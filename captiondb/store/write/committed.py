"""The pages of a file's last commit, checked before LMDB is allowed to change them.

LMDB trusts its pages. Given a damaged one, a write aborts the process or overwrites other records.
So an edit checks each page that LMDB may visit, and no others: it costs what it changes.
"""

import os
import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import lt
from typing import NamedTuple

import lmdb
import numpy as np
from numpy.typing import NDArray

from captiondb.store.format import position_key
from captiondb.store.tree import (
    BRANCH,
    DEEPEST,
    HEADER_SIZE,
    INTEGER_KEYS,
    IS_TABLE,
    LEAF,
    OWN_PAGES,
    TABLE_SIZE,
    Layout,
    Page,
    Table,
    last_commit,
    overflow_pages,
    value_offsets,
)

_TABLE_FLAGS = 0x7E
_AFTER_ALL = b"\xff" * 17  # No key is as long.


class _Page(NamedTuple):
    """A page whose nodes fill it exactly. A branch's first key stands for all lower ones."""

    keys: Sequence[bytes]
    targets: Sequence[int]  # a branch's children, or the offsets of a leaf's values in the file
    lengths: Sequence[int]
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
        self._descriptor, self._page_size, self._layout = descriptor, page_size, Layout(page_size)
        # The starts and ends of each table's checked keys, in turn. They outlast commits, since
        # what LMDB makes of valid pages is valid.
        self._checked: dict[bytes, list[bytes]] = defaultdict(list)
        self.reload()

    def reload(self) -> None:
        """After each commit."""
        commit = last_commit(self._read, self._page_size)
        if commit is None or commit.layout != self._layout:
            raise lmdb.CorruptedError("a page is damaged")
        self._free, self._main, self._last_page = commit.free, commit.main, commit.last_page
        self._branches: dict[int, _Page] = {}
        self._tables = {
            name: Table.parse(self._read(offset, TABLE_SIZE))
            for leaf in self._leaves(self._main.root, self._main.depth, IS_TABLE)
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

    def offsets(
        self, table: bytes, positions: NDArray[np.int64], earlier: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Where the values at these ascending positions lie. 0 for one that is absent.

        `earlier` is where they lay one commit ago. A commit moves each page that it changes, so
        a page that is still in its place need not be read.
        """
        size, leaves = self._page_size, self._leaves_of(table, positions)
        moved = np.unique(leaves[(earlier // size != leaves) & (leaves > 0)])
        offsets = np.where(np.isin(leaves, moved) | (leaves == 0), 0, earlier)
        if len(moved):
            _require(moved[-1] <= self._last_page)
            data = b"".join([os.pread(self._descriptor, size, at * size) for at in moved.tolist()])
            _require(len(data) == size * len(moved))
            keys, found = value_offsets(data, moved, size)
            at = positions.searchsorted(keys).clip(max=len(positions) - 1)
            is_wanted = positions[at] == keys
            offsets[at[is_wanted]] = found[is_wanted]
        return offsets

    def _leaves_of(self, table: bytes, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The page of each of these ascending positions, a branch at a time. 0 if there is none."""
        leaves, done = np.zeros_like(positions), 0
        while done < len(positions) and (
            path := self._path(table, position_key(int(positions[done])))
        ):
            rest = positions[done:]
            if not path.branches:
                return leaves + path.leaf
            branch = path.branches[-1][0]
            _require({len(key) for key in branch.keys[1:]} == {8})
            firsts = np.frombuffer(b"".join(branch.keys[1:]), ">i8")
            if rest[0] >= firsts[-1]:  # Only the path to a last child shows where that ends.
                count = rest.searchsorted(min(int.from_bytes(path.high[:8], "big"), 2**63 - 1))
            else:
                count = rest.searchsorted(firsts[-1])
            _require(count)
            children = firsts.searchsorted(rest[:count], "right")
            leaves[done : done + count] = np.array(branch.targets)[children]
            done += int(count)
        return leaves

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
            count = overflow_pages(self._read, first, self._page_size)
            needed = -(-(leaf.lengths[node] + HEADER_SIZE) // self._page_size)
            _require(first + count <= self._last_page + 1)
            _require(count == needed if exactly else count >= needed)

    def _path(self, table: bytes, key: bytes, *, before: bool = False) -> _Path | None:
        """To this key, or to those just `before` it. None if the table is empty."""
        depth, number = self._tables[table].depth, self._tables[table].root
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
        size = self._page_size
        page = Page(self._read(number * size, size), number, self._layout)
        _require(
            page.kind == kind and page.lower % 2 == 0 and HEADER_SIZE < page.lower <= page.upper
        )
        try:
            keys, flags, targets, lengths, ends = zip(*map(page.node, page.nodes), strict=True)
        except struct.error:
            raise lmdb.CorruptedError("a page is damaged") from None
        _require(set(flags) <= ({IS_TABLE} if node_flags == IS_TABLE else {0, node_flags}))
        # Each node ends, at an even place, where another starts.
        _require(
            sorted([page.upper, *[end + 1 & ~1 for end in ends]]) == [*sorted(page.nodes), size]
        )
        large = (
            [node for node, own in enumerate(flags) if own == OWN_PAGES]
            if OWN_PAGES in flags
            else []
        )
        _require(all(targets[node] < (self._last_page + 1) * size for node in large))
        return _Page(keys, targets, lengths, large)

    def _read(self, offset: int, length: int) -> bytes:
        data = os.pread(self._descriptor, length, offset)
        _require(len(data) == length)
        return data


def _ascend(keys: Sequence[bytes], low: bytes, high: bytes) -> bool:
    return low <= keys[0] and keys[-1] < high and all(map(lt, keys, keys[1:]))
