"""Ids as the keys that a file stores, and hundreds of millions of those keys in memory."""

from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

_LONGEST_RUN = 1 << 25  # Joining two runs takes twice their memory.


def id_key(image_id: int | str) -> bytes:
    """LMDB's keys end at 511 bytes, so a string goes by its hash."""
    if isinstance(image_id, int):
        return image_id.to_bytes(8, "big", signed=True)
    return xxh3_128_digest(image_id.encode("utf-8", "surrogatepass"))


def _key_in_memory(image_id: int | str) -> bytes:
    try:
        return id_key(image_id)
    except OverflowError:  # VirTex's files may hold numbers of over 64 bits.
        return xxh3_128_digest(f"{image_id:x}".encode(), seed=1)


def _keys(ids: Sequence[int | str]) -> NDArray[np.bytes_]:
    return np.array(list(map(_key_in_memory, ids)), "S16")


class IdTable(NamedTuple):
    """`id_key`s, as numbers for integer ids and as bytes for text, and the position of each."""

    keys: NDArray[Any]
    positions: NDArray[np.int64]


def key_array(keys: bytes | NDArray[np.uint8], id_type: str) -> NDArray[Any]:
    """Keys that lie end to end, as an `IdTable` holds them."""
    if id_type == "int":
        return np.frombuffer(keys, ">u8").astype(np.uint64)
    return np.frombuffer(keys, "S16")


def scanned_id_table(runs: Iterable[Sequence[int | str]], id_type: str) -> IdTable:
    """Of those of this type: VirTex's files may hold both, and numbers that have no key."""
    keys, positions = bytearray(), array("q")
    for position, image_id in enumerate(chain.from_iterable(runs)):
        if type(image_id).__name__ == id_type:
            with suppress(OverflowError):
                keys += id_key(image_id)
                positions.append(position)
    return IdTable(key_array(bytes(keys), id_type), np.array(positions, np.int64))


class IdIndex:
    """The first position of each id, given all in order. It takes 24 bytes for each."""

    def __init__(self, runs: Iterable[Sequence[int | str]]) -> None:
        self._keys = np.concatenate([_keys([]), *map(_keys, runs)])
        self._positions = np.argsort(self._keys, kind="stable")
        self._keys.sort()

    def position_of(self, image_id: int | str) -> int | None:
        key = _key_in_memory(image_id).rstrip(b"\0")  # as NumPy holds it
        at = self._keys.searchsorted(key)
        return int(self._positions[at]) if at < len(self._keys) and self._keys[at] == key else None


class IdSet:
    """Sorted runs of keys, joined as they grow. An id goes by its key, as in a file's index."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.bytes_]] = []

    def add(self, ids: Sequence[int | str]) -> list[int]:
        """Returns the numbers of those that came before, here or in an earlier call."""
        keys = _keys(ids)
        order = np.argsort(keys, kind="stable")
        keys, known = keys[order], np.zeros(len(keys), bool)
        known[1:] = keys[1:] == keys[:-1]
        for run in self._runs:
            known |= run[np.minimum(np.searchsorted(run, keys), len(run) - 1)] == keys
        run = keys[~known]
        while self._runs and len(self._runs[-1]) <= min(2 * len(run), _LONGEST_RUN):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")
        if len(run):
            self._runs.append(run)
        return sorted(order[known].tolist())
