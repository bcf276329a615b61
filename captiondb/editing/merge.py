"""`captiondb merge`: several datasets as one, in the order given."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from captiondb.columns.copying import check_mergeable, merged_entry
from captiondb.columns.origins import RENUMBERED
from captiondb.editing.copying import Target, building, copy_into, read_entries, summary
from captiondb.errors import CaptionDBError
from captiondb.runtime.arguments import check_choice
from captiondb.sampling.selection import Everything, Listed, Selection
from captiondb.store.base import ImageId, Record, Store
from captiondb.store.ids import IdSet
from captiondb.store.read.opening import open_any
from captiondb.store.write.entry import Entry

Repeats = dict[ImageId, list[tuple[Store, int]]]  # by id, the records that come after its first


def merge(files: list[str], target: Target, *, on_clash: str) -> dict[str, Any]:
    check_choice("--on-clash", on_clash, ("error", "first", "last", "renumber"))
    stores = [open_any(file) for file in files]
    check_mergeable(stores, on_clash)
    with building(target, stores) as builder:
        later, repeats = ({}, {}) if on_clash == "renumber" else _clashes(stores, on_clash)
        for number, store in enumerate(stores):
            if on_clash == "renumber":
                read = partial(read_entries, revise=partial(_renumber, store.name, len(builder)))
            else:
                read = partial(_winners, repeats, on_clash)
            copy_into(builder, _without(store, later.get(number)), read)
    return summary(builder) | {"clashes": sum(map(len, later.values()))}


def _without(store: Store, positions: list[int] | None) -> Selection:
    if not positions:
        return Everything(store)
    return Listed(store, np.delete(np.arange(store.count), positions))


def _renumber(source: str, first: int, position: int, record: Record) -> None:
    record.extra = dict(zip(RENUMBERED, (record.image_id, source), strict=True)) | record.extra
    record.image_id = first + position


def _winners(repeats: Repeats, on_clash: str, store: Store, positions: list[int]) -> list[Entry]:
    """For each of these records, the one of its id that is kept."""
    entries = read_entries(store, positions)
    for number, position in enumerate(positions):
        if others := repeats.get(entries[number].image_id):
            records = [(store, position), *others]
            entries[number] = _last(records if on_clash == "last" else records[::-1])
    return entries


def _last(records: list[tuple[Store, int]]) -> Entry:
    store, position = records[-1]
    return merged_entry(records) if store.holds_columns else read_entries(store, [position])[0]


def _clashes(stores: list[Store], on_clash: str) -> tuple[dict[int, list[int]], Repeats]:
    """By store, the positions whose id came before; and those records by id."""
    _check_id_types(stores)
    seen, later, repeats = IdSet(), defaultdict(list), defaultdict(list)
    for number, store in enumerate(stores):
        start = 0
        for ids in store.ids():
            for at in seen.add(ids):
                if on_clash == "error":
                    first = next(s for s in stores if s.position_of(ids[at]) is not None)
                    raise CaptionDBError(
                        f"{first.name} and {store.name} both have image_id {ids[at]!r}. Settle it "
                        "with --on-clash first, last or renumber."
                    )
                later[number].append(start + at)
                repeats[ids[at]].append((store, start + at))
            start += len(ids)
    return later, repeats


def _check_id_types(stores: list[Store]) -> None:
    kinds = {type(store.header(0).image_id): store.name for store in stores if store.count}
    if len(kinds) > 1:
        raise CaptionDBError(
            f"{kinds[int]} has numbers for ids and {kinds[str]} has text, and a file holds one "
            "kind. Settle it with --on-clash renumber."
        )
