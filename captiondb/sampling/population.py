"""Which record stands at each index of an epoch."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from captiondb.sampling.order import Indices
from captiondb.sampling.overrides import Overridden
from captiondb.sampling.selection import Blocked, Permuted, Selection
from captiondb.sampling.weights import Drawn, Weights
from captiondb.store.base import Store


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
    runs_user_code: bool  # Records come from a reader's overridden `__getitem__`.
    is_mix = False
    varies = False  # Epochs differ in which records they hold, and not only in their order.
    mixed_id_types = False  # Then samples give every id as a string, so that they collate.

    @abstractmethod
    def draw(self, indices: Indices, shuffle_seed: int) -> Draws: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that decides the draws, as JSON, for a checkpoint to be checked against."""


class Ordered(Population):
    """A selection, shuffled or not.

    A slice of a shuffled reader is in order already. It is `settled` at that shuffle seed, and
    shuffled anew for any other. With `weights`, each epoch is drawn from the selection. Its draws
    are no neighbours in the store, so they are not shuffled in blocks.
    """

    def __init__(
        self,
        selection: Selection,
        shuffled: bool,
        seed: int,
        settled: int | None,
        block: int = 1,
        weights: Weights | None = None,
    ) -> None:
        self.selection, self.shuffled, self.seed, self._settled = selection, shuffled, seed, settled
        self.stores, self._weights, self.varies = [selection.store], weights, weights is not None
        self.count = selection.count if weights is None else weights.epoch_size
        self._block = block if shuffled and weights is None else 1
        self.runs_user_code = isinstance(selection, Overridden)

    def at(self, shuffle_seed: int) -> Selection:
        selection = self.selection
        if self._weights is not None:
            selection = Drawn(selection, self._weights, shuffle_seed)
        if not self.shuffled or shuffle_seed == self._settled:
            return selection
        if self._block > 1:
            return Blocked(selection, self._block, "shuffle", self.seed, shuffle_seed)
        return Permuted(selection, "shuffle", self.seed, shuffle_seed)

    def draw(self, indices: Indices, shuffle_seed: int) -> Draws:
        return Draws(np.zeros(len(indices), np.int64), *self.at(shuffle_seed).pick(indices))

    def describe(self) -> dict[str, Any]:
        settled = "" if self._settled is None or not self.shuffled else f", as of {self._settled}"
        weighted = "" if self._weights is None else f", {self._weights.description}"
        return {
            "fingerprint": self.selection.store.fingerprint,
            "selection": self.selection.description + settled + weighted,
            "shuffle": self.shuffled,
            "seed": self.seed,
        } | ({"shuffle_block": self._block} if self._block > 1 else {})
