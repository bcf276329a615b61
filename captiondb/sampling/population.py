"""Which record stands at each index of an epoch, for one reader or for a mix of several."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from captiondb.sampling import order
from captiondb.sampling.order import Indices
from captiondb.sampling.overrides import Overridden
from captiondb.sampling.selection import Blocked, Derived, Permuted, Selection, occurrences
from captiondb.sampling.weights import Drawn, Weights
from captiondb.store.base import Store


class SampledRecords(NamedTuple):
    """`SelectedRecords` from several stores."""

    sources: Indices
    positions: Indices
    repeats: Indices


Expand = Callable[[Selection], Derived | None]  # None leaves a selection as it is.


def is_shuffled(shuffle: bool | None) -> bool:
    """Whether a loader shuffles a reader that has this setting."""
    return shuffle is None or bool(shuffle)


class Population(ABC):
    """What a reader or a mix offers to training: a row at each index, and a record at each row."""

    stores: list[Store]
    selections: list[Selection]  # of each store, all that any epoch may draw
    count: int
    seed: int
    shuffle: bool | None  # as a reader takes it
    runs_user_code: bool  # Records come from a reader's overridden `__getitem__`.
    is_mix = False
    varies = False  # Epochs differ in which records they hold, and not only in their order.
    mixed_id_types = False  # Then samples give every id as a string, so that they collate.

    @property
    def shuffled(self) -> bool:
        return is_shuffled(self.shuffle)

    def rows(self, indices: Indices, shuffle_seed: int, length: int) -> Indices:
        """The row at each place of an epoch. `length` differs from `count` only in a subclass."""
        return indices

    @abstractmethod
    def draw(self, rows: Indices, shuffle_seed: int) -> SampledRecords:
        """The record at each row. The seed matters only if the population `varies`."""

    def draw_in_order(self, indices: Indices, shuffle_seed: int) -> SampledRecords:
        """The record at each place of an epoch."""
        return self.draw(self.rows(indices, shuffle_seed, self.count), shuffle_seed)

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that decides the draws, as JSON, for a checkpoint to be checked against."""

    @abstractmethod
    def expanded(self, expand: Expand) -> "Population":
        """With several rows for some records. An epoch that was as long as the records grows."""


class Ordered(Population):
    """A selection, shuffled or not.

    A slice of an epoch's order is in order already. It is `settled` at that shuffle seed, and
    shuffled anew for any other. With `weights`, each epoch is drawn from the selection. Its draws
    are no neighbours in the store, so they are not shuffled in blocks.
    """

    def __init__(
        self,
        selection: Selection,
        shuffle: bool | None,
        seed: int,
        settled: int | None,
        block: int = 1,
        weights: Weights | None = None,
    ) -> None:
        self.selection, self.shuffle, self.seed, self._settled = selection, shuffle, seed, settled
        self.stores, self._weights, self.varies = [selection.store], weights, weights is not None
        self.selections = [selection]
        self.count = selection.count if weights is None else weights.epoch_size
        self._block = block if self.shuffled and weights is None else 1
        self.runs_user_code = isinstance(selection, Overridden)

    def at(self, shuffle_seed: int) -> Selection:
        """That epoch's records, in their order."""
        selection = self.selection
        if self._weights is not None:
            selection = Drawn(selection, self._weights, shuffle_seed)
        return self._shuffled(selection, shuffle_seed) or selection

    def _shuffled(self, selection: Selection, shuffle_seed: int) -> Blocked | Permuted | None:
        if not self.shuffled or shuffle_seed == self._settled:
            return None
        if self._block > 1:
            return Blocked(selection, self._block, "shuffle", self.seed, shuffle_seed)
        return Permuted(selection, "shuffle", self.seed, shuffle_seed)

    def rows(self, indices: Indices, shuffle_seed: int, length: int) -> Indices:
        shuffled = None if self.varies else self._shuffled(self.selection, shuffle_seed)
        if shuffled is None:
            return indices
        if length != self.count:
            return order.permute(indices, length, order.key("shuffle", self.seed, shuffle_seed))
        return shuffled.base_rows(indices)

    def draw(self, rows: Indices, shuffle_seed: int) -> SampledRecords:
        selection = self.at(shuffle_seed) if self.varies else self.selection
        return SampledRecords(np.zeros(len(rows), np.int64), *selection.pick(rows))

    def describe(self) -> dict[str, Any]:
        settled = "" if self._settled is None or not self.shuffled else f", as of {self._settled}"
        weighted = "" if self._weights is None else f", {self._weights.description}"
        return {
            "fingerprint": self.selection.store.fingerprint,
            "selection": self.selection.description + settled + weighted,
            "shuffle": self.shuffled,
            "seed": self.seed,
        } | ({"shuffle_block": self._block} if self._block > 1 else {})

    def expanded(self, expand: Expand) -> "Ordered":
        derived, weights = expand(self.selection), self._weights
        if derived is None:
            return self
        if weights is not None and derived.rows is not None:
            weights = weights.at_rows(derived.rows)
            if self.count != self.selection.count:
                weights = weights.resized(self.count)
        settings = self.shuffle, self.seed, self._settled, self._block, weights
        expanded = Ordered(derived.selection, *settings)
        expanded.runs_user_code = self.runs_user_code
        return expanded


_BLOCK = 1024  # Each block of draws has the right share of every source, in random order.
_WEIGHT_UNITS = 2**40


def whole_weights(shares: Sequence[float]) -> list[int]:
    """Integers in the same proportions, so that no count of draws depends on rounding."""
    return [round(share / math.fsum(shares) * _WEIGHT_UNITS) for share in shares]


class Mixture(Population):
    """One endless stream of draws, of which epoch `e` is the `e`-th run of `count`.

    Each part gives all its records before it gives any again, across epochs too.
    """

    is_mix = varies = shuffle = True

    def __init__(
        self, parts: list[Ordered], weights: list[int], count: int, seed: int, mixed_id_types: bool
    ) -> None:
        self._parts, self._weights = parts, weights
        self.stores = [part.selection.store for part in parts]
        self.selections = [part.selection for part in parts]
        self.count, self.seed, self.mixed_id_types = count, seed, mixed_id_types
        self.runs_user_code = any(part.runs_user_code for part in parts)

    def expanded(self, expand: Expand) -> "Mixture":
        parts, count = [part.expanded(expand) for part in self._parts], self.count
        if count == sum(part.count for part in self._parts):
            count = sum(part.count for part in parts)
        return Mixture(parts, self._weights, count, self.seed, self.mixed_id_types)

    def _taken(self, draws: int) -> list[int]:
        """How many of the stream's first `draws` each source gave. None ever goes down."""
        taken, rest = [], sum(self._weights)
        for weight in self._weights:
            taken.append((2 * draws * weight + rest) // (2 * rest) if weight else 0)
            draws, rest = draws - taken[-1], rest - weight
        return taken

    def draw(self, rows: Indices, shuffle_seed: int) -> SampledRecords:
        draws = SampledRecords(*(np.empty_like(rows) for _ in SampledRecords._fields))
        by_block = np.argsort(rows, kind="stable")
        edges = np.flatnonzero(np.diff(rows[by_block] // _BLOCK)) + 1
        for places in np.split(by_block, edges):
            self._draw_in_block(rows[places], shuffle_seed * self.count, draws, places)
        return draws

    def _draw_in_block(
        self, indices: Indices, origin: int, draws: SampledRecords, into: Indices
    ) -> None:
        start = int(indices[0]) // _BLOCK * _BLOCK
        size = min(_BLOCK, self.count - start)
        before, after = self._taken(origin + start), self._taken(origin + start + size)
        sources = np.repeat(
            np.arange(len(before)), [b - a for a, b in zip(before, after, strict=True)]
        )
        sources = sources[
            order.permute(np.arange(size), size, order.key("mix", self.seed, origin + start))
        ]
        turns, sources = occurrences(sources)[indices - start], sources[indices - start]
        draws.sources[into] = sources
        for source in np.unique(sources).tolist():
            part, own = self._parts[source], into[sources == source]
            first_cycle, offset = divmod(before[source], part.count)
            cycles, rows = np.divmod(offset + turns[sources == source], part.count)
            for cycle in np.unique(cycles).tolist():
                key, chosen = (
                    order.key("cycle", self.seed, source, first_cycle + cycle),
                    cycles == cycle,
                )
                drawn = part.draw_in_order(rows[chosen], key)
                draws.positions[own[chosen]] = drawn.positions
                draws.repeats[own[chosen]] = order.keys(key, drawn.repeats).view(np.int64)

    def describe(self) -> dict[str, Any]:
        readers = repr([part.describe() for part in self._parts]).encode()
        return {
            "readers (their fingerprints, subsets and seeds)": xxh3_64_hexdigest(readers),
            "weights": [round(weight / _WEIGHT_UNITS, 9) for weight in self._weights],
            "epoch_size": self.count,
            "seed": self.seed,
        }
