"""Batch reads in which a damaged record takes its own place, and spoils no other."""

from collections.abc import Sequence
from functools import partial

from captiondb.store.base import DamagedRecord, Head, ImageId, Record, Store, each_or_damage


def without_images(store: Store, positions: Sequence[int]) -> list[Record | Head | DamagedRecord]:
    """A head stands for a record whose extra fields alone are damaged."""
    heads = partial(store.heads, images=False)
    return [
        each_or_damage(heads, [position])[0] if isinstance(record, DamagedRecord) else record
        for position, record in zip(
            positions, each_or_damage(store.records, positions), strict=True
        )
    ]


def ids_and_captions(store: Store, positions: range) -> list[tuple[ImageId | None, list[str]]]:
    """None and no captions for a record that cannot be read."""
    found = each_or_damage(store.captions, positions)
    return [(None, []) if isinstance(one, DamagedRecord) else one for one in found]
