"""How an epoch divides into global batches, and a global batch among ranks. Pure functions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.sampling import order
from captiondb.sampling.order import Indices


class GlobalBatch(NamedTuple):
    indices: Indices
    filler: Indices  # what to pad it with, in order, as often as need be


class Layout(ABC):
    """One epoch."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batches(self, consumed: int) -> Iterator[GlobalBatch]:
        """Those that follow the first `consumed` samples."""


class Consecutive(Layout):
    def __init__(self, count: int, size: int, drop_last: bool) -> None:
        self._count, self._size = count, size
        self._stop = count - size + 1 if drop_last else count

    def __len__(self) -> int:
        return len(range(0, self._stop, self._size))

    def batches(self, consumed: int) -> Iterator[GlobalBatch]:
        filler = np.arange(min(self._size, self._count))
        for start in range(consumed, self._stop, self._size):
            yield GlobalBatch(np.arange(start, min(start + self._size, self._count)), filler)


class Bucketed(Layout):
    """Each batch takes from one bucket. `buckets` has one for each index of the epoch."""

    def __init__(self, buckets: Indices, size: int, drop_last: bool, order_key: int | None) -> None:
        self._members, self._size = np.argsort(buckets, kind="stable"), size
        ends = np.cumsum(np.bincount(buckets)).tolist()
        spans = [
            (start, min(start + size, end), first, end)
            for first, end in zip([0, *ends], ends, strict=False)
            for start in range(first, end - size + 1 if drop_last else end, size)
        ]
        table = np.array(spans, np.int64).reshape(-1, 4)
        if order_key is None:
            self._spans = table[np.argsort(self._members[table[:, 0]])]
        else:
            self._spans = table[order.permute(np.arange(len(table)), len(table), order_key)]

    def __len__(self) -> int:
        return len(self._spans)

    def batches(self, consumed: int) -> Iterator[GlobalBatch]:
        done = np.searchsorted(np.cumsum(self._spans[:, 1] - self._spans[:, 0]), consumed, "right")
        for start, stop, first, end in self._spans[done:]:
            filler = self._members[first : min(first + self._size, end)]
            yield GlobalBatch(self._members[start:stop], filler)


def rank_share(
    batch: GlobalBatch, rank: int, world_size: int, size: int | None = None
) -> tuple[Indices, NDArray[np.bool_]]:
    """One rank's indices, and which are no padding. Shares are of `size`, or as small as can be."""
    count = len(batch.indices)
    size = size or -(-count // world_size)
    if (rank + 1) * size <= count:
        return batch.indices[rank * size : (rank + 1) * size], np.ones(size, bool)
    places = np.arange(rank * size, (rank + 1) * size)
    valid = places < count
    padding = batch.filler[(places[~valid] - count) % len(batch.filler)]
    return np.concatenate([batch.indices[places[valid]], padding]), valid
