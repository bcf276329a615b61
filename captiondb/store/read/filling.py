"""Filling a cache that has room for everything, a run of neighbours at a time.

A request costs about as much as decoding an image. So once a dataset is evidently being read whole,
each missing record brings its neighbours, which the epoch would ask for anyway.
"""

from collections.abc import Sequence

from captiondb.store.format import EXTRAS, IMAGES, RECORDS
from captiondb.store.manifest import Manifest
from captiondb.store.read.cache import Cache
from captiondb.store.read.lookup import Lookup

# A short look at a dataset costs only what it reads.
_LEAST_BATCHES, _LEAST_RECORDS, _LEAST_SHARE = 8, 256, 0.02
_RUN_BYTES, _LONGEST_RUN = 4 << 20, 64
_RUNS_AT_ONCE = 16


class Filler:
    def __init__(self, manifest: Manifest, cache: Cache, lookup: Lookup) -> None:
        self._shards, self._cache, self._lookup = manifest.shards, cache, lookup
        self._run = min(max(_RUN_BYTES * manifest.count // max(manifest.size, 1), 1), _LONGEST_RUN)
        self._batches = self._records = 0

    def fill_around(self, missing: Sequence[tuple[int, int]]) -> bool:
        """Each is a shard and a position in it. False if it is too early."""
        self._batches, self._records = self._batches + 1, self._records + len(missing)
        if self._batches <= _LEAST_BATCHES or self._records <= _LEAST_RECORDS:
            return False
        runs = sorted({(shard, position - position % self._run) for shard, position in missing})
        for first in range(0, len(runs), _RUNS_AT_ONCE):
            self._lookup.payloads(
                [
                    (shard, position, table)
                    for shard, start in runs[first : first + _RUNS_AT_ONCE]
                    for position in self._claim(shard, start)
                    for table in (RECORDS, IMAGES, EXTRAS)
                ]
            )
        return True

    def _claim(self, shard: int, start: int) -> list[int]:
        if not self._cache.holds_all or self._cache.share_held(shard) < _LEAST_SHARE:
            return []
        stop = min(start + self._run, self._shards[shard].count)
        return self._cache.claim(shard, range(start, stop))
