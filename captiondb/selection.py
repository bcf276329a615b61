"""Some of a store's records, in an order: what readers are made of.

A selection never changes. Its places are called slots, to tell them from the store's positions and
from a reader's shuffled indices.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from captiondb import order
from captiondb.order import Indices
from captiondb.store.base import Store


class Picks(NamedTuple):
    """Records to read."""

    positions: Indices
    repeats: Indices  # tells apart the draws of one record in one epoch, so that their crops differ


class Selection(ABC):
    store: Store
    count: int

    @abstractmethod
    def pick(self, slots: Indices) -> Picks: ...

    @property
    @abstractmethod
    def description(self) -> str:
        """Equal for two selections of one dataset only if they are the same."""

    def positions(self) -> Indices:
        return self.pick(np.arange(self.count)).positions


class Everything(Selection):
    def __init__(self, store: Store) -> None:
        self.store, self.count = store, store.count

    def pick(self, slots: Indices) -> Picks:
        return Picks(slots, np.zeros_like(slots))

    @property
    def description(self) -> str:
        return "all records"


class Sample(Selection):
    """A random subset. For one seed, a smaller one is a prefix of a larger one."""

    def __init__(self, store: Store, count: int, subset_seed: int) -> None:
        self.store, self.count, self._seed = store, count, subset_seed

    def pick(self, slots: Indices) -> Picks:
        positions = order.permute(slots, self.store.count, order.key("subset", self._seed))
        return Picks(positions, np.zeros_like(slots))

    @property
    def description(self) -> str:
        return f"{self.count} records by subset_seed {self._seed}"


class Listed(Selection):
    def __init__(self, store: Store, positions: Indices) -> None:
        self.store, self.count = store, len(positions)
        self._picks = Picks(positions, occurrences(positions))

    def pick(self, slots: Indices) -> Picks:
        return Picks(self._picks.positions[slots], self._picks.repeats[slots])

    @cached_property
    def description(self) -> str:
        digest = xxh3_64_hexdigest(self._picks.positions.astype("<i8").tobytes())
        return f"{self.count} listed records ({digest})"


def occurrences(values: Indices) -> Indices:
    """For each value, how many times it came before."""
    by_value = np.argsort(values, kind="stable")
    ordered = values[by_value]
    counts = np.empty_like(values)
    counts[by_value] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return counts


def percentage_of(store: Store, percentage: float, subset_seed: int) -> Selection:
    if percentage == 100:
        return Everything(store)
    count = int(store.count * percentage / 100)
    if count == 0:
        raise ValueError(
            f"percentage={percentage} leaves none of the {store.count} records of {store.name}"
        )
    return Sample(store, count, subset_seed)


class Draws(NamedTuple):
    """`Picks` from several stores."""

    sources: Indices
    positions: Indices
    repeats: Indices


class Population(ABC):
    """What a reader or a mix offers to training: for any shuffle seed, a record at each index."""

    stores: list[Store]
    count: int
    seed: int
    shuffled: bool
    is_mix = False
    mixed_id_types = False  # Then samples give every id as a string, so that they collate.

    @abstractmethod
    def draw(self, indices: Indices, shuffle_seed: int) -> Draws: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that decides the draws, as JSON, for a checkpoint to be checked against."""


class Ordered(Population):
    """A selection, shuffled or not."""

    def __init__(self, selection: Selection, shuffled: bool, seed: int) -> None:
        self.selection, self.shuffled, self.seed = selection, shuffled, seed
        self.stores, self.count = [selection.store], selection.count

    def slots(self, indices: Indices, shuffle_seed: int) -> Indices:
        if not self.shuffled:
            return indices
        return order.permute(indices, self.count, order.key("shuffle", self.seed, shuffle_seed))

    def draw(self, indices: Indices, shuffle_seed: int) -> Draws:
        picks = self.selection.pick(self.slots(indices, shuffle_seed))
        return Draws(np.zeros_like(indices), *picks)

    def describe(self) -> dict[str, Any]:
        return {
            "fingerprint": self.selection.store.fingerprint,
            "selection": self.selection.description,
            "shuffle": self.shuffled,
            "seed": self.seed,
        }
