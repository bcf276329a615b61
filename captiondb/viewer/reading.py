"""Batch reads in which a damaged record takes its own place, and spoils no other."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from captiondb.store.base import (
    DamagedRecord,
    Head,
    ImageId,
    LostShard,
    Record,
    Store,
    Value,
    each_or_damage,
)


def read_each(
    store: Store,
    read: Callable[[Any], Sequence[Value]],
    keys: Sequence[int],
    positions: Sequence[int] | None = None,
) -> list[Value | DamagedRecord]:
    """A lost shard's records count as damaged too. `positions` are the keys', if those differ."""
    try:
        return each_or_damage(read, keys)
    except LostShard as error:
        lost, reason = error.positions, error.reason
        positions = keys if positions is None else positions
        rest = [(key, at) for key, at in zip(keys, positions, strict=True) if at not in lost]
        if len(rest) == len(keys):
            raise
    others = iter(read_each(store, read, [key for key, _ in rest], [at for _, at in rest]))
    return [store.damaged(at, reason) if at in lost else next(others) for at in positions]


def without_images(store: Store, positions: Sequence[int]) -> list[Record | Head | DamagedRecord]:
    """A head stands for a record whose extra fields alone are damaged."""
    records = read_each(store, store.records, positions)
    failed = [positions[i] for i, one in enumerate(records) if isinstance(one, DamagedRecord)]
    heads = iter(read_each(store, partial(store.heads, images=False), failed))
    return [next(heads) if isinstance(one, DamagedRecord) else one for one in records]


def ids_and_captions(store: Store, positions: range) -> list[tuple[ImageId | None, list[str]]]:
    """None and no captions for a record that cannot be read."""
    found = read_each(store, store.captions, positions)
    return [(None, []) if isinstance(one, DamagedRecord) else one for one in found]
