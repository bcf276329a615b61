"""How an epoch divides into global batches, and a global batch into one step for each rank.

All of it is a pure function of its arguments, so every rank works out the same batches by itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.sampling import order
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Draws, Population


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

    def batches(self, consumed: int) -> Iterator[GlobalBatch]:
        done = np.searchsorted(np.cumsum(self._spans[:, 1] - self._spans[:, 0]), consumed, "right")
        for start, stop, first, end in self._spans[done:]:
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


class SampleIndex(int):
    """An index that carries its epoch, and whether it is padding, to the worker that fetches it."""

    epoch: int | None
    valid: bool | None


class Step(NamedTuple):
    """One rank's batch, with all that a thread or process needs to make the same samples of it."""

    indices: Indices
    shuffle_seed: int
    epoch: int | None  # None draws on torch's generator. In a schedule, it is the shuffle seed.
    valid: NDArray[np.bool_] | None = None
    # The progress after this step: the pass's number, and how much of it all ranks have consumed.
    progress: tuple[int, int] = 0, 0
    epochs: list[int] | None = None  # each sample's own, if the batch runs over an epoch's edge

    def sample_indices(self) -> list[int]:
        samples = [SampleIndex(index) for index in self.indices.tolist()]
        for row, index in enumerate(samples):
            index.epoch = self.epoch if self.epochs is None else self.epochs[row]
            index.valid = None if self.valid is None else bool(self.valid[row])
        return list(samples)

    @staticmethod
    def of(indices: Indices, samples: Sequence[Any]) -> "Step":
        valid = None if samples[0].valid is None else np.array([one.valid for one in samples])
        epochs = [one.epoch for one in samples]
        several = epochs if len(set(epochs)) > 1 else None
        return Step(indices, epochs[0], epochs[0], valid, epochs=several)

    def draws(self, population: Population) -> Draws:
        """The records at the indices, each in its own epoch."""
        if self.epochs is None:
            return population.draw(self.indices, self.shuffle_seed)
        runs = groupby(zip(self.epochs, self.indices, strict=True), itemgetter(0))
        parts = [population.draw(np.array([row[1] for row in rows]), epoch) for epoch, rows in runs]
        return Draws(*map(np.concatenate, zip(*parts, strict=True)))


def rank_steps(
    batching: Batching, epoch: int, consumed: int, rank: int, world_size: int, size: int | None
) -> Iterator[Step]:
    """One rank's steps after the first `consumed` samples. `size` pads each to that many."""
    for batch in batching.batches(consumed):
        consumed += len(batch.indices)
        indices, valid = rank_share(batch, rank, world_size, size)
        yield Step(
            indices, epoch, epoch, valid if world_size > 1 or size else None, (epoch, consumed)
        )
