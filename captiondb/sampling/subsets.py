"""Subsets and splits that go by keys, and so depend on no record's position.

Both put the records in an order that follows from their keys alone, and cut it. docs/low-data.md
defines that order, and it may never change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any

import numpy as np

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_int, check_number, check_seed
from captiondb.runtime.log import logger
from captiondb.runtime.text import count_text
from captiondb.sampling import keys
from captiondb.sampling.captions import with_fewer_captions
from captiondb.sampling.keys import ID, Key
from captiondb.sampling.order import Indices, RandomKeys
from captiondb.sampling.selection import (
    Derived,
    Selection,
    check_fractions,
    count_of,
    ranges,
    warn_of_empty_parts,
)

_NO_ACCIDENT = 1e-6  # a chance so small that something else must be the cause
_FAR_OFF = 0.2  # of the size that was asked for


@dataclass(frozen=True)
class Subset:
    """The arguments of `LmdbReader.subset`, checked. For one seed, smaller ones lie in larger."""

    percentage: float | None = None
    count: int | None = None
    seed: int = 0
    by: Key = ID
    stratify: Key | None = None
    captions: int | None = None

    def __post_init__(self) -> None:
        if self.percentage is not None and self.count is not None:
            raise UsageError("Give a subset a percentage or a count, not both.")
        if self.percentage is None and self.count is None and self.captions is None:
            raise UsageError("Give a subset a percentage, a count or a number of captions.")
        if self.percentage is not None:
            number = check_number("percentage", self.percentage, 0, 100)
            object.__setattr__(self, "percentage", int(number) if number.is_integer() else number)
        for name in ("count", "captions"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), 1))
        object.__setattr__(self, "seed", check_seed("seed", self.seed))
        keys.check_key("by", self.by)
        if self.stratify is not None:
            keys.check_key("stratify", self.stratify)

    def __str__(self) -> str:
        """The call that makes it."""
        given = [] if self.percentage is None else [str(self.percentage)]
        given += [] if self.count is None else [f"count={self.count}"]
        given += [grouping_text(self.seed, None if self.by == ID else self.by, self.stratify)]
        given += [] if self.captions is None else [f"captions={self.captions}"]
        return f"subset({', '.join(given)})"

    def of(self, selection: Selection) -> Derived:
        size = self._size(selection)
        groups = _Groups(selection, "subset", self.seed, self.by, self.stratify)
        groups.require_room(size, "A subset")
        taken = groups.first(size)
        groups.warn_of_absent_classes(taken, "The subset")
        slots = groups.slots_of(taken)
        if abs(len(slots) - size) > max(_FAR_OFF * size, 1):
            logger.warning(
                "{}: the subset has {:,} records and not {:,}, as by={} keeps its groups whole.",
                *(selection.store.name, len(slots), size, keys.key_name(self.by)),
            )
        if self.captions is None:
            return Derived(selection.at_slots(slots), slots)
        return with_fewer_captions(selection, slots, self.captions, self.seed)

    def _size(self, selection: Selection) -> int:
        name = selection.store.name
        if self.count is None:
            percentage = 100 if self.percentage is None else self.percentage
            return count_of(percentage, selection.count, name)
        if self.count > selection.count:
            raise UsageError(
                f"count={self.count} is more than the {count_text(selection.count, 'record')} that "
                f"there are to choose from in {name}. Ask for fewer."
            )
        return self.count


def grouping_text(seed: int, by: Key | None, stratify: Key | None) -> str:
    given = {"by": by, "stratify": stratify}
    named = [f"{role}={keys.key_name(key)}" for role, key in given.items() if key is not None]
    return ", ".join([f"seed={seed}", *named])


def split_by_keys(
    selection: Selection,
    fractions: Sequence[float],
    seed: int,
    by: Key | None,
    stratify: Key | None,
) -> list[Indices]:
    """The slots of each part. Without `stratify`, a record's part follows from its key alone."""
    for role, key in ("by", by), ("stratify", stratify):
        if key is not None:
            keys.check_key(role, key)
    sizes = check_fractions(fractions, selection.count)
    ends = np.cumsum(sizes)
    groups = _Groups(selection, "split", seed, ID if by is None else by, stratify)
    for size in filter(None, sizes):
        groups.require_room(round(selection.count * size / ends[-1]), "A part")
    # Rounding may give a place of 1, which belongs to the last part that has a share.
    last = np.flatnonzero(sizes)[-1]
    places = groups.places()
    numbers = np.searchsorted(ends[:last] / ends[-1], places, "right")
    parts = [np.flatnonzero(numbers == number) for number in range(len(sizes))]
    if stratify is None and _are_bunched(places):
        logger.warning(
            "{}: these records are one part of an earlier split with seed={}, so the same seed "
            "cannot share them out as {}. Give this split another seed, or split once into all "
            "the parts.",
            *(selection.store.name, seed, sizes),
        )
    else:
        warn_of_empty_parts(selection.count, sizes, list(map(len, parts)))
    for number in np.flatnonzero(sizes):
        groups.warn_of_absent_classes(parts[number], f"Part {number} of the split")
    return list(map(groups.slots_of, parts))


def _are_bunched(places: Any) -> bool:
    """Whether they span much less of 0 to 1 than so many random numbers would."""
    count = len(places)
    return count > 1 and bool(count * float(np.ptp(places)) ** (count - 1) < _NO_ACCIDENT)


class _Groups:
    """A selection's records, grouped by one key. Groups are numbered in the order of their hashes.

    With `stratify`, each group is of one class, and classes are numbered in the same way.
    """

    def __init__(
        self, selection: Selection, purpose: str, seed: int, by: Key, stratify: Key | None
    ) -> None:
        self._selection, self._by, self._stratify = selection, by, stratify
        digests = keys.key_digests(selection, by=by, stratify=stratify)
        hashes = keys.hashes(purpose, seed, digests["by"])
        if by == ID:
            self._slots = np.argsort(hashes, kind="stable" if selection.may_repeat else None)
        else:
            self._slots = np.lexsort((keys.hashes(purpose, seed, digests[ID]), hashes))
        hashes = hashes[self._slots]
        self._starts = _starts_of_runs(hashes)
        self._hashes, self._sizes = hashes[self._starts], np.diff(self._starts, append=len(hashes))
        if stratify is not None:
            of_records = keys.hashes("class", seed, digests["stratify"])[self._slots]
            self._class_hashes, self._record_classes = np.unique(of_records, return_inverse=True)
            self._classes = self._commonest_classes()

    def _commonest_classes(self) -> Indices:
        classes, count = self._record_classes, len(self._class_hashes)
        if np.array_equal(np.repeat(classes[self._starts], self._sizes), classes):
            return classes[self._starts]
        groups = np.repeat(np.arange(len(self._sizes)), self._sizes)
        found, counts = np.unique(groups * count + classes, return_counts=True)
        logger.warning(
            "{}: some groups of by={} hold several classes. Each counts for its commonest, so the "
            "classes keep their shares only roughly.",
            *(self._selection.store.name, keys.key_name(self._by)),
        )
        found = found[np.lexsort((-counts, found // count))]
        commonest: Indices = found[_starts_of_runs(found // count)] % count
        return commonest

    def _standing(self) -> tuple[Indices, Indices]:
        """For each group, the records of its class that come before it, and all of its class."""
        by_class = np.argsort(self._classes, kind="stable")
        totals = np.bincount(self._classes, self._sizes).astype(np.int64)
        before = np.empty_like(self._sizes)
        before[by_class] = np.cumsum(self._sizes[by_class])
        before -= self._sizes + (np.cumsum(totals) - totals)[self._classes]
        return before, totals[self._classes]

    def first(self, size: int) -> Indices:
        """The first groups, as near to `size` records as can be. Of two as near, the fewer."""
        if self._stratify is None:
            taken = np.arange(min(size, len(self._sizes)))
        else:
            taken = self._interleaved(size)
        totals = np.cumsum(self._sizes[taken])
        return taken[: int(np.argmin(np.abs(totals - size))) + 1]

    def _interleaved(self, size: int) -> Indices:
        """At least `size` records' groups, in an order whose every start has the classes' shares.

        Rounding each size's shares by itself would not nest, and merely spreading each class evenly
        lets a large class stray by many records. So this is scheduling by the earliest deadline: a
        group is ready once its class is under its share, and due when it would be a group short.
        """
        (before, totals), count = self._standing(), self._selection.count
        ready, due = before * count // totals, -(-(before + self._sizes) * count // totals)
        groups = np.flatnonzero(ready < size)
        groups = groups[np.argsort(due[groups], kind="stable")]
        arrivals = np.argsort(ready[groups])
        times, ranks = [*ready[groups][arrivals].tolist(), size], arrivals.tolist()
        sizes, arrived, records = self._sizes[groups].tolist(), 0, 0
        waiting: list[int] = []
        taken = []
        while records < size:
            while times[arrived] <= records:
                heappush(waiting, ranks[arrived])
                arrived += 1
            taken.append(rank := heappop(waiting))
            records += sizes[rank]
        return groups[taken]

    def places(self) -> Any:
        """A number from 0 to 1 for each group. Those of one class are evenly spaced."""
        if self._stratify is None:
            return self._hashes / 2.0**64
        # Each class starts at an offset of its own, so that rounding favours no part.
        (before, totals), offsets = self._standing(), self._class_hashes / 2.0**64
        return (before + offsets[self._classes] * self._sizes) / totals

    def slots_of(self, groups: Indices) -> Indices:
        return self._slots[self._rows_of(groups)]

    def _rows_of(self, groups: Indices) -> Indices:
        return ranges(self._starts[groups], self._sizes[groups])

    def require_room(self, size: int, what: str) -> None:
        if self._stratify is not None and size < len(self._class_hashes):
            raise UsageError(
                f"{what} of {count_text(size, 'record')} would leave a class empty: "
                f"stratify={keys.key_name(self._stratify)} has {len(self._class_hashes):,} classes "
                f"in {self._selection.store.name}. Take more records, or a key with fewer classes."
            )

    def warn_of_absent_classes(self, groups: Indices, what: str) -> None:
        if self._stratify is None:
            return
        classes, count = self._record_classes, len(self._class_hashes)
        absent = np.bincount(classes[self._rows_of(groups)], minlength=count) == 0
        if absent.any():
            example = self._selection.at_slots(self._slots[[absent[classes].argmax()]])
            logger.warning(
                "{} has no record of {:,} of the {:,} classes of {}, such as {!r:.80}: they are "
                "too rare to have a share of it.",
                *(what, int(absent.sum()), count, self._selection.store.name),
                keys.value_of(next(example.records()), self._stratify),
            )


def _starts_of_runs(values: Indices | RandomKeys) -> Indices:
    first = np.ones(len(values), bool)
    first[1:] = values[1:] != values[:-1]
    return np.flatnonzero(first)
