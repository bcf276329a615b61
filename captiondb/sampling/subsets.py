"""Subsets and splits.

Both put the records in an order that follows from their keys alone, and cut it. docs/low-data.md
defines that order, and it may never change. By `POSITION`, the order is a permutation instead,
which reads nothing and takes no memory.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from captiondb.errors import UsageError
from captiondb.runtime.arguments import check_int, check_number, check_seed
from captiondb.runtime.messages import count_text, logger
from captiondb.sampling import keys
from captiondb.sampling.captions import with_fewer_captions
from captiondb.sampling.keys import ID, Key
from captiondb.sampling.order import Indices, RandomKeys
from captiondb.sampling.selection import Derived, Permuted, Selection, Sliced, ranges
from captiondb.store.base import Store

POSITION = "@position"

_NO_ACCIDENT = 1e-6  # a chance so small that something else must be the cause
_FAR_OFF = 2  # times the size that was asked for, or a share as small


def default_key(store: Store) -> str:
    """What `percentage=` and a plain split go by."""
    return ID if store.has_id_index else POSITION


def _check_keys(by: Key | None, stratify: Key | None) -> None:
    for role, key in ("by", by), ("stratify", stratify):
        if key is not None:
            keys.check_key(role, key)
    if by == POSITION and stratify is not None:
        raise UsageError(f"stratify reads the records' keys, so it cannot go by={POSITION!r}.")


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
        _check_keys(self.by, self.stratify)

    def __str__(self) -> str:
        """The call that makes it."""
        given = [] if self.percentage is None else [str(self.percentage)]
        given += [] if self.count is None else [f"count={self.count}"]
        given += [_grouping_text(self.seed, None if self.by == ID else self.by, self.stratify)]
        given += [] if self.captions is None else [f"captions={self.captions}"]
        return f"subset({', '.join(given)})"

    def of(self, selection: Selection) -> Derived:
        chosen = self._by_position(selection) if self.by == POSITION else self._by_key(selection)
        if self.captions is None:
            return chosen
        if chosen.rows is not None:
            return with_fewer_captions(selection, chosen.rows, self.captions, self.seed)
        every_row = np.arange(chosen.selection.count)
        fewer = with_fewer_captions(chosen.selection, every_row, self.captions, self.seed)
        return Derived(fewer.selection, None)

    def _by_position(self, selection: Selection) -> Derived:
        size = self.size_in(selection)
        if self.count is None and size == selection.count:
            return Derived(selection, None)
        return Derived(Sliced(Permuted(selection, "subset", self.seed), slice(size)), None)

    def _by_key(self, selection: Selection) -> Derived:
        size = self.size_in(selection)
        groups = _Groups(selection, "subset", self.seed, self.by, self.stratify)
        groups.require_room(size, "A subset")
        taken = groups.first(size)
        rows = groups.rows_of(taken)
        if not size / _FAR_OFF <= len(rows) <= size * _FAR_OFF:
            raise UsageError(
                f"{selection.store.name}: by={keys.key_name(self.by)} keeps its groups whole, so "
                f"the subset would have {len(rows):,} records and not {size:,}. Ask for "
                f"count={len(rows)} if that will do, or use a key with smaller groups."
            )
        groups.log_absent_classes(taken, "The subset")
        return Derived(selection.at_rows(rows), rows)

    def size_in(self, selection: Selection) -> int:
        name = selection.store.name
        if self.count is None:
            percentage = 100 if self.percentage is None else self.percentage
            if not (count := int(selection.count * percentage / 100)):
                raise UsageError(
                    f"percentage={percentage} leaves none of the {selection.count} records of "
                    f"{name}"
                )
            return count
        if self.count > selection.count:
            raise UsageError(
                f"count={self.count} is more than the {count_text(selection.count, 'record')} that "
                f"there are to choose from in {name}. Ask for fewer."
            )
        return self.count


def top_rows(
    selection: Selection, key: Key, percentage: float | None, count: int | None
) -> Indices:
    """The rows with the highest values of a key, the highest first."""
    keys.check_key("key", key)
    if (percentage is None) == (count is None):
        raise UsageError("Give top either a percentage or a count, as in top('score', 30).")
    size = Subset(percentage, count).size_in(selection)
    values, digests = [], []
    for records in selection.record_runs(key):
        values += [keys.number_of(selection.store, record, key) for record in records]
        digests.append(keys.digests_of_ids([record.image_id for record in records]))
    by_hash = np.argsort(keys.hashes("subset", 0, np.concatenate(digests)), kind="stable")
    numbers = np.array(values, object)  # exact for whole numbers of any size, but slow
    with suppress(OverflowError):
        floats = numbers.astype(float)
        numbers = floats if floats.tolist() == values else numbers
    return by_hash[np.argsort(-numbers[by_hash], kind="stable")[:size]]


def _grouping_text(seed: int, by: Key | None, stratify: Key | None) -> str:
    given = {"by": by, "stratify": stratify}
    named = [f"{role}={keys.key_name(key)}" for role, key in given.items() if key is not None]
    return ", ".join([f"seed={seed}", *named])


class Span(NamedTuple):
    """The range of places that a part of a split has, within 0 to 1."""

    low: float = 0.0
    high: float = 1.0


class Split:
    """The arguments of `LmdbReader.split`, checked against the records that they share out.

    `span` is that of those records, if they are one part of an earlier split by id with this seed.
    """

    def __init__(
        self,
        selection: Selection,
        fractions: Sequence[float],
        seed: int,
        by: Key | None = None,
        stratify: Key | None = None,
        span: Span | None = None,
    ) -> None:
        _check_keys(by, stratify)
        self._selection, self._seed, self._stratify = selection, seed, stratify
        self._call = (
            f"split([{', '.join(map(str, fractions))}], {_grouping_text(seed, by, stratify)})"
        )
        self._sizes = [check_number("a fraction", one, 0, math.inf) for one in fractions]
        self._total = math.fsum(self._sizes)
        are_fractions = math.isclose(self._total, 1, abs_tol=1e-6)
        if not (are_fractions or self._total == selection.count > 0):
            raise UsageError(
                f"fractions must add up to 1, or to the {selection.count} records: {self._sizes}"
            )
        is_plain = by is None and stratify is None
        self._by_rank = is_plain and not are_fractions
        # With `by` alone, a record's part depends on its key and on nothing that came before.
        self._span = span if span and (by is None or stratify is not None) else Span()
        self.by = by if by is not None else default_key(selection.store) if is_plain else ID

    def __str__(self) -> str:
        return self._call

    def spans(self) -> list[Span]:
        low, high = self._span
        ends = [low + (high - low) * end / self._total for end in accumulate([0, *self._sizes])]
        return [Span(*pair) for pair in pairwise(ends)]

    def parts(self) -> list[Derived]:
        parts = self._by_position() if self.by == POSITION else self._by_key()
        if any(
            size and not part.selection.count for size, part in zip(self._sizes, parts, strict=True)
        ):
            counts = [end - start for start, end in pairwise(self._bounds())]
            can_be_exact = self.by == ID and all(counts) and not self._selection.may_repeat
            raise UsageError(
                f"{self._selection.store.name}: {self} leaves a part empty, with "
                f"{count_text(self._selection.count, 'record')} to share out. Give that part more, "
                "or use another seed."
                + (f" A split by counts is exact: split({counts})." if can_be_exact else "")
            )
        return parts

    def _bounds(self) -> list[int]:
        """Where the parts start and end, if they have exactly their shares."""
        count, starts = self._selection.count, accumulate([0, *self._sizes[:-1]])
        return [*(round(count * start / self._total) for start in starts), count]

    def _by_position(self) -> list[Derived]:
        selection = self._selection
        if selection.may_repeat and selection.at_rows(np.arange(selection.count)).may_repeat:
            raise UsageError(
                "records that repeat, and the pairs of one image, would land in several parts: "
                "split first, or split by='image_id'"
            )
        shuffled = Permuted(selection, "split", self._seed)
        return [Derived(Sliced(shuffled, slice(*ends)), None) for ends in pairwise(self._bounds())]

    def _by_key(self) -> list[Derived]:
        selection, sizes = self._selection, self._sizes
        groups = _Groups(selection, "split", self._seed, self.by, self._stratify)
        for size in filter(None, sizes):
            groups.require_room(round(selection.count * size / self._total), "A part")
        # Rounding may give a place of 1, which belongs to the last part that has a share.
        ends, last = np.cumsum(sizes), np.flatnonzero(sizes)[-1]
        if self._by_rank:
            numbers = np.searchsorted(self._bounds()[1 : last + 1], groups.starts, "right")
        else:
            numbers = np.searchsorted(ends[:last] / ends[-1], self._places(groups), "right")
        parts = [np.flatnonzero(numbers == number) for number in range(len(sizes))]
        for number in np.flatnonzero(sizes):
            groups.log_absent_classes(parts[number], f"Part {number} of the split")
        return [Derived(selection.at_rows(rows), rows) for rows in map(groups.rows_of, parts)]

    def _places(self, groups: "_Groups") -> Any:
        if self._stratify is not None:
            return groups.places()
        low, high = self._span
        places = ((groups.places() - low) / (high - low)).clip(0)
        if _are_bunched(places):
            raise UsageError(
                f"{self._selection.store.name}: these records are one part of an earlier split "
                f"with seed={self._seed}, so the same seed cannot share them out as {self._sizes}. "
                "Give this split another seed, or split once into all the parts."
            )
        return places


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
            self._rows = np.argsort(hashes, kind="stable" if selection.may_repeat else None)
        else:
            self._rows = np.lexsort((keys.hashes(purpose, seed, digests[ID]), hashes))
        hashes = hashes[self._rows]
        self.starts = _starts_of_runs(hashes)  # for each group, the records before it
        self._hashes, self._sizes = hashes[self.starts], np.diff(self.starts, append=len(hashes))
        if stratify is not None:
            of_records = keys.hashes("class", seed, digests["stratify"])[self._rows]
            self._class_hashes, self._record_classes = np.unique(of_records, return_inverse=True)
            self._classes = self._commonest_classes()

    def _commonest_classes(self) -> Indices:
        classes, count = self._record_classes, len(self._class_hashes)
        if np.array_equal(np.repeat(classes[self.starts], self._sizes), classes):
            return classes[self.starts]
        groups = np.repeat(np.arange(len(self._sizes)), self._sizes)
        found, counts = np.unique(groups * count + classes, return_counts=True)
        logger.info(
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

    def rows_of(self, groups: Indices) -> Indices:
        return self._rows[self._rows_of(groups)]

    def _rows_of(self, groups: Indices) -> Indices:
        return ranges(self.starts[groups], self._sizes[groups])

    def require_room(self, size: int, what: str) -> None:
        if self._stratify is not None and size < len(self._class_hashes):
            raise UsageError(
                f"{what} of {count_text(size, 'record')} would leave a class empty: "
                f"stratify={keys.key_name(self._stratify)} has {len(self._class_hashes):,} classes "
                f"in {self._selection.store.name}. Take more records, or a key with fewer classes."
            )

    def log_absent_classes(self, groups: Indices, what: str) -> None:
        if self._stratify is None:
            return
        classes, count = self._record_classes, len(self._class_hashes)
        absent = np.bincount(classes[self._rows_of(groups)], minlength=count) == 0
        if absent.any():
            example = self._selection.at_rows(self._rows[[absent[classes].argmax()]])
            logger.info(
                "{} has no record of {:,} of the {:,} classes of {}, such as {!r:.80}: they are "
                "too rare to have a share of it.",
                *(what, int(absent.sum()), count, self._selection.store.name),
                keys.value_of(next(example.records()), self._stratify),
            )


def _starts_of_runs(values: Indices | RandomKeys) -> Indices:
    first = np.ones(len(values), bool)
    first[1:] = values[1:] != values[:-1]
    return np.flatnonzero(first)
