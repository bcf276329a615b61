"""Views of fewer captions: a few of each image's, or one in each item.

Each is a store over another, so that whatever reads records sees only those captions.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from captiondb.runtime.messages import count_text, logger
from captiondb.runtime.shared_memory import SharesArrays
from captiondb.sampling.keys import caption_hashes
from captiondb.sampling.order import Indices
from captiondb.sampling.selection import Derived, Listed, Selection, array_hash, ranges
from captiondb.sampling.wrapping import WrappingStore
from captiondb.store.base import ImageId, RecordHeader, Store


class _FewerCaptions(WrappingStore):
    """Keeps the `most` captions of lowest hash, in their order. It needs no index."""

    def __init__(self, inner: Store, most: int, seed: int) -> None:
        super().__init__(inner, f"{most} captions by seed {seed}")
        self._most, self._seed = most, seed

    def _kept(self, positions: Sequence[int], headers: list[RecordHeader]) -> list[list[int]]:
        return [_lowest(one.image_id, one.captions, self._most, self._seed) for one in headers]


def _lowest(image_id: ImageId, captions: list[str], most: int, seed: int) -> list[int]:
    if len(captions) <= most:
        return list(range(len(captions)))
    hashes = caption_hashes(seed, image_id, captions)
    return sorted(sorted(range(len(captions)), key=hashes.__getitem__)[:most])


class _PairStore(SharesArrays, WrappingStore):
    """A record for each caption of the records at `members`, which are sorted positions."""

    def __init__(self, inner: Store, members: Indices, counts: Indices) -> None:
        super().__init__(inner, f"pairs of {array_hash(members)}")
        self.members, self.starts = members, np.cumsum(counts) - counts
        self.count = int(counts.sum())

    def locate(self, positions: Sequence[int] | Indices) -> tuple[Indices, Indices]:
        """Each one's position in the inner store, and its caption's number there."""
        rows = np.searchsorted(self.starts, positions, "right") - 1
        return self.members[rows], positions - self.starts[rows]

    def inner_positions(self, positions: Indices) -> Indices:
        return self.locate(positions)[0]

    def _kept(self, positions: Sequence[int], headers: list[RecordHeader]) -> list[list[int]]:
        numbers: list[list[int]] = self.locate(positions)[1][:, None].tolist()
        return numbers

    def _rows_shown(self, rows: list[Any], numbers: Sequence[int]) -> Any:
        return rows[numbers[0]]


class _ListedCaptions(WrappingStore):
    """The inner store of `pairs`, with only the captions at these sorted positions of `pairs`."""

    def __init__(self, pairs: _PairStore, held: Indices) -> None:
        super().__init__(pairs.inner, f"captions {array_hash(held)} of {pairs.fingerprint}")
        self._owners, self._numbers = pairs.locate(held)

    def _kept(self, positions: Sequence[int], headers: list[RecordHeader]) -> list[list[int]]:
        starts = np.searchsorted(self._owners, positions)
        stops = np.searchsorted(self._owners, positions, "right")
        return [
            self._numbers[start:stop].tolist() for start, stop in zip(starts, stops, strict=True)
        ]


def holds_pairs(selection: Selection) -> bool:
    return isinstance(selection.store, _PairStore)


def were_pairs(selection: Selection) -> bool:
    """Whether it is what `reunited` gave."""
    return isinstance(selection.store, _ListedCaptions)


def pairs_of(selection: Selection) -> Derived:
    """A row for each caption of each record, in their order."""
    if holds_pairs(selection):
        return Derived(selection, np.arange(selection.count))
    store = selection.store
    members, numbers = np.unique(selection.positions(), return_inverse=True)
    runs = store.scan(store.captions, members)
    counts = np.fromiter((len(captions) for run in runs for _, captions in run), np.int64)
    if uncaptioned := int((counts == 0).sum()):
        logger.info(
            "{}: pairs() leaves out {} with no caption.",
            *(store.name, count_text(uncaptioned, "record")),
        )
    pairs, counts = _PairStore(store, members, counts), counts[numbers]
    rows = np.repeat(np.arange(selection.count), counts)
    return Derived(Listed(pairs, ranges(pairs.starts[numbers], counts)), rows)


def reunited(selection: Selection) -> Selection:
    """Pairs as records again: each image once, with those of its captions that are among them."""
    pairs, positions = selection.store, selection.positions()
    assert isinstance(pairs, _PairStore)
    owners = pairs.inner_positions(positions)
    firsts = np.sort(np.unique(owners, return_index=True)[1])
    return Listed(_ListedCaptions(pairs, np.unique(positions)), owners[firsts])


def with_fewer_captions(selection: Selection, rows: Indices, most: int, seed: int) -> Derived:
    """These rows, with `most` captions of each image. Pairs lose the rows of the others."""
    chosen = selection.at_rows(rows)
    pairs, positions = selection.store, chosen.positions()
    if not isinstance(pairs, _PairStore):
        return Derived(Listed(_FewerCaptions(selection.store, most, seed), positions), rows)
    images, held = reunited(chosen), np.unique(positions)
    starts = np.searchsorted(pairs.inner_positions(held), images.positions()).tolist()
    kept = [
        start + number
        for start, record in zip(starts, images.records(), strict=True)
        for number in _lowest(record.image_id, record.captions, most, seed)
    ]
    rows = rows[np.isin(positions, held[kept])]
    return Derived(selection.at_rows(rows), rows)
