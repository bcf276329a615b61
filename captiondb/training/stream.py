"""Epoch after epoch as one stream of samples, cut into full batches: what `steps=` runs on.

An offset counts samples from the start of the stream, so that offset `epoch * count + index` is
that index of that epoch. Every sample of every epoch comes once, as it would in its own epoch.
"""

from collections.abc import Callable, Iterator
from itertools import count

import numpy as np

from captiondb.sampling.epochs import Turn
from captiondb.sampling.order import Indices
from captiondb.sampling.selection import occurrences

StreamBatch = tuple[int, Indices]  # an epoch, and offsets from its start, which may lie outside it


def consecutive(offset: int, epoch_size: int, size: int) -> Iterator[StreamBatch]:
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


def rank_share(
    batch: StreamBatch, epoch_size: int, rank: int, world_size: int, valid: bool | None
) -> tuple[Indices, list[Turn]]:
    """One rank's equal share of a batch: each sample's index in its own epoch, and its turn."""
    epoch, offsets = batch
    later, indices = np.divmod(offsets.reshape(world_size, -1)[rank], epoch_size)
    turns = {n: Turn(epoch + n, epoch + n, valid) for n in set(later.tolist())}
    return indices, [turns[n] for n in later.tolist()]
