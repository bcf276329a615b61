"""Batches under a budget of tokens: an epoch is one list of them, whatever the ranks.

A schedule deals them out as it would single samples, so its shares and progress count batches.
"""

from bisect import bisect_right
from functools import cached_property, partial

import numpy as np
from xxhash import xxh3_64_hexdigest

from captiondb.errors import UsageError
from captiondb.pipeline.chat import ChatRecipe
from captiondb.sampling import order
from captiondb.sampling.epochs import Turn
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Population
from captiondb.sampling.selection import array_hash
from captiondb.training.batching import Share
from captiondb.training.chat_items import lengths_of

_ALIKE = 1.02  # Lengths within this ratio are shuffled among themselves, so that batches vary.
_MOST_PADDING = 0.049
# The shortest sample of a batch over its longest. Few samples need a limit, and so smaller batches.
_LEAST_RATIOS = 0, 0.5, 0.7, 0.8, 0.85, 0.9, 0.95, 1


class TokenBudget:
    """The batches of a population, in any epoch. It measures the items as it is made."""

    def __init__(self, population: Population, recipe: ChatRecipe, max_tokens: int) -> None:
        self._population, self._max_tokens = population, max_tokens
        self._positions = [np.unique(one.positions()) for one in population.selections]
        self._lengths = list(map(partial(lengths_of, recipe), population.stores, self._positions))
        for source, lengths in enumerate(self._lengths):
            if count := int((lengths > max_tokens).sum()):
                store, positions = population.stores[source], self._positions[source]
                image_id = store.header(int(positions[lengths.argmax()])).image_id
                cure = "" if recipe.generate else f", or give the dataset max_length={max_tokens}"
                raise UsageError(
                    f"{store.name}: image_id {image_id!r} has a sample "
                    f"of {lengths.max():,} tokens, and {count:,} in all are over max_tokens="
                    f"{max_tokens}. Raise max_tokens{cure}."
                )
        self._latest: tuple[int, list[Indices]] | None = None
        self._starts = [0]  # for each epoch that has been met, the batches before it

    @cached_property
    def digest(self) -> str:
        """Another processor or template gives other lengths, and so other batches."""
        return xxh3_64_hexdigest(repr(list(map(array_hash, self._lengths))).encode())

    def batches(self, epoch: int) -> list[Indices]:
        """The places of each batch. Their number is the same in all epochs of the same items."""
        if self._latest is None or self._latest[0] != epoch:
            population = self._population
            lengths = np.empty(population.count, np.int64)
            if population.count:
                draws = population.draw_in_order(np.arange(population.count), epoch)
                for source, positions in enumerate(self._positions):
                    own = draws.sources == source
                    items = positions.searchsorted(draws.positions[own])
                    lengths[own] = self._lengths[source][items]
            batches = _divided(lengths, self._max_tokens)
            if population.shuffled:
                count, key = len(batches), order.key("tokens", population.seed, epoch)
                batches = [batches[n] for n in order.permute(np.arange(count), count, key)]
            self._latest = epoch, batches
        return self._latest[1]

    def filled(self, share: Share) -> Share:
        """A share of one batch's number, as that batch's places."""
        (number,), (turn,) = share.indices, share.turns
        places = self.batches(turn.shuffle_seed)[number]
        return Share(places, [turn] * len(places), share.progress)

    def streamed(self, valid: bool | None, progress: tuple[int, int], offset: int) -> Share:
        """The batch at this offset, among those of all epochs in a row."""
        while self._starts[-1] <= offset and (self._population.varies or len(self._starts) == 1):
            self._starts.append(self._starts[-1] + len(self.batches(len(self._starts) - 1)))
        if self._population.varies:
            epoch = bisect_right(self._starts, offset) - 1
            number = offset - self._starts[epoch]
        else:
            epoch, number = divmod(offset, self._starts[1])
        return self.filled(Share(np.array([number]), [Turn(epoch, epoch, valid)], progress))


def _divided(lengths: Indices, max_tokens: int) -> list[Indices]:
    """The indices of each batch, the longest first. Their sizes do not depend on the order."""
    if not len(lengths):
        return []
    edges = [1]
    while edges[-1] <= lengths.max():  # in whole numbers, which are the same on every machine
        edges.append(int(edges[-1] * _ALIKE) + 1)
    classes = np.searchsorted(edges, lengths, "right")
    longest = np.zeros(len(edges) + 1, np.int64)
    np.maximum.at(longest, classes, lengths)
    by_length = np.argsort(-classes, kind="stable")
    widths = longest[classes[by_length]]  # that of a batch which starts here, at most
    for ratio in _LEAST_RATIOS:
        limits = np.searchsorted(-widths, -ratio * widths, "right")
        stops = np.minimum(np.arange(len(widths)) + max_tokens // widths, limits)
        starts = [0]
        while starts[-1] < len(widths):
            starts.append(int(stops[starts[-1]]))
        if lengths.sum() >= (1 - _MOST_PADDING) * (np.diff(starts) * widths[starts[:-1]]).sum():
            break
    return np.split(by_length, starts[1:-1])
