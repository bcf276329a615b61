"""Drawing from several datasets by weight."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from captiondb.sampling import order
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Draws, Ordered, Population
from captiondb.sampling.selection import occurrences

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
        self.count, self.seed, self.mixed_id_types = count, seed, mixed_id_types
        self.runs_user_code = any(part.runs_user_code for part in parts)

    def _taken(self, draws: int) -> list[int]:
        """How many of the stream's first `draws` each source gave. None ever goes down."""
        taken, rest = [], sum(self._weights)
        for weight in self._weights:
            taken.append((2 * draws * weight + rest) // (2 * rest) if weight else 0)
            draws, rest = draws - taken[-1], rest - weight
        return taken

    def draw(self, rows: Indices, shuffle_seed: int) -> Draws:
        draws = Draws(*(np.empty_like(rows) for _ in Draws._fields))
        by_block = np.argsort(rows, kind="stable")
        edges = np.flatnonzero(np.diff(rows[by_block] // _BLOCK)) + 1
        for places in np.split(by_block, edges):
            self._draw_in_block(rows[places], shuffle_seed * self.count, draws, places)
        return draws

    def _draw_in_block(self, indices: Indices, origin: int, draws: Draws, into: Indices) -> None:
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
            cycles, slots = np.divmod(offset + turns[sources == source], part.count)
            for cycle in np.unique(cycles).tolist():
                key, chosen = (
                    order.key("cycle", self.seed, source, first_cycle + cycle),
                    cycles == cycle,
                )
                drawn = part.draw_in_order(slots[chosen], key)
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
