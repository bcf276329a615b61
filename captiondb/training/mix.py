"""`Mix`: several readers, drawn from by weight."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset
from xxhash import xxh3_64_hexdigest

from captiondb.errors import UsageError
from captiondb.reader import Item, LmdbReader, read_item
from captiondb.runtime.arguments import check_index, check_int, check_number, check_seed
from captiondb.runtime.shared_memory import HasEpoch, SharedEpoch
from captiondb.sampling import order
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Draws, Ordered, Population
from captiondb.sampling.selection import occurrences
from captiondb.store.base import Record, Store

_BLOCK = 1024  # Each block of draws has the right share of every source, in random order.
_WEIGHT_UNITS = 2**40


class Mix(HasEpoch, Dataset[Item]):
    """Stands where a reader does. `CaptionDataset` adds `source`, the reader's number in the list.

    Each reader gives all its records before it gives any again, across epochs too. An epoch has
    `epoch_size` draws: by default, as many as the readers have records.
    """

    def __init__(
        self,
        readers: Sequence[LmdbReader],
        weights: Sequence[float],
        *,
        epoch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self._readers = list(readers)
        for reader in self._readers:
            if not isinstance(reader, LmdbReader):
                raise TypeError(f"readers must be LmdbReaders, not a {type(reader).__name__}")
            if not len(reader):
                raise UsageError(f"{reader!r} has nothing to draw")
        shares = [check_number("a weight", weight, 0, 1e300) for weight in weights]
        if len(shares) != len(self._readers) or not any(shares):
            raise UsageError(
                f"{len(self._readers)} readers need as many weights, not all 0; got {shares}"
            )
        self._weights = [round(share / math.fsum(shares) * _WEIGHT_UNITS) for share in shares]
        size = sum(map(len, self._readers)) if epoch_size is None else epoch_size
        self._size, self._seed = check_int("epoch_size", size, 1), check_seed("seed", seed)
        self._mixed_id_types = len({type(r.record(0).image_id) for r in self._readers}) > 1
        self._shared = SharedEpoch()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Item:
        return read_item(*self._locate(index))

    def record(self, index: int) -> Record:
        store, position = self._locate(index)
        return store.record(position)

    def _locate(self, index: int) -> tuple[Store, int]:
        population = self._population()
        draws = population.draw(
            np.array([check_index(index, self._size)]), self._shared.shuffle_seed
        )
        return population.stores[draws.sources[0]], int(draws.positions[0])

    @property
    def _runs_user_code(self) -> bool:
        return any(reader._runs_user_code for reader in self._readers)

    def _population(self) -> Population:
        parts = [reader._population() for reader in self._readers]
        return _Blend(parts, self._weights, self._size, self._seed, self._mixed_id_types)


class _Blend(Population):
    """One endless stream of draws, of which epoch `e` is the `e`-th stretch."""

    is_mix = shuffled = True

    def __init__(
        self, parts: list[Ordered], weights: list[int], count: int, seed: int, mixed_id_types: bool
    ) -> None:
        self._parts, self._weights = parts, weights
        self.stores = [part.selection.store for part in parts]
        self.count, self.seed, self.mixed_id_types = count, seed, mixed_id_types

    def _taken(self, draws: int) -> list[int]:
        """How many of the stream's first `draws` each source gave. None ever goes down."""
        taken, rest = [], sum(self._weights)
        for weight in self._weights:
            taken.append((2 * draws * weight + rest) // (2 * rest) if weight else 0)
            draws, rest = draws - taken[-1], rest - weight
        return taken

    def draw(self, indices: Indices, shuffle_seed: int) -> Draws:
        draws = Draws(*(np.empty_like(indices) for _ in Draws._fields))
        by_block = np.argsort(indices, kind="stable")
        edges = np.flatnonzero(np.diff(indices[by_block] // _BLOCK)) + 1
        for rows in np.split(by_block, edges):
            self._draw_in_block(indices[rows], shuffle_seed * self.count, draws, rows)
        return draws

    def _draw_in_block(self, indices: Indices, origin: int, draws: Draws, rows: Indices) -> None:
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
        draws.sources[rows] = sources
        for source in np.unique(sources).tolist():
            part, own = self._parts[source], rows[sources == source]
            first_cycle, offset = divmod(before[source], part.count)
            cycles, places = np.divmod(offset + turns[sources == source], part.count)
            for cycle in np.unique(cycles).tolist():
                key, chosen = (
                    order.key("cycle", self.seed, source, first_cycle + cycle),
                    cycles == cycle,
                )
                drawn = part.draw(places[chosen], key)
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
