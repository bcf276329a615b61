"""`captiondb merge`: several datasets as one, in the order given."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from captiondb.columns.copying import check_mergeable, merged_entry
from captiondb.columns.origins import RENUMBERED
from captiondb.editing.copying import (
    Target,
    building,
    entries,
    entry_of,
    read_entries,
    stored,
    summary,
)
from captiondb.errors import CaptionDBError
from captiondb.runtime.arguments import check_choice
from captiondb.sampling.selection import Everything
from captiondb.store.base import ImageId, Store
from captiondb.store.ids import IdSet
from captiondb.store.read.opening import open_any
from captiondb.store.write.entry import Entry


def merge(files: list[str], target: Target, *, on_clash: str) -> dict[str, Any]:
    check_choice("--on-clash", on_clash, ("error", "first", "last", "renumber"))
    stores = [open_any(file) for file in files]
    check_mergeable(stores, on_clash)
    with building(target, stores) as builder:
        later, repeats = ({}, {}) if on_clash == "renumber" else _clashes(stores, on_clash)
        for number, store in enumerate(stores):
            if on_clash == "renumber":
                for record, image in stored(Everything(store)):
                    extra = (
                        dict(zip(RENUMBERED, (record.image_id, store.name), strict=True))
                        | record.extra
                    )
                    record = replace(record, image_id=len(builder), extra=extra)
                    builder.append(entry_of(record, image))
                continue
            for position, entry in enumerate(entries(Everything(store))):
                if position in later.get(number, ()):
                    continue
                if others := repeats.get(entry.image_id):
                    records = [(store, position), *others][:: 1 if on_clash == "last" else -1]
                    entry = _winner(records)
                builder.append(entry)
    return summary(builder) | {"clashes": sum(map(len, later.values()))}


def _winner(records: list[tuple[Store, int]]) -> Entry:
    """The last of several records of one id."""
    store, position = records[-1]
    return merged_entry(records) if store.holds_columns else read_entries(store, [position])[0]


def _clashes(
    stores: list[Store], on_clash: str
) -> tuple[dict[int, set[int]], dict[ImageId, list[tuple[Store, int]]]]:
    """By store, the positions whose id came before; and those records by id."""
    _check_id_types(stores)
    seen, later, repeats = IdSet(), defaultdict(set), defaultdict(list)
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
                later[number].add(start + at)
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
