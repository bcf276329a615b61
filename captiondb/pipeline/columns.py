"""The joined columns that a dataset includes: which may be, and where a batch's values lie."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.columns.format import CAPTIONS, Array
from captiondb.columns.joined import Column, JoinedStore, columns_of, joined_store
from captiondb.columns.masks import check_declared, checked_masks, holds_labels
from captiondb.columns.reading import ColumnRecords, StoredValue, read_arrays
from captiondb.columns.values import as_row
from captiondb.errors import CaptionDBError, UsageError
from captiondb.images.encoded import ImageFormat, Pixels
from captiondb.pipeline.captions import caption_numbers, dropped_captions
from captiondb.pipeline.crops import Whole
from captiondb.pipeline.recipe import INCLUDABLE, ColumnRules, Recipe, as_names
from captiondb.runtime.arguments import check_choice
from captiondb.sampling.order import Indices, RandomKeys
from captiondb.sampling.population import Population
from captiondb.store.base import RecordHeader, Store
from captiondb.store.format import ARRAY, JSON, PICTURE
from captiondb.store.read.batches import compile_read_slices

FLIPPED = "_flipped"

_CHECKED_PICTURES, _CHECKED_AT_A_URL = 2000, 200  # The others are checked as they are read.
_PROBED_NUMBERS, _PROBED_ARRAYS = 200, 6


class JsonValues(NamedTuple):
    """A JSON column's value for each sample."""

    values: list[Any]

    def read(self, allocate: Callable[[int], Pixels]) -> "JsonValues":
        return self


class StoredArrays(NamedTuple):
    """Where each sample's array lies. That of a dropped caption is at hand."""

    locations: list[StoredValue | Array]

    def read(self, allocate: Callable[[int], Pixels]) -> Array | list[Array]:
        return read_arrays(self.locations, allocate)


class StoredRows(NamedTuple):
    """Where each sample's arrays lie, if it has one for each of its captions."""

    locations: list[list[StoredValue | Array]]

    def read(self, allocate: Callable[[int], Pixels]) -> list[list[Array] | Array]:
        return list(map(read_arrays, self.locations))


ColumnPlan = JsonValues | StoredArrays | StoredRows
BatchColumn = Array | list[Array] | list[list[Array] | Array] | JsonValues


def exact_array(values: list[Any]) -> NDArray[Any] | None:
    """JSON values as one array, if they are numbers and one type holds them all unchanged."""
    kinds = set(map(type, values))
    if kinds in ({bool}, {float}):
        return np.array(values)
    if not kinds <= {int, np.uint64, float}:
        return None
    whole = [int(value) for value in values if type(value) is not float]
    low, high = min(whole), max(whole)
    if float in kinds:
        return np.array(values, np.float64) if max(high, -low) <= 2**53 else None
    if kinds == {int} and low >= -(2**63) and high < 2**63:
        return np.array(values, np.int64)
    return np.array(whole, np.uint64) if low >= 0 and high < 2**64 else None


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


def column_rules(masks: Any, dropped: Any, invariant: Any) -> ColumnRules:
    """The arguments of those names, before they are checked against the columns."""
    if not isinstance(dropped, Mapping | None):
        raise TypeError(
            f"dropped must be a dict from a column's name to a value, not {dropped!r:.80}"
        )
    return ColumnRules(checked_masks(masks), dict(dropped or {}), as_names(invariant))


def with_checked_columns(recipe: Recipe, population: Population, others: Sequence[str]) -> Recipe:
    """Refuse a column that could not follow its sample, and complete the recipe's rules.

    `others` are the fields that the dataset will add to each sample.
    """
    columns, rules = included_columns(population.stores, recipe.include), recipe.columns
    stores = [store for store in map(joined_store, population.stores) if store]
    joined = columns_of(population.stores[0])
    for name in recipe.include:
        check_choice("include", name, [*INCLUDABLE, *(joined | columns)])
    taken = [*others, *["source"] * population.is_mix, *(recipe.views if recipe.image else ())]
    if clashing := [name for name in columns if name in taken]:
        raise UsageError(
            f"the name {clashing[0]!r} is used twice: by a column, and by a view or another field "
            "of the samples. Give one of them another name."
        )
    _check_names("invariant", rules.invariant, joined, "joined column")
    _check_names("masks", rules.masks, joined, "joined picture")
    of_captions = [name for name, column in joined.items() if column.per_caption]
    _check_names("dropped", rules.dropped, of_captions, "per_caption column")
    if any(column.kind != JSON for column in columns.values()):
        compile_read_slices()

    for name, column in columns.items():
        has_flipped = all(name + FLIPPED in store.columns for store in stores)
        if column.kind == PICTURE:
            for store in stores:
                _check_pictures(store, name, rules.masks)
        elif column.per_caption and name not in rules.invariant:
            _check_follows_caption(recipe, name, has_flipped)
        elif column.kind == ARRAY and name not in rules.invariant:
            _check_follows_image(recipe, stores[0], column, has_flipped, columns)
    dropped = {name: as_row(joined[name], value) for name, value in rules.dropped.items()}
    unsigned = frozenset(name for name in columns if any(_is_unsigned(s, name) for s in stores))
    return replace(recipe, columns=replace(rules, dropped=dropped, unsigned=unsigned))


def _check_names(argument: str, names: Collection[str], known: Collection[str], kind: str) -> None:
    if unknown := [name for name in names if name not in known]:
        raise UsageError(
            f"a name in {argument} must be one of the {kind}s "
            f"({', '.join(map(repr, known)) or 'there are none'}), not {unknown[0]!r}"
        )


def _check_pictures(store: JoinedStore, name: str, masks: Mapping[str, bool]) -> None:
    """Say now, and not hours into training, what is wrong with any of a sample of them."""
    check_declared(store, name, masks)
    is_mask = holds_labels(name, masks)
    count = _CHECKED_AT_A_URL if store.is_remote else _CHECKED_PICTURES
    records = ColumnRecords(store, store.sample(name, count))
    for number in range(len(records.headers)):
        records.picture_format(name, number, is_mask=is_mask, must_tell=True)


def _check_follows_caption(recipe: Recipe, name: str, has_flipped: bool) -> None:
    """A row was made from the caption as it is stored."""
    otherwise = f"If that does not change it, give invariant=[{name!r}]."
    if recipe.caption_dropout and name not in recipe.columns.dropped:
        raise UsageError(
            f"caption_dropout would leave a dropped caption with the real one's {name}. Give its "
            f"value for an empty caption, as dropped={{{name!r}: value}}. {otherwise}"
        )
    if recipe.caption_transform is not None:
        raise UsageError(
            f"caption_transform changes the caption, but not its stored {name}. Join the changed "
            f"captions as a column, with rows of their own. {otherwise}"
        )
    if recipe.flip_of(next(iter(recipe.views))) and recipe.swap_left_right and not has_flipped:
        raise UsageError(
            f"flip swaps left and right in the caption, but not in its stored {name}. Store "
            f"{name}{FLIPPED} for the swapped captions, or give swap_left_right=False. {otherwise}"
        )


def _check_follows_image(
    recipe: Recipe,
    store: JoinedStore,
    column: Column,
    has_flipped: bool,
    included: dict[str, Column],
) -> None:
    """An array is never cropped or flipped, so it must not seem to be."""
    name, (first, crop) = column.name, next(iter(recipe.views.items()))
    flips = recipe.flip_of(first) > 0
    if recipe.image:
        moves = flips or not isinstance(crop, Whole)
        is_mask = holds_labels(name, recipe.columns.masks)
        if moves and "," in column.type and (is_mask or _has_image_size(store, name)):
            raise UsageError(
                f"{name} is an array, so it cannot be cropped or flipped with the image. Give a "
                "mask to ColumnWriter as a picture: PIL.Image.fromarray(mask). If it is no mask of "
                f"the image, give invariant=[{name!r}]."
            )
        return
    if flips and not has_flipped:
        raise UsageError(
            f"flip cannot flip the array {name}, as no column {name}{FLIPPED} is joined. Store "
            f"one, or leave flip out. If a flip does not change it, give invariant=[{name!r}]."
        )
    of_crop = [other for other, one in included.items() if one.kind == PICTURE]
    of_crop += {"crop_top_left"} & {*recipe.include} - {*included}
    if of_crop and not crop.exact:
        raise UsageError(
            f"{of_crop[0]} would follow a random crop, which the stored {name} cannot. Give the "
            "fixed crop that it was made with, such as CenterCrop or AspectBuckets(..., "
            f"center=True), or store {of_crop[0]} beside it as an array."
        )


def _has_image_size(store: JoinedStore, name: str) -> bool:
    """Whether arrays have a value for each pixel, as a depth map has."""
    records = ColumnRecords(store, store.sample(name, _PROBED_ARRAYS, run=1))
    for number, header in enumerate(records.headers):
        piece = records.pieces(name, number)[0].piece
        if not piece or header.format[1:3] not in (piece.shape[:2], piece.shape[-2:]):
            return False
    return bool(records.headers)


def _is_unsigned(store: JoinedStore, name: str) -> bool:
    """Hashes get one type in every batch, even one in which all happen to fit int64."""
    column = store.columns[name]
    if column.type not in ("int", "list") or (column.type == "list") != column.per_caption:
        return False
    records = ColumnRecords(store, store.sample(name, _PROBED_NUMBERS))
    values = [records.json(name, number, whole=True) for number in range(len(records.headers))]
    numbers = [one for rows in values for one in rows] if column.per_caption else values
    return any(type(number) is int and number >= 2**63 for number in numbers)


class ColumnPlanner:
    """Finds the joined values of a batch's samples.

    Args:
        recipe: The dataset's settings.
        stores: Each sample's.
        headers: Each sample's record.
        keys: Each sample's random key.
        flipped: A flipped sample takes `NAME_flipped`, where that is joined.
    """

    def __init__(
        self,
        recipe: Recipe,
        stores: list[Store],
        headers: list[RecordHeader],
        keys: RandomKeys,
        flipped: list[bool],
    ) -> None:
        self._recipe, self._keys, self._flipped = recipe, keys, flipped
        self._chosen = caption_numbers(recipe, headers, keys)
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
        name, is_mask = column.name, holds_labels(column.name, self._recipe.columns.masks)
        locations = [records.pieces(name, number)[0] for records, number in self._samples]
        formats = [records.aligned_format(name, n, is_mask) for records, n in self._samples]
        return locations, formats

    def values(self, column: Column) -> ColumnPlan:
        name, rules = column.name, self._recipe.columns

        values: list[Any] = []
        # A caption's row changes with a flip only if the caption does.
        mirrors = self._recipe.swap_left_right or not column.per_caption
        for (records, number), flipped in zip(self._samples, self._flipped, strict=True):
            is_mirrored = flipped and mirrors and name + FLIPPED in records.columns
            find = records.json if column.kind == JSON else records.pieces
            values.append(find(name + FLIPPED if is_mirrored else name, number))
        if column.per_caption:
            values = self._rows(name, values)
        if column.kind == JSON:
            return JsonValues(list(map(_unsigned, values)) if name in rules.unsigned else values)
        if not column.per_caption:
            return StoredArrays([piece for (piece,) in values])
        return StoredRows(values) if self._chosen is None else StoredArrays(values)

    def _rows(self, name: str, rows: list[list[Any]]) -> list[Any]:
        """Each sample's row, or with `caption="all"` its rows."""
        dropped = self._recipe.columns.dropped
        if name in dropped:
            drops = zip(rows, dropped_captions(self._recipe, self._keys), strict=True)
            rows = [[dropped[name]] * len(own) if is_dropped else own for own, is_dropped in drops]
        if self._chosen is None:
            return rows
        if min(self._chosen) < 0 and name not in dropped:
            records, number = self._samples[self._chosen.index(-1)]
            raise CaptionDBError(
                f"{records.store.name}: image_id {records.headers[number].image_id!r} has no "
                f"caption, and so no row of {name}. Use reader.filter(lambda r: r.captions), or "
                f"give its value for an empty caption, as dropped={{{name!r}: value}}."
            )
        pairs = zip(rows, self._chosen, strict=True)
        return [own[chosen] if chosen >= 0 else dropped[name] for own, chosen in pairs]


def _unsigned(value: Any) -> Any:
    return np.uint64(value) if type(value) is int and 0 <= value < 2**64 else value
