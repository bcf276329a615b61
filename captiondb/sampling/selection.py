"""Some of a store's records, in an order: what readers are made of.

A selection never changes. Its indices are called rows, to tell them from the store's positions and
from the places of a shuffled epoch.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from xxhash import xxh3_64_hexdigest

from captiondb.runtime.shared_memory import SharesArrays
from captiondb.sampling import order
from captiondb.sampling.order import Indices
from captiondb.sampling.wrapping import unwrapped
from captiondb.store.base import ImageId, Record, Store

_SCANNED_TOGETHER = 512


class SelectedRecords(NamedTuple):
    """Records to read."""

    positions: Indices
    repeats: Indices  # tells apart the draws of one record in one epoch, so that their crops differ


class Selection(SharesArrays, ABC):
    """Maps rows 0 to `count` to a store's records, the same in every process.

    Checkpoints hold `description`, so it may never change.
    """

    store: Store
    count: int
    may_repeat = False
    description: str  # equal for two selections of one dataset only if they are the same

    @abstractmethod
    def pick(self, rows: Indices) -> SelectedRecords: ...

    def positions(self) -> Indices:
        return self.pick(np.arange(self.count)).positions

    def runs(self, size: int) -> Iterator[list[int]]:
        """The positions, a few at a time."""
        for start in range(0, self.count, size):
            yield self.pick(np.arange(start, min(start + size, self.count))).positions.tolist()

    def at_rows(self, rows: Indices) -> "Selection":
        return Listed(self.store, self.pick(rows).positions)

    def record_runs(self, *keys: object) -> Iterator[list[Record]]:
        """If they are read only for these keys, and those name fields, they may lack captions."""
        captions = not keys or not all(isinstance(key, str) for key in keys)
        read = partial(self.store.records, captions=captions)
        return self.store.scan(read, self, size=_SCANNED_TOGETHER)

    def records(self, *keys: object) -> Iterator[Record]:
        return chain.from_iterable(self.record_runs(*keys))

    def holds(self, position: int) -> bool:
        at = np.searchsorted(self._members, position)
        return bool(at < len(self._members) and self._members[at] == position)

    @cached_property
    def _members(self) -> Indices:
        return np.unique(self.positions())

    def stored_order(self, rows: Indices) -> Indices:
        """The rows that stand at these ones if it is sorted by repeat and then position."""
        return self._by_position[rows]

    @cached_property
    def _by_position(self) -> Indices:
        return np.lexsort(self.pick(np.arange(self.count)))


class Derived(NamedTuple):
    """A selection, and for each of its rows the one that it came from in another."""

    selection: Selection
    rows: Indices | None  # None for a choice by position, which takes no memory


class Everything(Selection):
    """All the records, in the stored order."""

    def __init__(self, store: Store) -> None:
        self.store, self.count, self.description = store, store.count, "all"

    def pick(self, rows: Indices) -> SelectedRecords:
        return SelectedRecords(rows, np.zeros_like(rows))

    def holds(self, position: int) -> bool:
        return True

    def stored_order(self, rows: Indices) -> Indices:
        return rows


class Listed(Selection):
    """The records at these positions, in this order. A position may repeat."""

    def __init__(self, store: Store, positions: Indices) -> None:
        self.store, self.count = store, len(positions)
        self.description = f"{self.count} listed ({array_hash(positions)})"
        # The pairs of one image are repeats of it too.
        repeats = occurrences(unwrapped(store, positions)[1])
        self._positions = positions
        self._repeats = repeats.astype(np.min_scalar_type(repeats.max(initial=0)))
        self.may_repeat = bool(self._repeats.any())

    def pick(self, rows: Indices) -> SelectedRecords:
        return SelectedRecords(self._positions[rows], self._repeats[rows].astype(np.int64))


class Permuted(Selection):
    """`base` in a random order that depends on `key` alone, and takes no memory."""

    def __init__(self, base: Selection, *key: int | str) -> None:
        self.store, self.count, self._base, self._key = (
            base.store,
            base.count,
            base,
            order.key(*key),
        )
        self.description = f"{base.description}, in the order {key}"
        self.may_repeat = base.may_repeat

    def pick(self, rows: Indices) -> SelectedRecords:
        return self._base.pick(self.base_rows(rows))

    def base_rows(self, rows: Indices) -> Indices:
        return order.permute(rows, self.count, self._key)


class Blocked(Selection):
    """Runs of `block` records that are neighbours in the store, in a random order.

    The runs are cut from a random start, so that a record's companions change with the key.
    """

    def __init__(self, base: Selection, block: int, *key: int | str) -> None:
        self.store, self.count, self._base, self._block = base.store, base.count, base, block
        self._key, self._start = order.key(*key), order.key("start", *key) % max(base.count, 1)
        self.description = f"{base.description}, in blocks of {block} in the order {key}"
        self.may_repeat = base.may_repeat

    def pick(self, rows: Indices) -> SelectedRecords:
        return self._base.pick(self.base_rows(rows))

    def base_rows(self, rows: Indices) -> Indices:
        runs, offsets = np.divmod(rows, self._block)
        whole = runs < self.count // self._block  # What is left over comes last.
        runs[whole] = order.permute(runs[whole], self.count // self._block, self._key)
        rows = (self._start + runs * self._block + offsets) % max(self.count, 1)
        return self._base.stored_order(rows)


class Sliced(Selection):
    """A slice of the rows of `base`, by Python's rules."""

    def __init__(self, base: Selection, part: slice) -> None:
        self._base, self._rows = base, range(base.count)[part]
        self.store, self.count = base.store, len(self._rows)
        self.description = f"{base.description}, {self._rows}"
        self.may_repeat = base.may_repeat

    def pick(self, rows: Indices) -> SelectedRecords:
        return self._base.pick(self._rows.start + rows * self._rows.step)


class Repeated(Selection):
    """`base` several times over. Each round has other `repeats`, and so other crops."""

    def __init__(self, base: Selection, times: int) -> None:
        self.store, self.count, self._base = base.store, base.count * times, base
        self.description = f"{base.description}, {times} times"
        self.may_repeat = base.may_repeat or times > 1

    def pick(self, rows: Indices) -> SelectedRecords:
        rounds, rows = np.divmod(rows, self._base.count)
        positions, repeats = self._base.pick(rows)
        return SelectedRecords(positions, repeats + rounds * self._base.count)

    def holds(self, position: int) -> bool:
        return self._base.holds(position)


def array_hash(values: Indices) -> str:
    return xxh3_64_hexdigest(values.astype("<i8").tobytes())


def ranges(starts: Indices, counts: Indices) -> Indices:
    """`count` consecutive numbers from each start, all in one array."""
    shifts = starts + counts - np.cumsum(counts)
    return np.asarray(np.repeat(shifts, counts) + np.arange(counts.sum()))


def occurrences(values: Indices) -> Indices:
    """For each value, how many times it came before."""
    if np.diff(np.sort(values)).all():  # This sort is ten times quicker than the next.
        return np.zeros_like(values)
    by_value = np.argsort(values, kind="stable")
    ordered = values[by_value]
    counts = np.empty_like(values)
    counts[by_value] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return counts


# What the layers below the readers may ask of one, without importing it, and so torch. The names
# are dunders, like `__fspath__`, since they are no part of a reader's public interface.


@runtime_checkable
class HasSelection(Protocol):
    """A reader of a packed dataset."""

    def __captiondb_selection__(self) -> Selection:
        """Its records in the order before the shuffle, as its own `__getitem__` shows them."""


@runtime_checkable
class HasFiles(Protocol):
    """A dataset of image files, which `pack` can then keep as they are."""

    def __captiondb_files__(self) -> list[tuple[ImageId, str, list[str]]] | None:
        """Each record's id, path and captions. None if a subclass changes the items."""
