"""Hundreds of millions of ids in memory, as keys of 16 bytes."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from captiondb.store.base import ImageId
from captiondb.store.format import id_key

_LONGEST_RUN = 1 << 25  # Joining two runs takes twice their memory.


def _keys(ids: Sequence[ImageId]) -> NDArray[np.bytes_]:
    return np.array([id_key(image_id) for image_id in ids], "S16")


class IdIndex:
    """The position of each id, given all in order."""

    def __init__(self, runs: Iterable[Sequence[ImageId]]) -> None:
        self._keys = np.concatenate([_keys([]), *map(_keys, runs)])
        self._positions = np.argsort(self._keys, kind="stable")
        self._keys.sort()

    def position_of(self, image_id: ImageId) -> int | None:
        key = _keys([image_id])[0]
        at = self._keys.searchsorted(key)
        return int(self._positions[at]) if at < len(self._keys) and self._keys[at] == key else None


class IdSet:
    """Sorted runs of keys, joined as they grow. An id goes by its key, as in a file's index."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.bytes_]] = []

    def add(self, ids: Sequence[ImageId]) -> list[int]:
        """Returns the numbers of those that came before, here or in an earlier call."""
        keys = _keys(ids)
        order = np.argsort(keys, kind="stable")
        keys, known = keys[order], np.zeros(len(keys), bool)
        known[1:] = keys[1:] == keys[:-1]
        for run in self._runs:
            known |= run[np.minimum(np.searchsorted(run, keys), len(run) - 1)] == keys
        run = keys[~known]
        while self._runs and len(self._runs[-1]) <= min(2 * len(run), _LONGEST_RUN):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")
        if len(run):
            self._runs.append(run)
        return sorted(order[known].tolist())
