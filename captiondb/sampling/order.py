"""Orders and random numbers, as pure functions of their keys.

Every subset, shuffle and crop that a user has ever seen comes from here, so the values are pinned
by golden tests and must never change. Nothing depends on `random`, `hash()` or NumPy's streams.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from captiondb.runtime.native import INT, WORD, array, kernel, leaf

Indices = NDArray[np.int64]
RandomKeys = NDArray[np.uint64]  # Each seeds random numbers of its own.

_ROUNDS = 8
# A Feistel network mixes tiny domains poorly. Up to this size, sorting by hash is exact and cheap.
_SORTED_UP_TO = 1024


@leaf
def _fold(state: Any, word: Any) -> Any:
    """Hash a word into a state, by SplitMix64's step and finaliser."""
    x = (np.uint64(state) ^ np.uint64(word)) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def words(parts: Sequence[int | str]) -> RandomKeys:
    """Image ids, or the parts of a key, as 64-bit words."""
    return np.array(
        [
            xxh3_64_intdigest(part.encode("utf-8", "surrogatepass"))
            if isinstance(part, str)
            else part % 2**64
            for part in parts
        ],
        np.uint64,
    )


@kernel(array("uint64"))
def _fold_all(parts: RandomKeys) -> Any:
    state = np.uint64(0)
    for part in parts:
        state = _fold(state, part)
    return state


@lru_cache(maxsize=256)
def key(*parts: int | str) -> int:
    """Hash the parts together, so that `(1, 2)`, `(2, 1)` and `(0, 3)` are unrelated."""
    return int(_fold_all(words(parts)))


@kernel(array("uint64"), array("uint64"))
def _fold_rows(states: RandomKeys, column: RandomKeys) -> RandomKeys:
    result = np.empty(
        max(len(states), len(column)) if len(states) and len(column) else 0, np.uint64
    )
    for row in range(len(result)):
        result[row] = _fold(states[min(row, len(states) - 1)], column[min(row, len(column) - 1)])
    return result


def keys(start: int | RandomKeys, *columns: int | RandomKeys | Indices) -> RandomKeys:
    """One key per row: `start` hashed together with that row of each column."""
    state = _column(start)
    for column in columns:
        state = _fold_rows(state, _column(column))
    return state


def _column(values: int | RandomKeys | Indices) -> RandomKeys:
    if isinstance(values, int):
        return np.array([values], np.uint64)
    return values.astype(np.uint64, copy=False)


def uniform(sample_keys: RandomKeys, purpose: str, count: int) -> NDArray[np.float64]:
    """`count` numbers in [0, 1) for each key. Purposes are independent of one another."""
    return _uniform(sample_keys, np.uint64(key(purpose)), count)


@kernel(array("uint64"), WORD, INT)
def _uniform(sample_keys: RandomKeys, purpose: np.uint64, count: int) -> NDArray[np.float64]:
    numbers = np.empty((len(sample_keys), count))
    for row in range(len(sample_keys)):
        for i in range(count):
            numbers[row, i] = (
                _fold(sample_keys[row], _fold(purpose, i)) >> np.uint64(11)
            ) * 2.0**-53
    return numbers


def permute(indices: Indices, count: int, order_key: int) -> Indices:
    """Where a permutation of `range(count)` sends `indices`, in time and memory free of `count`."""
    if count <= _SORTED_UP_TO:
        return _small_permutation(count, order_key)[indices]
    rows = math.isqrt(count - 1) + 1
    return _feistel(np.ascontiguousarray(indices), count, rows, np.uint64(order_key))


@lru_cache(maxsize=64)
def _small_permutation(count: int, order_key: int) -> Indices:
    return np.argsort(keys(order_key, np.arange(count)))


@kernel(array("int64"), INT, INT, WORD)
def _feistel(indices: Indices, count: int, rows: int, order_key: np.uint64) -> Indices:
    """Permute a grid that holds `count` cells, again and again until an index is back in range."""
    columns = -(-count // rows)
    result = np.empty(len(indices), np.int64)
    for i in range(len(indices)):
        index = indices[i]
        if not 0 <= index < count:
            raise IndexError("an index lies outside the permutation")
        while True:
            row, column = index // columns, index % columns
            for turn in range(0, _ROUNDS, 2):
                row = (row + np.int64(_fold(_fold(order_key, turn), column) >> np.uint64(2))) % rows
                column = (
                    column + np.int64(_fold(_fold(order_key, turn + 1), row) >> np.uint64(2))
                ) % columns
            index = row * columns + column
            if index < count:
                break
        result[i] = index
    return result
