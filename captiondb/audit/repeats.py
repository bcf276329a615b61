"""Captions that occur more than once, counted by their hashes so that no text is kept."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from captiondb.store.base import Head, Store

_LISTED = 10


class Repeats:
    """Empty captions are left out: they have a count of their own."""

    def __init__(self) -> None:
        self._within_image = 0
        # A first position, the captions' hashes, and how far past it each one's record lies.
        self._runs: list[tuple[int, NDArray[np.uint64], NDArray[np.uint16]]] = []

    def add(self, heads: list[Head]) -> None:
        first, hashes, owners = heads[0].position, [], []
        for head in heads:
            own = [_hash(caption) for caption in head.captions if caption.strip()]
            self._within_image += len(own) - len(set(own))
            hashes += own
            owners += [head.position - first] * len(own)
        self._runs.append((first, np.array(hashes, np.uint64), np.array(owners, np.uint16)))

    def summary(self, store: Store) -> dict[str, Any]:
        ordered = np.concatenate([np.empty(0, np.uint64), *(run[1] for run in self._runs)])
        ordered.sort()
        again = ordered[1:][ordered[1:] == ordered[:-1]]
        del ordered
        hashes, extra = np.unique(again, return_counts=True)
        top = np.argsort(-extra, kind="stable")[:_LISTED]
        texts = self._texts(store, hashes[top])
        return {
            "repeated": len(again),
            "repeated_within_image": self._within_image,
            "most_repeated": [
                {"caption": texts[int(hashes[at])], "count": int(extra[at]) + 1} for at in top
            ],
        }

    def _texts(self, store: Store, wanted: NDArray[np.uint64]) -> dict[int, str]:
        """Read again, each from the first record that has it."""
        positions = set()
        for first, hashes, owners in self._runs:
            here = np.isin(wanted, hashes)
            positions |= {first + int(owners[np.argmax(hashes == one)]) for one in wanted[here]}
            wanted = wanted[~here]
        heads = store.many_heads(sorted(positions))
        return {_hash(caption): caption for head in heads for caption in head.captions}


def _hash(caption: str) -> int:
    return xxh3_64_intdigest(caption.encode(errors="surrogatepass"))
