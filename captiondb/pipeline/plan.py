"""The plan of a batch: everything about its samples that is decided before an image is read."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from captiondb.columns.masks import holds_labels
from captiondb.columns.reading import StoredValue
from captiondb.errors import naming
from captiondb.images.operations import program
from captiondb.images.region import Formats
from captiondb.images.resize import HIGH, LOW, START, STEP, Window
from captiondb.pipeline.captions import choose_captions, swap_prompts
from captiondb.pipeline.columns import ColumnPlan, ColumnPlanner, included_columns
from captiondb.pipeline.crops import Crop, check_windows
from captiondb.pipeline.processors import ImageProcessor
from captiondb.pipeline.processors.layout import Layout
from captiondb.pipeline.recipe import Recipe
from captiondb.pipeline.steps import programs
from captiondb.sampling import order
from captiondb.sampling.order import Indices, RandomKeys
from captiondb.sampling.population import Population, SampledRecords
from captiondb.store.base import RecordHeader, Store, by_store
from captiondb.store.format import PICTURE

OWN = ""  # the source that stands for the records' own images. No column has this name.
NEAREST = "nearest"  # the interpolation of a mask

# A named tuple's own constructor is Python code.
_new_location = partial(tuple.__new__, StoredValue)


class StoredImages(NamedTuple):
    """Where an image of each sample lies, and how it is encoded."""

    locations: list[StoredValue]
    formats: Formats


class ViewPlan(NamedTuple):
    """How to make one output picture of each sample. Every array has a row for each sample."""

    source: str  # a key of `BatchPlan.images`
    windows: Window  # what to show of each image, as `images.resize` takes it
    targets: Indices  # each result's height and width
    flipped: NDArray[np.bool_]
    interpolation: str
    exact: bool  # If so, the decoder may not shrink an image.
    program: program.Program | None  # what is done to the pixels after that
    processor: ImageProcessor | None = None  # what is then given the picture
    layouts: Sequence[Layout] = ()  # what that makes of each, if it is compiled


class BatchPlan(NamedTuple):
    """Plain data, which never changes. A sample depends on its record and key, not its neighbours.

    A joined picture is a view like any other, whose source is its column.
    """

    stores: list[Store]  # each sample's
    headers: list[RecordHeader]
    keys: RandomKeys
    images: Mapping[str, StoredImages]  # what to read, by source
    views: Mapping[str, ViewPlan]  # what to render, by its name in the batch
    fields: Mapping[str, Any]  # what is finished already, such as the ids and captions
    columns: Mapping[str, ColumnPlan]  # the joined arrays and JSON values


def plan_batch(
    recipe: Recipe,
    population: Population,
    draws: SampledRecords,
    randomness: list[int] | RandomKeys,
    valid: Sequence[bool] | None = None,
) -> BatchPlan:
    """Read the records without their images, and choose every box, flip and caption.

    Args:
        recipe: The dataset's settings.
        population: The reader or the mix that the records come from.
        draws: The records.
        randomness: One epoch for all, each sample's epoch, or else each sample's random key.
        valid: Which samples are no padding, if the batch is to say so.
    """
    stores = [population.stores[source] for source in draws.sources.tolist()]
    headers: list[RecordHeader] = by_store(
        stores, draws.positions.tolist(), lambda store, own: store.headers(own, images=recipe.image)
    )
    ids = [header.image_id for header in headers]
    keys = randomness
    if isinstance(keys, list):
        start = order.keys(order.key("sample", population.seed), order.words(keys))
        keys = order.keys(start, order.words(ids), draws.repeats)

    formats = Formats.of([header.format for header in headers])
    views = {
        name: _own_view(recipe, name, formats.sizes, order.keys(keys, number))
        for number, name in enumerate(recipe.views)
    }
    if recipe.image_processor is not None:
        views["image"] = _processed_view(views["image"], recipe.image_processor, headers)
    first = next(iter(views.values()))  # The caption, the fields and the columns go by this one.
    flipped = first.flipped.tolist()
    images = {}
    if recipe.image:
        locations = list(map(_new_location, zip(stores, headers, repeat(None))))
        images[OWN] = StoredImages(locations, formats)
    else:
        views = {}

    fields: dict[str, Any] = {
        "image_id": list(map(str, ids)) if population.mixed_id_types else ids,
        "caption": choose_captions(recipe, headers, keys, flipped),
    }
    if population.is_mix:
        fields["source"] = draws.sources
    joined, columns = included_columns(population.stores, recipe.include), {}
    if joined or "caption_index" in recipe.include:
        planner = ColumnPlanner(recipe, stores, headers, keys, flipped)
    for name in recipe.include:
        if name == "extra":
            fields[name] = _extras(stores, headers, flipped if recipe.swap_left_right else None)
        elif name == "caption_index":
            fields[name] = planner.caption_indices()
        elif name not in joined:
            fields[name] = _geometry(name, first, formats)
        elif joined[name].kind == PICTURE:
            locations, stored = planner.pictures(joined[name])
            images[name] = StoredImages(locations, Formats.of(stored))
            views[name] = _joined_view(recipe, name, images[name].formats.sizes, first, formats)
        else:
            columns[name] = planner.values(joined[name])
    if valid is not None:
        fields["valid"] = np.array(valid)
    return BatchPlan(stores, headers, keys, images, views, fields, columns)


def _own_view(recipe: Recipe, name: str, sizes: Indices, keys: RandomKeys) -> ViewPlan:
    crop = recipe.views[name]
    # The kernels take only these types, and a new crop may well give others.
    targets = np.ascontiguousarray(crop.targets(sizes), np.int64)
    windows = np.ascontiguousarray(crop.windows(sizes, keys), np.float64)
    check_windows(crop, sizes, windows)
    flipped = order.uniform(keys, "flip", 1)[:, 0] < recipe.flip_of(name)
    view = ViewPlan(OWN, windows, targets, flipped, crop.interpolation, crop.exact, None)
    return _with_program(view, crop, sizes, programs(recipe.steps_of(name), keys))


def _processed_view(
    view: ViewPlan, processor: ImageProcessor, headers: list[RecordHeader]
) -> ViewPlan:
    processor.check_unchanged()
    layouts = []
    for header in headers if processor.is_compiled else ():
        try:
            layouts.append(processor.layout(header.format.height, header.format.width))
        except ValueError as error:  # Qwen's refuses proportions over 200:1.
            raise naming(error, header.image_id) from error
    return view._replace(processor=processor, layouts=layouts)


def _joined_view(
    recipe: Recipe, name: str, sizes: Indices, first: ViewPlan, own: Formats
) -> ViewPlan:
    """The first view's windows and flips, in proportion in pictures of these sizes."""
    windows = first.windows * (sizes / own.sizes)[..., None]
    windows[..., LOW] = np.floor(windows[..., LOW] + 1e-9)
    windows[..., HIGH] = np.ceil(windows[..., HIGH] - 1e-9).clip(max=sizes)
    view = first._replace(source=name, windows=windows, program=None)
    if holds_labels(name, recipe.columns.masks):
        return view._replace(interpolation=NEAREST)
    return _with_program(view, next(iter(recipe.views.values())), sizes, [])


def _with_program(
    view: ViewPlan, crop: Crop, sizes: Indices, steps: list[program.Program]
) -> ViewPlan:
    if crop.fill:
        # The resizer repeats the image's edge beyond it, and this paints over that.
        colour = int.from_bytes(bytes(crop.fill), "little")
        codes = [program.FILL_ROWS, program.FILL_COLUMNS]
        steps = [program.instructions(codes, *_edges(view, sizes), colour), *steps]
    return view._replace(program=program.joined(steps, len(sizes))) if steps else view


def _edges(view: ViewPlan, sizes: Indices) -> NDArray[np.float64]:
    """Where each whole image starts and ends, in the pixels of its result."""
    starts, steps = view.windows[..., START], view.windows[..., STEP]
    edges = np.stack([-starts / steps, (sizes - starts) / steps])
    edges[:, view.flipped, 1] = (view.targets - edges[::-1])[:, view.flipped, 1]
    return edges


def _geometry(name: str, view: ViewPlan, formats: Formats) -> NDArray[Any]:
    if name == "original_size":
        return np.array([format.original_size for format in formats.each], np.int64)
    if name == "crop_top_left":
        # In the image as resized and flipped, which is what SDXL takes. Padding cuts nothing off.
        corners: Indices = np.rint(-_edges(view, formats.sizes)[0]).astype(np.int64)
        return corners.clip(0)
    return view.flipped if name == "flipped" else view.targets


def _extras(
    stores: list[Store], headers: list[RecordHeader], swapped: list[bool] | None
) -> list[Any]:
    extras = by_store(stores, headers, lambda store, own: store.extras(own))
    if swapped is None:
        return extras
    # An answer must fit its question.
    return [swap_prompts(one) if swap else one for one, swap in zip(extras, swapped, strict=True)]
