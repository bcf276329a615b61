"""`captiondb subset`: some of a dataset's records, as a dataset of their own."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from captiondb.columns.copying import copying_arrays
from captiondb.columns.flags import JoinFlags
from captiondb.editing.copying import Target, building, copy_into, summary
from captiondb.errors import CaptionDBError, UsageError
from captiondb.fs.path import AnyPath
from captiondb.fs.resolve import as_path
from captiondb.fs.urls import shown
from captiondb.runtime.arguments import check_int, check_seed
from captiondb.sampling.captions import with_fewer_captions
from captiondb.sampling.keys import ID, digest_of
from captiondb.sampling.order import Indices
from captiondb.sampling.selection import Everything, Listed, Selection
from captiondb.sampling.subsets import Subset, default_key
from captiondb.sources.base import SourceOptions
from captiondb.sources.text import TextFile
from captiondb.store.base import ImageId, Store
from captiondb.store.format import SubsetStep


@dataclass(frozen=True)
class SubsetFlags:
    """Which records to take."""

    percentage: float | None = None
    count: int | None = None
    ids: str | None = None
    exclude: str | None = None
    by: str | None = None
    stratify: str | None = None
    captions: int | None = None
    seed: int = 0
    joins: JoinFlags = field(default_factory=JoinFlags)

    def __post_init__(self) -> None:
        chosen = 4 - [self.percentage, self.count, self.ids, self.exclude].count(None)
        if chosen > 1 or (not chosen and self.captions is None and not self.joins):
            raise UsageError(
                "Choose the records with one of --percentage, --count, --ids and --exclude."
            )
        if self.is_listed and (self.by, self.stratify) != (None, None):
            raise UsageError("--by and --stratify go with --percentage or --count, not a list.")
        if self.captions is not None:
            check_int("captions", self.captions, 1)
        check_seed("subset_seed", self.seed)

    @property
    def is_listed(self) -> bool:
        return (self.ids, self.exclude) != (None, None)

    @property
    def is_plain(self) -> bool:
        """Whether a size is all that it gives."""
        has_size = (self.percentage, self.count) != (None, None)
        return has_size and (self.by, self.stratify, self.captions) == (None, None, None)

    def given(self) -> dict[str, int | float | str]:
        """For the record. A URL loses its secrets."""
        files = {
            "ids": self.ids and shown(self.ids),
            "exclude": self.exclude and shown(self.exclude),
        }
        given = vars(self) | files | {"joins": None} | self.joins.given()
        return {name: value for name, value in given.items() if value is not None}


def subset(file: str, target: Target, flags: SubsetFlags) -> dict[str, Any]:
    store = flags.joins.open(file, any_kind=True)
    if store.holds_columns and flags.captions is not None:
        raise UsageError(
            f"{store.name} is a column file. For --captions, --join it to its dataset."
        )
    if flags.is_plain:  # The record of this step then says what it went by.
        flags = replace(flags, by=default_key(store))
    selection = _chosen(store, flags)
    digest = digest_of(selection)
    step = SubsetStep(
        store.name, store.count, store.fingerprint, flags.given(), selection.count, digest
    )
    arrays = copying_arrays(selection, target.output, target.overwrite, target.shard_size)
    with arrays as beside, building(target, [store], step) as builder:
        copy_into(builder, selection)
    return summary(builder) | {"digest": digest} | ({"columns": beside} if beside else {})


def _chosen(store: Store, flags: SubsetFlags) -> Selection:
    if flags.is_listed:
        positions = _listed(store, flags)
        if flags.captions is None:
            return Listed(store, positions)
        return with_fewer_captions(
            Everything(store), positions, flags.captions, flags.seed
        ).selection
    if (flags.by, flags.stratify, flags.captions) == (None, None, None):
        return Everything(store)
    by = ID if flags.by is None else flags.by
    chosen = Subset(flags.percentage, flags.count, flags.seed, by, flags.stratify, flags.captions)
    return chosen.of(Everything(store)).selection


def _listed(store: Store, flags: SubsetFlags) -> Indices:
    if flags.exclude is not None:
        positions = np.delete(np.arange(store.count), _named(store, flags.exclude, "--exclude"))
        problem = f"{shown(flags.exclude)} leaves none of {store.name}. Check the list."
    else:
        positions = _named(store, str(flags.ids), "--ids")
        problem = f"{shown(str(flags.ids))} names no id. Give one a line, or a JSON list."
    if not len(positions):
        raise CaptionDBError(problem)
    return positions


def _named(store: Store, file: str, flag: str) -> Indices:
    path = as_path(file).cached()
    if not path.is_file():
        raise CaptionDBError(f"{path} is not a file. Check {flag}.")
    names = _read_ids(path)
    find = store.finder(len(names))
    numeric = store.count > 0 and isinstance(store.header(0).image_id, int)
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
