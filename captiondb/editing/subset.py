"""`captiondb subset`: some of a dataset's records, as a dataset of their own."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from captiondb.editing.copying import Target, building, copy_into, summary
from captiondb.errors import CaptionDBError, UsageError
from captiondb.fs.path import AnyPath
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import shown
from captiondb.runtime.arguments import check_int, check_seed
from captiondb.sampling.order import Indices
from captiondb.sampling.selection import Listed, percentage_of, sample
from captiondb.sources.base import SourceOptions
from captiondb.sources.decoding import TextFile
from captiondb.store.base import ImageId, Store
from captiondb.store.read.opening import open_store


def subset(
    file: str,
    target: Target,
    *,
    percentage: float | None = None,
    count: int | None = None,
    ids: str | None = None,
    exclude: str | None = None,
    subset_seed: int = 0,
) -> dict[str, Any]:
    if [percentage, count, ids, exclude].count(None) != 3:
        raise UsageError(
            "Choose the records with one of --percentage, --count, --ids and --exclude."
        )
    store, subset_seed = open_store(file), check_seed("subset_seed", subset_seed)
    if percentage is not None:
        selection = percentage_of(store, percentage, subset_seed)
    elif ids is not None:
        selection = Listed(store, _named(store, ids, "--ids"))
        if not selection.count:
            raise CaptionDBError(f"{shown(ids)} names no id. Give one a line, or a JSON list.")
    elif exclude is not None:
        selection = Listed(
            store, np.delete(np.arange(store.count), _named(store, exclude, "--exclude"))
        )
        if not selection.count:
            raise CaptionDBError(f"{shown(exclude)} leaves none of {store.name}. Check the list.")
    else:
        selection = sample(store, check_int("count", count, 1, store.count), subset_seed)
    with building(target, [store]) as builder:
        copy_into(builder, selection)
    return summary(builder)


def _named(store: Store, file: str, flag: str) -> Indices:
    path = as_path(file).cached()
    if not path.is_file():
        raise CaptionDBError(f"{path} is not a file. Check {flag}.")
    names = _read_ids(path)
    find = store.finder(len(names))
    numeric = store.count > 0 and isinstance(store.head(0).image_id, int)
    positions = [_position(find, name, numeric) for name in names]
    if len(names) > 1 and positions[0] is None and names[0].strip().lower() in ("id", "image_id"):
        del names[0], positions[0]  # a column's heading
    if unknown := [name for name, at in zip(names, positions, strict=True) if at is None]:
        raise CaptionDBError(
            f"{path} names {len(unknown):,} of {len(names):,} ids that {store.name} lacks, such as "
            f"{', '.join(map(repr, unknown[:3]))}. Take them out of the list."
        )
    return np.array(list(dict.fromkeys(positions)), np.int64)


def _position(find: Callable[[ImageId], int | None], name: str, numeric: bool) -> int | None:
    for spelling in (name, name.strip().strip('"')):
        try:
            image_id = int(spelling.removesuffix(".0")) if numeric else spelling
        except ValueError:
            continue
        with suppress(OverflowError):  # No file holds an id of over 64 bits.
            if (position := find(image_id)) is not None:
                return position
    return None


def _read_ids(path: AnyPath) -> list[str]:
    lines = [line.rstrip("\r\n") for line in TextFile(path, SourceOptions()).lines()]
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads("\n".join(lines)), list):
            return [str(value) for value in listed]
    return [line for line in lines if line.strip()]
