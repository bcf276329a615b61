"""Joined columns in samples and batches: tensors where they can be, and lists otherwise."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from captiondb.errors import UsageError
from captiondb.images.masks import names_a_mask
from captiondb.pipeline.columns import FLIPPED, BatchColumn, JsonValues, included_columns
from captiondb.pipeline.crops import Whole
from captiondb.pipeline.recipe import INCLUDABLE, Recipe
from captiondb.reader import as_tensor
from captiondb.runtime.arguments import check_choice
from captiondb.sampling.joined import Column, columns_of
from captiondb.sampling.population import Population
from captiondb.store.columns import ARRAY, PICTURE, Array
from captiondb.store.read.batches import compile_read_slices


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


def as_rows(column: BatchColumn) -> list[Any]:
    """Each sample's value."""
    return column.values if isinstance(column, JsonValues) else list(_tensors(column))


def as_column(column: BatchColumn) -> Any:
    """`stacked(as_rows(column))`, without a copy."""
    return as_tensor(column) if isinstance(column, Array) else stacked(as_rows(column))


def _tensors(arrays: Any) -> Any:
    return as_tensor(arrays) if isinstance(arrays, Array) else list(map(_tensors, arrays))


def stacked(values: list[Any]) -> Any:
    """A tensor of numbers, or of tensors of one type and shape. Anything else stays a list."""
    kinds = set(map(type, values))
    if kinds == {torch.Tensor} and len({(one.dtype, one.shape) for one in values}) == 1:
        return torch.utils.data.default_collate(values)
    if kinds <= {int, float} or kinds == {bool}:
        numbers = np.array(values)
        return torch.from_numpy(numbers) if numbers.dtype != object else values
    return values
