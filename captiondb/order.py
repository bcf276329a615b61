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

Indices = NDArray[np.int64]
Keys = NDArray[np.uint64]

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = 8
# A Feistel network mixes tiny domains poorly. Up to this size, sorting by hash is exact and cheap.
_SORTED_UP_TO = 1024


def _scramble(x: Any) -> Any:
    """SplitMix64's finaliser, a bijection on 64 bits, for an `int` or a `uint64` array."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB & _MASK
    return x ^ (x >> 31)


def _word(part: int | str) -> int:
    if isinstance(part, str):
        return xxh3_64_intdigest(part.encode("utf-8", "surrogatepass"))
    return part & _MASK


@lru_cache(maxsize=256)
def key(*parts: int | str) -> int:
    """Hash the parts together, so that `(1, 2)`, `(2, 1)` and `(0, 3)` are unrelated."""
    state = 0
    for part in parts:
        state = _scramble(((state ^ _word(part)) + _GOLDEN) & _MASK)
    return state


def keys(start: int | Keys, *columns: NDArray[np.integer[Any]]) -> Keys:
    """One key per row: `start` hashed together with that row of each column."""
    state: Any = np.uint64(start) if isinstance(start, int) else start
    for column in columns:
        state = _scramble((state ^ column.astype(np.uint64, copy=False)) + np.uint64(_GOLDEN))
    return np.asarray(state)


def words(image_ids: Sequence[int | str]) -> Keys:
    """Image ids as a column for `keys`."""
    return np.array([_word(image_id) for image_id in image_ids], np.uint64)


def uniform(sample_keys: Keys, purpose: str, count: int) -> NDArray[np.float64]:
    """`count` numbers in [0, 1) for each key. Purposes are independent of one another."""
    streams = keys(sample_keys[:, None], _streams(purpose, count))
    return (streams >> np.uint64(11)) * 2.0**-53


@lru_cache(maxsize=64)
def _streams(purpose: str, count: int) -> Keys:
    return keys(key(purpose), np.arange(count))


def permute(indices: Indices, count: int, order_key: int) -> Indices:
    """Where a permutation of `range(count)` sends `indices`, in time and memory free of `count`."""
    if count <= _SORTED_UP_TO:
        return _small_permutation(count, order_key)[indices]
    if len(indices) == 1:  # Plain integers are ten times quicker than arrays of one.
        index = _feistel(int(indices[0]), count, order_key)
        while index >= count:
            index = _feistel(index, count, order_key)
        return np.array([index], np.int64)
    result = _feistel(indices.astype(np.uint64), count, order_key).astype(np.int64)
    outside = result >= count
    if outside.any():  # Cycle walking: go on until the value is back in range.
        result[outside] = permute(result[outside], count, order_key)
    return np.asarray(result)


@lru_cache(maxsize=64)
def _small_permutation(count: int, order_key: int) -> Indices:
    return np.argsort(keys(order_key, np.arange(count)))


def _feistel(index: Any, count: int, order_key: int) -> Any:
    """A permutation of the smallest near-square grid that holds `count` cells."""
    rows = math.isqrt(count - 1) + 1
    columns = -(-count // rows)
    row, column = index // columns, index % columns
    for round_number in range(0, _ROUNDS, 2):
        row = (row + (_scramble(column ^ key(order_key, round_number)) >> 1)) % rows
        column = (column + (_scramble(row ^ key(order_key, round_number + 1)) >> 1)) % columns
    return row * columns + column
