"""`captiondb merge`: several files as one, in the order given."""

from dataclasses import replace
from typing import Any

from captiondb.arguments import check_choice
from captiondb.errors import CaptionDBError
from captiondb.packing.copying import building, entry_of, stored, summary
from captiondb.selection import Everything
from captiondb.store.base import Store
from captiondb.store.opening import open_store


def merge(files: list[str], output: str, *, on_clash: str, overwrite: bool) -> dict[str, Any]:
    check_choice("--on-clash", on_clash, ("error", "first", "last", "renumber"))
    stores = [open_store(file) for file in files]
    if on_clash != "renumber":
        _check_id_types(stores)
    clashes = 0
    with building(output, stores, overwrite) as builder:
        for store in stores:
            for record, image in stored(Everything(store)):
                if on_clash == "renumber":
                    extra = {"source_id": record.image_id, "source_file": store.name} | record.extra
                    record = replace(record, image_id=len(builder), extra=extra)
                if builder.position_of(record.image_id) is None:
                    builder.append(entry_of(record, image))
                    continue
                if on_clash == "error":
                    first = next(s for s in stores if s.position_of(record.image_id) is not None)
                    raise CaptionDBError(
                        f"{first.name} and {store.name} both have image_id {record.image_id!r}. "
                        "Settle it with --on-clash first, last or renumber."
                    )
                clashes += 1
                if on_clash == "last":
                    builder.update(
                        builder.find(record.image_id), record.captions, record.extra, image
                    )
    return summary(builder) | {"clashes": clashes}


def _check_id_types(stores: list[Store]) -> None:
    kinds = {type(store.head(0).image_id): store.name for store in stores if store.count}
    if len(kinds) > 1:
        raise CaptionDBError(
            f"{kinds[int]} has numbers for ids and {kinds[str]} has text, and a file holds one "
            "kind. Settle it with --on-clash renumber."
        )
