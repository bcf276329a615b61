"""How much of a source one task gets, so that its shards come out nearly full."""

import math
from collections.abc import Iterator
from typing import Generic, TypeVar

from captiondb.sources.pieces import Piece

Value = TypeVar("Value")

_AIM = 0.9  # of a shard. An estimate that is too low leaves a shard of a few records.
_FULL_ENOUGH = 0.75  # of the aim, on average
_MEMORY = 0.75  # how much the earlier tasks count, against the latest
_MOST_PIECES = 1 << 18


class Queue(Generic[Value]):
    """Values that can be looked at and put back. `taken` counts those that are gone."""

    def __init__(self, values: Iterator[Value]) -> None:
        self._values, self.taken = values, 0
        self._returned: list[Value] = []

    def take(self, count: int) -> list[Value]:
        """Fewer only at the end."""
        values: list[Value] = []
        while len(values) < count:
            value = self._returned.pop() if self._returned else next(self._values, None)
            if value is None:
                break
            values.append(value)
        self.taken += len(values)
        return values

    def put_back(self, values: list[Value]) -> None:
        self._returned += reversed(values)
        self.taken -= len(values)

    def is_empty(self) -> bool:
        self.put_back(values := self.take(1))
        return not values


class Batcher:
    """It learns from finished work how many bytes a piece's weight turns into."""

    def __init__(self, room: int) -> None:
        self._aim, self._size, self._weight = room * _AIM, 0.0, 0.0

    @property
    def is_informed(self) -> bool:
        return self._size > 0

    def learn(self, size: float, weight: float) -> None:
        self._size, self._weight = self._size * _MEMORY + size, self._weight * _MEMORY + weight

    def take(self, pieces: Queue[Piece], most: float) -> list[Piece]:
        """One shard's worth, or up to four where large pieces would leave one half empty."""
        batch: list[Piece] = []
        shards, rate = 0.0, self._size / max(self._weight, 1) / self._aim
        while len(batch) < min(most, _MOST_PIECES) and (following := pieces.take(1)):
            more, whole = shards + following[0].weight * rate, math.ceil(shards)
            if batch and more > whole and shards >= whole * _FULL_ENOUGH > 0:
                pieces.put_back(following)
                break
            batch += following
            shards = more
        return batch
