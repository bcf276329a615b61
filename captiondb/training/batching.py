"""How an epoch divides into global batches, and a global batch into one step for each rank.

All of it is a pure function of its arguments, so every rank works out the same batches by itself.

With `steps=`, the epochs are one stream, in which offset `epoch * count + index` is that index of
that epoch. Every sample of every epoch comes once, as it would in its own epoch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.sampling import order
from captiondb.sampling.epochs import SampleIndex, Turn, by_seed
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Population
from captiondb.sampling.selection import occurrences


class GlobalBatch(NamedTuple):
    """The indices that all ranks together take in one step."""

    indices: Indices
    padding: Indices  # what to pad it with, in order, as often as need be


class Batching(ABC):
    """The global batches of one epoch. No index is in two, and only `drop_last` leaves any out."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batches(self, consumed: int) -> Iterator[GlobalBatch]:
        """Those that follow the first `consumed` samples."""

    @abstractmethod
    def sizes(self, consumed: int) -> set[int]:
        """The sizes that those have."""


class Consecutive(Batching):
    """Runs of `size` indices. The last may be short, and is padded from the start of the epoch."""

    def __init__(self, count: int, size: int, drop_last: bool) -> None:
        self._count, self._size = count, size
        self._stop = count - size + 1 if drop_last else count

    def __len__(self) -> int:
        return len(range(0, self._stop, self._size))

    def batches(self, consumed: int) -> Iterator[GlobalBatch]:
        padding = np.arange(min(self._size, self._count))
        for start in range(consumed, self._stop, self._size):
            yield GlobalBatch(np.arange(start, min(start + self._size, self._count)), padding)

    def sizes(self, consumed: int) -> set[int]:
        starts = range(consumed, self._stop, self._size)
        return {min(self._size, self._count - start) for start in (*starts[:1], *starts[-1:])}


class Bucketed(Batching):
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

    def _spans_after(self, consumed: int) -> Indices:
        done = np.searchsorted(np.cumsum(self._spans[:, 1] - self._spans[:, 0]), consumed, "right")
        return self._spans[done:]

    def sizes(self, consumed: int) -> set[int]:
        spans = self._spans_after(consumed)
        return set((spans[:, 1] - spans[:, 0]).tolist())

    def batches(self, consumed: int) -> Iterator[GlobalBatch]:
        for start, stop, first, end in self._spans_after(consumed):
            padding = self._members[first : min(first + self._size, end)]
            yield GlobalBatch(self._members[start:stop], padding)


def rank_share(
    batch: GlobalBatch, rank: int, world_size: int, size: int | None = None
) -> tuple[Indices, NDArray[np.bool_]]:
    """One rank's indices, and which are no padding. Shares are of `size`, or as small as can be."""
    count = len(batch.indices)
    size = size or -(-count // world_size)
    if (rank + 1) * size <= count:
        return batch.indices[rank * size : (rank + 1) * size], np.ones(size, bool)
    slots = np.arange(rank * size, (rank + 1) * size)
    valid = slots < count
    padding = batch.padding[(slots[~valid] - count) % len(batch.padding)]
    return np.concatenate([batch.indices[slots[valid]], padding]), valid


class Share(NamedTuple):
    """One rank's part of a global batch."""

    indices: Indices  # places in an epoch's order
    turns: list[Turn]
    # The progress after it: the pass's number, and how much of that all ranks have consumed.
    progress: tuple[int, int]


class Step(NamedTuple):
    """A share, with all that a thread or process needs to make the same samples of it."""

    rows: Indices
    share: Share
    is_last: bool  # of its pass

    @staticmethod
    def each(shares: Iterator[Share], population: Population, length: int) -> Iterator["Step"]:
        share = next(shares, None)
        while share is not None:
            rows = [population.rows(*run, length) for run in by_seed(share.indices, share.turns)]
            following = next(shares, None)
            yield Step(np.concatenate(rows), share, following is None)
            share = following

    def sample_indices(self) -> list[int]:
        return list(map(SampleIndex.of, self.rows.tolist(), self.share.turns))


def rank_shares(
    batching: Batching, epoch: int, consumed: int, rank: int, world_size: int, size: int | None
) -> Iterator[Share]:
    """One rank's shares after the first `consumed` samples. `size` pads each to that many."""
    is_marked = world_size > 1 or size is not None
    whole = world_size * (size or 1)
    has_padding = any(count % whole for count in batching.sizes(consumed))
    turns = [
        Turn(epoch, epoch, valid if is_marked else None, has_padding) for valid in (False, True)
    ]
    for batch in batching.batches(consumed):
        consumed += len(batch.indices)
        indices, valid = rank_share(batch, rank, world_size, size)
        yield Share(indices, [turns[one] for one in valid.tolist()], (epoch, consumed))


StreamBatch = tuple[int, Indices]  # an epoch, and offsets from its start, which may lie outside it


def consecutive_stream(offset: int, epoch_size: int, size: int) -> Iterator[StreamBatch]:
    """Runs of `size` samples, from this offset on."""
    for start in count(offset, size):
        epoch, index = divmod(start, epoch_size)
        yield epoch, np.arange(index, index + size)


class BucketStream:
    """Each sample waits in its bucket, into later epochs if need be, until the bucket is a batch.

    What waits depends on all earlier epochs, so a start in the middle replays their orders. The
    latest pass's starting point is kept, so that only a resume pays for that.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        # An epoch, the batches before it, and the offsets and buckets of what waits as it starts.
        self._origin = self._latest = 0, 0, np.empty(0, np.int64), np.empty(0, np.int64)

    def batches(self, first: int, buckets_in: Callable[[int], Indices]) -> Iterator[StreamBatch]:
        """From batch number `first` on. `buckets_in(epoch)` has one bucket for each index."""
        start, done, offsets, buckets = self._latest if self._latest[1] <= first else self._origin
        for epoch in count(start):
            if done <= first:
                self._latest = epoch, done, offsets, buckets
            arriving = buckets_in(epoch)
            offsets = np.concatenate([offsets, np.arange(len(arriving))])
            buckets = np.concatenate([buckets, arriving])
            full = occurrences(buckets) < np.bincount(buckets)[buckets] // self._size * self._size
            table = offsets[full][np.argsort(buckets[full], kind="stable")].reshape(-1, self._size)
            for row in np.argsort(table[:, -1])[max(first - done, 0) :]:
                yield epoch, table[row]
            done += len(table)
            offsets, buckets = offsets[~full] - len(arriving), buckets[~full]


def stream_share(
    batch: StreamBatch, epoch_size: int, rank: int, world_size: int, valid: bool | None
) -> tuple[Indices, list[Turn]]:
    """One rank's equal share of a batch: each sample's index in its own epoch, and its turn."""
    epoch, offsets = batch
    later, indices = np.divmod(offsets.reshape(world_size, -1)[rank], epoch_size)
    turns = {n: Turn(epoch + n, epoch + n, valid) for n in set(later.tolist())}
    return indices, [turns[n] for n in later.tolist()]
