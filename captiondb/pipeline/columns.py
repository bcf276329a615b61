"""The joined columns that a dataset includes: which may be, and where a batch's values lie."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from captiondb.errors import CaptionDBError, UsageError
from captiondb.images.encoded import ImageFormat, Pixels
from captiondb.images.masks import names_a_mask
from captiondb.pipeline.crops import Whole
from captiondb.pipeline.recipe import INCLUDABLE, Recipe
from captiondb.runtime.arguments import check_choice
from captiondb.sampling.column_values import ColumnRecords, StoredValue, read_arrays
from captiondb.sampling.joined import Column, JoinedStore, columns_of
from captiondb.sampling.order import Indices
from captiondb.sampling.population import Population
from captiondb.store.base import RecordHeader, Store
from captiondb.store.columns import ARRAY, CAPTIONS, JSON, PICTURE, Array
from captiondb.store.read.batches import compile_read_slices

FLIPPED = "_flipped"


class JsonValues(NamedTuple):
    """A JSON column's value for each sample."""

    values: list[Any]

    def read(self, allocate: Callable[[int], Pixels]) -> "JsonValues":
        return self


class StoredArrays(NamedTuple):
    """Where each sample's array lies."""

    locations: list[StoredValue]

    def read(self, allocate: Callable[[int], Pixels]) -> Array | list[Array]:
        return read_arrays(self.locations, allocate)


class StoredRows(NamedTuple):
    """Where each sample's arrays lie, if it has one for each of its captions."""

    locations: list[list[StoredValue]]

    def read(self, allocate: Callable[[int], Pixels]) -> list[list[Array] | Array]:
        return list(map(read_arrays, self.locations))


ColumnPlan = JsonValues | StoredArrays | StoredRows
BatchColumn = Array | list[Array] | list[list[Array] | Array] | JsonValues


def included_columns(stores: Sequence[Store], names: Sequence[str]) -> dict[str, Column]:
    """Those of these names that are joined columns, which they must then be of every store."""
    joined, found = list(map(columns_of, stores)), {}
    for name in names:
        if not any(name in columns for columns in joined):
            continue
        if name == CAPTIONS:
            raise UsageError("joined captions are the samples' own: drop them from include")
        alike = [(store, own.get(name)) for store, own in zip(stores, joined, strict=True)]
        found[name] = first = next(column for _, column in alike if column)
        for store, column in alike + [
            (store, own[name + FLIPPED])
            for store, own in zip(stores, joined, strict=True)
            if name + FLIPPED in own
        ]:
            if not column or (column.kind, column.per_caption) != (first.kind, first.per_caption):
                raise CaptionDBError(
                    f"{store.name} lacks {name}, or has it or {name + FLIPPED} as another kind of "
                    "column. Join the same kinds of column to every reader."
                )
    return found


def checked_columns(
    recipe: Recipe, population: Population, others: Sequence[str], invariant: Sequence[str]
) -> dict[str, Column]:
    """The included ones. `others` are fields that the dataset will add to each sample."""
    columns = included_columns(population.stores, recipe.include)
    joined = columns_of(population.stores[0])
    for name in recipe.include:
        check_choice("include", name, [*INCLUDABLE, *(joined | columns)])
    taken = [*others, *["source"] * population.is_mix, *(recipe.views if recipe.image else ())]
    if clashing := [name for name in columns if name in taken]:
        raise UsageError(
            f"the name {clashing[0]!r} is used twice: by a column, and by a view or another field "
            "of the samples. Give one of them another name."
        )
    kinds = {column.kind for column in columns.values()}
    if kinds & {ARRAY, PICTURE}:
        compile_read_slices()
    for name in invariant:
        check_choice("invariant", name, columns)
    arrays = {n: one for n, one in columns.items() if one.kind == ARRAY and n not in invariant}
    _check_arrays_follow(recipe, arrays, joined)
    return columns


def _check_arrays_follow(
    recipe: Recipe, arrays: dict[str, Column], joined: Collection[str]
) -> None:
    """An array is never cropped or flipped, so it must not seem to be."""
    first = next(iter(recipe.views))
    flips = recipe.flip_of(first) > 0
    moves = flips or not isinstance(recipe.views[first], Whole)
    for name, column in arrays.items():
        if column.per_caption:
            continue
        if flips and not recipe.image and name + FLIPPED not in joined:
            raise UsageError(
                f"flip cannot flip the array {name}, as no column {name}{FLIPPED} is joined. Store "
                f"one, or leave flip out. If a flip does not change it, give invariant=[{name!r}]."
            )
        if moves and recipe.image and "," in column.type and names_a_mask(name):
            raise UsageError(
                f"{name} is an array, so it cannot be cropped or flipped with the image. Give a "
                "mask to ColumnWriter as a picture: PIL.Image.fromarray(mask). If it is no mask of "
                f"the image, give invariant=[{name!r}]."
            )


class ColumnPlanner:
    """Finds the joined values of a batch's samples.

    Args:
        stores: Each sample's.
        headers: Each sample's record.
        flipped: A flipped sample takes `NAME_flipped`, where that is joined.
        caption_numbers: The chosen captions, or None if samples have them all.
    """

    def __init__(
        self,
        stores: list[Store],
        headers: list[RecordHeader],
        flipped: list[bool],
        caption_numbers: list[int] | None,
    ) -> None:
        self._flipped, self._chosen = flipped, caption_numbers
        own: dict[Store, list[RecordHeader]] = defaultdict(list)
        numbers = []
        for store, header in zip(stores, headers, strict=True):
            numbers.append(len(own[store]))
            own[store].append(header)
        records = {store: ColumnRecords(store, part) for store, part in own.items()}
        self._samples = [(records[store], n) for store, n in zip(stores, numbers, strict=True)]

    def caption_indices(self) -> Indices:
        """Each chosen caption's number in its record, before any view left others out."""
        assert self._chosen is not None
        indices = [
            records.caption_numbers[number][chosen] if chosen >= 0 else -1
            for (records, number), chosen in zip(self._samples, self._chosen, strict=True)
        ]
        return np.array(indices, np.int64)

    def pictures(self, column: Column) -> tuple[list[StoredValue], list[ImageFormat]]:
        """A picture needs no `NAME_flipped`: it is flipped as it is drawn."""
        locations = [records.pieces(column.name, number)[0] for records, number in self._samples]
        pairs = zip(self._samples, locations, strict=True)
        return locations, [records.aligned_format(number, one) for (records, number), one in pairs]

    def values(self, column: Column) -> ColumnPlan:
        mirrored = column.name + FLIPPED
        names = [
            mirrored if flipped and mirrored in records.columns else column.name
            for (records, _), flipped in zip(self._samples, self._flipped, strict=True)
        ]
        if column.kind == JSON:
            return JsonValues(self._json(names, column.per_caption))
        pieces = [
            records.pieces(name, number)
            for (records, number), name in zip(self._samples, names, strict=True)
        ]
        if not column.per_caption:
            return StoredArrays([piece for (piece,) in pieces])
        if self._chosen is None:
            return StoredRows(pieces)
        return StoredArrays(self._of_chosen(column.name, pieces))

    def _json(self, names: list[str], per_caption: bool) -> list[Any]:
        read, values = {}, []
        for (records, number), name in zip(self._samples, names, strict=True):
            if (records, name) not in read:
                assert isinstance(records.store, JoinedStore)
                read[records, name] = records.store.json_values([name], records.headers)
            value = read[records, name][number][name]
            values.append(records.of_captions(name, number, value) if per_caption else value)
        chooses = per_caption and self._chosen is not None
        return self._of_chosen(names[0], values) if chooses else values

    def _of_chosen(self, name: str, rows: list[list[Any]]) -> list[Any]:
        assert self._chosen is not None
        if min(self._chosen) < 0:
            records, number = self._samples[self._chosen.index(-1)]
            raise CaptionDBError(
                f"{records.store.name}: image_id {records.headers[number].image_id!r} has no "
                f"caption, and so no row of {name}. Use reader.filter(lambda r: r.captions)."
            )
        return [own[chosen] for own, chosen in zip(rows, self._chosen, strict=True)]
