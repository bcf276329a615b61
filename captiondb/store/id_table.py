"""Every id of a dataset with its position, read from the leaves of the id tables with NumPy.

That is many times quicker than a scan of the records, which is left for when anything is amiss.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from captiondb.images.encoded import Bytes
from captiondb.store import tree
from captiondb.store.format import CHECKSUM, IDS, TABLES
from captiondb.store.ids import IdTable, key_array

_PAGES_TOGETHER = 1024
_KEY_LENGTHS = {"int": 8, "str": 16}


def read_id_table(
    read_pages: Callable[[list[int]], Sequence[Bytes]],
    page_size: int,
    roots: Sequence[int],
    count: int,
    id_type: str | None,
) -> IdTable | None:
    """Of one file. None unless each position has one entry, whose checksum holds."""
    if id_type not in _KEY_LENGTHS:
        return None
    level, found = np.array([roots[TABLES.index(IDS)]]), []
    for _ in range(tree.DEEPEST):
        below = []
        for first in range(0, len(level), _PAGES_TOGETHER):
            numbers = level[first : first + _PAGES_TOGETHER]
            data = np.frombuffer(b"".join(read_pages(numbers.tolist())), np.uint8)
            if len(data) != len(numbers) * page_size:
                return None
            flags, nodes = _nodes(data, page_size)
            try:
                if flags == {tree.BRANCH}:
                    words = _bytes_at(data, nodes, 8).view("<i8")[:, 0]
                    below.append(words & (1 << 48) - 1)
                elif flags == {tree.LEAF} and (entries := _entries(data, nodes, id_type)):
                    found.append(entries)
                else:
                    return None
            except IndexError:
                return None
        if not below or len(level := np.concatenate(below)) > count:
            break
    if not found:
        return None
    table = IdTable(*map(np.concatenate, zip(*found, strict=True)))
    if len(table.keys) != count or table.positions.max() >= count:
        return None
    return table if np.bincount(table.positions, minlength=count).all() else None


def _nodes(data: NDArray[np.uint8], page_size: int) -> tuple[set[int], NDArray[np.int64]]:
    """The pages' flags, and where all their nodes start."""
    words, header = data.view("<u2").reshape(-1, page_size // 2), tree.PAGE.size // 2
    counts = words[:, header - 2] // 2
    listed = np.arange(header, min(counts.max(), page_size // 2))
    starts = words[:, listed] + np.arange(len(words))[:, None] * page_size
    return set(words[:, header - 3].tolist()), starts[listed < counts[:, None]]


def _bytes_at(data: NDArray[np.uint8], starts: NDArray[np.int64], length: int) -> NDArray[np.uint8]:
    return np.lib.stride_tricks.sliding_window_view(data, length)[starts]


def _entries(data: NDArray[np.uint8], nodes: NDArray[np.int64], id_type: str) -> IdTable | None:
    length = _KEY_LENGTHS[id_type]
    entries = _bytes_at(data, nodes + tree.NODE.size, length + 8 + CHECKSUM)
    keys, payloads, checksums = map(np.ascontiguousarray, np.hsplit(entries, [length, length + 8]))
    named = np.hstack([np.tile(np.frombuffer(IDS, np.uint8), (len(keys), 1)), keys])
    digests = map(xxh3_64_intdigest, payloads.view("V8")[:, 0].tolist())
    due = map(xxh3_64_intdigest, named.view(f"V{len(IDS) + length}")[:, 0].tolist(), digests)
    if not len(keys) or (np.fromiter(due, np.uint64) != checksums.view(">u8")[:, 0]).any():
        return None
    return IdTable(key_array(keys, id_type), payloads.view(">i8")[:, 0].astype(np.int64))
